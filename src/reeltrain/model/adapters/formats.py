"""The key names that each tool gives a LoRA's tensors, for writing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError
from reeltrain.model.adapters.header import DORA_KEY, OVER_BASE_NORM
from reeltrain.model.adapters.kinds import LARGE, LARGE_DOWN, LARGE_UP, SMALL
from reeltrain.model.adapters.updates import Decomposed, Difference, Hadamard, Kronecker, LowRank, Update, row_norms

Rename = Callable[[str], str]
"""From a name in the transformer to the one in the original code."""


class Tensors(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, str]
    """What the file must say of them."""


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
    """The kinds of update that the tool reads."""
    magnitude: str = ".dora_scale"

    def stem(self, weight: str, original: Rename) -> str | None:
        part, _, path = weight.partition(".")
        prefix = self.transformer if part == "transformer" else self.text_encoder
        if part == "transformer" and self.original_names:
            path = original(path)
        path = path.removesuffix(".weight").removesuffix(".bias")
        return None if prefix is None else prefix + (path.replace(".", "_") if self.kohya_style else path)


_ALL_KINDS = ("lora", "dora", "lokr", "loha", "diff", "LyCORIS dora")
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


def usual_format(updates: Mapping[str, Update]) -> str:
    return "comfyui" if _beyond("diffusers", updates) else "diffusers"


def _beyond(format_name: str, updates: Mapping[str, Update]) -> str | None:
    """What the tool could not read."""
    kinds = {
        "LyCORIS dora" if isinstance(u, Decomposed) and (u.axis or u.direction.kind != "lora") else u.kind
        for u in updates.values()
    }
    if unread := sorted(kinds - set(FORMATS[format_name].kinds)):
        return " or ".join(unread)
    return "mix of lora and dora" if format_name == "diffusers" and len(kinds) > 1 else None


def to_tensors(
    updates: Mapping[str, Update], format_name: str, original: Rename, base: Callable[[str], Tensor]
) -> Tensors:
    """`updates` and `base` go by the weight's name.

    The scale is folded into the weights, so that strength 1 is the trained strength whether or not alpha is read.
    """
    style, written = FORMATS[format_name], Tensors({}, {})
    if unread := _beyond(format_name, updates):
        raise ReeltrainError(f"{format_name} reads no {unread} adapters. Use --format comfyui, kohya or model.")
    # diffusers takes one alpha for the whole file, so a layer of another rank would get another strength.
    directions = (update.direction if isinstance(update, Decomposed) else update for update in updates.values())
    rank = max((len(part.down) for part in directions if isinstance(part, LowRank)), default=0)
    for name, update in updates.items():
        stem = style.stem(name, original)
        if stem is None:
            raise ReeltrainError(f"The {format_name} format has no place for a text-encoder LoRA. Export as diffusers.")
        parts = {}
        if isinstance(update, Decomposed):
            weight = base(name)
            # ComfyUI divides by the norm of the base row, and not of the adapted one.
            over_base = format_name == "comfyui" and update.axis == 0
            parts[style.magnitude] = _magnitude(update, weight, style, over_base_norm=over_base)
            written.header.update({DORA_KEY: OVER_BASE_NORM} if over_base else {})
            update = update.direction
        if isinstance(update, LowRank) and format_name == "diffusers" and (missing := rank - len(update.down)):
            down = torch.cat([update.down, update.down.new_zeros(missing, *update.down.shape[1:])])
            update = LowRank(down, functional.pad(update.up, (0, missing)))
        parts |= _parts(update, style, is_bias=name.endswith(".bias"))
        written.tensors.update({stem + ending: tensor for ending, tensor in parts.items()})
    return written


def _magnitude(update: Decomposed, weight: Tensor, style: LoraFormat, *, over_base_norm: bool) -> Tensor:
    magnitude = update.magnitude
    if over_base_norm != update.over_base_norm:
        magnitude = update.gains(weight) * row_norms(weight if over_base_norm else update.direction.merged(weight))
    if not style.original_names and weight.ndim == 2:
        return magnitude
    axis = update.axis if style.original_names else 1  # peft lays a convolution's along its output's channels
    return magnitude.reshape([-1 if index == axis else 1 for index in range(weight.ndim)])


def _parts(update: Update, style: LoraFormat, *, is_bias: bool) -> dict[str, Tensor]:
    def alpha(part: LowRank) -> dict[str, Tensor]:
        return {".alpha": torch.tensor(float(len(part.down)))} if style.kohya_style else {}

    match update:
        case LowRank(down, up):
            return {style.down: down, style.up: up.reshape(*up.shape, *[1] * (down.ndim - 2))} | alpha(update)
        case Kronecker(small, LowRank(down, up) as large):
            return {SMALL: small, LARGE_DOWN: down.flatten(1), LARGE_UP: up} | alpha(large)
        case Kronecker(small, Tensor() as whole):
            return {SMALL: small, LARGE: whole}
        case Hadamard(first, second):
            ups = {".hada_w1_a": first.up, ".hada_w2_a": second.up}
            return ups | {".hada_w1_b": first.down.flatten(1), ".hada_w2_b": second.down.flatten(1)} | alpha(first)
        case Difference(values):
            return {".diff_b" if is_bias else ".diff": values}
    raise TypeError(f"A {update.kind} update is not written as it is.")
