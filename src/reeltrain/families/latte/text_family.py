"""Latte-1, the text-to-video model, with its own forward pass over diffusers' layers."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.core.encoder import TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.families.latte.network import across_frames
from reeltrain.families.scratch import PixArtFamily
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import scheduler_objective
from reeltrain.model.attention import key_bias
from reeltrain.model.layers import OverStockLayers, add_gated, attend_in_groups, modulated, timestep_of, unpatchify
from reeltrain.model.precision import autocast
from reeltrain.model.products import project_qkv
from reeltrain.model.weights.reading import Weights


class Captions(NamedTuple):
    """The text for `frames` consecutive frames: one caption for them all, or one for each."""

    frames: int
    text: Tensor  # [B, captions, L, D]
    bias: Tensor


class LatteTextBlock(OverStockLayers):
    """Attends within each group of `x` [B, groups, tokens, D], and then, if it is a spatial block, to the text."""

    def forward(self, x: Tensor, modulation: Tensor, captions: tuple[Captions, ...] = ()) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = (self.scale_shift_table + modulation).unbind(3)
        normed = modulated(self.norm1, x, shift, scale)
        x = add_gated(x, _attend(self.attn1, normed, normed), gate)
        if captions:
            runs = x.split([run.frames for run in captions], dim=1)
            read = [self._attend_to_text(*pair) for pair in zip(runs, captions, strict=True)]
            x = x + (read[0] if len(read) == 1 else torch.cat(read, dim=1))
        return add_gated(x, self.ff(modulated(self.norm2, x, ff_shift, ff_scale)), ff_gate)

    def _attend_to_text(self, x: Tensor, captions: Captions) -> Tensor:
        by_caption = x.reshape(*captions.text.shape[:2], -1, x.shape[-1])
        return _attend(self.attn2, by_caption, captions.text, captions.bias).view_as(x)


def _attend(layer: Any, x: Tensor, context: Tensor, bias: Tensor | None = None) -> Tensor:
    query, key, value = project_qkv(x, context, layer.to_q, layer.to_k, layer.to_v)
    return layer.to_out[0](attend_in_groups(query, key, value, layer.heads, bias))


class LatteTextNetwork(OverStockLayers):
    """diffusers' network, plus text masks, clips shorter than the temporal table, and joint image training.

    The frames of a clip share one set of text keys, where diffusers projects the text again for each frame.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.transformer_blocks = nn.ModuleList(map(LatteTextBlock, stock.transformer_blocks))
        self.temporal_transformer_blocks = nn.ModuleList(map(LatteTextBlock, stock.temporal_transformer_blocks))
        self.register_buffer("temp_pos_embed", stock.temp_pos_embed, persistent=False)
        self.patch = (1, stock.config.patch_size, stock.config.patch_size)

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        frames = grid[0] - batch.stills
        x = self.pos_embed(noisy.transpose(1, 2).flatten(0, 1)).unflatten(0, (-1, grid[0])).contiguous()  # [B, T, N, D]
        with autocast(x.device, torch.float32):
            modulation, time = self.adaln_single(timestep, hidden_dtype=torch.float32)
        modulation = modulation.view(len(x), 1, 1, 6, -1)
        captions = self._captions(batch, frames, x.dtype)

        table = self.temp_pos_embed if frames > 1 else None  # Latte-1 makes images without a temporal position
        for spatial, temporal in zip(self.transformer_blocks, self.temporal_transformer_blocks, strict=True):
            x = across_frames(temporal, spatial(x, modulation, captions), frames, table, modulation)
            table = None

        shift, scale = (self.scale_shift_table + time[:, None, None, None]).unbind(3)
        return unpatchify(self.proj_out(modulated(self.norm_out, x, shift, scale)).flatten(1, 2), grid, self.patch)

    def _captions(self, batch: Batch, frames: int, dtype: torch.dtype) -> tuple[Captions, ...]:
        def run(length: int, text: Tensor, mask: Tensor) -> Captions:
            return Captions(length, self.caption_projection(text.to(dtype)), key_bias(mask.flatten(0, 1)))

        clip = batch.inputs["text"][:, None], batch.inputs["text_mask"][:, None]
        if batch.stills and "still_text" in batch.inputs:
            return run(frames, *clip), run(batch.stills, batch.inputs["still_text"], batch.inputs["still_text_mask"])
        return (run(frames + batch.stills, *clip),)


_CLASS_NAME = "LatteTransformer3DModel"
_RELEASED = "maxin-cn/Latte-1"
_TEXT_LENGTH = 120


def lower_case(text: str) -> str:
    """Cleans a prompt as diffusers' pipeline does with `clean_caption=False`."""
    return text.lower().strip()


class LatteText(PixArtFamily):
    name = "latte-text"
    masks_text = True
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
