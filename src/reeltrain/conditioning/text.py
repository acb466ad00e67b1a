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

    When the encoder is being trained, these are its tokens, and the denoiser runs it. The captions of several shots
    follow each other, and "text_shot" [B, L] says whose each token is.
    """

    name = "text"

    def __init__(self, config: TextConfig, encoder: TextEncoder, *, encoder_is_trained: bool) -> None:
        self._dropout = config.dropout
        self._encoder = encoder
        self._encoder_is_trained = encoder_is_trained

    def encode(self, example: Example) -> dict[str, Encoding]:
        if self._encoder_is_trained:
            return {}
        captions = [caption for part in example.parts for caption in part.captions or ("",)]
        captions += [""] if self._dropout else []
        return {caption: Encoding(self._encoder, caption, partial(str, caption)) for caption in captions}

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
