from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from reeltrain.conditioning.config import TextConfig
from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.conditioning import Conditioning
from reeltrain.interfaces.encoder import Encoding, Tensors, TextEncoder
from reeltrain.interfaces.example import Example


class Text(Conditioning):
    """Gives the network each of the encoder's sequences as `<name>` [B, L, ...] and `<name>_mask` [B, L].

    When the encoder is being trained, these are its tokens, and the denoiser runs it.
    """

    name = "text"

    def __init__(self, config: TextConfig, encoder: TextEncoder, *, encoder_is_trained: bool) -> None:
        self._dropout = config.dropout
        self._encoder = encoder
        self._encoder_is_trained = encoder_is_trained

    def encode(self, example: Example) -> dict[str, Encoding]:
        if self._encoder_is_trained:
            return {}
        captions = (*example.captions, "") if self._dropout or not example.captions else example.captions
        return {caption: Encoding(self._encoder, caption, partial(str, caption)) for caption in captions}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        captions = example.captions or ("",)
        caption = captions[0]
        if rng is not None:
            caption = "" if rng.random() < self._dropout else captions[rng.integers(len(captions))]
        sequences = self._encoder.tokenize(caption) if self._encoder_is_trained else encoded[caption]
        inputs = {name: sequence[None] for name, sequence in sequences.items()}
        masks = {f"{name}_mask": torch.ones(1, len(sequence), dtype=torch.bool) for name, sequence in sequences.items()}
        return batch.with_inputs(**inputs, **masks)
