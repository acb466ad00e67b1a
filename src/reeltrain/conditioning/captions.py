"""Text and class labels."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from reeltrain.conditioning.config import LabelConfig, TextConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import EncodeRequest, StillCaption, Tensors, TextEncoder
from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.core.example import Example


class Text(Conditioning):
    """Gives the network each of the text encoder's sequences as `<name>` [B, L, ...] and `<name>_mask` [B, L].

    When the encoder is being trained, these are its tokens, and the denoiser runs it. The captions of several shots
    follow each other, and "text_shot" [B, L] says whose each token is.
    """

    name = "text"
    request_inputs: Collection[str] = ("prompt",)

    def __init__(self, config: TextConfig, encoder: TextEncoder, *, encoder_is_trained: bool) -> None:
        self._dropout, self._still_template = config.dropout, config.still_template
        self._encoder = encoder
        self._encoder_is_trained = encoder_is_trained

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        if self._encoder_is_trained:
            return {}
        captions = [caption for part in example.parts for caption in part.captions or ("",)]
        captions += [""] if self._dropout else []
        if self._still_template and example.shape.frames == 1:
            return {c: EncodeRequest(self._encoder, f"\0still {c}", partial(StillCaption, c)) for c in captions}
        return {caption: EncodeRequest(self._encoder, caption, partial(str, caption)) for caption in captions}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        dropped = rng is not None and rng.random() < self._dropout
        captions = ["" if dropped else pick_caption(part, rng) for part in example.parts]
        parts = [self._encoder.tokenize(text) if self._encoder_is_trained else encoded[text] for text in captions]
        inputs = {name: torch.cat([part[name] for part in parts])[None] for name in parts[0]}
        inputs |= {f"{name}_mask": torch.ones(value.shape[:2], dtype=torch.bool) for name, value in inputs.items()}
        if example.shots:
            inputs["text_shot"] = torch.repeat_interleave(torch.tensor([len(part["text"]) for part in parts]))[None]
        return batch.with_inputs(**inputs)


def pick_caption(example: Example, rng: np.random.Generator | None) -> str:
    captions = example.captions or ("",)
    return captions[0 if rng is None else rng.integers(len(captions))]


class Label(Conditioning):
    """Gives the network "label" [B]: a row of its label table. The row after the last class means no class."""

    name = "label"
    request_inputs = ("label",)

    def __init__(self, config: LabelConfig, table_size: int) -> None:
        if len(config.classes) > table_size:
            raise ReeltrainError(
                f"There are {len(config.classes)} classes, but the model has room for {table_size}. "
                f"Set model.config.num_classes={len(config.classes)}, with model.partial=true on a pretrained model."
            )
        self._dropout = config.dropout
        self._rows = {name: row for row, name in enumerate(config.classes)}
        self._no_label = table_size

    def check_request(self, given: Mapping[str, Any]) -> None:
        self.row(given.get("label"))

    def row(self, label: str | None) -> int:
        """Returns the label's row. A model with no class names takes numbers."""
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
