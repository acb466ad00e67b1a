"""One thing to train on or to generate, before any encoding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from reeltrain.core.geometry import Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Pixels:
    """A clip that is decoded on demand, as [3, T, H, W] in [-1, 1]. `key` covers its content and preprocessing."""

    key: str
    load: Callable[[], Tensor]


@dataclass(frozen=True)
class Soundtrack:
    """The sound of exactly a clip's frames, decoded on demand at a sample rate, as stereo [2, samples]."""

    key: str
    load: Callable[[int], Tensor]


class Known(NamedTuple):
    """The parts of a clip that a user has supplied."""

    first: bool = False
    last: bool = False
    mask: Pixels | None = None
    """Positive where the clip is to be generated."""


@dataclass(frozen=True)
class Example:
    shape: Shape
    """The clip's shape. For several shots, the shape of one clip with their total of latent frames."""
    captions: tuple[str, ...] = ()
    """Alternative captions, of which training draws one. Sampling gives exactly one."""
    label: str | None = None
    clip: Pixels | None = None
    variant: int | None = None
    """The index of the random augmentation, such as a mask, so that each can be cached. None when sampling."""
    known: Known | None = None
    """The parts that a sampling request supplies. None for a dataset item."""
    references: tuple[tuple[Pixels, ...], ...] = ()
    """The views of each identity, each one frame of the clip's size."""
    shots: tuple[Example, ...] = ()
    """Two or more shots, in place of `clip` and `captions`."""
    stills: tuple[Example, ...] = ()
    paired: Mapping[str, Pixels] = field(default_factory=dict, hash=False)
    """The clip's "mask" and "control" video, where it has them, cut with its window, crop and flip."""
    fps: float | None = None
    """The frame rate after resampling. None for a still, or if unknown."""
    trigger: str = ""
    """The trigger word in the captions."""
    is_prior: bool = False
    """Whether this is a regularization sample for prior preservation, with no diffusion loss."""
    without: frozenset[str] = frozenset()
    """The conditionings that this guidance pass leaves out."""
    sound: Soundtrack | None = None
    """The soundtrack, for a model with sound. `fps` is then the playback rate."""
    rejected: Example | None = None
    """The worse clip of a pair, cut like this one."""

    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The manifest's cells other than the path and the caption, by column name. A CSV's are text."""

    @property
    def parts(self) -> tuple[Example, ...]:
        """The shots, or the example itself: the units that the VAE encodes and decodes."""
        return self.shots or (self,)
