"""Text encoders whose padding the transformer attends to, and two text encoders that act as one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.encoder import Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.text import PretrainedText, TextOptions
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.writing import copy_files


class PaddedText(PretrainedText):
    """The last hidden state of text that has no special tokens and is right-padded to the token limit."""

    special_tokens = False

    def padding_settings(self) -> dict[str, Any]:
        return {"padded": True, "masked": not self.options.sees_padding}

    def tokenize(self, text: str) -> Tensors:
        if self.tokenizer.pad_token_id is None:
            raise ReeltrainError(f"{self.tokenizer_location} has no padding token. Name the model's own tokenizer.")
        ids, limit = self.caption_ids(text), self.token_limit
        tokens = torch.tensor(ids + [self.tokenizer.pad_token_id] * (limit - len(ids)))
        # An empty caption is not masked: attention kernels disagree on rows with no visible key.
        attended = limit if self.options.sees_padding or not ids else len(ids)
        return {"tokens": tokens, "attended": torch.arange(limit) < attended}

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        hidden = module(input_ids=tokens["tokens"], attention_mask=tokens["attended"].long()).last_hidden_state
        return {"text": hidden, "text_mask": tokens["tokens_mask"]}


class FixedText(PaddedText):
    """Padded text with special tokens, at exactly `length` tokens whatever the tokenizer's own limit."""

    special_tokens = True

    def padding_settings(self) -> dict[str, Any]:
        return super().padding_settings() | {"special_tokens": True}

    @property
    def token_limit(self) -> int:
        return self.length


class PairedText(PretrainedText):
    """A mixin that adds a second encoder, whose output is "text_2": `class Pair(PairedText, FirstEncoder)`."""

    def __init__(
        self,
        location: Location,
        tokenizer: Location,
        config: dict[str, Any],
        options: TextOptions,
        second: PretrainedText,
    ) -> None:
        super().__init__(location, tokenizer, config, options)
        self.second = second

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"second": self.second.settings()}

    def files(self) -> list[Path]:
        return [*super().files(), *self.second.files()]

    def read_module(self) -> nn.Module:
        # With the second encoder as a child, the first one's layers keep their usual names. LoRA files store "t5".
        module = super().read_module()
        module.add_module("t5", self.second.read_module())
        return module

    def placeholder(self, value: str) -> Tensors:
        first = super().placeholder(value)["text"][: self.tokenizer.model_max_length]
        return {"text": first, "text_2": self.second.placeholder(value)["text"]}

    def weight_bytes(self, *, as_read: bool = False) -> int:
        return super().weight_bytes(as_read=as_read) + self.second.weight_bytes(as_read=as_read)

    def tokenize(self, text: str) -> Tensors:
        return super().tokenize(text) | self.tokenize_second(text)

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        return super().embed(module, tokens) | self.embed_second(module.get_submodule("t5"), tokens)

    def tokenize_second(self, text: str) -> Tensors:
        return {f"{name}_2": ids for name, ids in self.second.tokenize(text).items()}

    def embed_second(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        embedded = self.second.embed(module, {name.replace("_2", ""): tokens[name] for name in tokens if "_2" in name})
        return {"text_2": embedded["text"], "text_2_mask": embedded["text_mask"]}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        second = self.second
        second.save_weights(pipeline / "text_encoder_2")
        copy_files(second.tokenizer_files(), pipeline / "tokenizer_2")
        return super().save(pipeline) | {
            "text_encoder_2": ["transformers", second.class_name],
            "tokenizer_2": ["transformers", type(second.tokenizer).__name__],
        }
