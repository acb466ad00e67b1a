"""The VRAM that encoders need: their weights, the VAE's activations, and when the VAE must tile."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from reeltrain.core.encoder import Autoencoder, Encoder
from reeltrain.core.errors import first_line
from reeltrain.core.files import digest_of
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.encoders.text import PretrainedText
from reeltrain.encoders.vae import DiffusersVae
from reeltrain.families.family import Family
from reeltrain.model.compat import fake_tensors, watching_operators
from reeltrain.planning.memory import whole_state
from reeltrain.planning.recorder import Recorder
from reeltrain.planning.tracing import WeightSizes, quiet
from reeltrain.recipe.schema import Recipe

LEAST_BETWEEN_STEPS = 0.3
"""The share of the memory that is free between the steps of a run that fills it."""


class EncoderSize(NamedTuple):
    loaded: int
    as_read: int
    """The bytes in host memory before quantisation."""

    @classmethod
    def of(cls, encoder: Encoder) -> "EncoderSize":
        size = encoder.weight_bytes()
        if isinstance(encoder, PretrainedText) and encoder.options.int8:
            return cls(size, encoder.weight_bytes(as_read=True))
        return cls(size, size)


def room_between_steps(recipe: Recipe, sizes: WeightSizes, memory: float) -> float:
    """Returns the memory that the run's state and gradients leave for live encoding."""
    state = whole_state(recipe, sizes)
    held = (sum(state.values()) + state["trained weights"]) / recipe.parallel.shard
    return max(memory - held, LEAST_BETWEEN_STEPS * memory)


def resident_bytes(recipe: Recipe, family: Family, sizes: dict[str, EncoderSize]) -> int:
    """Returns the size of the encoders that stay on the device because they run at every step."""
    live = not (recipe.cache.latents or recipe.model.offload_encoders)
    stays = (e for e in family.encoders if (recipe.lora.text_encoder if e is family.text_encoder else live))
    return sum(sizes[encoder.role].loaded for encoder in stays)


_CLIP_BYTES = 3 * 4  # for each pixel, in fp32
_HEADROOM = 1.4  # for cuDNN's workspaces and the allocator's gaps, since filling the cache has no trial run
_MOST_BYTES = 32 << 10  # for each pixel of a clip: several times what any built-in VAE takes

# A causal VAE peaks by its third chunk of frames, and the first tile is the largest.
_CHUNKS_TRACED = 4
# Multiples of the result's size: overlapping tiles before they are joined, and during the join.
_WAITING, _JOINING = 2, 5

_ROUGH_BYTES, _ROUGH_FRAMES, _ROUGH_TILE = 8 * 128 * 4, 16, 256 * 256
_SIMILAR_AREA = 0.9
_Result = TypeVar("_Result")


class VaeMemory(NamedTuple):
    size: int
    """Peak bytes, including the clip but not the weights."""
    note: str | None = None
    """The reason, if this is a rough estimate."""


