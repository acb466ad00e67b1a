"""Text encoders from transformers: encoder models such as T5 and BERT, and chat language models."""

import html
import logging
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.encoder import Tensors, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.pretrained import library_class, loading, read_pretrained, save_component, significant
from reeltrain.model.quantised import frozen_linear_layers, quantise_loaded
from reeltrain.model.weights.location import Location, downloads_are_off
from reeltrain.model.weights.writing import copy_files

logger = logging.getLogger(__name__)

MODEL_CLASSES = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "bert": "BertModel",
    "distilbert": "DistilBertModel",
    "roberta": "RobertaModel",
    "xlm-roberta": "XLMRobertaModel",
}
DECODER_CLASSES = {
    "qwen2_5_vl_text": "Qwen2_5_VLTextModel",
    "qwen3_vl_text": "Qwen3VLTextModel",
    "gemma3_text": "Gemma3TextModel",
}
"""The classes for a multimodal model's language model, when it is stored alone."""
_TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*.model", "*.jinja")
_VOCABULARY_FILES = ("vocab.*", "merges.txt")
_LARGE_BYTES = 2 << 30


def as_typed(text: str) -> str:
    return text


def repair_text(text: str) -> str:
    """Undoes mojibake and HTML escapes and collapses white space, as Wan does with every prompt."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


def text_width(config: dict[str, Any]) -> int:
    sizes = config | (config.get("text_config") or {})  # a multimodal model nests its language model's config
    return sizes.get("d_model") or sizes.get("hidden_size") or sizes.get("dim", 0)


@dataclass(frozen=True)
class TextOptions:
    length: int
    dtype: torch.dtype | None = None
    """The default is bf16 for a large encoder and fp32 for a small one, on any device, so caches can be shared."""
    prepare: Callable[[str], str] = as_typed
    int8: bool = False
    sees_padding: bool = False
    """Whether the encoder runs on text that is padded to `length`, with no mask."""


class PretrainedText(TextEncoder):
    """A T5's or BERT's last hidden state, stored unpadded. That is exact if its attention masks the padding."""

    module: Any
    can_be_trained = True
    special_tokens = True
    """Whether the tokenizer adds its start and end tokens."""
    unused_weights = r"^pooler\."
    """Matches the weights that are never used, and that a file may lack."""

    def __init__(self, location: Location, tokenizer: Location, config: dict[str, Any], options: TextOptions) -> None:
        self.location = location
        self.tokenizer_location = tokenizer
        self.config = config
        self.options = options
        self.width = text_width(config)
        self.length = options.length
        self._warned_of_length = False
        if not self.tokenizer_files():
            raise ReeltrainError(f"{tokenizer} holds no tokenizer. Name one with model.tokenizer.")

    @property
    def class_name(self) -> str:
        return MODEL_CLASSES[self.config["model_type"]]

    @property
    def stored_class_name(self) -> str:
        return DECODER_CLASSES.get(self.config.get("model_type", ""), self.class_name)

    @cached_property
    def dtype(self) -> torch.dtype:
        if self.options.dtype is not None:
            return self.options.dtype
        if self.location.is_file:  # which may be quantised
            size = 4 * sum(map(math.prod, self.location.weights().shapes.values()))
        else:
            size = sum(file.stat().st_size for file in self.location.weight_files())
        return torch.bfloat16 if size > _LARGE_BYTES else torch.float32

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with loading(self.tokenizer_location):
            return AutoTokenizer.from_pretrained(self.tokenizer_location.path, trust_remote_code=False)

    def tokenizer_files(self) -> list[Path]:
        folder = self.tokenizer_location.path
        return sorted(file for pattern in _TOKENIZER_FILES + _VOCABULARY_FILES for file in folder.glob(pattern))

    def settings(self) -> dict[str, Any]:
        return {
            "config": significant(self.config),
            "dtype": str(self.options.dtype if downloads_are_off() else self.dtype),  # the files' size decides it
            "length": self.length,
            "prepare": self.options.prepare.__name__,
            "int8": self.options.int8,
            **self.padding_settings(),
        }

    def padding_settings(self) -> dict[str, Any]:
        return {"sees_padding": True} if self.options.sees_padding else {}

    def files(self) -> list[Path]:
        return [*self.location.weight_files(), *self.tokenizer_files()]

    def read_module(self) -> nn.Module:
        if self.location.is_file and self.tokenizer.vocab_size > self.config.get("vocab_size", math.inf):
            raise ReeltrainError(
                f"The tokenizer in {self.tokenizer_location} has more tokens than {self.location} knows. "
                "Name the encoder's own with model.tokenizer."
            )
        model_class = library_class("transformers", self.stored_class_name)
        module: Any = read_pretrained(model_class, self.location, self.dtype, self.unused_weights)
        if getattr(module, "pooler", None) is not None:
            module.pooler = None
        return module

    def load(self, device: torch.device) -> nn.Module:
        if self.module is None and self.options.int8:
            self.module = quantise_loaded(self.read_module().requires_grad_(False).eval(), "int8")
        return super().load(device)

    def build(self) -> nn.Module:
        """Builds the model from its config alone, to count its weights."""
        model_class = library_class("transformers", self.stored_class_name)
        return model_class(model_class.config_class.from_dict(deepcopy(self.config)))

    def weight_bytes(self, *, as_read: bool = False) -> int:
        """Estimates the weights' size from the config. `as_read` gives the size before int8 quantisation."""
        with torch.device("meta"):
            module = self.build().requires_grad_(False)
        values = sum(weight.numel() for weight in module.parameters())
        linear = sum(layer.weight.numel() for layer in frozen_linear_layers(module).values())
        narrow = linear if self.options.int8 and not as_read else 0
        dtype = self.options.dtype or (torch.bfloat16 if 4 * values > _LARGE_BYTES else torch.float32)
        return (values - narrow) * dtype.itemsize + narrow

    @property
    def token_limit(self) -> int:
        return min(self.length, self.tokenizer.model_max_length)

    def token_ids(self, text: str) -> list[int]:
        limit = self.token_limit
        return self.tokenizer(text, add_special_tokens=self.special_tokens, max_length=limit, truncation=True).input_ids

    def caption_ids(self, text: str) -> list[int]:
        ids, limit = self.token_ids(self.options.prepare(text)), self.token_limit
        if len(ids) == limit and not self._warned_of_length:
            self._warned_of_length = True
            logger.warning("Only the first %d tokens of a caption are read, and some are longer: %.60r", limit, text)
        return ids

    def tokenize(self, text: str) -> Tensors:
        # A tokenizer with no end token gives nothing for an empty caption.
        return {"tokens": torch.tensor(self.caption_ids(text) or [self.tokenizer.pad_token_id or 0])}

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        mask = tokens["tokens_mask"]
        if self.options.sees_padding:
            ids, padding = tokens["tokens"], self.tokenizer.pad_token_id
            ids = functional.pad(ids.where(mask, padding), (0, self.length - ids.shape[1]), value=padding)
            hidden = module(input_ids=ids).last_hidden_state[:, : mask.shape[1]]
        else:
            hidden = module(input_ids=tokens["tokens"], attention_mask=mask.long()).last_hidden_state
        return {"text": hidden * mask[..., None], "text_mask": mask}

    @torch.no_grad()
    def encode(self, value: str) -> Tensors:
        tokens = {name: ids[None].to(self.device) for name, ids in self.tokenize(value).items()}
        masks = {f"{name}_mask": torch.ones_like(ids, dtype=torch.bool) for name, ids in tokens.items()}
        embedded = self.embed(self.module, tokens | masks)
        return {name: tensor[0].cpu() for name, tensor in embedded.items() if not name.endswith("_mask")}

    def save_weights(self, folder: Path) -> None:
        save_component(self.location, folder, self.dtype, "model")

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        self.save_weights(pipeline / "text_encoder")
        copy_files(self.tokenizer_files(), pipeline / "tokenizer")
        return {
            "text_encoder": ["transformers", self.stored_class_name],
            "tokenizer": ["transformers", type(self.tokenizer).__name__],
        }


