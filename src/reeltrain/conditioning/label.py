from collections.abc import Mapping

import numpy as np
import torch

from reeltrain.conditioning.config import LabelConfig
from reeltrain.errors import ReeltrainError, suggest
from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.conditioning import Conditioning
from reeltrain.interfaces.encoder import Tensors
from reeltrain.interfaces.example import Example


class Label(Conditioning):
    """Gives the network "label" [B]: a row of its table, of which the one after the last class means none."""

    name = "label"

    def __init__(self, config: LabelConfig, table_size: int) -> None:
        if len(config.classes) > table_size:
            raise ReeltrainError(
                f"There are {len(config.classes)} classes, but the model has room for {table_size}. "
                f"Set model.config.num_classes={len(config.classes)}, with model.partial=true on a pretrained model."
            )
        self._dropout = config.dropout
        self._rows = {name: row for row, name in enumerate(config.classes)}
        self._no_label = table_size

    def row(self, label: str | None) -> int:
        """A model that comes with no class names takes numbers."""
        if label is None:
            return self._no_label
        if label in self._rows:
            return self._rows[label]
        if label.isdecimal() and int(label) < (len(self._rows) or self._no_label):
            return int(label)
        known = ", ".join(list(self._rows)[:20]) or f"0 to {self._no_label - 1}"
        raise ReeltrainError(f"The model has no class {label!r}.{suggest(label, self._rows)} Its classes: {known}.")

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        dropped = rng is not None and rng.random() < self._dropout
        return batch.with_inputs(label=torch.tensor([self.row(None if dropped else example.label)]))
