"""The two text encoders of V5, as one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from reeltrain.encoders.text import TextOptions
from reeltrain.families.easyanimate.padded_text import PaddedText
from reeltrain.interfaces.encoder import Tensors
from reeltrain.weights.location import Location
from reeltrain.weights.writing import copy_files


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

    def weight_bytes(self) -> int:
        return super().weight_bytes() + self.second.weight_bytes()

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
