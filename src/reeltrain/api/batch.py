"""The tensors of one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    """The clean clips, [B, C, T, H, W]. When sampling, only the given positions mean anything."""
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """What the conditionings tell the network, by name, with the batch first. One that is left out means zeros."""
    real: Tensor | None = None
    """False at padding, [B, 1, T, H, W]. None when nothing is padded."""
    given: Tensor | None = None
    """True where the network sees the clean latent, which is then not scored, [B, 1, T, H, W]. None for nowhere."""
    ids: tuple[int, ...] = ()
    """Each sample's slot in its update."""
    stills: int = 0
    """How many of the last latent frames are stills that ride along with the clip, and are no part of it."""
    sequence_group: ProcessGroup | None = None
    """The ranks that split these clips' tokens between them."""

    @property
    def scored(self) -> Tensor | None:
        """The positions that count in the loss; None for all."""
        if self.given is None:
            return self.real
        return ~self.given if self.real is None else self.real & ~self.given

    @property
    def continuous(self) -> Tensor:
        """True between neighbouring latent frames of one shot, [B, 1, T - 1, 1, 1]."""
        count, _, frames = self.latents.shape[:3]
        shots = torch.zeros(count, frames, dtype=torch.long, device=self.latents.device)
        if (own := self.inputs.get("frame_shot")) is not None:
            shots[:, : own.shape[1]] = own
        shots[:, frames - self.stills :] = -1 - torch.arange(self.stills, device=shots.device)
        return (shots.diff() == 0)[:, None, :, None, None]

    def with_inputs(self, **inputs: Tensor) -> Self:
        return replace(self, inputs={**self.inputs, **inputs})

    def restore_given(self, noisy: Tensor) -> Tensor:
        return noisy if self.given is None else torch.where(self.given, self.latents, noisy)

    def map(self, convert: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            latents=convert(self.latents),
            inputs={name: convert(value) for name, value in self.inputs.items()},
            real=None if self.real is None else convert(self.real),
            given=None if self.given is None else convert(self.given),
        )


def concatenate_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first axis, padding the end of every other axis with zeros."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
    largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_zeros(sum(len(tensor) for tensor in tensors), *largest)
    for rows, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        rows[tuple(slice(size) for size in tensor.shape)] = tensor
    return joined


def collate(batches: Sequence[Batch]) -> Batch:
    def joined_mask(masks: list[Tensor | None], default: bool) -> Tensor:
        return concatenate_padded(
            [
                torch.full_like(batch.latents[:, :1], default, dtype=torch.bool) if mask is None else mask
                for batch, mask in zip(batches, masks, strict=True)
            ]
        )

    def joined_input(name: str) -> Tensor:
        some = next(batch.inputs[name] for batch in batches if name in batch.inputs)
        blanks = [some.new_zeros(len(batch.latents), *[0] * (some.ndim - 1)) for batch in batches]
        return concatenate_padded([batch.inputs.get(name, blank) for batch, blank in zip(batches, blanks, strict=True)])

    real, given = [batch.real for batch in batches], [batch.given for batch in batches]
    padded = len({batch.latents.shape[1:] for batch in batches}) > 1 or any(mask is not None for mask in real)
    return Batch(
        latents=concatenate_padded([batch.latents for batch in batches]),
        inputs={name: joined_input(name) for name in dict.fromkeys(name for batch in batches for name in batch.inputs)},
        real=joined_mask(real, True) if padded else None,
        given=joined_mask(given, False) if any(mask is not None for mask in given) else None,
        ids=tuple(slot for batch in batches for slot in batch.ids),
        stills=batches[0].stills,
    )
