"""Wan's umT5 text encoder as a single file, and the CLIP image encoder of its image-to-video models."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from reeltrain.api.encoder import Encoder, Tensors, to_bytes
from reeltrain.encoders.pretrained import build_with, component_files, count_values, read_pretrained, significant
from reeltrain.encoders.text import PretrainedText, TextOptions
from reeltrain.errors import ReeltrainError
from reeltrain.files import write_json
from reeltrain.weights.location import Location
from reeltrain.weights.reading import Weights, dequantised, read_weights
from reeltrain.weights.writing import copy_files, write_weights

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
        return dequantised(read_weights(self.location.weight_files()), str(self.location)).renamed(_library_name)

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
