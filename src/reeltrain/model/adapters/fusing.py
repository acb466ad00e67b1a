"""Converting to and from other tools' weights that fuse several of ours (such as qkv), or reorder one's rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.model.adapters.updates import Decomposed, Difference, Kronecker, LowRank, Replacement, Update, row_norms
from reeltrain.model.weights.reading import Shapes, Weights


class Placement(NamedTuple):
    """The position of a weight's rows in other tools' files."""

    in_file: str
    """The name in a single file of the whole model."""
    in_comfyui: str
    chunks: tuple[int, ...] = (0,)
    chunk_count: int = 1
    """The fused tensor's rows form this many equal chunks. The weight consists of `chunks`, in that order."""
    apart_in_code: bool = False
    """Whether the makers' own code, and the trainers built on it, keep this weight as a layer of its own."""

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
        return _total(place(name).embed(weights[name]) for name in names)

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


def fused_updates(updates: Mapping[str, Update], place: Place, base: Weights) -> dict[str, Update]:
    """Returns exactly equal updates of the fused weights, by `in_file`. Only a DoRA reads the `base` weights.

    LoRAs on q, k and v become one of three times the rank, and so do DoRAs. Kronecker products cannot be stacked, so
    LoKrs become a LoRA of a higher rank, or the whole difference where that is smaller.
    """
    members = defaultdict(list)
    for name in {**base.shapes, **updates}:
        members[place(name).in_file].append(name)
    return {
        fused: _fused({name: updates.get(name) for name in members[fused]}, place, base)
        for fused in dict.fromkeys(place(name).in_file for name in updates)
    }


def _fused(group: Mapping[str, Update | None], place: Place, base: Weights) -> Update:
    """`group` has the weights that make up one fused weight, with None for those that are not adapted."""
    parts = {name: update for name, update in group.items() if update}
    (name, first), at = next(iter(parts.items())), place(next(iter(parts)))
    if at.chunk_count == 1:
        return first
    if len(group) == 1 and isinstance(first, Kronecker) and len(first.small) % at.chunk_count == 0:
        return replace(first, small=at.embed(first.small))
    by_rows = {name: part for name, part in parts.items() if isinstance(part, Decomposed) and part.axis == 0}
    if by_rows.keys() == parts.keys():
        directions = {name: by_rows[name].direction if name in by_rows else None for name in group}
        norms = (place(name).embed(row_norms(_merged(group[name], base[name].float()))) for name in group)
        signs = (place(name).embed((part.magnitude < 0).float()) for name, part in by_rows.items())
        return Decomposed(_fused(directions, place, base), _total(norms) * (1 - 2 * _total(signs)))
    plain = {name: low for name, part in parts.items() if (low := _low_rank(part))}
    rows, columns, *_ = at.shape(base.shapes[name])
    is_small = sum(len(low.down) for low in plain.values()) * (rows + columns) <= rows * columns
    if plain.keys() == parts.keys() and (is_small or all(isinstance(part, LowRank) for part in parts.values())):
        ups = [place(name).embed(low.up) for name, low in plain.items()]
        return LowRank(torch.cat([low.down for low in plain.values()]), torch.cat(ups, dim=1))
    return Difference(_total(place(name).embed(part.delta(base[name].float())) for name, part in parts.items()))


def _merged(update: Update | None, weight: Tensor) -> Tensor:
    return update.merged(weight) if update else weight


def _low_rank(update: Update) -> LowRank | None:
    match update:
        case Kronecker(small, LowRank(down, up)):
            identity = torch.eye(len(small), device=small.device)
            return LowRank(torch.kron(small.contiguous(), down.flatten(1)), torch.kron(identity, up.contiguous()))
    return update if isinstance(update, LowRank) else None


def _total(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).sum(0)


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
        case LowRank(down, up):  # `fused_updates` gives each weight its own ranks, which are zero for the others
            used = at.extract(up).any(0)
            used[0] |= not used.any()
            return LowRank(down[used], at.extract(up)[:, used])
        case Replacement(values):
            return Replacement(at.extract(values))
        case Decomposed(direction, magnitude, axis=0):
            return replace(update, direction=_rows(lambda: direction, at, shape), magnitude=at.extract(magnitude))
        case Decomposed():
            raise ReeltrainError(f"A DoRA by columns of {at.in_comfyui} cannot be split. Merge it with its own tool.")
    return Difference(at.extract(update.delta(torch.zeros(shape))))
