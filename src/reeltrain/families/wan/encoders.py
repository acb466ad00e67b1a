"""Wan's umT5 text encoder as a single file, and the CLIP image encoder of its image-to-video models."""

import math
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from reeltrain.core.encoder import Encoder, Tensors, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.encoders.pretrained import build_with, component_files, count_values, read_pretrained, significant
from reeltrain.encoders.text import PretrainedText, TextOptions
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Shapes, Weights, dequantised, refuse_gguf
from reeltrain.model.weights.writing import copy_files, write_weights

_EMBEDDING, _TIED_EMBEDDING = "shared.weight", "encoder.embed_tokens.weight"
_POSITIONS = "layer.0.SelfAttention.relative_attention_bias"
_OUTER = {
    "token_embedding.weight": _EMBEDDING,
    _TIED_EMBEDDING: _EMBEDDING,
    "norm.weight": "encoder.final_layer_norm.weight",
}
_INNER = {
    "norm1": "layer.0.layer_norm",
    **{f"attn.{part}": f"layer.0.SelfAttention.{part}" for part in "qkvo"},
    "pos_embedding.embedding": _POSITIONS,
    "norm2": "layer.1.layer_norm",
    "ffn.gate.0": "layer.1.DenseReluDense.wi_0",
    "ffn.fc1": "layer.1.DenseReluDense.wi_1",
    "ffn.fc2": "layer.1.DenseReluDense.wo",
}
_ORIGINAL_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)\.weight")
_CHECKPOINT_PREFIX = "text_encoders.umt5xxl.transformer."


class Umt5File(PretrainedText):
    def __init__(self, location: Location, tokenizer: Location, options: TextOptions) -> None:
        self.location = location
        super().__init__(location, tokenizer, self._inferred_config(), options)

    def weights(self) -> Weights:
        """Under the names of transformers, with the embedding once."""
        return dequantised(self.location.weights(), str(self.location)).renamed(_library_name)

    def read_module(self) -> nn.Module:
        if len(self.tokenizer) > self.config["vocab_size"]:
            raise ReeltrainError(
                f"The tokenizer in {self.tokenizer_location} has more tokens than {self.location} knows. "
                "Name the encoder's own with model.tokenizer."
            )
        weights = self.weights()
        tied = weights.renamed({_EMBEDDING: _TIED_EMBEDDING}.get)
        module: Any = build_with(self._build, weights.overlaid(tied), self.dtype, self.location)
        module.shared = module.encoder.embed_tokens
        return module

    def save_weights(self, folder: Path) -> None:
        write_json(folder / "config.json", self.config)
        write_weights(folder, self.weights(), self.dtype, stem="model")

    def _build(self) -> nn.Module:
        from transformers import UMT5Config, UMT5EncoderModel

        module = UMT5EncoderModel(UMT5Config.from_dict(dict(self.config)))
        del module.shared  # or the largest tensor would be read twice
        return module

    def _inferred_config(self) -> dict[str, Any]:
        shapes = self.weights().shapes
        layers = sum(name.endswith("SelfAttention.q.weight") for name in shapes)
        # The last block is asked, since T5 and mT5 have positions only in their first.
        parts = (_POSITIONS, _INNER["attn.q"], _INNER["ffn.fc1"])
        needed = [_EMBEDDING, *(f"encoder.block.{layers - 1}.{part}.weight" for part in parts)]
        if not all(name in shapes for name in needed):
            raise ReeltrainError(
                f"model.text_encoder: {self.location} is not a umT5 encoder, the only kind that loads from a single "
                "file. Name such a file, or a transformers folder."
            )
        (vocabulary, width), (buckets, heads), (attention_width, _), (ffn_width, _) = (shapes[name] for name in needed)
        return {
            "model_type": "umt5",
            "architectures": ["UMT5EncoderModel"],
            "vocab_size": vocabulary,
            "d_model": width,
            "d_kv": attention_width // heads,
            "d_ff": ffn_width,
            "num_heads": heads,
            "num_layers": layers,
            "relative_attention_num_buckets": buckets,
            "feed_forward_proj": "gated-gelu",
        }


def _library_name(name: str) -> str | None:
    """None for what is no part of the encoder, such as the tokenizer that ComfyUI packs into the file."""
    name = name.removeprefix(_CHECKPOINT_PREFIX)
    if (block := _ORIGINAL_BLOCK.fullmatch(name)) and block[2] in _INNER:
        return f"encoder.block.{block[1]}.{_INNER[block[2]]}.weight"
    name = _OUTER.get(name, name)
    return name if name == _EMBEDDING or name.startswith("encoder.") else None


