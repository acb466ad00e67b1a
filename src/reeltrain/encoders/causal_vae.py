from reeltrain.encoders.vae import PretrainedVae


class CausalVae(PretrainedVae):
    class_name = "CausalVAEModel"
