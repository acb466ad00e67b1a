"""The key names that each tool gives a LoRA's tensors. Names map through the model's own list of layers."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reeltrain.adapters.kinds import LARGE, LARGE_DOWN, LARGE_UP, SMALL, Layers
from reeltrain.adapters.updates import Decomposed, Kronecker, LowRank, Update, row_norms
from reeltrain.errors import ReeltrainError

Rename = Callable[[str], str]
"""From a transformer layer's name to its name in the original code."""

BaseWeight = Callable[[str], Tensor]
"""Reads a layer's own weight in fp32."""

BASE_MODEL_KEY = "reeltrain.base_model"
_DORA_KEY, _OVER_BASE_NORM = "reeltrain.dora_scale", "over the base weight's norm"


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
    kinds: tuple[str, ...] = ("lora",)
    """The kinds of adapter that the tool reads."""
    magnitude: str = ".dora_scale"

    def stem(self, layer: str, original: Rename) -> str | None:
        part, _, path = layer.partition(".")
        prefix = self.transformer if part == "transformer" else self.text_encoder
        if part == "transformer" and self.original_names:
            path = original(path)
        return None if prefix is None else prefix + (path.replace(".", "_") if self.kohya_style else path)


_ALL_KINDS = ("lora", "dora", "lokr")
FORMATS = {
    "diffusers": LoraFormat(
        "transformer.",
        "text_encoder.",
        original_names=False,
        kinds=("lora", "dora"),
        magnitude=".lora_magnitude_vector",
    ),
    "comfyui": LoraFormat("diffusion_model.", "text_encoders.", kinds=_ALL_KINDS),
    "kohya": LoraFormat(
        "lora_unet_", "lora_te_", ".lora_down.weight", ".lora_up.weight", kohya_style=True, kinds=_ALL_KINDS
    ),
    "diffsynth": LoraFormat("", None, ".lora_A.default.weight", ".lora_B.default.weight"),
    "easyanimate": LoraFormat("lora_unet__", "lora_te_", ".lora_down.weight", ".lora_up.weight", kohya_style=True),
}
_ALSO_READ = (
    LoraFormat("pipe.dit.", None),
    LoraFormat("", None, original_names=False),
    LoraFormat("base_model.model.", None, original_names=False),
    LoraFormat("diffusion_model.", None, original_names=False),
)
# The ending of a key, for each part of an adapter.
_ENDINGS = {
    "down": r"lora[_.](?:A|down)(?:\.default)?\.weight",
    "up": r"lora[_.](?:B|up)(?:\.default)?\.weight",
    "alpha": "alpha",
    "magnitude": r"dora_scale|lora_magnitude_vector(?:\.default)?(?:\.weight)?",
    "small": "lokr_w1",
    "large": "lokr_w2",
    "large_up": "lokr_w2_a",
    "large_down": "lokr_w2_b",
}
_KEY = re.compile(rf"(.+?)\.(?:{'|'.join(f'(?P<{part}>{ending})' for part, ending in _ENDINGS.items())})")


def usual_format(kind: str) -> str:
    return "diffusers" if kind in FORMATS["diffusers"].kinds else "comfyui"


