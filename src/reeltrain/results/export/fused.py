"""A LoRA's layers as the tool that reads it has them, for models whose q, k and v are one weight elsewhere."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import size_text
from reeltrain.families.denoiser import Denoiser, placement_in_denoiser
from reeltrain.families.family import Family
from reeltrain.model.adapters.config import LoraConfig
from reeltrain.model.adapters.formats import FORMATS, Rename, to_tensors
from reeltrain.model.adapters.fusing import Place, Placement, fused_updates, fused_weights
from reeltrain.model.adapters.kinds import adapted_layers, learned_update
from reeltrain.model.adapters.updates import Update
from reeltrain.model.names import TRANSFORMER, named_weights
from reeltrain.model.weights.reading import Weights

_LARGEST_FILE = 4 << 30
_Read = Callable[[str], Tensor]


def _place_in(format_name: str, family: Family) -> Place | None:
    """Returns the placement whose `in_file` is the weight that the format's tool has. None if that is our own."""
    if not (FORMATS[format_name].original_names and (place := placement_in_denoiser(family))):
        return None

    def in_tool(name: str) -> Placement:
        if format_name == "comfyui":
            return place(name)._replace(in_file=place(name).in_comfyui)
        if place(name).apart_in_code:
            original = TRANSFORMER + family.original_name(name.removeprefix(TRANSFORMER))
            return Placement(original, original)
        return place(name)

    return in_tool


def is_fused(format_name: str, family: Family, updates: Mapping[str, Update]) -> bool:
    place = _place_in(format_name, family)
    return place is not None and any(place(name).chunk_count > 1 for name in updates)


def for_tool(
    format_name: str, family: Family, updates: dict[str, Update], base: _Read
) -> tuple[dict[str, Update], Rename, _Read]:
    """Returns the updates in the tool's layers, what is left to rename, and a reader of those layers' base weights."""
    if not (place := _place_in(format_name, family)):
        return updates, family.original_name, base
    shapes = {name: tuple(weight.shape) for name, weight in named_weights(Denoiser(family, torch.float32)).items()}
    own = Weights({name: partial(base, name) for name in shapes}, shapes)
    fused = family.in_order_of(format_name, fused_updates(updates, place, own))
    theirs = fused_weights(own, place)
    return fused, str, lambda name: theirs[name] if name in theirs else base(name)  # a text encoder's is not there


def refuse_oversized_files(denoiser: Denoiser, lora: LoraConfig) -> None:
    """Refuses a LoKr whose fused form, which each checkpoint writes for ComfyUI, would fill the disk."""
    if lora.kind != "lokr" or not (place := _place_in("comfyui", denoiser.family)):
        return
    empty = {name: torch.empty(weight.shape, device="meta") for name, weight in named_weights(denoiser).items()}
    updates = {f"{layer}.weight": learned_update(empty, layer, lora) for layer in adapted_layers(empty)}
    base = Weights.of(empty)
    tensors = to_tensors(fused_updates(updates, place, base), "comfyui", str, base.__getitem__).tensors
    if (size := sum(tensor.nbytes for tensor in tensors.values())) > _LARGEST_FILE:
        raise ReeltrainError(
            f"lora.kind=lokr: ComfyUI has this model's q, k and v as one weight, which three LoKrs can change only as "
            f"a LoRA of a far higher rank. Each file in loras/ would take {size_text(size)}. Lower lora.factor (to 4, "
            "say) or lora.rank, leave attention out of lora.targets, or use lora.kind=lora or dora."
        )
