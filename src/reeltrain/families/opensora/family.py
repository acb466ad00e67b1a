"""Open-Sora-Plan v1.2, and the built-in sizes of its network."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.core.encoder import TextEncoder
from reeltrain.core.geometry import UNIT, Geometry, Shape
from reeltrain.families.opensora.loading import SIZES, Architecture, stored_config, weights_location
from reeltrain.families.opensora.network import OpenSoraNetwork, SubgridGeometry
from reeltrain.families.scratch import PixArtFamily, scratch_defaults
from reeltrain.families.source import ModelSource

_VAE = "LanguageBind/Open-Sora-Plan-v1.2.0/vae"
_TEXT_ENCODER = "google/mt5-xxl"
_TEXT_LENGTH = 512
_PIXEL_PATCH = 8
_SCRATCH_LR = 1e-4
# From the README and opensora/sample/sample_t2v.py of PKU-YuanGroup/Open-Sora-Plan v1.2.
_SAMPLING = {
    "steps": 100,
    "guidance": 7.5,
    "scheduler": "euler_ancestral",
    "negative_prompt": "nsfw, lowres, bad anatomy, bad hands, text, error, missing fingers, extra digit, fewer digits, "
    "cropped, worst quality, low quality, normal quality, jpeg artifacts, signature, watermark, username, blurry.",
}


class OpenSora(PixArtFamily):
    name = "open-sora-plan"
    masks_text = True
    size_configs: ClassVar[Mapping[str, Mapping[str, Any]]] = SIZES
    sizes = tuple(SIZES)
    takes: ClassVar[Mapping[str, str]] = {"text": "Open-Sora-Plan", "stills": "Open-Sora-Plan"}
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["transformer_blocks.*.attn1", "transformer_blocks.*.attn2", "transformer_blocks.*.ff"],
        "attention": ["attn1", "attn2"],
    }
    architecture_class: ClassVar[type[Architecture]] = Architecture
    text_encoder: TextEncoder

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self.location = weights_location(source)
        self.autoencoder = source.autoencoder(_VAE)
        self.text_encoder = source.text_encoder(_TEXT_ENCODER, source.text_options(_TEXT_LENGTH))

        config = source.network_config(self._base_config(), self.architecture_class)
        self.architecture = architecture = self.architecture_class.checked(config, source.config.name)
        self.network_config = architecture.to_config()
        self.output_channels = architecture.output_channels
        self.require_match("vae", self.autoencoder.channels, architecture.in_channels)
        self.require_match("text_encoder", self.text_encoder.width, architecture.caption_channels)
        self.geometry = self._geometry()
        # The downsampler's convolutions need a token's neighbours on the same rank.
        self.splits_tokens = architecture.downsampling is None
        if architecture.strides.frames == 1:
            self.conditions = self.conditions | {"stills"}

    def _base_config(self) -> dict[str, Any]:
        source, stored = self.source, stored_config(self.source)
        base = stored or dict(self.size_configs[source.config.name])
        if not stored or source.config.from_scratch:
            channels = self.autoencoder.channels
            base |= {"in_channels": channels, "out_channels": channels, "caption_channels": self.text_encoder.width}
        if not stored and self.autoencoder.stride == UNIT:
            base["patch_size"] = _PIXEL_PATCH
        if source.config.config.keys() & {"num_attention_heads", "attention_head_dim"}:
            base.pop("cross_attention_dim", None)  # it follows the width
        return base

    def _geometry(self) -> Geometry:
        channels, stride = self.autoencoder.channels, self.autoencoder.stride
        patch, downsampling = self.architecture.patch, self.architecture.downsampling
        if downsampling is None:
            # Absolute positions are stretched over the padded grid, so padding would move the real tokens.
            return Geometry(channels, stride, patch, masks_padding=self.architecture.use_rope)
        block = Shape(*(cells * step for cells, step in zip(patch, downsampling.strides, strict=True)))
        longest = None if downsampling.spans_time else 1
        return SubgridGeometry(channels, stride, block, max_frames=longest, strides=downsampling.strides)

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return stored_config(source).get("_class_name") == cls.architecture_class.class_name

    def defaults(self) -> dict[str, Any]:
        objective = {"kind": "ddpm", "prediction": "noise", "offset_noise": 0.02, "weighting": "min_snr"}
        stride = self.autoencoder.stride
        if self.source.size and not self.has_weights:
            defaults = scratch_defaults(self, _SCRATCH_LR)
            return defaults if stride == UNIT else defaults | {"objective": objective}
        height, width = self.architecture.sample_size
        return {
            "data": {
                "frames": self.geometry.pixel_frames(self.architecture.sample_size_t),
                "fps": 24,
                "resolution": [height * stride.height, width * stride.width],
            },
            "objective": objective,
            "sampling": dict(_SAMPLING),
        }

    def build(self) -> nn.Module:
        return OpenSoraNetwork(self.architecture)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.transformer_blocks)

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)
