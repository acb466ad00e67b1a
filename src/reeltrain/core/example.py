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
    """Which parts of an example's clip a user has supplied."""

    first: bool = False
    last: bool = False
    mask: Pixels | None = None
    """Positive where the clip is to be generated."""


@dataclass(frozen=True)
class Example:
    shape: Shape
    """With several shots, that of one clip with as many latent frames as they have together."""
    captions: tuple[str, ...] = ()
    """Alternatives, of which training draws one. Sampling gives exactly one."""
    label: str | None = None
    clip: Pixels | None = None
    variant: int | None = None
    """Numbers the random changes to pixels, such as masks, so that each can be cached. None when sampling."""
    known: Known | None = None
    """None for an item of a dataset, of which each conditioning takes what it needs."""
    references: tuple[tuple[Pixels, ...], ...] = ()
    """The views of each identity, each one frame of the clip's size."""
    shots: tuple[Example, ...] = ()
    """Two or more, in place of `clip` and `captions`."""
    stills: tuple[Example, ...] = ()
    paired: Mapping[str, Pixels] = field(default_factory=dict, hash=False)
    """The clip's "mask" and "control" video, where it has them, cut with its window, crop and flip."""
    fps: float | None = None
    """The rate of the clip as it is cut. None for a still, and where the file does not say."""
    trigger: str = ""
    """The trigger word that its captions hold."""
    is_prior: bool = False
    """Whether it is there to hold a LoRA to the base model, and not to be learned."""
    without: frozenset[str] = frozenset()
    """The conditionings that this branch of guidance leaves out, though it has what they read."""
    sound: Soundtrack | None = None
    """Only for a model with sound, whose `fps` is then the rate at which the clip plays."""

    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The manifest's cells other than the path and the caption, by column name. A CSV's are text."""

    @property
    def parts(self) -> tuple[Example, ...]:
        """What the VAE encodes and decodes separately."""
        return self.shots or (self,)
