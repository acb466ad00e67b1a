"""A model's legal clip shapes, and their sizes as latents and tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Shape(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames} x {self.height} x {self.width}"

    @property
    def volume(self) -> int:
        return self.frames * self.height * self.width


UNIT = Shape(1, 1, 1)


@dataclass(frozen=True)
class Geometry:
    """A model's constraints on clip shapes. The defaults allow every shape."""

    channels: int = 3
    stride: Shape = UNIT
    """Pixels per latent cell. A video VAE gives the first frame a latent frame of its own."""
    patch: Shape = UNIT
    """Latent cells per token."""
    takes_stills: bool = False
    """Whether one frame is legal even though the temporal patch is longer."""
    any_length: bool = False
    """Whether the network pads the last temporal patch itself, so that every latent length is legal."""
    max_frames: int | None = None
    fixed_size: tuple[int, int] | None = None
    """The only (height, width) that a model with learned positions takes."""
    masks_padding: bool = False
    """Whether the network honours `Batch.real`. Training does not rely on it: a micro-batch has clips of one shape."""
    extra_frames: int = 0
    """Latent frames that conditionings append to every clip."""
    pads: bool = False
    """Whether the autoencoder pads its last cells, so that any length, and sides of half a cell, are legal."""
    alone: bool = False
    """Whether each clip needs a pass of its own."""
    cycle: tuple[int, ...] = ()
    """The frames in each latent frame of a chunk, where the VAE works in chunks."""

    @property
    def side_multiples(self) -> tuple[int, int]:
        rows, columns = self.stride.height * self.patch.height, self.stride.width * self.patch.width
        return (rows // 2, columns // 2) if self.pads and self.patch[1:] == (1, 1) else (rows, columns)

    @property
    def min_frames(self) -> int:
        return 1 if self.takes_stills or self.any_length else self.pixel_frames(self.patch.frames)

    def pixel_frames(self, latent_frames: int) -> int:
        return (latent_frames - 1) * self.stride.frames + 1

    def legal_frames(self, frames: int) -> int:
        """The longest legal clip of at most `frames`, or the shortest legal one if there is none."""
        if self.pads:
            return frames
        latent = (min(frames, self.max_frames or frames) - 1) // self.stride.frames + 1
        whole_patches = latent if self.any_length else latent - latent % self.patch.frames
        return self.pixel_frames(whole_patches) if whole_patches else self.min_frames

    def legal_size(self, height: int, width: int) -> tuple[int, int]:
        """The largest legal size within the given one, or the smallest legal one if there is none."""
        rows, columns = self.side_multiples
        return self.fixed_size or (max(height // rows, 1) * rows, max(width // columns, 1) * columns)

    def latent_shape(self, shape: Shape) -> Shape:
        if self.pads:
            return Shape(*(-(-size // side) for size, side in zip(shape, self.stride, strict=True)))
        frames = (shape.frames - 1) // self.stride.frames + 1
        return Shape(frames, shape.height // self.stride.height, shape.width // self.stride.width)

    def token_grid(self, shape: Shape) -> Shape:
        return self.patches(self.latent_shape(shape))

    def patches(self, latent: Sequence[int]) -> Shape:
        return Shape(*(-(-cells // patch) for cells, patch in zip(latent, self.patch, strict=True)))

    def tokens(self, shape: Shape) -> int:
        frames, rows, columns = self.token_grid(shape)
        return (frames + self.extra_frames) * rows * columns
