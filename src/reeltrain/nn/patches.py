"""Between latent clips and sequences of patches."""

from collections.abc import Sequence

from torch import Tensor


def patchify(clip: Tensor, patch: Sequence[int]) -> Tensor:
    """[B, C, T, H, W] to [B, N, C x patch], each patch laid out like a convolution's kernel."""
    cut = clip.unflatten(4, (-1, patch[2])).unflatten(3, (-1, patch[1])).unflatten(2, (-1, patch[0]))
    return cut.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).flatten(1, 3)


def unpatchify(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    """[B, N, patch x C], with the channel varying fastest as output layers have it, to [B, C, T, H, W]."""
    cells = tokens.reshape(len(tokens), *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    return cells.flatten(6, 7).flatten(4, 5).flatten(2, 3)
