"""From the keys of any tool's LoRA file to the weights of a model."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from reeltrain.model.adapters.formats import Rename

# The ending of a key, for each part of an adapter. The first that fits counts.
_NAME = r"(?:\.\w+)??"  # of a peft adapter, such as `default`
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
# With underscores for dots, as kohya's keys have them.
_PREFIX = re.compile(
    r"(?:base_model|diffusion_model|model|module|pipe|dit2?|unet|transformer(?:_[12])?|lora|lycoris|"
    r"text_encoders?|te1?|u?m?t5xxl)_+"
)
_SECOND_EXPERT = re.compile(r"(?:^|[._])(?:transformer_2|dit2)[._]")
_TEXT = re.compile(r"(?:base_model\.model\.)?(?:lora_)?(?:text_encoders?|te\d?)[._]")
_OWN_NAMES_FIRST = ("transformer.", "transformer_2.", "base_model.")
WHOLE = "whole"


class Key(NamedTuple):
    stem: str
    part: str
    """`WHOLE` where the key has no adapter's ending, and may be the name of a weight."""


def split_key(key: str) -> Key:
    plain = _WRAPPERS.sub("", key).replace("_lora.down.", ".lora_down.").replace("_lora.up.", ".lora_up.")
    if match := _KEY.fullmatch(plain):
        return Key(match[1], str(match.lastgroup))
    return Key(plain.replace(".set_weight", ".weight"), WHOLE)


def is_of_text_encoder(stem: str) -> bool:
    return _TEXT.match(stem) is not None


def is_of_second_expert(stem: str) -> bool:
    return _SECOND_EXPERT.search(stem) is not None


class WeightNames:
    """A model's weights, under its own names and those of the original code."""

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
        """`path` is a weight's name as a file has it, behind the prefixes of any known tool."""
        if is_of_text_encoder(path):
            return _look_up(self._text, path)
        first, second = (self._own, self._original) if own_names else (self._original, self._own)
        if found := _look_up(first, path):
            return found
        # The two number their norms differently, so only a matrix may go by the naming that the file does not use.
        found = _look_up(second, path)
        shape = found and self.shapes.get(found.removesuffix("bias") + "weight", self.shapes[found])
        return found if shape and len(shape) > 1 else None

    def uses_own_names(self, stems: Collection[str]) -> bool:
        """Whether a file has the names of diffusers, and not those of the original code."""
        own, original = (sum(bool(_look_up(t, f"{s}.weight")) for s in stems) for t in (self._own, self._original))
        return own > original or (own == original and any(stem.startswith(_OWN_NAMES_FIRST) for stem in stems))

    def unknown_prefix(self, stems: Iterable[str]) -> str:
        """What all of the transformer's keys start with, if only that keeps them from matching."""
        paths = [f"{stem}.weight" for stem in stems if not is_of_text_encoder(stem)]
        for end in (0, *(match.end() for match in re.finditer(r"\.", paths[0][:256]))) if paths else ():
            prefix = paths[0][:end]
            if all(path.startswith(prefix) for path in paths) and any(self.find(path[end:]) for path in paths):
                # What follows a numbered block is a layer inside it, whatever else of that name the model has.
                return "" if re.search(r"\.\d+\.", prefix) else prefix
        return ""


def _look_up(table: Mapping[str, str], path: str) -> str | None:
    rest = _flat(path)
    while rest not in table and (prefix := _PREFIX.match(rest)):
        rest = rest[prefix.end() :]
    return table.get(rest)


def _flat(name: str) -> str:
    return name.replace(".", "_")
