"""The tensors of one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from reeltrain.core.rng import Slot

_CLIP_AXES = (1, 2, 3, 4)
_LEAST_WEIGHT = 1e-6

Prediction = Tensor | tuple[Tensor, Tensor]
"""A network's output. That of a model with sound is a pair: the picture's, and the sound's."""


def streams(prediction: Prediction) -> tuple[Tensor, ...]:
    return prediction if isinstance(prediction, tuple) else (prediction,)


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    """The clean clips, [B, C, T, H, W]. When sampling, only the `given` positions are set."""
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """The network's conditioning inputs by name, batch first. A missing input means zeros."""
    real: Tensor | None = None
    """False at padding, [B, 1, T, H, W]. None when nothing is padded."""
    given: Tensor | None = None
    """True where the network sees the clean latent, which the loss skips, [B, 1, T, H, W]. None if nowhere."""
    ids: tuple[int, ...] = ()
    """The samples' slots in their update."""
    stills: int = 0
    """How many of the last latent frames are stills, appended for joint image and video training."""
    sequence_group: ProcessGroup | None = None
    """The ranks that split these clips' tokens between them."""
    weight: Tensor | None = None
    """The loss weight of each position, [B, 1, T, H, W]. None means uniform."""
    targets: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors for the losses by name, batch first. The network never reads them."""
    audio: "Batch | None" = None
    """The audio stream, if any. Its inputs are "heard" [B], and during a pass "noisy" and "time"."""
    has_padded_text: bool = False
    """Whether captions may be padded beyond the longest of them, so that even a lone one needs its mask."""
    slots: tuple[Slot, ...] = ()
    """The keys of the samples' random draws. Empty when sampling."""
    rejected: "Batch | None" = None
    """The worse clip of each pair, in preference tuning."""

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

    def with_targets(self, **targets: Tensor) -> Self:
        return replace(self, targets={**self.targets, **targets})

    def with_noisy_audio(self, noisy: Tensor, time: Tensor) -> Self:
        return replace(self, audio=self.audio and self.audio.with_inputs(noisy=noisy, time=time))

    def mean(self, values: Tensor) -> Tensor:
        """Returns each sample's weighted mean of [B, C, T, H, W] over its scored positions, or 0 if it has none."""
        scored = self.scored
        if self.weight is not None:
            weight = self.weight if scored is None else self.weight * scored
            total = torch.where(weight > 0, values * weight, 0).sum(_CLIP_AXES)
            return total / (weight.sum(_CLIP_AXES).clamp(min=_LEAST_WEIGHT) * values.shape[1])
        if scored is None:
            return values.mean(_CLIP_AXES)
        return torch.where(scored, values, 0).sum(_CLIP_AXES) / (scored.sum(_CLIP_AXES).clamp(min=1) * values.shape[1])

    def restore_given(self, noisy: Tensor) -> Tensor:
        return noisy if self.given is None else torch.where(self.given, self.latents, noisy)

    def map(self, convert: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            latents=convert(self.latents),
            inputs={name: convert(value) for name, value in self.inputs.items()},
            real=None if self.real is None else convert(self.real),
            given=None if self.given is None else convert(self.given),
            weight=None if self.weight is None else convert(self.weight),
            targets={name: convert(value) for name, value in self.targets.items()},
            audio=self.audio and self.audio.map(convert),
            rejected=self.rejected and self.rejected.map(convert),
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
    def joined_map(maps: list[Tensor | None], default: bool, dtype: torch.dtype = torch.bool) -> Tensor:
        return concatenate_padded(
            [
                torch.full_like(batch.latents[:, :1], default, dtype=dtype) if own is None else own
                for batch, own in zip(batches, maps, strict=True)
            ]
        )

    def joined_by_name(mappings: list[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        joined = {}
        for name, some in {name: value for mapping in mappings for name, value in mapping.items()}.items():
            blanks = [some.new_zeros(len(batch.latents), *[0] * (some.ndim - 1)) for batch in batches]
            joined[name] = concatenate_padded(
                [own.get(name, blank) for own, blank in zip(mappings, blanks, strict=True)]
            )
        return joined

    real, given, weight = ([getattr(batch, name) for batch in batches] for name in ("real", "given", "weight"))
    padded = len({batch.latents.shape[1:] for batch in batches}) > 1 or any(mask is not None for mask in real)
    return Batch(
        latents=concatenate_padded([batch.latents for batch in batches]),
        inputs=joined_by_name([batch.inputs for batch in batches]),
        real=joined_map(real, True) if padded else None,
        given=joined_map(given, False) if any(mask is not None for mask in given) else None,
        ids=tuple(slot for batch in batches for slot in batch.ids),
        stills=batches[0].stills,
        weight=joined_map(weight, True, torch.float32) if any(own is not None for own in weight) else None,
        targets=joined_by_name([batch.targets for batch in batches]),
        audio=batches[0].audio and collate([batch.audio for batch in batches if batch.audio]),
        slots=tuple(slot for batch in batches for slot in batch.slots),
        rejected=batches[0].rejected and collate([batch.rejected for batch in batches if batch.rejected]),
    )
