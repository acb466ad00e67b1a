"""HunyuanVideo 1.5's two text encoders, and the SigLIP image encoder of its image-to-video models."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.encoder import Encoder, Tensors, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.pretrained import component_files, count_values, read_pretrained, significant
from reeltrain.families.easyanimate.encoders import PairedText
from reeltrain.model.compat import hunyuan_prompts
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.writing import copy_files

QWEN = "qwen2_5_vl"
_TEMPLATE_TOKENS = 108
_SKIPPED_LAYERS = 2
_PROCESSOR = "feature_extractor"


class QwenAndGlyphs(PairedText):
    """Gives "text" from Qwen2.5-VL, and "glyphs" from ByT5, which reads only what the caption has in quotes.

    Neither is padded, and with nothing in quotes there are no glyphs.
    """

    @property
    def class_name(self) -> str:
        return "Qwen2_5_VLTextModel"

    @property
    def token_limit(self) -> int:
        return _TEMPLATE_TOKENS + self.length

    def read_module(self) -> nn.Module:
        """Only what the wanted state depends on."""
        module: Any = super().read_module()
        del module.layers[-_SKIPPED_LAYERS:]
        module.norm, module.config.use_cache = nn.Identity(), False
        return module

    def placeholder(self, value: str) -> Tensors:
        return {"text": torch.zeros(self.length, self.width), "glyphs": self.second.placeholder(value)["text"]}

    def token_ids(self, text: str) -> list[int]:
        ids = []
        if self.tokenizer.chat_template:
            limit = {"max_length": self.token_limit, "truncation": True, "return_dict": False}
            ids = self.tokenizer.apply_chat_template(hunyuan_prompts(text)[0], add_generation_prompt=True, **limit)
        if len(ids) <= _TEMPLATE_TOKENS:
            raise ReeltrainError(
                f"{self.tokenizer_location} lacks Qwen2.5-VL's chat template. Name that model's as model.tokenizer."
            )
        return ids

    def tokenize(self, text: str) -> Tensors:
        quoted = hunyuan_prompts(text)[1]
        glyphs = torch.tensor(self.second.caption_ids(quoted) if quoted else [], dtype=torch.long)
        return {"tokens": torch.tensor(self.caption_ids(text)), "glyph_ids": glyphs}

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        mask, glyph_mask = tokens["tokens_mask"], tokens["glyph_ids_mask"]
        text = module(input_ids=tokens["tokens"], attention_mask=mask.long()).last_hidden_state
        # T5 needs a token to attend to, even where there are no glyphs.
        ids, attended = (functional.pad(part.long(), (0, 1)) for part in (tokens["glyph_ids"], glyph_mask))
        attended[:, 0] = 1
        glyphs = module.get_submodule("t5")(input_ids=ids, attention_mask=attended).last_hidden_state[:, :-1]
        text, mask = text[:, _TEMPLATE_TOKENS:], mask[:, _TEMPLATE_TOKENS:]
        return {"text": text, "text_mask": mask, "glyphs": glyphs, "glyphs_mask": glyph_mask}


class Siglip(Encoder):
    """The "tokens" of its last layer."""

    role = "image"
    module: Any

    def __init__(self, location: Location | None) -> None:
        config = location.config() if location else {}
        if location is None or config.get("model_type") != "siglip_vision_model":
            raise ReeltrainError(
                f"model.image_encoder: {location} is not a folder with a SigLIP vision model. Name the image_encoder "
                "folder of a HunyuanVideo 1.5 image-to-video model in diffusers' layout."
            )
        self.location, self.config = location, config
        self.width: int = config.get("hidden_size", 768)

    @cached_property
    def _vision_config(self) -> Any:
        from transformers import SiglipVisionConfig

        return SiglipVisionConfig.from_dict(dict(self.config))

    @cached_property
    def _processor(self) -> Any:
        from transformers import SiglipImageProcessorPil

        folder, side = self.location.path.parent / _PROCESSOR, self._vision_config.image_size
        if folder.is_dir():
            return SiglipImageProcessorPil.from_pretrained(folder)
        return SiglipImageProcessorPil(size={"height": side, "width": side})

    def settings(self) -> dict[str, Any]:
        return {"config": significant(self.config), "processor": self._processor.to_json_string()}

    def files(self) -> list[Path]:
        return self.location.weight_files()

    def read_module(self) -> nn.Module:
        from transformers import SiglipVisionModel

        return read_pretrained(SiglipVisionModel, self.location, torch.float32)

    def placeholder(self, value: Tensor) -> Tensors:
        config = self._vision_config
        return {"tokens": torch.zeros((config.image_size // config.patch_size) ** 2, self.width)}

    def weight_bytes(self) -> int:
        from transformers import SiglipVisionModel

        return count_values(lambda: SiglipVisionModel(self._vision_config)) * torch.float32.itemsize

    @torch.no_grad()
    def encode(self, value: Tensor) -> Tensors:
        pixels = self._processor(images=Image.fromarray(to_bytes(value)[0].numpy()), return_tensors="pt").pixel_values
        return {"tokens": self.module(pixels.to(self.device)).last_hidden_state[0].cpu()}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        copy_files(component_files(self.location), pipeline / "image_encoder", self.location.variant)
        self._processor.save_pretrained(pipeline / _PROCESSOR)
        return {
            "image_encoder": ["transformers", "SiglipVisionModel"],
            _PROCESSOR: ["transformers", "SiglipImageProcessor"],
        }
