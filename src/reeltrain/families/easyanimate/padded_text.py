"""Text encoders whose output at padding matters, because the transformer attends to it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.encoders.text import PretrainedText, TextOptions
from reeltrain.errors import ReeltrainError
from reeltrain.interfaces.encoder import Tensors
from reeltrain.weights.location import Location


class PaddedText(PretrainedText):
    """The last hidden state of text that has no special tokens and is padded on the right to a fixed length."""

    def __init__(
        self, location: Location, tokenizer: Location, config: dict[str, Any], options: TextOptions, *, masked: bool
    ) -> None:
        """`masked` says whether the encoder's own attention skips the padding."""
        super().__init__(location, tokenizer, config, options)
        self.masked = masked

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"padded": True, "masked": self.masked}

    def token_ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, max_length=self.token_limit, truncation=True).input_ids

    def tokenize(self, text: str) -> Tensors:
        if self.tokenizer.pad_token_id is None:
            raise ReeltrainError(f"{self.tokenizer_location} has no padding token. Name the model's own tokenizer.")
        ids, limit = self.caption_ids(text), self.token_limit
        tokens = torch.tensor(ids + [self.tokenizer.pad_token_id] * (limit - len(ids)))
        # Masking all of an empty caption would leave the result to the attention kernel.
        return {"tokens": tokens, "attended": torch.arange(limit) < (len(ids) if self.masked and ids else limit)}

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        hidden = module(input_ids=tokens["tokens"], attention_mask=tokens["attended"].long()).last_hidden_state
        return {"text": hidden, "text_mask": tokens["tokens_mask"]}
