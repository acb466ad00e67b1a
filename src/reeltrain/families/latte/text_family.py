"""Latte-1, the text-to-video model that diffusers implements."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from reeltrain.errors import ReeltrainError
from reeltrain.families.latte.factorised import timestep_of
from reeltrain.families.latte.text_network import LatteTextNetwork
from reeltrain.families.pixart import PixArtFamily
from reeltrain.families.scheduler_objective import scheduler_objective
from reeltrain.families.source import ModelSource
from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.encoder import TextEncoder
from reeltrain.interfaces.geometry import Geometry, Shape
from reeltrain.weights.reading import Weights

_CLASS_NAME = "LatteTransformer3DModel"
_RELEASED = "maxin-cn/Latte-1"
_TEXT_LENGTH = 120


def lower_case(text: str) -> str:
    """What the stock pipeline does with a prompt at the least."""
    return text.lower().strip()


class LatteText(PixArtFamily):
    name = "latte-text"
    takes: ClassVar[Mapping[str, str]] = {"text": "Latte-1", "stills": "Latte-1"}
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["attn1", "attn2", "ff"],
        "attention": ["attn1", "attn2"],
        "temporal": ["temporal_transformer_blocks"],
    }
    pipeline_class = "LattePipeline"
    conditions = frozenset({"text", "stills"})
    text_encoder: TextEncoder

    def __init__(self, source: ModelSource) -> None:
        from diffusers import LatteTransformer3DModel

        super().__init__(source)
        self.autoencoder = source.autoencoder(_RELEASED)
        self.text_encoder = source.text_encoder(_RELEASED, source.text_options(_TEXT_LENGTH, lower_case))
        channels, stride = self.autoencoder.channels, self.autoencoder.stride

        base = source.transformer_config()
        if source.config.from_scratch:
            base |= {"in_channels": channels, "out_channels": 2 * channels, "caption_channels": self.text_encoder.width}
        config = source.network_config(base, LatteTransformer3DModel.__init__)
        self._refuse_unusable(config)
        # The text is projected to the network's width, so this follows any change of that.
        config["cross_attention_dim"] = config["num_attention_heads"] * config["attention_head_dim"]
        self.network_config = {"_class_name": _CLASS_NAME, **config}
        self.output_channels = config["out_channels"] or config["in_channels"]
        self.require_match("vae", channels, config["in_channels"])
        self.require_match("text_encoder", self.text_encoder.width, config["caption_channels"])
        self.geometry = Geometry(
            channels,
            stride,
            Shape(1, config["patch_size"], config["patch_size"]),
            max_frames=(config["video_length"] - 1) * stride.frames + 1,
        )

    def _refuse_unusable(self, config: Mapping[str, Any]) -> None:
        if config["norm_type"] != "ada_norm_single":
            raise ReeltrainError(
                f"{self.source.config.name} has norm_type {config['norm_type']}, which is not Latte-1's. "
                "Set model.config.norm_type=ada_norm_single, or name another model."
            )
        for key in ("dropout", "cross_attention_dim", "num_embeds_ada_norm"):
            if key in self.source.config.config:
                raise ReeltrainError(f"model.config.{key} has no effect on Latte-1. Remove the key.")

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.transformer_config().get("_class_name") == _CLASS_NAME

    def defaults(self) -> dict[str, Any]:
        side = self.network_config["sample_size"] * self.geometry.stride.height
        has_variance = self.output_channels == 2 * self.geometry.channels
        return {
            "data": {"frames": self.geometry.max_frames, "fps": 8, "resolution": side},
            "objective": scheduler_objective(
                self.scheduler_config(), self.source.config.name, has_variance=has_variance
            ),
            "sampling": {"steps": 50, "guidance": 7.5},
        }

    def build(self) -> nn.Module:
        from diffusers import LatteTransformer3DModel

        return LatteTextNetwork(LatteTransformer3DModel.from_config(self.network_config))

    def blocks(self, network: Any) -> list[nn.Module]:
        pairs = zip(network.transformer_blocks, network.temporal_transformer_blocks, strict=True)
        return [block for pair in pairs for block in pair]

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, timestep_of(time), batch)

    def pretrained_weights(self) -> Weights:
        # Files that descend from PixArt can carry its learned empty caption, which this network never reads.
        return super().pretrained_weights().renamed(lambda name: None if name.endswith(".y_embedding") else name)
