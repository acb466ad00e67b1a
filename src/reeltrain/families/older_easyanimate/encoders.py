"""V4's two text encoders, and the CLIP image encoder of V3 and V4."""

from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from reeltrain.core.encoder import Tensors, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.pretrained import read_pretrained
from reeltrain.encoders.text import PretrainedText
from reeltrain.families.easyanimate.encoders import PaddedText, PairedText
from reeltrain.families.wan.encoders import ClipImage
from reeltrain.model.weights.location import Location


class FixedText(PaddedText):
    """With its special tokens, as in V4's release code, and at the one length that the network takes."""

    def settings(self) -> dict[str, object]:
        return super().settings() | {"special_tokens": True}

    @property
    def token_limit(self) -> int:
        return self.length

    def token_ids(self, text: str) -> list[int]:
        return PretrainedText.token_ids(self, text)


class BertAndT5(PairedText, FixedText):
    """Also gives "text_kept" and "text_2_kept", which are false at the padding."""

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        return super().embed(module, tokens) | {"text_kept": tokens["attended"], "text_2_kept": tokens["attended_2"]}


class ClipFeatures(ClipImage):
    """The "tokens" are the projected image embedding if `pooled` (V3), and else the last states of the patches (V4)."""

    def __init__(self, location: Location | None, *, pooled: bool) -> None:
        config = location.config() if location else {}
        vision = config.get("vision_config", config)
        if location is None or not config.get("model_type", "").startswith("clip") or "patch_size" not in vision:
            raise ReeltrainError(
                f"model.image_encoder: {location} is not a folder with a CLIP vision model. Name the image_encoder "
                "folder of EasyAnimate V3 or V4."
            )
        self.width: int = vision.get("projection_dim", 512) if pooled else vision.get("hidden_size", 768)
        super().__init__(lambda: location, self.width)
        self.config, self.pooled = config, pooled

    def settings(self) -> dict[str, object]:
        return super().settings() | {"output": "image_embeds" if self.pooled else "patches"}

    def read_module(self) -> nn.Module:
        from transformers import CLIPVisionModelWithProjection

        return read_pretrained(CLIPVisionModelWithProjection, self.location, torch.float32)

    def placeholder(self, value: Tensor) -> Tensors:
        return {"tokens": super().placeholder(value)["tokens"][slice(1) if self.pooled else slice(1, None)]}

    @torch.no_grad()
    def encode(self, value: Tensor) -> Tensors:
        picture = Image.fromarray(to_bytes(value)[0].numpy())
        output = self.module(self._processor(images=picture, return_tensors="pt").pixel_values.to(self.device))
        return {"tokens": (output.image_embeds if self.pooled else output.last_hidden_state[0, 1:]).cpu()}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        entries = super().save(pipeline)
        self._processor.save_pretrained(pipeline / "image_encoder")  # where the original looks for it
        return entries
