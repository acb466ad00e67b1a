"""CLIP and SigLIP image encoders, which give image-to-video models tokens of the first frame."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from reeltrain.core.encoder import Encoder, Tensors, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.pretrained import (
    count_values,
    file_weights,
    library_class,
    read_pretrained,
    save_component,
    significant,
)
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Shapes, Weights


class VisionEncoder(Encoder):
    """A vision transformer from transformers, run in fp32. It encodes a one-frame clip to "tokens" [L, width]."""

    role = "image"
    class_name: ClassVar[str]
    processor_name: ClassVar[str]
    processor_folder: ClassVar[str]
    module: Any
    location: Location
    config: dict[str, Any]
    width: int

    @abstractmethod
    def tokens(self, pixels: Tensor) -> Tensor:
        """Runs the module on the processor's output [1, 3, H, W]."""

    @abstractmethod
    def read_processor(self, processor_class: Any) -> Any: ...

    @cached_property
    def processor(self) -> Any:
        return self.read_processor(library_class("transformers", f"{self.processor_name}Pil"))

    @property
    def vision_config(self) -> Any:
        config_class = library_class("transformers", self.class_name).config_class
        return config_class.from_dict(dict(self.config.get("vision_config", self.config)))

    @property
    def input_size(self) -> dict[str, int]:
        return dict.fromkeys(("height", "width"), self.vision_config.image_size)

    @property
    def token_count(self) -> int:
        return (self.vision_config.image_size // self.vision_config.patch_size) ** 2

    def settings(self) -> dict[str, Any]:
        return {"config": significant(self.config), "processor": self.processor.to_json_string()}

    def files(self) -> list[Path]:
        return self.location.weight_files()

    def build(self) -> nn.Module:
        return library_class("transformers", self.class_name)(self.vision_config)

    def read_module(self) -> nn.Module:
        return read_pretrained(library_class("transformers", self.class_name), self.location, torch.float32)

    def placeholder(self, value: Tensor) -> Tensors:
        return {"tokens": torch.zeros(self.token_count, self.width)}

    def weight_bytes(self) -> int:
        return count_values(self.build) * torch.float32.itemsize

    @torch.no_grad()
    def encode(self, value: Tensor) -> Tensors:
        pixels = self.processor(images=Image.fromarray(to_bytes(value)[0].numpy()), return_tensors="pt").pixel_values
        return {"tokens": self.tokens(pixels.to(self.device)).cpu()}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        save_component(self.location, pipeline / "image_encoder", torch.float32, "model")
        self.processor.save_pretrained(pipeline / self.processor_folder)
        return {
            "image_encoder": ["transformers", self.class_name],
            self.processor_folder: ["transformers", self.processor_name],
        }


class Siglip(VisionEncoder):
    """SigLIP's last hidden state."""

    class_name, processor_name, processor_folder = "SiglipVisionModel", "SiglipImageProcessor", "feature_extractor"

    def __init__(self, location: Location | None) -> None:
        config = location.config() if location else {}
        if location is None or config.get("model_type") != "siglip_vision_model":
            raise ReeltrainError(
                f"model.image_encoder: {location} is not a SigLIP vision model. Name ComfyUI's file, or the "
                "image_encoder folder of a HunyuanVideo 1.5 image-to-video model in diffusers' layout."
            )
        self.location, self.config, self.width = location, config, config.get("hidden_size", 768)

    def read_processor(self, processor_class: Any) -> Any:
        folder = self.location.path.parent / self.processor_folder
        return processor_class.from_pretrained(folder) if folder.is_dir() else processor_class(size=self.input_size)

    def tokens(self, pixels: Tensor) -> Tensor:
        return self.module(pixels).last_hidden_state[0]


class ClipImage(VisionEncoder):
    """CLIP's second-to-last hidden state. `find` is called on first use, since it may have to ask the hub."""

    class_name, processor_name, processor_folder = "CLIPVisionModel", "CLIPImageProcessor", "image_processor"

    def __init__(self, find: Callable[[], Location], width: int) -> None:
        self._find, self.width = find, width

    @cached_property
    def location(self) -> Location:  # type: ignore[override]
        return self._find()

    @cached_property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        location = self.location
        config = location.config()
        if config.get("vision_config", config).get("hidden_size") != self.width:
            raise ReeltrainError(
                f"model.image_encoder: {location} is not a CLIP vision model of width {self.width}. Name the "
                "image_encoder folder of a diffusers Wan I2V model, the original's models_clip_*.pth, or ComfyUI's "
                "clip_vision_h.safetensors."
            )
        return config

    @property
    def token_count(self) -> int:
        return super().token_count + 1  # the class token

    def read_processor(self, processor_class: Any) -> Any:
        for folder in (self.location.path, self.location.path.parent / self.processor_folder):
            if (folder / "preprocessor_config.json").is_file():
                return processor_class.from_pretrained(folder)
        return processor_class(size=self.input_size, do_center_crop=False)  # as Wan's own code does

    def tokens(self, pixels: Tensor) -> Tensor:
        return self.module(pixels, output_hidden_states=True).hidden_states[-2][0]


_CLIP_HEADS = 16  # cannot be inferred from the shapes
_CLIP_POSITIONS = "embeddings.position_embedding.weight"
_CLIP_CLASS = "embeddings.class_embedding"
_CLIP_PATCHES = "embeddings.patch_embedding.weight"
_CLIP_NAMES = Renames(  # (original, transformers), for what follows "visual."
    ("^cls_embedding", _CLIP_CLASS),
    ("^pos_embedding", _CLIP_POSITIONS),
    ("^patch_embedding", "embeddings.patch_embedding"),
    ("^pre_norm", "pre_layrnorm"),
    ("^post_norm", "post_layernorm"),
    ("^transformer", "encoder.layers"),
    ("norm*", "layer_norm*"),
    ("attn.proj", "self_attn.out_proj"),
    ("mlp.0", "mlp.fc1"),
    ("mlp.2", "mlp.fc2"),
)
_FUSED = ".attn.to_qkv."
_VISION = "vision_model."


def clip_vision_file(location: Location) -> Component | None:
    """Reads CLIP's vision tower from a single file, the original's or ComfyUI's."""
    stored = file_weights(location).renamed(_clip_name)
    readers: dict[str, Callable[[], Tensor]] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def third(name: str, index: int) -> Tensor:
        return stored[name].chunk(3)[index]

    def reshaped(name: str) -> Tensor:
        return stored[name].reshape(shapes[name])

    for name, shape in stored.shapes.items():
        if _FUSED in name:
            for index, part in enumerate("qkv"):
                own = name.replace(_FUSED, f".self_attn.{part}_proj.")
                readers[own], shapes[own] = partial(third, name, index), (shape[0] // 3, *shape[1:])
        else:  # the original's embeddings have a batch axis
            axes = {_CLIP_CLASS: 1, _CLIP_POSITIONS: 2}.get(name, len(shape))
            readers[name], shapes[name] = partial(reshaped, name), shape[-axes:]
    config = _clip_config(shapes)
    return Component(config, Weights(readers, shapes).renamed(_VISION.__add__)) if config else None


def _clip_name(name: str) -> str | None:
    """Returns None for the text tower and the projection."""
    if name.startswith(_VISION):
        return None if name.endswith("position_ids") else name.removeprefix(_VISION)
    if not name.startswith("visual.") or name.startswith("visual.head"):
        return None
    return _CLIP_NAMES(name.removeprefix("visual."))


def _clip_config(shapes: Shapes) -> dict[str, Any]:
    """Infers the config from the weights' shapes; empty if they are not CLIP's."""
    needed = (_CLIP_PATCHES, _CLIP_POSITIONS, "encoder.layers.0.mlp.fc1.weight")
    if not all(name in shapes for name in (*needed, _CLIP_CLASS)):
        return {}
    (width, _, patch, _), (tokens, _), (ffn_width, _) = (shapes[name] for name in needed)
    return {
        "model_type": "clip_vision_model",
        "architectures": ["CLIPVisionModel"],
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_hidden_layers": sum(name.endswith("fc1.weight") for name in shapes),
        "num_attention_heads": math.gcd(width, _CLIP_HEADS),
        "patch_size": patch,
        "image_size": math.isqrt(tokens - 1) * patch,
        "hidden_act": "gelu",
    }
