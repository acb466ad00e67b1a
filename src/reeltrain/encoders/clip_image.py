"""The CLIP image encoder of Wan 2.1's image-to-video models."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from reeltrain.encoders.pretrained import component_files, count_values, read_pretrained, significant
from reeltrain.errors import ReeltrainError
from reeltrain.interfaces.encoder import Encoder, Tensors, to_bytes
from reeltrain.weights.location import Location
from reeltrain.weights.writing import copy_files

_PROCESSOR_FILE = "preprocessor_config.json"


class ClipImage(Encoder):
    """The "tokens" of the layer before the last. `find` runs on first use, since it may have to ask the hub."""

    role = "image"
    module: Any

    def __init__(self, find: Callable[[], Location], width: int) -> None:
        self._find = find
        self._width = width

    @cached_property
    def location(self) -> Location:
        location = self._find()
        config = location.config()
        if config.get("vision_config", config).get("hidden_size") != self._width:
            raise ReeltrainError(
                f"model.image_encoder: {location} is not a CLIP vision model of width {self._width} in the layout of "
                "transformers. Name the image_encoder folder of a diffusers Wan I2V model."
            )
        return location

    @cached_property
    def _processor(self) -> Any:
        from transformers import CLIPImageProcessorPil

        for folder in (self.location.path, self.location.path.parent / "image_processor"):
            if (folder / _PROCESSOR_FILE).is_file():
                return CLIPImageProcessorPil.from_pretrained(folder)
        side = self._vision_config().image_size
        return CLIPImageProcessorPil(size={"height": side, "width": side}, do_center_crop=False)  # as Wan's own code

    def settings(self) -> dict[str, Any]:
        return {"config": significant(self.location.config()), "processor": self._processor.to_json_string()}

    def files(self) -> list[Path]:
        return self.location.weight_files()

    def read_module(self) -> nn.Module:
        from transformers import CLIPVisionModel

        return read_pretrained(CLIPVisionModel, self.location, torch.float32)

    def placeholder(self, value: Tensor) -> Tensors:
        config = self._vision_config()
        return {"tokens": torch.zeros((config.image_size // config.patch_size) ** 2 + 1, self._width)}

    def weight_bytes(self) -> int:
        from transformers import CLIPVisionModel

        return count_values(lambda: CLIPVisionModel(self._vision_config())) * torch.float32.itemsize

    def _vision_config(self) -> Any:
        from transformers import CLIPVisionConfig

        config = self.location.config()
        return CLIPVisionConfig.from_dict(dict(config.get("vision_config", config)))

    @torch.no_grad()
    def encode(self, value: Tensor) -> Tensors:
        picture = Image.fromarray(to_bytes(value)[0].numpy())
        pixels = self._processor(images=picture, return_tensors="pt").pixel_values.to(self.device)
        return {"tokens": self.module(pixels, output_hidden_states=True).hidden_states[-2][0].cpu()}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        copy_files(component_files(self.location), pipeline / "image_encoder", self.location.variant)
        self._processor.save_pretrained(pipeline / "image_processor")
        return {
            "image_encoder": ["transformers", "CLIPVisionModel"],
            "image_processor": ["transformers", "CLIPImageProcessor"],
        }
