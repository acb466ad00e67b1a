"""The diffusers family in docs/adding-a-family.md of 0.1.0. It must go on working as it is."""

import numpy as np

import reeltrain


class LtxVae(reeltrain.DiffusersVae):
    class_name = "AutoencoderKLLTXVideo"

    def __init__(self, location, config, options):
        super().__init__(location, config, options)
        halvings = 2 ** sum(config["spatio_temporal_scaling"])
        side = config["patch_size"] * halvings
        self.channels = config["latent_channels"]
        self.stride = reeltrain.Shape(config["patch_size_t"] * halvings, side, side)

    def encode_batch(self, pixels):
        posterior, (mean, scale) = self.module.encode(pixels).latent_dist, self.statistics()
        return {"mean": (posterior.mean - mean) * scale, "std": posterior.std * scale}

    def decode_batch(self, latents):
        mean, scale = self.statistics()
        return self.module.decode((latents / scale + mean).to(self.options.dtype)).sample

    def statistics(self):
        vae = self.module
        return vae.latents_mean.view(-1, 1, 1, 1), vae.config.scaling_factor / vae.latents_std.view(-1, 1, 1, 1)


class Ltx(reeltrain.DiffusersFamily):
    name = "my-ltx"
    network_class = "LTXVideoTransformer3DModel"
    block_lists = ("transformer_blocks",)
    released = "Lightricks/LTX-Video"
    vae_class = LtxVae
    text_length, text_width_key = 128, "caption_channels"
    text_sees_padding = True  # the pipeline gives T5 no mask
    recipe_defaults = {"data": {"frames": 121, "fps": 25}, "sampling": {"steps": 50, "guidance": 3.0}}  # noqa: RUF012

    def predict(self, network, noisy, time, batch):
        stride, inputs = self.geometry.stride, batch.inputs
        scales = (stride.frames / inputs["fps"].view(-1, 1, 1, 1, 1), stride.height, stride.width)
        tokens = network(
            noisy.flatten(2).mT, inputs["text"], 1000 * time, inputs["text_mask"], *noisy.shape[2:], scales
        )
        return tokens.sample.mT.reshape(noisy.shape)

    def schedule_options(self, scheduler_config, steps, tokens):
        sigmas = np.linspace(1, 1 / steps, steps)
        return super().schedule_options(scheduler_config, steps, tokens) | {"sigmas": sigmas}
