"""The layers of Open-Sora-Plan's VAE. Each takes and gives clips, [B, C, T, H, W]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

NORM_GROUPS = 32


def _by_frame(layer: Callable[[Tensor], Tensor], clip: Tensor) -> Tensor:
    return layer(clip.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(clip), -1)).transpose(1, 2)


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(NORM_GROUPS, channels, eps=1e-6)


class FrameConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2)

    def forward(self, input: Tensor) -> Tensor:
        return _by_frame(super().forward, input)


class CausalConv(nn.Module):
    """Sees no later frame: copies of the first one stand in for the past."""

    def __init__(self, inputs: int, outputs: int, kernel: int, *, frames: int | None = None, stride: int = 1) -> None:
        super().__init__()
        padding = kernel // 2 if stride == 1 else 0
        self.conv = nn.Conv3d(inputs, outputs, (frames or kernel, kernel, kernel), stride, (0, padding, padding))

    def forward(self, x: Tensor) -> Tensor:
        past = self.conv.kernel_size[0] - 1
        return self.conv(torch.cat([x[:, :, :1]] * past + [x], dim=2) if past else x)


class ClipResidual(nn.Module):
    """Its norms span the clip, so the VAE is not strictly causal."""

    convolution: Callable[..., nn.Module] = CausalConv

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), self.convolution(inputs, outputs, 3)
        self.norm2, self.conv2 = group_norm(outputs), self.convolution(outputs, outputs, 3)
        self.nin_shortcut = nn.Identity() if inputs == outputs else self.convolution(inputs, outputs, 1)

    def normed(self, norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(functional.silu(self.normed(self.norm1, x)))
        return self.conv2(functional.silu(self.normed(self.norm2, hidden))) + self.nin_shortcut(x)


class FrameResidual(ClipResidual):
    convolution = FrameConv

    def normed(self, norm: nn.Module, x: Tensor) -> Tensor:
        return _by_frame(norm, x)


class FrameAttention(nn.Module):
    """One head within each frame, after a norm over the whole clip."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = group_norm(channels)
        self.q, self.k, self.v, self.proj_out = (CausalConv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        query, key, value = (
            layer(normed).flatten(3).permute(0, 2, 3, 1).contiguous()  # [B, T, H x W, C]
            for layer in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return x + self.proj_out(mixed.permute(0, 3, 1, 2).reshape(x.shape))


class SpaceDownsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return _by_frame(self.conv, functional.pad(x, (0, 1, 0, 1)))


class SpaceTimeDownsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(functional.pad(x, (0, 1, 0, 1)))


class SpaceUpsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels, 3, frames=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x.repeat_interleave(2, dim=3).repeat_interleave(2, dim=4))


class SpaceTimeUpsample(nn.Module):
    """The first frame stays one frame, and each later one becomes two."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = CausalConv(channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        parts = [functional.interpolate(x[:, :, :1], scale_factor=(1, 2, 2), mode="trilinear")]
        if x.shape[2] > 1:
            parts.append(functional.interpolate(x[:, :, 1:], scale_factor=2, mode="trilinear"))
        return self.conv(torch.cat(parts, dim=2))