def to_tensors(
    updates: Mapping[str, Update], format_name: str, original: Rename, base: BaseWeight
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and what the header must say of them.

    The scale is folded into the weights, so that strength 1 is the trained strength whether or not alpha is read.
    """
    style = FORMATS[format_name]
    tensors, header = {}, {}
    for layer, update in updates.items():
        stem = style.stem(layer, original)
        if stem is None:
            raise ReeltrainError(f"The {format_name} format has no place for a text-encoder LoRA. Export as diffusers.")
        if update.kind not in style.kinds:
            able = " or ".join(name for name, other in FORMATS.items() if update.kind in other.kinds)
            raise ReeltrainError(f"{format_name} reads no {update.kind} adapters. Use --format {able}, or model.")
        low_rank: Tensor | Update = update
        if isinstance(update, Decomposed):
            low_rank, magnitude = update.direction, update.magnitude
            if format_name == "comfyui":  # it divides by the norm of the base row, and not of the adapted one
                weight, header[_DORA_KEY] = base(layer), _OVER_BASE_NORM
                magnitude = update.gains(weight) * row_norms(weight)
            tensors[stem + style.magnitude] = magnitude[:, None] if style.original_names else magnitude
        names = style.down, style.up
        if isinstance(update, Kronecker):
            tensors[stem + SMALL], low_rank, names = update.small, update.large, (LARGE_DOWN, LARGE_UP)
        if isinstance(low_rank, Tensor):
            tensors[stem + LARGE] = low_rank
        elif isinstance(low_rank, LowRank):
            tensors[stem + names[0]], tensors[stem + names[1]] = low_rank.down, low_rank.up
            if style.kohya_style:
                tensors[f"{stem}.alpha"] = torch.tensor(float(len(low_rank.down)))
    return tensors, header


def implied_settings(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """The `lora` keys with which a file's adapters can be continued."""
    parts: dict[str | None, list[tuple[int, ...]]] = defaultdict(list)
    for key, shape in shapes.items():
        if match := _KEY.fullmatch(key):
            parts[match.lastgroup].append(shape)
    settings: dict[str, Any] = {"text_encoder": any(name.startswith(("text_encoder", "lora_te")) for name in shapes)}
    if ranks := [shape[0] for shape in parts["down"] + parts["large_down"]] or [max(shape) for shape in parts["large"]]:
        settings["rank"] = max(ranks)
    if parts["small"]:
        return settings | {"kind": "lokr", "factor": _lokr_factor(shapes)}
    return settings | {"kind": "dora" if parts["magnitude"] else "lora"}


def _lokr_factor(shapes: Mapping[str, tuple[int, ...]]) -> int | None:
    from peft.tuners.lokr.layer import factorization

    sides = set()
    for key, small in shapes.items():
        if key.endswith(SMALL):
            stem = key.removesuffix(SMALL)
            ends = [shapes.get(stem + part, shapes.get(stem + LARGE, (1, 1))) for part in (LARGE_UP, LARGE_DOWN)]
            sides |= {(small[0], ends[0][0]), (small[-1], ends[1][-1])}
    factors = (None, *sorted({side for side, _ in sides}))
    return next((f for f in factors if all(factorization(a * b, f or -1) == (a, b) for a, b in sides)), None)


def from_tensors(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    layers: Layers,
    original: Rename,
    file: str,
    model: str,
) -> dict[str, Update]:
    """Read any of the formats. Every key must belong to a layer of `model`, and fit it."""
    by_stem = {style.stem(layer, original): layer for style in (*_ALSO_READ, *FORMATS.values()) for layer in layers}
    parts: dict[str, dict[str, Tensor]] = {}
    unmatched = []
    for key in tensors:
        if (match := _KEY.fullmatch(key)) and match[1] in by_stem:
            parts.setdefault(by_stem[match[1]], {})[str(match.lastgroup)] = tensors[key].float()
        else:
            unmatched.append(key)

    def misfit(detail: str) -> ReeltrainError:
        base = metadata.get(BASE_MODEL_KEY, "a model that it does not name")
        return ReeltrainError(
            f"{file} was made for {base}, and does not fit {model}: {detail}. Use its own base model."
        )

    if unmatched or not parts:
        raise misfit(f"{len(unmatched)} of its {len(tensors)} keys match no layer ({', '.join(unmatched[:2])})")
    updates = {}
    for layer, found in parts.items():
        update = _update(found, partial(_peft_scale, metadata, layer))
        if update is None:
            raise ReeltrainError(f"{file} holds only a part of the adapter of {layer}. Export or download it again.")
        if update.shape != layers[layer]:
            there, here = (" x ".join(map(str, shape)) for shape in (update.shape, layers[layer]))
            raise misfit(f"{layer} is {there} there, and {here} here")
        if isinstance(update, Decomposed) and metadata.get(_DORA_KEY) == _OVER_BASE_NORM:
            update = replace(update, over_base_norm=True)
        updates[layer] = update
    return updates


def _update(found: dict[str, Tensor], header_scale: Callable[[int], float]) -> Update | None:
    """None if the parts make no whole."""
    alpha = found.pop("alpha", None)

    def low_rank(down: Tensor, up: Tensor) -> LowRank:
        scale = header_scale(len(down)) if alpha is None else alpha.item() / len(down)
        return LowRank(down.flatten(1), up.flatten(1) * scale)

    if found.keys() == {"small", "large"}:
        return Kronecker(found["small"], found["large"])
    if found.keys() == {"small", "large_up", "large_down"}:
        return Kronecker(found["small"], low_rank(found["large_down"], found["large_up"]))
    if found.keys() - {"magnitude"} != {"down", "up"} or found["up"].shape[1] != len(found["down"]):
        return None
    direction = low_rank(found["down"], found["up"])
    if "magnitude" not in found:
        return direction
    return Decomposed(direction, found["magnitude"].flatten()) if len(found["magnitude"]) == len(direction.up) else None


def _peft_scale(metadata: Mapping[str, str], layer: str, rank: int) -> float:
    """diffusers keeps alpha in the file's header."""
    settings = json.loads(metadata.get("lora_adapter_metadata", "{}"))
    part, _, path = layer.partition(".")
    alpha = settings.get(f"{part}.lora_alpha", rank)
    for pattern, value in (settings.get(f"{part}.alpha_pattern") or {}).items():
        if f".{path}".endswith(f".{pattern.lstrip('^')}"):
            alpha = value
    return alpha / (rank**0.5 if settings.get(f"{part}.use_rslora") else rank)
