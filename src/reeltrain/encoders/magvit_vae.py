from reeltrain.encoders.vae import PretrainedVae


class MagvitVae(PretrainedVae):
    class_name = "AutoencoderKLMagvit"
