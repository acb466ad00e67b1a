"""The key names that each tool gives a LoRA's tensors. Names map through the model's own list of layers."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from reeltrain.adapters.kinds import Adapter, Layers
from reeltrain.errors import ReeltrainError

Rename = Callable[[str], str]
"""From a transformer layer's name to its name in the original code."""

BASE_MODEL_KEY = "reeltrain.base_model"


@dataclass(frozen=True)
class LoraFormat:
    transformer: str
    text_encoder: str | None
    """The prefixes of the two parts' keys; None where the tool reads no text-encoder LoRA."""
    down: str = ".lora_A.weight"
    up: str = ".lora_B.weight"
    original_names: bool = True
    kohya_style: bool = False
    """Underscores in place of dots, and an alpha for each layer."""

    def stem(self, layer: str, original: Rename) -> str | None:
        part, _, path = layer.partition(".")
        prefix = self.transformer if part == "transformer" else self.text_encoder
        if part == "transformer" and self.original_names:
            path = original(path)
        return None if prefix is None else prefix + (path.replace(".", "_") if self.kohya_style else path)


FORMATS = {
    "diffusers": LoraFormat("transformer.", "text_encoder.", original_names=False),
    "comfyui": LoraFormat("diffusion_model.", "text_encoders."),
    "kohya": LoraFormat("lora_unet_", "lora_te_", ".lora_down.weight", ".lora_up.weight", kohya_style=True),
    "diffsynth": LoraFormat("", None, ".lora_A.default.weight", ".lora_B.default.weight"),
    "easyanimate": LoraFormat("lora_unet__", "lora_te_", ".lora_down.weight", ".lora_up.weight", kohya_style=True),
}
_ALSO_READ = (
    LoraFormat("pipe.dit.", None),
    LoraFormat("", None, original_names=False),
    LoraFormat("base_model.model.", None, original_names=False),
    LoraFormat("diffusion_model.", None, original_names=False),
)
_KEY = re.compile(r"(.+)\.(?:(?:lora_|lora\.)(A|B|down|up)(?:\.default)?\.weight|(alpha))")
_PARTS = {"A": "down", "B": "up"}


def to_tensors(adapters: Mapping[str, Adapter], format_name: str, original: Rename) -> dict[str, Tensor]:
    """The scale is folded into the weights, so that strength 1 is the trained strength whether or not alpha is read."""
    style = FORMATS[format_name]
    tensors = {}
    for layer, adapter in adapters.items():
        stem = style.stem(layer, original)
        if stem is None:
            raise ReeltrainError(f"The {format_name} format has no place for a text-encoder LoRA. Export as diffusers.")
        tensors[stem + style.down], tensors[stem + style.up] = adapter
        if style.kohya_style:
            tensors[f"{stem}.alpha"] = torch.tensor(float(len(adapter.down)))
    return tensors


def from_tensors(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], layers: Layers, original: Rename, file: str, model: str
) -> dict[str, Adapter]:
    """Read any of the formats. Every key must belong to a layer of `model`, and fit it."""
    by_stem = {style.stem(layer, original): layer for style in (*_ALSO_READ, *FORMATS.values()) for layer in layers}
    parts: dict[str, dict[str, Tensor]] = {}
    unmatched = []
    for key in tensors:
        if (match := _KEY.fullmatch(key)) and match[1] in by_stem:
            parts.setdefault(by_stem[match[1]], {})[_PARTS.get(match[2], match[2] or match[3])] = tensors[key].float()
        else:
            unmatched.append(key)

    def misfit(detail: str) -> ReeltrainError:
        base = metadata.get(BASE_MODEL_KEY, "a model that it does not name")
        return ReeltrainError(
            f"{file} was made for {base}, and does not fit {model}: {detail}. Use its own base model."
        )

    if unmatched or not parts:
        raise misfit(f"{len(unmatched)} of its {len(tensors)} keys match no layer ({', '.join(unmatched[:2])})")
    adapters = {}
    for layer, found in parts.items():
        if not {"down", "up"} <= found.keys():
            raise ReeltrainError(f"{file} holds only half of the adapter of {layer}. Export or download it again.")
        down, up = found["down"].flatten(1), found["up"].flatten(1)
        if (len(up), down.shape[1]) != layers[layer] or up.shape[1] != len(down):
            raise misfit(
                f"{layer} is {len(up)} x {down.shape[1]} there, and {layers[layer][0]} x {layers[layer][1]} here"
            )
        scale = found["alpha"].item() / len(down) if "alpha" in found else _peft_scale(metadata, layer, len(down))
        adapters[layer] = Adapter(down, up * scale)
    return adapters


def _peft_scale(metadata: Mapping[str, str], layer: str, rank: int) -> float:
    """diffusers keeps alpha in the file's header."""
    settings = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    part, _, path = layer.partition(".")
    alpha = settings.get(f"{part}.lora_alpha", rank)
    for pattern, value in (settings.get(f"{part}.alpha_pattern") or {}).items():
        if f".{path}".endswith(f".{pattern.lstrip('^')}"):
            alpha = value
    return alpha / (rank**0.5 if settings.get(f"{part}.use_rslora") else rank)