class ChatText(PretrainedText):
    """A decoder-only language model's hidden state for a caption inside a chat. A subclass sets `class_name`."""

    skipped_layers = 0
    """The state is taken this many layers before the last. 0 takes the model's output, after its final norm."""
    template_tokens = 0
    """Leading tokens of the chat that are dropped from the output, and do not count towards `length`."""

    def messages(self, caption: str) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [{"type": "text", "text": caption}]}]

    def chat(self, caption: str) -> str:
        """Returns the text that the model reads. Override it for a template other than the tokenizer's."""
        if not self.tokenizer.chat_template:
            raise self._no_template()
        return self.tokenizer.apply_chat_template(self.messages(caption), tokenize=False, add_generation_prompt=True)

    @property
    def token_limit(self) -> int:
        return self.template_tokens + super().token_limit

    def token_ids(self, text: str) -> list[int]:
        if len(ids := super().token_ids(self.chat(text))) <= self.template_tokens:
            raise self._no_template()
        return ids

    def read_module(self) -> nn.Module:
        """Drops the vision tower, the head and unused layers, so that a LoRA gets no layer that cannot learn."""
        whole = super().read_module()
        decoder: Any = getattr(getattr(whole, "model", whole), "language_model", whole)
        decoder.config.use_cache = False
        if self.skipped_layers:
            keep_layers(decoder, len(decoder.layers) - self.skipped_layers)
        return decoder

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        return {name: tensor[:, self.template_tokens :] for name, tensor in super().embed(module, tokens).items()}

    def _no_template(self) -> ReeltrainError:
        return ReeltrainError(
            f"{self.tokenizer_location} has no chat template, or not that of {self.config['model_type']}. "
            "Name the text encoder's own tokenizer as model.tokenizer."
        )


def keep_layers(decoder: Any, count: int) -> None:
    """Cuts a language model so that its output is the hidden state after `count` layers, with no final norm."""
    del decoder.layers[count:]
    decoder.norm = nn.Identity()
