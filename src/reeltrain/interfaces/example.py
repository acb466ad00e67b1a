"""One thing to train on or to generate, before any encoding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from reeltrain.interfaces.geometry import Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Pixels:
    """A clip that is decoded on demand, as [3, T, H, W] in [-1, 1]. `key` covers its content and preprocessing."""

    key: str
    load: Callable[[], Tensor]


@dataclass(frozen=True)
class Example:
    shape: Shape
    captions: tuple[str, ...] = ()
    """Alternatives, of which training draws one. Sampling gives exactly one."""
    label: str | None = None
    clip: Pixels | None = None