_PROCESSOR_FILE = "preprocessor_config.json"
_CLIP_HEADS = 16  # no shape shows it
_CLIP_POSITIONS = "embeddings.position_embedding.weight"
_CLIP_CLASS = "embeddings.class_embedding"
_CLIP_PATCHES = "embeddings.patch_embedding.weight"
# (original, transformers), applied in this order to what follows "visual.".
_CLIP_RENAMES = (
    (r"^cls_embedding$", _CLIP_CLASS),
    (r"^pos_embedding$", _CLIP_POSITIONS),
    (r"^patch_embedding\.", "embeddings.patch_embedding."),
    (r"^pre_norm\.", "pre_layrnorm."),
    (r"^post_norm\.", "post_layernorm."),
    (r"^transformer\.", "encoder.layers."),
    (r"\.norm([12])\.", r".layer_norm\1."),
    (r"\.attn\.proj\.", ".self_attn.out_proj."),
    (r"\.mlp\.0\.", ".mlp.fc1."),
    (r"\.mlp\.2\.", ".mlp.fc2."),
)
_FUSED = ".attn.to_qkv."
_VISION = "vision_model."


def _clip_weights(location: Location) -> Weights:
    """The vision tower of a single file, the original's or ComfyUI's, under the names of transformers' vision tower."""
    stored = dequantised(location.weights(), str(location)).renamed(_clip_name)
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
    return Weights(readers, shapes)


def _clip_name(name: str) -> str | None:
    """None for the text tower and the projection."""
    if name.startswith(_VISION):
        return None if name.endswith("position_ids") else name.removeprefix(_VISION)
    if not name.startswith("visual.") or name.startswith("visual.head"):
        return None
    name = name.removeprefix("visual.")
    for pattern, replacement in _CLIP_RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _clip_config(shapes: Shapes) -> dict[str, Any]:
    """Empty unless these are the shapes of a CLIP."""
    needed = (_CLIP_PATCHES, _CLIP_POSITIONS, "encoder.layers.0.mlp.fc1.weight")
    if not all(name in shapes for name in needed):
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
        refuse_gguf(str(location))
        return location

    @cached_property
    def config(self) -> dict[str, Any]:
        location = self.location
        config = _clip_config(_clip_weights(location).shapes) if location.is_file else location.config()
        if config.get("vision_config", config).get("hidden_size") != self._width:
            raise ReeltrainError(
                f"model.image_encoder: {location} is not a CLIP vision model of width {self._width}. Name the "
                "image_encoder folder of a diffusers Wan I2V model, the original's models_clip_*.pth, or ComfyUI's "
                "clip_vision_h.safetensors."
            )
        return config

    @cached_property
    def _processor(self) -> Any:
        from transformers import CLIPImageProcessorPil

        for folder in (self.location.path, self.location.path.parent / "image_processor"):
            if (folder / _PROCESSOR_FILE).is_file():
                return CLIPImageProcessorPil.from_pretrained(folder)
        side = self._vision_config().image_size
        return CLIPImageProcessorPil(size={"height": side, "width": side}, do_center_crop=False)  # as Wan's own code

    def settings(self) -> dict[str, Any]:
        return {"config": significant(self.config), "processor": self._processor.to_json_string()}

    def files(self) -> list[Path]:
        return self.location.weight_files()

    def read_module(self) -> nn.Module:
        from transformers import CLIPVisionModel

        config = self._vision_config()
        if not self.location.is_file:
            return read_pretrained(CLIPVisionModel, self.location, torch.float32)
        # Older transformers keep the tower in a submodule, and newer ones do not.
        weights = _clip_weights(self.location)
        weights = weights.overlaid(weights.renamed(_VISION.__add__))
        return build_with(lambda: CLIPVisionModel(config), weights, torch.float32, self.location)

    def placeholder(self, value: Tensor) -> Tensors:
        config = self._vision_config()
        return {"tokens": torch.zeros((config.image_size // config.patch_size) ** 2 + 1, self._width)}

    def weight_bytes(self) -> int:
        from transformers import CLIPVisionModel

        return count_values(lambda: CLIPVisionModel(self._vision_config())) * torch.float32.itemsize

    def _vision_config(self) -> Any:
        from transformers import CLIPVisionConfig

        return CLIPVisionConfig.from_dict(dict(self.config.get("vision_config", self.config)))

    @torch.no_grad()
    def encode(self, value: Tensor) -> Tensors:
        picture = Image.fromarray(to_bytes(value)[0].numpy())
        pixels = self._processor(images=picture, return_tensors="pt").pixel_values.to(self.device)
        return {"tokens": self.module(pixels, output_hidden_states=True).hidden_states[-2][0].cpu()}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        folder = pipeline / "image_encoder"
        if self.location.is_file:
            write_json(folder / "config.json", self.config)
            write_weights(folder, _clip_weights(self.location).renamed(_VISION.__add__), torch.float32, stem="model")
        else:
            copy_files(component_files(self.location), folder, self.location.variant)
        self._processor.save_pretrained(pipeline / "image_processor")
        return {
            "image_encoder": ["transformers", "CLIPVisionModel"],
            "image_processor": ["transformers", "CLIPImageProcessor"],
        }
