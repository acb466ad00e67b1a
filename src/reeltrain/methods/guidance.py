"""Training a guidance-distilled model without undoing its distillation."""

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
from reeltrain.methods.config import GuidanceConfig

_EMPTY = "uncaptioned "


class Guidance(Loss):
    """Such a model gives u + scale (v - u), where u is its output for an empty caption. So v is what is scored."""

    Config = GuidanceConfig

    def __init__(self, config: GuidanceConfig, family: Family, text: Conditioning) -> None:
        super().__init__(config, family)
        self._uncaptioned = _Uncaptioned(text)

    def conditionings(self) -> Sequence[Conditioning]:
        return [self._uncaptioned]

    def revise(self, step: Pass) -> Sequence[Tensor]:
        inputs = {name.removeprefix(_EMPTY): t for name, t in step.batch.targets.items() if name.startswith(_EMPTY)}
        with torch.no_grad():
            bare = step.predict_streams(step.batch.with_inputs(**inputs))
        return [u + (own.prediction - u) / self.config.scale for own, u in zip(step.streams, bare, strict=True)]


class _Uncaptioned(Conditioning):
    """It has the captions' name, and so their draws: whatever else goes through the text encoder stays the same."""

    def __init__(self, text: Conditioning) -> None:
        self.name, self._text = text.name, text

    def encode(self, example: Example) -> Mapping[str, EncodeRequest]:
        return self._text.encode(_without_captions(example))

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        inputs = self._text.apply(Batch(batch.latents), _without_captions(example), encoded, rng).inputs
        return batch.with_targets(**{_EMPTY + name: value for name, value in inputs.items()})


def _without_captions(example: Example) -> Example:
    return replace(example, captions=("",), shots=tuple(map(_without_captions, example.shots)))