def _cached_by_settings(work: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches by the VAE's settings, since `functools.cache` would keep the VAE and its weights alive."""
    known: dict[object, _Result] = {}

    def recall(vae: Autoencoder, *arguments: object) -> _Result:
        key = (type(vae), digest_of(vae.settings()), repr(getattr(vae, "options", None)), vae.tiling, arguments)
        if key not in known:
            known[key] = work(vae, *arguments)
        return known[key]

    return recall


_weight_bytes = _cached_by_settings(lambda autoencoder: autoencoder.weight_bytes())


def vae_memory(autoencoder: Autoencoder, shapes: Iterable[Shape], *, decoding: bool = False) -> VaeMemory:
    """Returns the VAE's peak over these clips, at its current tiling setting."""
    found = (_estimate(autoencoder, shape, decoding) for shape in _worst_shapes(shapes))
    return max(found, key=lambda memory: memory.size)


def needs_tiling(autoencoder: Autoencoder, shapes: Iterable[Shape], room: float, *, decoding: bool = False) -> bool:
    """Whether the untiled VAE, including its weights, needs more than `room`."""
    if not (large := [shape for shape in shapes if _MOST_BYTES * shape.volume > room / 2]):
        return False  # a small clip need not wait for a trace
    whole = vae_memory(autoencoder.with_tiling(False), large, decoding=decoding)
    return _weight_bytes(autoencoder) + _HEADROOM * whole.size > room


def _worst_shapes(shapes: Iterable[Shape]) -> list[Shape]:
    """Returns the shapes that may need most memory. A longer clip of nearly the same area counts at the larger area."""
    kept: list[Shape] = []
    for shape in sorted(shapes, key=lambda shape: (shape.height * shape.width, shape), reverse=True):
        if kept and shape.frames <= kept[-1].frames:
            continue
        if kept and shape.height * shape.width >= _SIMILAR_AREA * kept[-1].height * kept[-1].width:
            shape = kept.pop()._replace(frames=shape.frames)
        kept.append(shape)
    return kept


@_cached_by_settings
def _estimate(autoencoder: Autoencoder, shape: Shape, decoding: bool) -> VaeMemory:
    if isinstance(autoencoder, DiffusersVae):
        try:
            with quiet():
                return VaeMemory(_traced(autoencoder, shape, decoding))
        except Exception as error:  # noqa: BLE001  (a forward pass that reads values can fail in any way)
            reason = f"{type(error).__name__}: {first_line(error)}"
    elif autoencoder.weight_bytes():
        reason = "it is not a DiffusersVae"
    else:
        return VaeMemory(2 * _CLIP_BYTES * shape.volume)
    area = min(shape.height * shape.width, _ROUGH_TILE if autoencoder.tiling else math.inf)
    return VaeMemory(
        int(_ROUGH_BYTES * min(shape.frames, _ROUGH_FRAMES) * area) + 2 * _CLIP_BYTES * shape.volume,
        f"The VAE cannot be traced without data ({reason}), so its memory is a rough estimate: eight fp32 tensors of "
        f"128 channels, for {_ROUGH_FRAMES} frames at a time. If that is far off, set model.vae_tiling yourself.",
    )


def _traced(autoencoder: DiffusersVae, shape: Shape, decoding: bool) -> int:
    """Returns the peak bytes. The trace stops once it repeats itself, since thousands of tiles would take minutes."""
    stand_in, recorder, calls = copy(autoencoder), Recorder(), Counter[nn.Module]()

    def count_call(module: nn.Module, inputs: object) -> None:
        calls[module] += 1
        if calls.total() > _CHUNKS_TRACED * len(calls):
            raise _Repeating

    stand_in.device, dtype = torch.device("cpu"), autoencoder.options.dtype
    with torch.device("meta"):
        stand_in.module = autoencoder.build().requires_grad_(False).eval()
    latents = (autoencoder.channels, *Geometry(stride=autoencoder.stride).latent_shape(shape))
    with fake_tensors():
        for module in stand_in.module.modules():
            weights = dict(module.named_parameters(recurse=False))
            for name, tensor in [*weights.items(), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype)
                setattr(module, name, nn.Parameter(fake, requires_grad=False) if name in weights else fake)
                recorder.ignore(getattr(module, name))
            if weights:
                module.register_forward_pre_hook(count_call)
        try:
            with watching_operators(recorder.note_memory):
                stand_in.decode(torch.empty(latents)) if decoding else stand_in.posterior(torch.empty(3, *shape))
        except _Repeating:
            clip = _CLIP_BYTES * shape.volume
            given, result = (0, clip) if decoding else (clip, 2 * 4 * math.prod(latents))  # a mean and a variance
            return max(recorder.phases[0].peak + _WAITING * result, given + _JOINING * result)
    return recorder.phases[0].peak


class _Repeating(Exception):
    pass
