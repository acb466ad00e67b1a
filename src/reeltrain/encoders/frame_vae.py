from reeltrain.encoders.vae import PretrainedVae


class FrameVae(PretrainedVae):
    class_name = "AutoencoderKL"
