"""A model's networks on one device: which is loaded when, and how many videos share a pass."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch

from reeltrain.core.encoder import Encoder, EncodeRequest, Tensors
from reeltrain.core.geometry import Shape
from reeltrain.core.progress import count_of, progress
from reeltrain.data.samples import Fetch, SampleBuilder
from reeltrain.encoders.placing import running_on
from reeltrain.families.denoiser import Denoiser, build_denoiser
from reeltrain.model.adapters.kinds import set_strength
from reeltrain.model.offloading import use_expandable_segments
from reeltrain.model.precision import DTYPES
from reeltrain.model.quantised import BYTES_PER_VALUE
from reeltrain.parallel.devices import best_precision, find_device, free_host_memory, free_memory
from reeltrain.parallel.world import World
from reeltrain.planning.choice import has_own_memory, saturating_tokens
from reeltrain.planning.encoders import needs_tiling
from reeltrain.planning.tracing import WeightSizes
from reeltrain.recipe.wiring import sample_builder, training_geometry
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.denoising import Latents
from reeltrain.sampling.jobs import Job
from reeltrain.sampling.requests import Request
from reeltrain.sampling.sampler import Network, Sampler, Video, by_expert, stock_expert

logger = logging.getLogger(__name__)

_ROOM_FOR_WEIGHTS = 0.7
_ROOM_FOR_ACTIVATIONS = 0.5
# Encoders visit the device once for a round of jobs, whose encodings wait in host memory.
_ROUND_VIDEOS, _ROUND_TOKENS = 256, 2_000_000
_Encoder = TypeVar("_Encoder", bound=Encoder)


class _Group(NamedTuple):
    """Neighbouring jobs that have the same settings."""

    jobs: list[Job]
    builder: SampleBuilder


class Pipeline:
    def __init__(self, trained: TrainedModel, device: torch.device | None = None) -> None:
        self._trained = trained
        self._family = trained.family
        train = trained.recipe.train
        self._device = device or find_device(train.device)
        self.dtype = DTYPES[best_precision(self._device) if train.precision == "auto" else train.precision]
        self._loaded: dict[float, tuple[Denoiser, Denoiser | None]] = {}
        self._most_videos = _ROUND_VIDEOS
        use_expandable_segments(self._device)

    def generate(self, jobs: Iterable[Job], advance: Callable[[], object] | None = None) -> Iterator[Video]:
        """In order, holding one round at a time. `advance` follows each denoising step of each video."""
        for some in self._rounds(jobs):
            groups = list(self._groups(some))
            fetch = self._encoded(groups)
            for group in groups:
                waiting = [job.request for job in group.jobs]
                while waiting:
                    videos = self._first_batch(group, waiting, fetch, advance)
                    del waiting[: len(videos)]
                    yield from videos
            del fetch  # before the next round's are made

    def _rounds(self, jobs: Iterable[Job]) -> Iterator[list[Job]]:
        some, tokens = [], 0
        for job in jobs:
            some.append(job)
            tokens += self._family.geometry.tokens(job.request.example.shape)
            if len(some) == _ROUND_VIDEOS or tokens >= _ROUND_TOKENS:
                yield some
                some, tokens = [], 0
        if some:
            yield some

    def _groups(self, jobs: list[Job]) -> Iterator[_Group]:
        """Tiling changes a video, so each job's own size decides it."""
        for _, same in groupby(jobs, lambda job: (id(job.recipe), job.lora_strength)):
            alike = list(same)
            recipe = alike[0].recipe
            whole = sample_builder(recipe, self._family)
            tiled = [(self._encodes_in_tiles(whole, job.request), job) for job in alike]
            for tiles, pairs in groupby(tiled, lambda pair: pair[0]):
                yield _Group([job for _, job in pairs], sample_builder(recipe, self._family.with_tiling(tiles)))

    def _encoded(self, groups: list[_Group]) -> Fetch:
        """With one encoder on the device at a time; in the first round, before the transformer is there."""
        wanted: dict[Encoder, dict[str, EncodeRequest]] = {}
        for jobs, builder in groups:
            for branch in (branch for job in jobs for branch in job.request.branches):
                for encoding in builder.encodings(branch.example, training=False):
                    wanted.setdefault(encoding.encoder, {})[encoding.key] = encoding
        results: dict[Encoder, dict[str, Tensors]] = {}
        for encoder, encodings in wanted.items():
            with self._visiting(encoder):
                results[encoder] = {key: encoder.encode(encoding.load()) for key, encoding in encodings.items()}
        return lambda encoding: results[encoding.encoder][encoding.key]

    def _first_batch(
        self, group: _Group, waiting: list[Request], fetch: Fetch, advance: Callable[[], object] | None
    ) -> list[Video]:
        """Strength is set for each batch, since a caller may sample something else between two of them."""
        recipe, _, strength = group.jobs[0]
        family, autoencoder = self._family, self._family.autoencoder
        own, other = self._denoisers(strength)
        for denoiser in filter(None, (own, other)):
            set_strength(denoiser, strength)
        predict = by_expert(family, own, lambda: other or self._stock_expert)
        sampler = Sampler(
            recipe, family, group.builder, fetch, predict, lambda _: nullcontext(autoencoder), World(self._device)
        )
        shape = waiting[0].example.shape
        size = self._batch_size(training_geometry(recipe, family).tokens(shape))
        batch = next(replace(sampler, batch_tokens=size * family.geometry.tokens(shape)).batches(waiting[:size]))
        while (latents := self._denoised(sampler, batch, advance)) is None:
            self._most_videos = len(batch) // 2
            logger.warning(
                "%s at once ran out of memory. Going on with %d.", count_of(len(batch), "video"), self._most_videos
            )
            batch = batch[: self._most_videos]
        with self._visiting(autoencoder.with_tiling(self._tiles([shape], decoding=True))) as decoder:
            sampler = replace(sampler, decoder=lambda _: nullcontext(decoder))
            return list(map(sampler.decode, batch, latents))

    def _denoised(
        self, sampler: Sampler, batch: list[Request], advance: Callable[[], object] | None
    ) -> list[Latents] | None:
        """None if a smaller batch may fit where this one did not."""
        with nullcontext(advance) if advance else progress("Sampling", len(batch) * batch[0].steps) as each:
            try:
                return replace(sampler, after_step=lambda: [each() for _ in batch]).denoise(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
        return None

    def _batch_size(self, tokens: int) -> int:
        """Without gradients, a pass holds the activations of one block, for the video's tokens and the text's."""
        budget, text = self._trained.recipe.train.micro_batch_tokens, self._family.text_encoder
        if budget != "auto":
            return min(max(budget // tokens, 1), self._most_videos)
        each = (tokens + (text.length if text else 0)) * self._sizes.rough_bytes_per_token / len(self._sizes.blocks)
        fitting = int(_ROOM_FOR_ACTIVATIONS * free_memory(self._device) / each)
        return max(min(fitting, saturating_tokens(self._device.type) // tokens, self._most_videos), 1)

    def _encodes_in_tiles(self, builder: SampleBuilder, request: Request) -> bool:
        autoencoder = self._family.autoencoder
        return self._tiles(
            example.shape
            for example in (branch.example for branch in request.branches)
            if any(encoding.encoder is autoencoder for encoding in builder.encodings(example, training=False))
        )

    def _tiles(self, shapes: Iterable[Shape], *, decoding: bool = False) -> bool:
        autoencoder, tiling = self._family.autoencoder, self._trained.recipe.model.vae_tiling
        if tiling != "auto":
            return tiling
        return needs_tiling(autoencoder, shapes, free_memory(self._device), decoding=decoding)

    def _denoisers(self, lora_strength: float) -> tuple[Denoiser, Denoiser | None]:
        """Added LoRAs are merged into the weights, so with them another strength loads the weights again."""
        merged_at = lora_strength if any(part.added for part in self._trained.networks) else 1.0
        if merged_at not in self._loaded:
            if self._loaded:
                self._loaded.clear()
                gc.collect()  # the device has no room for both
            self._loaded[merged_at] = self._load(merged_at)
        return self._loaded[merged_at]

    def _load(self, strength: float) -> tuple[Denoiser, Denoiser | None]:
        trained, device, dtype, train = self._trained, self._device, self.dtype, self._trained.recipe.train
        swap = train.swap_blocks != 0 and (train.swap_blocks != "auto" or self._is_crowded(dtype))
        other = trained.other.load(device, dtype, swap=True, strength=strength) if trained.other else None
        return trained.load(device, dtype, swap=swap, strength=strength), other

    def _is_crowded(self, dtype: torch.dtype) -> bool:
        if not has_own_memory(self._device.type):
            return False
        text_encoder = self._trained.recipe.lora.text_encoder and self._family.text_encoder
        beside = text_encoder.weight_bytes() if text_encoder else 0
        return self._block_bytes(dtype) + beside > _ROOM_FOR_WEIGHTS * free_memory(self._device)

    def _block_bytes(self, dtype: torch.dtype) -> float:
        values = sum(block.values for block in self._sizes.blocks)
        return values * BYTES_PER_VALUE.get(self._trained.recipe.model.quantize or "", dtype.itemsize)

    @cached_property
    def _sizes(self) -> WeightSizes:
        return WeightSizes.of(build_denoiser(self._family, self.dtype))

    @cached_property
    def _stock_expert(self) -> Network | None:
        return stock_expert(self._family, self.dtype, self._device)

    @contextmanager
    def _visiting(self, encoder: _Encoder) -> Iterator[_Encoder]:
        """Encoders leave the device to the transformer, and wait in host memory unless its blocks may need that."""
        try:
            with running_on(encoder, self._device):
                yield encoder
        finally:
            if encoder.module is not None and self._host_has_room_for(encoder):
                encoder.load(torch.device("cpu"))
            else:
                encoder.unload()

    def _host_has_room_for(self, encoder: Encoder) -> bool:
        if not has_own_memory(self._device.type):
            return True
        # Blocks that are loaded are missing from the free memory already.
        swapped = 0 if self._loaded else self._block_bytes(torch.bfloat16) * (2 if self._family.expert else 1)
        return encoder.weight_bytes() + swapped < _ROOM_FOR_WEIGHTS * free_host_memory()
