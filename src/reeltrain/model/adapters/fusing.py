"""Converting to and from other tools' weights that fuse several of ours (such as qkv), or reorder one's rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.model.adapters.updates import Decomposed, Difference, LowRank, Replacement, Update
from reeltrain.model.weights.reading import Shapes, Weights


class Placement(NamedTuple):
    """The position of a weight's rows in other tools' files."""

    in_file: str
    """The name in a single file of the whole model."""
    in_comfyui: str
    chunks: tuple[int, ...] = (0,)
    chunk_count: int = 1
    """The fused tensor's rows form this many equal chunks. The weight consists of `chunks`, in that order."""

    def shape(self, own: Sequence[int]) -> tuple[int, ...]:
        return (own[0] // len(self.chunks) * self.chunk_count, *own[1:])

    def extract(self, fused: Tensor) -> Tensor:
        return torch.cat([fused.chunk(self.chunk_count)[chunk] for chunk in self.chunks])

    def embed(self, own: Tensor) -> Tensor:
        """Returns the fused tensor that holds this weight, with zeros in the rows of the others."""
        rows = dict(zip(self.chunks, own.chunk(len(self.chunks)), strict=True))
        return torch.cat([rows.get(chunk, torch.zeros_like(rows[self.chunks[0]])) for chunk in range(self.chunk_count)])


Place = Callable[[str], Placement]


def fused_weights(weights: Weights, place: Place) -> Weights:
    parts = defaultdict(list)
    for name in weights:
        parts[place(name).in_file].append(name)

    def read(names: list[str]) -> Tensor:
        return torch.stack([place(name).embed(weights[name]) for name in names]).sum(0)

    shapes = {fused: place(first).shape(weights.shapes[first]) for fused, (first, *_) in parts.items()}
    return Weights({fused: partial(read, names) for fused, names in parts.items()}, shapes)


def split_weights(stored: Weights, own: Shapes, place: Place) -> Weights:
    """Splits a file's fused weights into the model's `own`. Other tensors keep their names."""

    def read(name: str) -> Tensor:
        return place(name).extract(stored[place(name).in_file])

    found = {name: at.in_file for name in own if stored.shapes.get((at := place(name)).in_file) == at.shape(own[name])}
    used = set(found.values())
    split = Weights({name: partial(read, name) for name in found}, {name: own[name] for name in found})
    return stored.renamed(lambda name: None if name in used else name).overlaid(split)


def can_be_fused(updates: Mapping[str, Update], place: Place) -> bool:
    return all(
        isinstance(update, LowRank | Difference) or place(name).chunk_count == 1 for name, update in updates.items()
    )


def fused_updates(updates: Mapping[str, Update], place: Place) -> dict[str, Update]:
    """Fuses updates as ComfyUI fuses their weights. LoRAs on q, k and v become one of three times the rank."""
    if not can_be_fused(updates, place):
        raise ReeltrainError(
            "ComfyUI holds this model's q, k and v as one weight, and only plain LoRAs can be joined into one for it. "
            "Use --format original, which merges the adapter into the model."
        )
    fused: dict[str, Update] = {}
    groups = defaultdict(list)
    for name, update in updates.items():
        if (at := place(name)).chunk_count == 1:
            fused[name] = update
        else:
            groups[at.in_comfyui].append((at, update))
    for name, parts in groups.items():
        plain = [LowRank(one.down, at.embed(one.up)) for at, one in parts if isinstance(one, LowRank)]
        whole = [at.embed(one.values) for at, one in parts if isinstance(one, Difference)]
        if whole:
            fused[name] = Difference(torch.stack(whole + [one.product() for one in plain]).sum(0))
        else:
            fused[name] = LowRank(torch.cat([one.down for one in plain]), torch.cat([one.up for one in plain], dim=1))
    return fused


def fused_shapes(own: Shapes, place: Place) -> dict[str, tuple[int, ...]]:
    """Returns the names and shapes of the fused weights that another tool's LoRA may target."""
    return {other: at.shape(shape) for name, shape in own.items() for at in [place(name)] for other in at[:2]}


def split_updates(
    updates: Mapping[str, Callable[[], Update]], own: Shapes, place: Place
) -> dict[str, Callable[[], Update]]:
    """Splits updates of fused weights into updates of the model's `own` weights."""
    split = {name: read for name, read in updates.items() if name in own}
    for name, shape in own.items():
        at = place(name)
        for other in {at.in_file, at.in_comfyui}.intersection(updates) - {name}:
            if name in split:
                raise ReeltrainError(f"A LoRA changes {name} twice, once as {other}. Remove one of them from its file.")
            split[name] = partial(_rows, updates[other], at, at.shape(shape))
    return split


def _rows(read: Callable[[], Update], at: Placement, shape: tuple[int, ...]) -> Update:
    update = read()
    if at.chunk_count == 1:
        return update
    match update:
        case LowRank(down, up):
            return LowRank(down, at.extract(up))
        case Replacement(values):
            return Replacement(at.extract(values))
        case Decomposed(direction, magnitude, axis=0):
            return replace(update, direction=_rows(lambda: direction, at, shape), magnitude=at.extract(magnitude))
        case Decomposed():
            raise ReeltrainError(f"A DoRA by columns of {at.in_comfyui} cannot be split. Merge it with its own tool.")
    return Difference(at.extract(update.delta(torch.zeros(shape))))
