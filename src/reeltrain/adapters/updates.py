"""What an adapter does to one weight, apart from any model or file. Scales such as alpha / rank are folded in."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


class Update(ABC):
    kind: ClassVar[str]
    """Its `lora.kind`."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of the weight that it fits."""

    @abstractmethod
    def merged(self, weight: Tensor) -> Tensor:
        """The adapted weight, from the base one in fp32."""


@dataclass(frozen=True)
class LowRank(Update):
    kind = "lora"
    down: Tensor
    up: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.up), self.down.shape[1]

    def merged(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


@dataclass(frozen=True)
class Decomposed(Update):
    """DoRA (Liu et al. 2024): a low-rank update turns each row, and `magnitude` [outputs] is the row's new length."""

    kind = "dora"
    direction: LowRank
    magnitude: Tensor
    over_base_norm: bool = False
    """Whether `magnitude` is meant as ComfyUI reads it: divided by the base row's norm, not the turned one's."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.direction.shape

    def merged(self, weight: Tensor) -> Tensor:
        return self.direction.merged(weight) * self.gains(weight)[:, None]

    def gains(self, weight: Tensor) -> Tensor:
        return self.magnitude / row_norms(weight if self.over_base_norm else self.direction.merged(weight))

    def weakened(self, weight: Tensor, strength: float) -> "Decomposed":
        """The DoRA that moves `weight` only this share of the way. Scaling its low-rank part would not."""
        gains = self.gains(weight)
        blended = 1 + strength * (gains - 1)
        direction = LowRank(self.direction.down, self.direction.up * (strength * gains / blended)[:, None])
        return Decomposed(direction, blended * row_norms(direction.merged(weight)))


@dataclass(frozen=True)
class Kronecker(Update):
    """LoKr (Yeh et al. 2023): the Kronecker product of a small matrix and a larger one, which may be of low rank."""

    kind = "lokr"
    small: Tensor
    large: Tensor | LowRank

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(one * other for one, other in zip(self.small.shape, self.large.shape, strict=True))

    def merged(self, weight: Tensor) -> Tensor:
        large = self.large.up @ self.large.down if isinstance(self.large, LowRank) else self.large
        return weight + torch.kron(self.small.contiguous(), large.contiguous())


def row_norms(weight: Tensor) -> Tensor:
    """Never zero, since layers that start at zero are divided by them."""
    return torch.linalg.vector_norm(weight, dim=1).clamp(min=1e-12)
