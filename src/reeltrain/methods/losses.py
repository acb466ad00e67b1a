"""The built-in terms of the loss: keeping a guidance distillation, and prior preservation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import EncodeRequest, Tensors
from reeltrain.core.example import Example
from reeltrain.core.loss import Loss, Pass
from reeltrain.families.family import Family
from reeltrain.methods.config import GuidanceConfig, PreservationConfig

_EMPTY, NEGATIVE = "uncaptioned ", "negative "


class Guidance(Loss):
    """Undoes distilled guidance. The output is u + scale (v - u), with u the empty caption's, and v is scored."""

    Config = GuidanceConfig

    def __init__(self, config: GuidanceConfig, family: Family, text: Conditioning) -> None:
        super().__init__(config, family)
        self._uncaptioned = OtherCaption(text, "", _EMPTY)

    def conditionings(self) -> Sequence[Conditioning]:
        return [self._uncaptioned]

    def revise(self, step: Pass) -> Sequence[Tensor]:
        with torch.no_grad():
            bare = step.predict_streams(with_other_caption(step.batch, _EMPTY))
        return [u + (own.prediction - u) / self.config.scale for own, u in zip(step.streams, bare, strict=True)]


class OtherCaption(Conditioning):
    """Puts another caption, or no label, in the targets. It shares the text's name, and so its random draws."""

    def __init__(self, text: Conditioning, caption: str, prefix: str) -> None:
        self.name, self._text, self._caption, self._prefix = text.name, text, caption, prefix

    def encode(self, example: Example) -> Mapping[str, EncodeRequest]:
        return self._text.encode(self._recaptioned(example))

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        inputs = self._text.apply(Batch(batch.latents), self._recaptioned(example), encoded, rng).inputs
        return batch.with_targets(**{self._prefix + name: value for name, value in inputs.items()})

    def _recaptioned(self, example: Example) -> Example:
        shots = tuple(map(self._recaptioned, example.shots))
        return replace(example, captions=(self._caption,), label=None, shots=shots)


def with_other_caption(batch: Batch, prefix: str) -> Batch:
    """Returns the batch with the inputs that are among its targets under this prefix."""
    targets = batch.targets.items()
    return batch.with_inputs(**{name.removeprefix(prefix): own for name, own in targets if name.startswith(prefix)})


_CLASS = "class "
_PRESERVED = "held to base"


class Preservation(Loss):
    """The squared difference from the base model, over the whole frame whatever the mask."""

    Config = PreservationConfig

    def __init__(self, config: PreservationConfig, family: Family, text: Conditioning | None) -> None:
        """`text` never drops a caption."""
        super().__init__(config, family)
        self._targets = _Targets(config.class_word or "", text if config.class_word else None)

    def conditionings(self) -> Sequence[Conditioning]:
        return [self._targets]

    def forward(self, step: Pass) -> Tensor:
        targets, batch = step.batch.targets, with_other_caption(step.batch, _CLASS)
        captions = any(name.startswith(_CLASS) for name in targets)
        bases = step.predict_streams(batch, adapters=False)
        adapted = step.predict_streams(batch) if captions else [own.prediction for own in step.streams]
        errors = (
            replace(own.batch, weight=None).mean((now - base).square())
            for own, now, base in zip(step.streams, adapted, bases, strict=True)
        )
        return self.config.weight * targets[_PRESERVED] * sum(errors)


class _Targets(Conditioning):
    """Marks the preserved samples, swaps in the class word, and zeroes the diffusion loss of prior samples."""

    name = "preservation"

    def __init__(self, class_word: str, text: Conditioning | None) -> None:
        self._class_word = class_word
        self._text = text

    def encode(self, example: Example) -> Mapping[str, EncodeRequest]:
        return self._text.encode(self._with_class_word(example)) if self._text else {}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        is_preserved = example.is_prior or bool(self._text and example.trigger)
        targets = {_PRESERVED: torch.tensor([float(is_preserved)])}
        if self._text:
            inputs = self._text.apply(Batch(batch.latents), self._with_class_word(example), encoded, rng).inputs
            targets |= {_CLASS + name: value for name, value in inputs.items()}
        batch = batch.with_targets(**targets)
        return _unscored(batch) if example.is_prior else batch

    def _with_class_word(self, example: Example) -> Example:
        if not example.trigger:
            return example
        trigger = re.compile(rf"(?<!\w){re.escape(example.trigger)}(?!\w)")

        def swapped(part: Example) -> Example:
            return replace(
                part, captions=tuple(trigger.sub(lambda _: self._class_word, text) for text in part.captions)
            )

        return replace(swapped(example), shots=tuple(map(swapped, example.shots)))


def _unscored(batch: Batch) -> Batch:
    return replace(batch, weight=torch.zeros_like(batch.latents[:, :1]), audio=batch.audio and _unscored(batch.audio))
