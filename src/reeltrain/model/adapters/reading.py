"""Reading any tool's LoRA files. Keys that cannot be applied are always reported."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.model.adapters.formats import (
    DORA_KEY,
    OVER_BASE_NORM,
    WHOLE,
    WeightNames,
    is_text_encoder_key,
    split_key,
)
from reeltrain.model.adapters.header import BASE_MODEL_KEY, PEFT_CONFIG, PEFT_PREFIX, LoraHeader, PeftConfig
from reeltrain.model.adapters.updates import Decomposed, Difference, Hadamard, Kronecker, LowRank, Replacement, Update
from reeltrain.model.weights.reading import read_weights

logger = logging.getLogger(__name__)

Shape = tuple[int, ...]
Parts = Mapping[str, str]
"""The file's key for each part of one layer's adapter."""
Build = Callable[[Shape], Update]
"""Reads the update for a weight of this shape."""

_MAGNITUDES = {"magnitude", "dora_scale"}
# Parts that are a complete update, and the endings that their weight's name may have after the stem.
_STANDALONE = {"diff_b": [".bias"], "up_bias": [".bias"], "diff_m": [".modulation", ".scale_shift_table"], WHOLE: [""]}
_STANDALONE["diff"] = [".weight", ""]
# The (up, down, Tucker core) parts of each matrix that may be stored factorised.
_FACTORS = {
    "lora": ("up", "down", "mid"),
    "lokr_w1": ("lokr_w1_a", "lokr_w1_b", ""),
    "lokr_w2": ("lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    "hada_w1": ("hada_w1_a", "hada_w1_b", "hada_t1"),
    "hada_w2": ("hada_w2_a", "hada_w2_b", "hada_t2"),
}
_KINDS = ({"lora"}, {"lokr_w1", "lokr_w2"}, {"hada_w1", "hada_w2"})


class LoraFile(LoraHeader):
    """A LoRA, DoRA, LoKr, LoHa or difference file. Opening it reads the header, and no tensor."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ReeltrainError(f"The LoRA file {path} does not exist. Give the path of a .safetensors file.")
        self._tensors = read_weights([path])
        self._layers: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self._tensors:
            stem, part = split_key(key)
            if (other := self._layers[stem].setdefault(part, key)) != key:
                raise ReeltrainError(f"{path} holds two adapters, as in {other} and {key}. Save each in its own file.")
        if all(parts.keys() == {WHOLE} for parts in self._layers.values()):
            raise ReeltrainError(
                f"{path} holds no LoRA, DoRA, LoKr, LoHa or difference, but keys such as {_listed(self._tensors)}. "
                "If these are a model's own weights, give the file as model.transformer."
            )
        super().__init__(path, list(self._layers))
        has_peft_keys = any(stem.startswith(PEFT_PREFIX) for stem in self._layers)
        self._peft = PeftConfig.of(path, self.header, has_peft_keys=has_peft_keys)

    @property
    def adapts_text_encoder(self) -> bool:
        return any(map(is_text_encoder_key, self._layers))

    @property
    def peft_config(self) -> Mapping[str, Any] | None:
        return self._peft.values if self._peft else None

    def implied_settings(self) -> dict[str, Any]:
        """Returns the `lora` recipe keys with which training can continue from this file."""
        from peft.tuners.lokr.layer import factorization

        layers = [parts for parts in self._layers.values() if self._matrices(parts)]
        settings: dict[str, Any] = {"text_encoder": self.adapts_text_encoder}
        ranks = [rank for parts in layers if (rank := self._rank(parts, ("lora", "lokr_w2")))]
        if ranks := ranks or [max(self._shape(parts, "lokr_w2")) for parts in layers if "lokr_w2" in parts]:
            settings["rank"] = max(ranks)
        sides = {
            side
            for parts in layers
            if "lokr_w1" in (sizes := self._matrices(parts) or {})
            for side in zip(sizes["lokr_w1"], sizes["lokr_w2"], strict=True)
        }
        if not sides:
            return settings | {"kind": "dora" if any(_MAGNITUDES & parts.keys() for parts in layers) else "lora"}
        factors = (None, *sorted({side for side, _ in sides}))
        fitting = (f for f in factors if all(factorization(a * b, f or -1) == (a, b) for a, b in sides))
        return settings | {"kind": "lokr", "factor": next(fitting, None)}

    def updates(self, names: WeightNames, stems: Collection[str]) -> dict[str, Callable[[], Update]]:
        """Checks the layers in `stems`, and returns a reader of each one's update, by the weight's name."""
        prefix = names.unknown_prefix(stem for stem in stems if WHOLE not in self._layers[stem])
        find = partial(names.find, own_names=names.uses_own_names([stem.removeprefix(prefix) for stem in stems]))
        updates: dict[str, Callable[[], Update]] = {}
        skipped: list[str] = []
        unknown: list[str] = []
        for stem in stems:
            for endings, keys, size, build in self._entries(stem):
                name = next(filter(None, (find(stem.removeprefix(prefix) + end) for end in endings)), None)
                if name is None:
                    # A key with no adapter ending is either a full weight of a missing layer, or an unknown kind.
                    is_whole = endings == _STANDALONE[WHOLE]
                    (unknown if is_whole and not _is_in_missing_layer(stem, names) else skipped).extend(keys)
                elif name in updates:
                    raise ReeltrainError(f"{self.path} changes {name} twice, once by {keys[0]}. Remove one of them.")
                elif self._fits(name, size, keys, names):
                    updates[name] = partial(build, names.shapes[name])
        if unknown:
            kinds = Counter(re.sub(r".*?\.((?:[^.]+\.)?(?:weight|bias)|[^.]+)$", r"\1", key) for key in unknown)
            raise ReeltrainError(
                f"{self.path} has {len(unknown)} keys of a kind that reeltrain does not read, ending in "
                f"{_listed(kinds)} (such as {unknown[0]}). It reads LoRA, DoRA, LoKr, LoHa, differences and whole "
                "weights. Merge the file into its model with the tool that made it, and name that model."
            )
        if not updates:
            raise self._mismatch(names, f"none of its keys names a layer of it (it has {_listed(skipped)})")
        if skipped:
            logger.warning(
                "%d of the %d keys of %s are skipped, since %s lacks their layers: %s.",
                *(len(skipped), len(self._tensors), self.path, names.model, _listed(_without_numbers(skipped), 8)),
            )
        self._warn_if_alpha_missing()
        return updates

    def _entries(self, stem: str) -> Iterator[tuple[list[str], list[str], Shape | None, Build]]:
        """Yields, for each weight that a stem changes: its possible name endings, the keys, their shape, a reader."""
        parts = self._layers[stem]
        for part in parts.keys() & _STANDALONE.keys():
            yield _STANDALONE[part], [parts[part]], self._shape(parts, part), partial(self._single, stem, part)
        if keys := [key for part, key in parts.items() if part not in _STANDALONE and part != "alpha"]:
            sizes = self._matrices(parts)
            size = sizes and (sizes.get("lora") or sizes.get("hada_w1") or _kronecker_size(sizes))
            keys += [parts["alpha"]] if "alpha" in parts else []
            yield [".weight"], keys, size or None, partial(self._adapter, stem)

    def _fits(self, name: str, size: Shape | None, keys: list[str], names: WeightNames) -> bool:
        shape = names.shapes[name]
        if size is None:
            shapes = ", ".join(f"{key} ({_shape_text(self._tensors.shapes[key])})" for key in keys)
            raise ReeltrainError(f"{self.path} has no whole adapter for {name}, but only {shapes}. Save it again.")
        rows, rest = shape[0] if shape else 1, math.prod(shape[1:])
        if [n for n in size if n != 1] not in ([n for n in shape if n != 1], [n for n in (rows, rest) if n != 1]):
            if len(shape) > 2 and size[:1] == (rows,) and rows > 1 and math.prod(size[1:]) % math.prod(shape[2:]) == 0:
                # The patch embeddings of text-to-video and image-to-video models differ in this alone.
                logger.warning("%s of %s is skipped, since it is for other input channels.", keys[0], self.path)
                return False
            raise self._mismatch(
                names, f"{name.removesuffix('.weight')} is {_shape_text(size)} there, and {_shape_text(shape)} here"
            )
        for key in keys:
            part, stored = split_key(key).part, self._tensors.shapes[key]
            length = 1 if part == "alpha" else shape[_axis(part, stored)] if part in _MAGNITUDES else None
            if length not in (None, math.prod(stored)):
                raise ReeltrainError(
                    f"{self.path}: {key} is {_shape_text(stored)}, and should hold {length}. Save it again."
                )
        return True

    def _mismatch(self, names: WeightNames, detail: str) -> ReeltrainError:
        base = self.header.get(BASE_MODEL_KEY, "a model that it does not name")
        return ReeltrainError(
            f"{self.path} was made for {base}, and does not fit {names.model}: {detail}. Use its own base model."
        )

    def _warn_if_alpha_missing(self) -> None:
        if self._peft or any("alpha" in parts for parts in self._layers.values()):
            return
        stated = self.header.get("ss_network_alpha"), self.header.get("ss_network_dim")
        if any(stem.startswith(PEFT_PREFIX) for stem in self._layers):
            why = f"peft keeps it in {PEFT_CONFIG}, which is not beside the file"
        elif all(stated) and len({str(value).removesuffix(".0") for value in stated}) > 1:
            why = f"its header tells of alpha {stated[0]} at rank {stated[1]}, which a converter may have folded in"
        else:
            return
        logger.warning("%s has no alpha, so it is taken to equal the rank: %s.", self.path, why)

    def _shape(self, parts: Parts, part: str) -> Shape:
        return self._tensors.shapes[parts[part]]

    def _matrices(self, parts: Parts) -> dict[str, tuple[int, int]] | None:
        """Returns the size of each matrix that the parts form, or None if they are no complete adapter."""
        sizes, used = {}, {"alpha", *_MAGNITUDES, *_STANDALONE}
        for matrix, (up, down, core) in _FACTORS.items():
            names = [matrix] if matrix in parts else [part for part in (up, down, core) if part in parts]
            shapes = [self._shape(parts, part) for part in names]
            if any(len(shape) < 2 or 0 in shape for shape in shapes):
                return None
            flat = [(shape[0], math.prod(shape[1:])) for shape in shapes]
            if names == [matrix]:
                sizes[matrix] = flat[0]
            elif names == [up, down] and flat[0][1] == flat[1][0]:
                sizes[matrix] = flat[0][0], flat[1][1]
            elif names == [up, down, core]:
                rows, rank = flat[0] if matrix == "lora" else flat[0][::-1]
                if shapes[2][:2] != (rank, flat[1][0]):
                    return None
                sizes[matrix] = rows, flat[1][1] * math.prod(shapes[2][2:])
            else:
                continue
            used |= set(names)
        agree = sizes.get("hada_w1") == sizes.get("hada_w2")
        return sizes if set(sizes) in _KINDS and agree and parts.keys() <= used else None

    def _rank(self, parts: Parts, matrices: Collection[str] = ("lora", "lokr_w2", "lokr_w1", "hada_w1")) -> int | None:
        downs = (_FACTORS[matrix][1] for matrix in matrices)
        return next((self._shape(parts, down)[0] for down in downs if down in parts), None)

    def _read(self, key: str) -> Tensor:
        tensor = self._tensors[key]
        if tensor.ndim > 1 and not tensor.is_floating_point():
            raise ReeltrainError(f"{self.path}: {key} is quantised to {tensor.dtype}. Use the unquantised LoRA.")
        if not (tensor := tensor.float()).isfinite().all():
            raise ReeltrainError(f"{self.path}: {key} holds NaN or infinity. Use an earlier checkpoint of that LoRA.")
        return tensor

    def _scale(self, stem: str) -> float:
        parts = self._layers[stem]
        rank = self._rank(parts)
        if "alpha" in parts:  # LyCORIS does not scale a LoKr of two whole matrices
            return self._read(parts["alpha"]).item() / rank if rank else 1.0
        return self._peft.scale(stem, rank) if self._peft else 1.0

    def _single(self, stem: str, part: str, shape: Shape) -> Update:
        values = self._read(self._layers[stem][part]).reshape(shape)
        if part == WHOLE:
            return Replacement(values)
        return Difference(values * self._scale(stem) if part == "up_bias" else values)

    def _adapter(self, stem: str, shape: Shape) -> Update:
        parts, scale = self._layers[stem], self._scale(stem)

        def product(matrix: str, factor: float = 1.0) -> LowRank:
            up, down, core = (self._read(parts[part]) if part in parts else None for part in _FACTORS[matrix])
            assert up is not None
            assert down is not None
            if core is not None:
                up, down = up if matrix == "lora" else up.T, torch.einsum("ab...,bi->ai...", core, down.flatten(1))
            return LowRank(down.flatten(1), up.flatten(1) * factor)

        update: Update
        if "down" in parts:
            flat = product("lora", scale)
            update = LowRank(flat.down.reshape(-1, *shape[1:]), flat.up)
        elif "hada_w1_a" in parts:
            update = Hadamard(product("hada_w1", scale), product("hada_w2"))
        else:
            small = self._read(parts["lokr_w1"]).flatten(1) if "lokr_w1" in parts else product("lokr_w1").product()
            update = Kronecker(
                small * scale, self._read(parts["lokr_w2"]) if "lokr_w2" in parts else product("lokr_w2")
            )
        for part in _MAGNITUDES & parts.keys():
            axis = _axis(part, self._shape(parts, part))
            over_base_norm = axis == 0 and self.header.get(DORA_KEY) == OVER_BASE_NORM
            return Decomposed(update, self._read(parts[part]).flatten(), over_base_norm, axis)
        return update


def _is_in_missing_layer(stem: str, names: WeightNames) -> bool:
    layer, _, leaf = stem.rpartition(".")
    return leaf in ("weight", "bias") and not names.find(f"{layer.rpartition('.')[0]}.weight")


def _axis(part: str, shape: Shape) -> int:
    return int(part == "dora_scale" and len(shape) > 1 and shape[0] == 1 < shape[1])


def _kronecker_size(sizes: Mapping[str, tuple[int, int]]) -> Shape:
    return tuple(one * other for one, other in zip(sizes["lokr_w1"], sizes["lokr_w2"], strict=True))


def _without_numbers(keys: list[str]) -> Collection[str]:
    """Returns one example stem for each layer, not one for each block."""
    return {
        re.sub(r"(?<=[._])\d+(?=[._])", "", stem): stem for key in reversed(keys) for stem in [split_key(key).stem]
    }.values()


def _listed(names: Collection[str], most: int = 3) -> str:
    return ", ".join(sorted(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _shape_text(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "one number"
