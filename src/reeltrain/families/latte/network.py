"""The class-conditional and unconditional network. Its weights have the names of the original's."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from reeltrain.model.layers import add_gated, attend_in_groups, modulated, patchify, unpatchify
from reeltrain.model.precision import autocast


@dataclass(frozen=True)
class Architecture:
    """The keys of `model.config`, named as in the original."""

    input_size: int = 32
    """The side of a latent frame."""
    patch_size: int = 2
    in_channels: int = 4
    hidden_size: int = 1152
    depth: int = 28
    """Spatial and temporal blocks together."""
    num_heads: int = 16
    mlp_ratio: float = 4.0
    num_frames: int = 16
    num_classes: int = 1000
    """The number of class labels; 0 makes the network unconditional."""
    learn_sigma: bool = True
    """Whether the network also predicts a variance."""

    def __post_init__(self) -> None:
        for key, value in asdict(self).items():
            if key == "learn_sigma":
                self._require(key, isinstance(value, bool), "true or false")
            elif key == "mlp_ratio":
                self._require(key, type(value) in (int, float) and 0 < value < 1000, "a positive number")
            else:
                least = 0 if key == "num_classes" else 1
                self._require(key, type(value) is int and value >= least, f"a whole number from {least}")
        self._require("depth", self.depth % 2 == 0, "an even number, since spatial and temporal blocks come in pairs")
        self._require("hidden_size", self.hidden_size % 4 == 0, "a multiple of 4")
        self._require("num_heads", self.hidden_size % self.num_heads == 0, f"a divisor of {self.hidden_size}")
        self._require("input_size", self.input_size % self.patch_size == 0, f"a multiple of {self.patch_size}")

    @property
    def out_channels(self) -> int:
        return self.in_channels * (2 if self.learn_sigma else 1)

    @property
    def mlp_size(self) -> int:
        # Rounded down as in the original; the margin is for a ratio that was worked out from a file's shapes.
        return max(int(self.hidden_size * self.mlp_ratio + 1e-6), 1)

    @property
    def grid_side(self) -> int:
        return self.input_size // self.patch_size

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ReeltrainError(f"model.config.{key} cannot be {getattr(self, key)!r}. Set it to {wanted}.")


def across_frames(block: nn.Module, x: Tensor, frames: int, table: Tensor | None, *condition: Any) -> Tensor:
    """Runs `block` along time at each position, after adding `table` [1, F, D]. Stills, after `frames`, skip both."""
    clip = x[:, :frames].transpose(1, 2).contiguous()
    if table is not None:
        clip = (clip + table[:, :frames]).type_as(x)
    clip = block(clip, *condition).transpose(1, 2)
    return clip.contiguous() if frames == x.shape[1] else torch.cat([clip, x[:, frames:]], dim=1)


TIME_FEATURES = 256
_BASE = 10_000.0


def time_features(timestep: Tensor) -> Tensor:
    """Returns [B, 256]: cosines, then sines. The frequencies are rounded in fp32, as in the original's training."""
    half = TIME_FEATURES // 2
    angles = timestep[:, None] * torch.exp(-math.log(_BASE) * torch.arange(half, device=timestep.device) / half)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def sincos_1d(length: int, width: int) -> Tensor:
    """Returns 1D position embeddings [1, length, width]: sines, then cosines."""
    frequencies = _BASE ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()[None]


def sincos_2d(side: int, width: int) -> Tensor:
    """Returns 2D position embeddings [1, side x side, width]: half of the channels for the column, then the row."""
    line = sincos_1d(side, width // 2)
    return torch.cat([line.repeat(1, side, 1), line.repeat_interleave(side, dim=1)], dim=2)


_NORM_EPS = 1e-6


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        return self.proj(attend_in_groups(query, key, value, self.heads))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner)
        self.fc2 = nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(x), approximate="tanh"))


class LatteBlock(nn.Module):
    """Attends within each group of `x` [B, groups, tokens, D]. `condition` is [B, groups or 1, 1, D]."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.hidden_size
        self.norm = nn.LayerNorm(width, _NORM_EPS, elementwise_affine=False)
        self.attn = SelfAttention(width, architecture.num_heads)
        self.mlp = FeedForward(width, architecture.mlp_size)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.adaLN_modulation(condition).chunk(6, dim=-1)
        x = add_gated(x, self.attn(modulated(self.norm, x, shift, scale)), gate)
        return add_gated(x, self.mlp(modulated(self.norm, x, mlp_shift, mlp_scale)), mlp_gate)


class FinalLayer(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, _NORM_EPS, elementwise_affine=False)
        self.linear = nn.Linear(width, outputs)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 2 * width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.adaLN_modulation(condition).chunk(2, dim=-1)
        return self.linear(modulated(self.norm, x, shift, scale))


class LatteNetwork(nn.Module):
    """Even blocks attend within a frame, and odd ones across the frames at one position."""

    pos_embed: Tensor
    temp_embed: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, patch, classes = architecture.hidden_size, architecture.patch_size, architecture.num_classes
        self.patch = (1, patch, patch)
        self.register_buffer("pos_embed", sincos_2d(architecture.grid_side, width))
        self.register_buffer("temp_embed", sincos_1d(architecture.num_frames, width))
        self.x_embedder = nn.ModuleDict({"proj": nn.Conv2d(architecture.in_channels, width, patch, stride=patch)})
        time_layers = nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.t_embedder = nn.ModuleDict({"mlp": time_layers})
        self.y_embedder = nn.ModuleDict({"embedding_table": nn.Embedding(classes + 1, width)}) if classes else None
        self.blocks = nn.ModuleList(LatteBlock(architecture) for _ in range(architecture.depth))
        self.final_layer = FinalLayer(width, patch**2 * architecture.out_channels)

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        frames = grid[0] - batch.stills
        embedder: Any = self.x_embedder["proj"]
        x = functional.linear(patchify(noisy, self.patch), embedder.weight.flatten(1), embedder.bias)
        x = (x.unflatten(1, (grid[0], -1)) + self.pos_embed).type_as(x)  # [B, T, N, D]

        with autocast(x.device, torch.float32):
            condition = self._condition(timestep, batch, frames)[:, :, None]  # [B, T or 1, 1, D]
        for index, block in enumerate(self.blocks):
            if index % 2 == 0:
                x = block(x, condition)
            else:
                x = across_frames(block, x, frames, self.temp_embed if index == 1 else None, condition[:, :1])
        return unpatchify(self.final_layer(x, condition).flatten(1, 2), grid, self.patch)

    def _condition(self, timestep: Tensor, batch: Batch, frames: int) -> Tensor:
        """Returns the time and label embedding: one per clip, or one per frame if stills have their own labels."""
        time = self.t_embedder["mlp"](time_features(timestep))[:, None]
        if self.y_embedder is None:
            return time
        labels = batch.inputs["label"][:, None]
        if batch.stills and "still_label" in batch.inputs:
            labels = torch.cat([labels.expand(-1, frames), batch.inputs["still_label"]], dim=1)
        return time + self.y_embedder["embedding_table"](labels)
