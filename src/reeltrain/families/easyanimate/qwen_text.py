"""The text encoder of V5.1."""

from typing import Any

from torch import nn

from reeltrain.encoders.text import TextOptions
from reeltrain.errors import ReeltrainError
from reeltrain.families.easyanimate.padded_text import PaddedText
from reeltrain.weights.location import Location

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
