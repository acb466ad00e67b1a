"""The key names that each tool gives a LoRA's tensors: matching them to a model's weights, and writing them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError
from reeltrain.model.adapters.kinds import LARGE, LARGE_DOWN, LARGE_UP, SMALL
from reeltrain.model.adapters.updates import Decomposed, Difference, Hadamard, Kronecker, LowRank, Update, row_norms

Rename = Callable[[str], str]
"""Translates a name in the transformer to the one in the original code."""
DORA_KEY, OVER_BASE_NORM = "reeltrain.dora_scale", "over the base weight's norm"

# The pattern that ends a key, for each part of an adapter. The first match wins.
_NAME = r"(?:\.\w+)??"  # a peft adapter's name, such as `default`
_ENDINGS = {
    "down": rf"(?:lora[_.]A|lora[_.]down|lora_linear_layer\.down){_NAME}(?:\.weight)?",
    "up_bias": rf"lora[_.](?:B|up){_NAME}\.bias",
    "up": rf"(?:lora[_.]B|lora[_.]up|lora_linear_layer\.up){_NAME}(?:\.weight)?",
    "mid": r"lora_mid\.weight",
    "alpha": r"alpha|lora_alpha",
    "dora_scale": r"dora_scale",
    "magnitude": rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    **{part: part + _NAME for part in ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b")},
    **{part: part + _NAME for part in ("lokr_t2", "hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")},
    **{part: part + _NAME for part in ("hada_t1", "hada_t2")},
    "diff": r"diff|w_norm",
    "diff_b": r"diff_b|b_norm",
    "diff_m": r"diff_m",
}
_KEY = re.compile(rf"(.+?)\.(?:{'|'.join(f'(?P<{part}>{ending})' for part, ending in _ENDINGS.items())})")
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_\w+_wrapped_module|base_layer|modules_to_save(?:\.default)?|processor)\."
)
# Known tools' prefixes, with underscores for dots as in kohya's keys.
_PREFIX = re.compile(
    r"(?:base_model|diffusion_model|model|module|pipe|dit2?|unet|transformer(?:_[12])?|lora|lycoris|"
    r"text_encoders?|te1?|u?m?t5xxl)_+"
)
_TEXT = re.compile(r"(?:base_model\.model\.)?(?:lora_)?(?:text_encoders?|te\d?)[._]")
_DIFFUSERS_PREFIXES = ("transformer.", "transformer_2.", "base_model.")
WHOLE = "whole"


class Key(NamedTuple):
    stem: str
    part: str
    """A name from `_ENDINGS`, or `WHOLE` if the key has no adapter ending and may name a full weight."""


def split_key(key: str) -> Key:
    plain = _WRAPPERS.sub("", key).replace("_lora.down.", ".lora_down.").replace("_lora.up.", ".lora_up.")
    if match := _KEY.fullmatch(plain):
        return Key(match[1], str(match.lastgroup))
    return Key(plain.replace(".set_weight", ".weight"), WHOLE)


def is_text_encoder_key(stem: str) -> bool:
    return _TEXT.match(stem) is not None


class WeightNames:
    """Looks up a model's weights by diffusers' names or by the original code's."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], original: Rename, model: str) -> None:
        self.shapes, self.model = shapes, model
        self._own, self._original, self._text = {}, {}, {}
        for name in shapes:
            component, _, path = name.partition(".")
            if component == "transformer":
                self._own[_flat(path)] = self._original[_flat(original(path))] = name
            else:
                self._text[_flat(path)] = name

    def find(self, path: str, *, own_names: bool = True) -> str | None:
        """Returns the model's name for a weight as a file names it, after the prefixes of any known tool."""
        if is_text_encoder_key(path):
            return _look_up(self._text, path)
        first, second = (self._own, self._original) if own_names else (self._original, self._own)
        if found := _look_up(first, path):
            return found
        # The two namings number their norms differently, so only matrices may fall back on the other naming.
        found = _look_up(second, path)
        shape = found and self.shapes.get(found.removesuffix("bias") + "weight", self.shapes[found])
        return found if shape and len(shape) > 1 else None

    def uses_own_names(self, stems: Collection[str]) -> bool:
        """Whether a file has the names of diffusers, and not those of the original code."""
        own, original = (sum(bool(_look_up(t, f"{s}.weight")) for s in stems) for t in (self._own, self._original))
        return own > original or (own == original and any(stem.startswith(_DIFFUSERS_PREFIXES) for stem in stems))

    def unknown_prefix(self, stems: Iterable[str]) -> str:
        """Returns the prefix that all transformer keys share, if removing it makes them match."""
        paths = [f"{stem}.weight" for stem in stems if not is_text_encoder_key(stem)]
        for end in (0, *(match.end() for match in re.finditer(r"\.", paths[0][:256]))) if paths else ():
            prefix = paths[0][:end]
            if all(path.startswith(prefix) for path in paths) and any(self.find(path[end:]) for path in paths):
                # A numbered block is never a prefix, even if a layer inside it shares its name with an outer layer.
                return "" if re.search(r"\.\d+\.", prefix) else prefix
        return ""


def _look_up(table: Mapping[str, str], path: str) -> str | None:
    rest = _flat(path)
    while rest not in table and (prefix := _PREFIX.match(rest)):
        rest = rest[prefix.end() :]
    return table.get(rest)


def _flat(name: str) -> str:
    return name.replace(".", "_")


class LoraTensors(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, str]
    """Metadata that must be written with the tensors."""


@dataclass(frozen=True)
class LoraFormat:
    transformer: str
    text_encoder: str | None
    """Key prefixes of the transformer and the text encoder; None if the tool reads no text-encoder LoRA."""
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
    return "comfyui" if _unsupported("diffusers", updates) else "diffusers"


def _unsupported(format_name: str, updates: Mapping[str, Update]) -> str | None:
    """Describes what in `updates` the format cannot hold; None if it can hold them all."""
    kinds = {
        "LyCORIS dora" if isinstance(u, Decomposed) and (u.axis or u.direction.kind != "lora") else u.kind
        for u in updates.values()
    }
    if unsupported := sorted(kinds - set(FORMATS[format_name].kinds)):
        return " or ".join(unsupported)
    return "mix of lora and dora" if format_name == "diffusers" and len(kinds) > 1 else None


def to_tensors(
    updates: Mapping[str, Update], format_name: str, original: Rename, base: Callable[[str], Tensor]
) -> LoraTensors:
    """Converts updates, keyed by weight name, to a format's tensors. `base` reads a base weight by name.

    The scale is folded into the weights, so that strength 1 is the trained strength whether or not alpha is read.
    """
    style, written = FORMATS[format_name], LoraTensors({}, {})
    if unsupported := _unsupported(format_name, updates):
        raise ReeltrainError(f"{format_name} reads no {unsupported} adapters. Use --format comfyui, kohya or model.")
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
    axis = update.axis if style.original_names else 1  # peft puts a convolution's magnitudes on axis 1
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
