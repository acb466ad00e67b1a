"""The VRAM that encoders need: their weights, the VAE's activations, and when the VAE must tile."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from reeltrain.core.encoder import Autoencoder, Encoder
from reeltrain.core.errors import first_line
from reeltrain.core.files import digest_of
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.encoders.text import PretrainedText
from reeltrain.encoders.vae import DiffusersVae
from reeltrain.families.family import Family
from reeltrain.model.compat import fake_tensors, tensors_in, watching_operators
from reeltrain.planning.memory import whole_state
from reeltrain.planning.tracing import WeightSizes, quiet
from reeltrain.recipe.schema import Recipe

LEAST_BETWEEN_STEPS = 0.3
"""The share of the memory that is free between the steps of a run that fills it."""


class EncoderSize(NamedTuple):
    loaded: int
    as_read: int
    """In host memory, before it is quantised."""

    @classmethod
    def of(cls, encoder: Encoder) -> "EncoderSize":
        size = encoder.weight_bytes()
        if isinstance(encoder, PretrainedText) and encoder.options.int8:
            return cls(size, encoder.weight_bytes(as_read=True))
        return cls(size, size)


def room_between_steps(recipe: Recipe, weight_sizes: WeightSizes, memory: float) -> float:
    """For live encoding, beside the run's state and its gradients."""
    state = whole_state(recipe, weight_sizes)
    held = (sum(state.values()) + state["trained weights"]) / recipe.parallel.shard
    return max(memory - held, LEAST_BETWEEN_STEPS * memory)


def resident_bytes(recipe: Recipe, family: Family, sizes: dict[str, EncoderSize]) -> int:
    """Of the encoders that stay on the device because they encode at every step."""
    live = not (recipe.cache.latents or recipe.model.offload_encoders)
    stays = (e for e in family.encoders if (recipe.lora.text_encoder if e is family.text_encoder else live))
    return sum(sizes[encoder.role].loaded for encoder in stays)


_CLIP_BYTES = 3 * 4  # for each pixel, in fp32
_HEADROOM = 1.4  # for cuDNN's workspaces and the allocator's gaps, since filling the cache has no trial run
_MOST_BYTES = 32 << 10  # for each pixel of a clip: several times what any built-in VAE takes

# A causal VAE holds all that it ever will by its third run of frames, and the first tile is the largest.
_PIECES_TRACED = 4
# In sizes of the result: the overlapping pieces that wait to be joined, and those with the copies that joining makes.
_WAITING, _JOINING = 2, 5

_ROUGH_BYTES, _ROUGH_FRAMES, _ROUGH_TILE = 8 * 128 * 4, 16, 256 * 256
_SIMILAR_AREA = 0.9
_Result = TypeVar("_Result")


class VaeMemory(NamedTuple):
    size: int
    """The peak of its tensors, with the clip and without the weights."""
    note: str | None = None
    """Why it is only a rough estimate, if it is."""


def _remembered(work: Callable[..., _Result]) -> Callable[..., _Result]:
    """By the VAE's settings: `functools.cache` would keep the VAE itself, and so its weights, alive."""
    known: dict[object, _Result] = {}

    def recall(vae: Autoencoder, *arguments: object) -> _Result:
        key = (type(vae), digest_of(vae.settings()), repr(getattr(vae, "options", None)), vae.tiling, arguments)
        if key not in known:
            known[key] = work(vae, *arguments)
        return known[key]

    return recall


_weight_bytes = _remembered(lambda autoencoder: autoencoder.weight_bytes())


def vae_memory(autoencoder: Autoencoder, shapes: Iterable[Shape], *, decoding: bool = False) -> VaeMemory:
    """For the most demanding of these clips, tiled or not as the VAE is."""
    found = (_estimate(autoencoder, shape, decoding) for shape in _demanding(shapes))
    return max(found, key=lambda memory: memory.size)


def needs_tiling(autoencoder: Autoencoder, shapes: Iterable[Shape], room: float, *, decoding: bool = False) -> bool:
    """`room` is for the VAE's weights too."""
    if not (large := [shape for shape in shapes if _MOST_BYTES * shape.volume > room / 2]):
        return False  # a small clip need not wait for a trace
    whole = vae_memory(autoencoder.with_tiling(False), large, decoding=decoding)
    return _weight_bytes(autoencoder) + _HEADROOM * whole.size > room


def _demanding(shapes: Iterable[Shape]) -> list[Shape]:
    """Which is the worst depends on the VAE. A longer clip of nearly the same area counts at the larger area."""
    kept: list[Shape] = []
    for shape in sorted(shapes, key=lambda shape: (shape.height * shape.width, shape), reverse=True):
        if kept and shape.frames <= kept[-1].frames:
            continue
        if kept and shape.height * shape.width >= _SIMILAR_AREA * kept[-1].height * kept[-1].width:
            shape = kept.pop()._replace(frames=shape.frames)
        kept.append(shape)
    return kept


@_remembered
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
    """Thousands of pieces would take minutes, so the trace ends once it only repeats itself."""
    stand_in, meter = copy(autoencoder), _Meter()
    stand_in.device = torch.device("cpu")
    with torch.device("meta"):
        stand_in.module = autoencoder.build().requires_grad_(False).eval()
    latents = (autoencoder.channels, *Geometry(stride=autoencoder.stride).latent_shape(shape))
    with fake_tensors():
        meter.adopt(stand_in.module, autoencoder.options.dtype)
        try:
            with watching_operators(meter.note_operator):
                stand_in.decode(torch.empty(latents)) if decoding else stand_in.posterior(torch.empty(3, *shape))
        except _Repeating:
            clip = _CLIP_BYTES * shape.volume
            given, result = (0, clip) if decoding else (clip, 2 * 4 * math.prod(latents))  # a mean and a variance
            return max(meter.peak + _WAITING * result, given + _JOINING * result)
    return meter.peak


class _Repeating(Exception):
    pass


class _Meter:
    def __init__(self) -> None:
        self.peak = 0
        self._held: dict[int, int] = {}
        self._calls: Counter[nn.Module] = Counter()

    def adopt(self, network: nn.Module, dtype: torch.dtype) -> None:
        """Give it fake weights, which are not counted."""
        for module in network.modules():
            own = dict(module.named_parameters(recurse=False))
            for name, tensor in [*own.items(), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype)
                setattr(module, name, nn.Parameter(fake, requires_grad=False) if name in own else fake)
                self._held[id(getattr(module, name).untyped_storage())] = 0
            if own:
                module.register_forward_pre_hook(self._note_call)

    def note_operator(self, operator: object, arguments: object, options: object, result: Any) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in self._held:
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, id(storage))
        self.peak = max(self.peak, sum(self._held.values()))

    def _note_call(self, module: nn.Module, inputs: object) -> None:
        self._calls[module] += 1
        if self._calls.total() > _PIECES_TRACED * len(self._calls):
            raise _Repeating
