"""EasyAnimate's text encoders. Their output at padding matters, because the transformer attends to it."""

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


class PairedText(PaddedText):
    """Gives "text" from BERT, and "text_2" from T5."""

    def __init__(
        self, location: Location, tokenizer: Location, config: dict[str, Any], options: TextOptions, second: PaddedText
    ) -> None:
        super().__init__(location, tokenizer, config, options, masked=second.masked)
        self.second = second

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"second": self.second.settings()}

    def files(self) -> list[Path]:
        return [*super().files(), *self.second.files()]

    def read_module(self) -> nn.Module:
        # With T5 as its child, BERT's layers keep the names that they have in the original's LoRA files.
        module = super().read_module()
        module.add_module("t5", self.second.read_module())
        return module

    def placeholder(self, value: str) -> Tensors:
        first = super().placeholder(value)["text"][: self.tokenizer.model_max_length]
        return {"text": first, "text_2": self.second.placeholder(value)["text"]}

    def weight_bytes(self, *, as_read: bool = False) -> int:
        return super().weight_bytes(as_read=as_read) + self.second.weight_bytes(as_read=as_read)

    def tokenize(self, text: str) -> Tensors:
        return super().tokenize(text) | {f"{name}_2": value for name, value in self.second.tokenize(text).items()}

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        own = {"tokens": tokens["tokens_2"], "attended": tokens["attended_2"], "tokens_mask": tokens["tokens_2_mask"]}
        second = self.second.embed(module.get_submodule("t5"), own)
        return super().embed(module, tokens) | {"text_2": second["text"], "text_2_mask": second["text_mask"]}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        second = self.second
        second.save_weights(pipeline / "text_encoder_2")
        copy_files(second.tokenizer_files(), pipeline / "tokenizer_2")
        return super().save(pipeline) | {
            "text_encoder_2": ["transformers", second.class_name],
            "tokenizer_2": ["transformers", type(second.tokenizer).__name__],
        }


MODEL_TYPE = "qwen2_vl"


class QwenText(PaddedText):
    """Qwen2-VL's last hidden state but one, for the caption as a user's turn in a chat."""

    def __init__(self, location: Location, tokenizer: Location, config: dict[str, Any], options: TextOptions) -> None:
        super().__init__(location, tokenizer, config, options, masked=True)
        self.width = (config.get("text_config") or {}).get("hidden_size", self.width)

    @property
    def class_name(self) -> str:
        return "Qwen2VLForConditionalGeneration"

    def read_module(self) -> nn.Module:
        """Only what the wanted state depends on, so that a LoRA gets no layer that cannot learn."""
        whole: Any = super().read_module()
        language = whole.model.language_model
        del language.layers[-1]
        language.norm = nn.Identity()
        language.config.use_cache = False
        return language

    def token_ids(self, text: str) -> list[int]:
        if not self.tokenizer.chat_template:
            raise ReeltrainError(f"{self.tokenizer_location} has no chat template. Name Qwen2-VL's as model.tokenizer.")
        turn = {"role": "user", "content": [{"type": "text", "text": text}]}
        chat = self.tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        return self.tokenizer(chat, max_length=self.token_limit, truncation=True).input_ids
