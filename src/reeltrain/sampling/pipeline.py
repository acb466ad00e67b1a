"""`reeltrain.load(...).sample(...)`, and the pipeline behind it and the `sample` command."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Shape
from reeltrain.core.progress import Advance
from reeltrain.data.samples import SampleBuilder
from reeltrain.encoders.placing import on_device
from reeltrain.families.denoiser import Denoiser, build_denoiser, load_other_expert
from reeltrain.methods.flows import Network
from reeltrain.model.adapters.kinds import set_strength
from reeltrain.model.offloading import use_expandable_segments
from reeltrain.model.precision import DTYPES
from reeltrain.model.quantised import BYTES_PER_VALUE
from reeltrain.parallel.devices import best_precision, find_device, free_host_memory, free_memory
from reeltrain.parallel.world import World
from reeltrain.planning.choice import has_own_memory, saturating_tokens
from reeltrain.planning.encoders import needs_tiling
from reeltrain.planning.tracing import WeightSizes
from reeltrain.recipe.idle import read_overrides
from reeltrain.recipe.trees import merge
from reeltrain.recipe.wiring import sample_builder
from reeltrain.results.trained import Loras, TrainedModel
from reeltrain.sampling.requests import Request, RequestMaker
from reeltrain.sampling.sampler import BuildInputs, Sampler, Video

logger = logging.getLogger(__name__)

_ROOM_FOR_WEIGHTS = 0.7
_ROOM_FOR_ACTIVATIONS = 0.5
# Encoders load once for each chunk of requests, and the encodings wait in RAM.
_CHUNK_VIDEOS, _CHUNK_TOKENS = 256, 2_000_000
_Encoder = TypeVar("_Encoder", bound=Encoder)


def sampling_dtype(trained: TrainedModel, device: torch.device) -> torch.dtype:
    precision = trained.recipe.train.precision
    return DTYPES[best_precision(device) if precision == "auto" else precision]


class Pipeline(Sampler):
    """Samples a `TrainedModel` on one device. Its networks load when they are first needed, and then stay."""

    def __init__(self, trained: TrainedModel, device: torch.device | None = None) -> None:
        train = trained.recipe.train
        self._trained, self._device = trained, device or find_device(train.device)
        super().__init__(trained.family, World(self._device))
        self.dtype = sampling_dtype(trained, self._device)
        self._loaded: dict[float, tuple[Denoiser, Denoiser | None]] = {}
        use_expandable_segments(self._device)

    def videos(self, requests: Iterable[Request], advance: Advance | None = None) -> Iterator[Video]:
        for some in self._chunks(requests):
            for videos in self.generate(some, self._encode(some), advance):
                yield from videos.values()

    @contextmanager
    def networks(self, request: Request) -> Iterator[tuple[Network, Callable[[], Network | None]]]:
        own, other = self._denoisers(request.lora_strength)
        for denoiser in filter(None, (own, other)):  # a caller may have sampled at another strength in between
            set_strength(denoiser, request.lora_strength)
        yield own, lambda: other or self._released_other

    def decoder(self, shapes: Sequence[Shape]) -> AbstractContextManager[Autoencoder]:
        return self._on_device(self.family.autoencoder.with_tiling(self._tiles(shapes, decoding=True)))

    def _encode(self, requests: list[Request]) -> BuildInputs:
        """Run the encoders one at a time, before the transformer loads."""
        builders: dict[tuple[int, bool, float], SampleBuilder] = {}
        family_at = cache(self._trained.family_at)
        chosen: dict[int, SampleBuilder] = {}
        wanted: dict[Encoder, dict[str, EncodeRequest]] = defaultdict(dict)

        def encodings(request: Request, tiling: bool) -> list[EncodeRequest]:
            if (key := (id(request.recipe), tiling, request.lora_strength)) not in builders:
                builders[key] = sample_builder(request.recipe, family_at(request.lora_strength).with_tiling(tiling))
            chosen[id(request)] = builder = builders[key]
            return [one for branch in request.branches for one in builder.encodings(branch.example, training=False)]

        for request in requests:  # tiling changes a video, so each request's own size decides it
            found = encodings(request, False)
            if any(isinstance(one.encoder, Autoencoder) for one in found) and self._tiles([request.example.shape]):
                found = encodings(request, True)
            for one in found:
                wanted[one.encoder][one.key] = one
        results: dict[Encoder, dict[str, Tensors]] = {}
        for encoder, own in wanted.items():
            with self._on_device(encoder):
                results[encoder] = {key: encoder.encode(one.load()) for key, one in own.items()}
        return lambda request, example: chosen[id(request)].build(example, lambda e: results[e.encoder][e.key], None)

    def _chunks(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        some, tokens = [], 0
        for request in requests:
            some.append(request)
            tokens += self.family.geometry.tokens(request.example.shape)
            if len(some) == _CHUNK_VIDEOS or tokens >= _CHUNK_TOKENS:
                yield some
                some, tokens = [], 0
        if some:
            yield some

    def batch_size(self, tokens: int) -> int:
        """Estimates the batch that fits. Without gradients, a pass holds one block's activations."""
        budget, text = self._trained.recipe.train.micro_batch_tokens, self.family.text_encoder
        if budget != "auto":
            return budget // tokens
        each = (tokens + (text.length if text else 0)) * self._sizes.rough_bytes_per_token / len(self._sizes.blocks)
        fitting = int(_ROOM_FOR_ACTIVATIONS * free_memory(self._device) / each)
        return min(fitting, saturating_tokens(self._device.type) // tokens)

    def _tiles(self, shapes: Iterable[Shape], *, decoding: bool = False) -> bool:
        autoencoder, tiling = self.family.autoencoder, self._trained.recipe.model.vae_tiling
        if tiling != "auto":
            return tiling
        return needs_tiling(autoencoder, shapes, free_memory(self._device), decoding=decoding)

    def _denoisers(self, lora_strength: float) -> tuple[Denoiser, Denoiser | None]:
        """Returns the networks. Added LoRAs are merged, so a new strength reloads the weights."""
        merged_at = lora_strength if any(part.added for part in self._trained.networks) else 1.0
        if merged_at not in self._loaded:
            if self._loaded:
                self._loaded.clear()
                gc.collect()  # no VRAM for both
            self._loaded[merged_at] = self._load(merged_at)
        return self._loaded[merged_at]

    def _load(self, strength: float) -> tuple[Denoiser, Denoiser | None]:
        trained, device, dtype, train = self._trained, self._device, self.dtype, self._trained.recipe.train
        swap = train.swap_blocks != 0 and (train.swap_blocks != "auto" or self._needs_swap(dtype))
        other = trained.other.load(device, dtype, swap=True, strength=strength) if trained.other else None
        return trained.load(device, dtype, swap=swap, strength=strength), other

    def _needs_swap(self, dtype: torch.dtype) -> bool:
        if not has_own_memory(self._device.type):
            return False
        text_encoder = self._trained.recipe.lora.text_encoder and self.family.text_encoder
        beside = text_encoder.weight_bytes() if text_encoder else 0
        return self._block_bytes(dtype) + beside > _ROOM_FOR_WEIGHTS * free_memory(self._device)

    def _block_bytes(self, dtype: torch.dtype) -> float:
        values = sum(block.values for block in self._sizes.blocks)
        return values * BYTES_PER_VALUE.get(self._trained.recipe.model.quantize or "", dtype.itemsize)

    @cached_property
    def _sizes(self) -> WeightSizes:
        return WeightSizes.of(build_denoiser(self.family, self.dtype))

    @cached_property
    def _released_other(self) -> Network | None:
        return load_other_expert(self.family, self.dtype, self._device)

    def _on_device(self, encoder: _Encoder) -> AbstractContextManager[_Encoder]:
        """Lends the encoder on the device. Afterwards it waits in RAM, unless block swap may need that."""
        return on_device(encoder, self._device, then="host" if self._host_has_room_for(encoder) else "unload")

    def _host_has_room_for(self, encoder: Encoder) -> bool:
        if not has_own_memory(self._device.type):
            return True
        # Loaded weights no longer count as free memory.
        swapped = 0 if self._loaded else self._block_bytes(torch.bfloat16) * (2 if self.family.expert else 1)
        return encoder.weight_bytes() * (encoder.module is None) + swapped < _ROOM_FOR_WEIGHTS * free_host_memory()


def load(source: str | Path, *, ema: bool | None = None, lora: Loras = None, overrides: Iterable[str] = ()) -> "Model":
    """Open a run, a checkpoint, a `final/` folder or a base model. Weights load with the first sample.

    `ema` chooses averaged or raw weights; the default is the average where there is one. `lora` is a LoRA to add, or
    a list of them, each a path or `FILE[:STRENGTH][:EXPERT]`. `overrides` are `key=value` changes to the recipe,
    such as `train.precision=fp32`.
    """
    return Model(open_for_sampling(source, ema, lora, overrides))


def open_for_sampling(source: str | Path, ema: bool | None, lora: Loras, overrides: Iterable[str]) -> TrainedModel:
    # The device that a model was trained on says nothing about this machine.
    here = {"train": {"device": "auto", "micro_batch_tokens": "auto"}}
    changes = merge(here, read_overrides(overrides, "sample"))
    return TrainedModel.open(source, ema=ema, lora=lora, overrides=changes)


def request_maker(trained: TrainedModel) -> RequestMaker:
    return RequestMaker(trained.recipe, trained.family, has_lora=any(part.has_lora for part in trained.networks))


class Model:
    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        self._pipeline = Pipeline(trained)

    def sample(
        self,
        prompt: str | None = None,
        *,
        label: str | int | None = None,
        negative_prompt: str | None = None,
        image: str | Path | None = None,
        last_image: str | Path | None = None,
        video: str | Path | None = None,
        mask: str | Path | None = None,
        control: str | Path | None = None,
        references: Sequence[str | Path | Sequence[str | Path]] = (),
        shots: Sequence[str | Mapping[str, Any]] = (),
        seed: int = 0,
        steps: int | None = None,
        guidance: float | None = None,
        reference_guidance: float | None = None,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        fps: float | None = None,
        lora_strength: float = 1.0,
    ) -> Video:
        """Make one video. What is left out comes from the recipe's `sampling` section.

        The conditions mean what they do in an entry of `validation.prompts`.
        """
        asked: dict[str, Any] = {"prompt": prompt, "label": label, "shots": shots, "references": references}
        asked |= {"image": image, "last_image": last_image, "video": video, "mask": mask, "control": control}
        asked |= {"negative_prompt": negative_prompt, "guidance": guidance, "reference_guidance": reference_guidance}
        asked |= {"frames": frames, "height": height, "width": width, "fps": fps}
        asked |= {"seed": seed, "steps": steps, "lora_strength": lora_strength}
        [result] = self._pipeline.videos([request_maker(self._trained).of_keywords(asked)])
        return result

    def sample_many(self, requests: Iterable[str | Mapping[str, Any]], **shared: Any) -> Iterator[Video]:
        """Yield a video for each request, in order, as they are made. Neighbours of one size share a batch.

        A request is a prompt, or a dictionary of `sample`'s keywords, such as `{"label": "run", "seed": 3}`. `shared`
        keywords count where a request has none. Each video is the one that `sample` makes, up to rounding.
        A list is checked whole before any weights load; an iterator is read a little ahead of the videos.
        """
        if isinstance(requests, str | Mapping):
            raise ReeltrainError("sample_many takes a list of requests. For one video, use sample.")
        maker = request_maker(self._trained)

        def checked(number: int, request: str | Mapping[str, Any]) -> Request:
            try:
                if not isinstance(request, str | Mapping):
                    raise ReeltrainError(f"{request!r:.80} is neither a prompt nor a dictionary of keywords.")
                return maker.of_keywords(shared | ({"prompt": request} if isinstance(request, str) else dict(request)))
            except ReeltrainError as error:
                raise ReeltrainError(f"requests[{number}]: {error}") from None

        for number, request in enumerate(requests if isinstance(requests, Sequence) else ()):
            checked(number, request)
        return self._pipeline.videos(checked(number, request) for number, request in enumerate(requests))
