"""An adapter's effect on one weight, independent of any model or file. Scales such as alpha / rank are folded in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

ReadWeight = Callable[[], Tensor]
"""Reads the weight that an update applies to, in fp32. Only some updates need it."""


class Update(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def delta(self, weight: Tensor) -> Tensor:
        """Returns what is added to the base weight, which is in fp32."""

    def merged(self, weight: Tensor) -> Tensor:
        return weight + self.delta(weight)

    def scaled(self, strength: float, base: ReadWeight) -> "Update":
        """Returns the update whose delta is `strength` times this one's."""
        return Difference(self.delta(base()) * strength)


@dataclass(frozen=True)
class LowRank(Update):
    kind = "lora"
    down: Tensor
    """Shape [rank, inputs], followed by the kernel's axes for a convolution."""
    up: Tensor

    def product(self) -> Tensor:
        return self.up @ self.down.flatten(1)

    def delta(self, weight: Tensor) -> Tensor:
        return self.product().reshape(weight.shape)

    def scaled(self, strength: float, base: ReadWeight) -> "LowRank":
        return LowRank(self.down, self.up * strength)


@dataclass(frozen=True)
class Decomposed(Update):
    """DoRA (Liu et al. 2024): `direction` updates the weight, and each row is then rescaled to `magnitude`."""

    kind = "dora"
    direction: Update
    magnitude: Tensor
    over_base_norm: bool = False
    """Whether `magnitude` is divided by the base row's norm, as in ComfyUI, and not by the updated row's."""
    axis: int = 0
    """The axis of `magnitude`: 0 for rows, or 1 for columns as in older LyCORIS files."""

    def delta(self, weight: Tensor) -> Tensor:
        return self.merged(weight) - weight

    def merged(self, weight: Tensor) -> Tensor:
        along_axis = [-1 if axis == self.axis else 1 for axis in range(weight.ndim)]
        return self.direction.merged(weight) * self.gains(weight).reshape(along_axis)

    def gains(self, weight: Tensor) -> Tensor:
        measured = weight if self.over_base_norm else self.direction.merged(weight)
        return self.magnitude / row_norms(measured.transpose(0, self.axis))

    def scaled(self, strength: float, base: ReadWeight) -> Update:
        """Interpolates the magnitudes too, which scaling the low-rank part alone would leave at full strength."""
        if self.axis or not isinstance(self.direction, LowRank):
            return super().scaled(strength, base)
        weight = base()
        gains = self.gains(weight)
        blended = 1 + strength * (gains - 1)
        direction = replace(self.direction, up=self.direction.up * (strength * gains / blended)[:, None])
        return Decomposed(direction, blended * row_norms(direction.merged(weight)))


@dataclass(frozen=True)
class Kronecker(Update):
    """LoKr (Yeh et al. 2023): the Kronecker product of a small matrix and a larger one, which may be of low rank."""

    kind = "lokr"
    small: Tensor
    large: Tensor | LowRank

    def delta(self, weight: Tensor) -> Tensor:
        large = self.large.product() if isinstance(self.large, LowRank) else self.large.flatten(1)
        return torch.kron(self.small.contiguous(), large.contiguous()).reshape(weight.shape)

    def scaled(self, strength: float, base: ReadWeight) -> "Kronecker":
        return Kronecker(self.small * strength, self.large)


@dataclass(frozen=True)
class Hadamard(Update):
    """LoHa (Hyeon-Woo et al. 2021): the elementwise product of two low-rank matrices."""

    kind = "loha"
    first: LowRank
    second: LowRank

    def delta(self, weight: Tensor) -> Tensor:
        return self.first.delta(weight) * self.second.delta(weight)

    def scaled(self, strength: float, base: ReadWeight) -> "Hadamard":
        return Hadamard(self.first.scaled(strength, base), self.second)


@dataclass(frozen=True)
class Difference(Update):
    kind = "diff"
    values: Tensor

    def delta(self, weight: Tensor) -> Tensor:
        return self.values


@dataclass(frozen=True)
class Replacement(Update):
    """A fully trained weight that is stored beside the adapters."""

    kind = "whole weight"
    values: Tensor

    def delta(self, weight: Tensor) -> Tensor:
        return self.values - weight


class Change(NamedTuple):
    """A lazily read update with its strength, so that a whole file is never in memory."""

    read: Callable[[], Update]
    strength: float


Changes = dict[str, list[Change]]
"""The changes to each weight, by its name."""


def joined(parts: Iterable[Changes]) -> Changes:
    changes: Changes = {}
    for part in parts:
        for name, more in part.items():
            changes.setdefault(name, []).extend(more)
    return changes


def changed(base: Callable[[], Tensor], changes: Sequence[Change]) -> Tensor:
    """Returns the weight with all changes. Each applies to the base weight, so order never matters, even for DoRA."""
    weight = base().float()
    return weight + sum(change.read().delta(weight) * change.strength for change in changes)


def combined(base: ReadWeight, changes: Sequence[Change]) -> Update:
    """Combines changes into one exactly equal update. Plain LoRAs stay a LoRA, with the sum of their ranks."""
    updates = [read() if strength == 1 else read().scaled(strength, base) for read, strength in changes]
    if len(updates) == 1 and not isinstance(updates[0], Replacement):
        return updates[0]
    plain = [update for update in updates if isinstance(update, LowRank)]
    if len(plain) == len(updates):
        return LowRank(torch.cat([part.down for part in plain]), torch.cat([part.up for part in plain], dim=1))
    weight = base()
    return Difference(torch.stack([update.delta(weight) for update in updates]).sum(0))


def row_norms(weight: Tensor) -> Tensor:
    """Returns the rows' norms, clamped above zero since zero-initialised layers are divided by them."""
    return torch.linalg.vector_norm(weight.flatten(1), dim=1).clamp(min=1e-12)
