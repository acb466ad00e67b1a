"""What a recipe will need on a given device, from configs alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.clips import ClipSampler, frame_size
from reeltrain.data.config import DataConfig
from reeltrain.encoders.placing import bytes_on_device
from reeltrain.families.base_weights import base_weights
from reeltrain.families.family import Family
from reeltrain.methods.config import FROM_PROMPTS
from reeltrain.methods.method import Method
from reeltrain.model.precision import DTYPES
from reeltrain.model.weights.location import without_downloads
from reeltrain.planning.choice import (
    GIB,
    Room,
    choose,
    choose_if_roomy,
    has_own_memory,
    require_possible,
    usable,
)
from reeltrain.planning.encoders import (
    EncoderSize,
    VaeMemory,
    needs_tiling,
    resident_bytes,
    room_between_steps,
    vae_memory,
)
from reeltrain.planning.gpus import Target
from reeltrain.planning.graphs import GraphPlanner, asked_tokens, leaves_the_device
from reeltrain.planning.memory import Estimator, MemoryPlan, Parts
from reeltrain.planning.timing import UTILISATION, StepTime, compiling_pays, step_time
from reeltrain.planning.tracing import WeightSizes, meta_method, stand_in_example, trace
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import Stage, clips_per_step, family_for_data, read_stages, stage_recipes
from reeltrain.recipe.trees import merge
from reeltrain.recipe.wiring import build_losses, frozen_format, sample_builder, training_geometry
from reeltrain.results.export.fused import refuse_oversized_files

_SQUARE = (4096, 4096)
_WIDESCREEN = (2160, 3840)
_PROCESS_BYTES, _DRIVER_BYTES = GIB // 2, 3 * GIB // 2
SPARE_SHARE = 0.75  # of the RAM. More is pinned only to fit, and never for speed alone.


def largest_allowed(data: DataConfig, geometry: Geometry) -> Shape:
    sizes = [
        frame_size(geometry, source, None, resolution, data.max_pixels)
        for source in (_WIDESCREEN, _SQUARE)
        for resolution in data.resolutions or [data.resolution]
    ]
    clip_sampler = ClipSampler(data, geometry)
    return max(
        (Shape(clip_sampler.most_frames(size, clip_sampler.frames), *size) for size in sizes),
        key=lambda shape: shape.volume,
    )


class Data(NamedTuple):
    buckets: Counter[Shape]
    epoch_size: int | None
    """None if the recipe names no data. One clip of its largest shape then stands in."""
    paired_roles: frozenset[str] = frozenset()
    per_step: Mapping[Shape, float] | None = None
    """The clips of the average step, in a run that has stages."""

    @classmethod
    def of(cls, recipe: Recipe, stages: Sequence[Stage]) -> "Data":
        roles = frozenset(role for stage in stages for item in stage.dataset.items.sample for role, _ in item.paired)
        per_step = clips_per_step(stages, 0, recipe.train.steps or 0) if recipe.stages else None
        return cls(sum((stage.buckets for stage in stages), Counter()), stages[-1].dataset.epoch_size, roles, per_step)


@dataclass(frozen=True)
class Plan:
    family: Family
    target: Target
    data: Data
    dtype: torch.dtype
    estimator: Estimator
    memory_plan: MemoryPlan
    encoder_sizes: dict[str, EncoderSize]

    @property
    def recipe(self) -> Recipe:
        return self.estimator.recipe

    @property
    def largest(self) -> Shape:
        return max(self.data.buckets, key=self.family.geometry.tokens)

    @property
    def memory(self) -> float:
        return self.recipe.train.memory_gib * GIB if self.recipe.train.memory_gib else self.target.memory

    @property
    def host_memory(self) -> float:
        """The RAM per machine, or infinity if unknown."""
        given = self.recipe.train.host_memory_gib
        return given * GIB if given else self.target.host_memory

    @cached_property
    def tiles(self) -> bool:
        """Whether the VAE encodes in tiles, if nothing is cached yet."""
        recipe, room = self.recipe, self.memory
        if recipe.model.vae_tiling != "auto":
            return recipe.model.vae_tiling
        if not recipe.cache.latents:
            room = room_between_steps(recipe, self.estimator.weight_sizes, room)
        return needs_tiling(self.family.autoencoder, self.data.buckets, room)

    @property
    def validates(self) -> bool:
        return self.recipe.validation.has_previews

    @cached_property
    def sampled_shapes(self) -> set[Shape]:
        """The shapes of validation's videos. A size that no key gives is at most the largest clip's."""
        config, sampling = self.recipe.validation, stage_recipes(self.recipe)[-1].sampling

        def sized(keys: Any, usual: Shape) -> Shape:
            return Shape(*(getattr(keys, side) or size for side, size in usual._asdict().items()))

        usual = sized(sampling, self.largest)
        is_rewarded = self.recipe.method.kind == "nft"
        shapes = {self.largest} if config.items or config.held_out or config.prompts is None or is_rewarded else set()
        shapes |= {usual} if config.prompts is None or config.score else set()
        for prompt in config.prompts or ():
            shape = sized(prompt, usual)
            shapes.add(shape._replace(frames=max(shape.frames, sum(shot.frames or 0 for shot in prompt.shots))))
        return shapes

    @property
    def encoding(self) -> VaeMemory:
        return vae_memory(self.family.autoencoder.with_tiling(self.tiles), self.data.buckets)

    def encoders_on_device(self) -> dict[str, float]:
        """Returns the VRAM of each encoder but the VAE, which is below its size if it does not fit whole."""
        sizes = {e: self.encoder_sizes[e.role].loaded for e in self.family.encoders if e.role != "latents"}
        is_cpu = self.target.kind == "cpu"
        return {e.role: size if is_cpu else bytes_on_device(e, size, self.memory) for e, size in sizes.items()}

    @property
    def graph_tokens(self) -> int:
        """The most tokens of a micro-batch that is replayed as a CUDA graph. `auto` takes only VRAM that is left."""
        if (asked := asked_tokens(self.recipe, self.family)) is not None:
            return asked
        if self.target.kind != "cuda" or leaves_the_device(self.memory_plan):
            return 0
        needed = max(sum(parts.values()) for stage, parts in self._plain_stages().items() if stage != "caching")
        clips = map(training_geometry(self.recipe, self.family).tokens, self.data.buckets)
        samples = (self.steps or 0) * self.estimator.samples_per_rank
        planner = GraphPlanner(self.estimator, self.memory_plan)
        return planner.tokens(clips, samples, self.speed, usable(self.memory) - needed)

    def stages(self) -> dict[str, Parts]:
        size = GraphPlanner(self.estimator, self.memory_plan).bytes(self.graph_tokens)
        graphs = {"CUDA graphs": size} if size else {}
        return {stage: parts if stage == "caching" else parts | graphs for stage, parts in self._plain_stages().items()}

    def _plain_stages(self) -> dict[str, Parts]:
        vae: Parts = {"VAE": self.encoder_sizes["latents"].loaded, "VAE at work": self.encoding.size}
        others = ({f"{role} encoder": size} for role, size in self.encoders_on_device().items())
        stages = {"caching": _largest(vae, *others), "training": self.estimator.training(self.memory_plan)}
        state = self.estimator.state(self.memory_plan)
        stages |= {stage: state | parts for stage, parts in self._between_steps(self.memory_plan).items()}
        return {stage: {name: size for name, size in parts.items() if size} for stage, parts in stages.items()}

    def _between_steps(self, memory_plan: MemoryPlan) -> dict[str, Parts]:
        """Returns what live encoding and validation add to the run's state on the device."""
        recipe, sizes, vae = self.recipe, self.estimator.weight_sizes, self.encoder_sizes["latents"].loaded
        stages: dict[str, Parts] = {}
        if not recipe.cache.latents:
            stages["live encoding"] = {"VAE": vae * recipe.model.offload_encoders, "VAE at work": self.encoding.size}
        if shapes := self.sampled_shapes:
            tokens = max(map(training_geometry(recipe, self.family).tokens, shapes))
            decoder = self.family.autoencoder.with_tiling(recipe.model.vae_tiling is not False)
            decoding: Parts = {"VAE": vae, "VAE at work": vae_memory(decoder, shapes, decoding=True).size}
            other = sizes.frozen_bytes_outside_blocks + 2 * max(sizes.frozen_block_bytes(frozen_format(recipe)))
            denoising = {
                "activations": self.estimator.forward_bytes(memory_plan) * tokens / self.estimator.trace.flops.tokens,
                "other expert": other * bool(self.family.expert),
            }
            stages["validation"] = _largest(decoding, denoising)
        return stages

    def host_in_training(self) -> Parts:
        return self.estimator.host(self.memory_plan) | self._host_overhead()

    def _host_overhead(self) -> Parts:
        recipe, parts = self.recipe, self._process()
        if self.family.expert and (self.validates or self.recipe.method.kind in FROM_PROMPTS):
            parts["other expert"] = sum(self.estimator.weight_sizes.frozen_block_bytes(frozen_format(recipe)))
        if not recipe.cache.latents:
            parts["decoded clips"] = self._prefetched_bytes() * self.estimator.samples_per_rank
        return parts

    def _host_in_caching(self) -> Parts:
        """Returns the host memory while the cache fills, when encoders load one at a time."""
        loading: Parts = {"encoder, while it loads": max(size.as_read for size in self.encoder_sizes.values())}
        return _largest(loading, {"decoded clips": self._prefetched_bytes()}) | self._process()

    def _process(self) -> Parts:
        return {"Python and libraries": _PROCESS_BYTES + _DRIVER_BYTES * has_own_memory(self.target.kind)}

    def _prefetched_bytes(self) -> float:
        """Returns the size of the decoded fp32 clips: one per worker, the next and the current one."""
        return (self.recipe.data.workers + 2) * 3 * 4 * max(shape.volume for shape in self.data.buckets)

    def host(self) -> Parts:
        """Returns the parts of one rank's peak RAM. On a CPU, they include the tensors of the stage.

        A background checkpoint's copy is left out, since it is made only where there is room.
        """
        running, caching = self.host_in_training(), self._host_in_caching()
        peaks = [running, caching]
        if not has_own_memory(self.target.kind):
            encoding = {"decoded clips": self._prefetched_bytes()} | self._process()
            peaks += [parts | (encoding if stage == "caching" else running) for stage, parts in self.stages().items()]
        return {name: size for name, size in _largest(*peaks).items() if size}

    @property
    def needed_in_training(self) -> float:
        """The host memory of all ranks on a machine. On a CPU it includes the step."""
        step = {} if has_own_memory(self.target.kind) else self.estimator.training(self.memory_plan)
        return (sum(self.host_in_training().values()) + sum(step.values())) * self.target.ranks_on_host

    @property
    def host_peak(self) -> float:
        """The peak host memory of all ranks on a machine."""
        return sum(self.host().values()) * self.target.ranks_on_host

    @cached_property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.stages().values())

    @property
    def fits_device(self) -> bool:
        return self.peak <= usable(self.memory)

    @property
    def fits_host(self) -> bool:
        return self.host_peak <= usable(self.host_memory)

    @property
    def fits(self) -> bool:
        return self.fits_host and self.fits_device

    @property
    def room(self) -> Room:
        kind, ranks, device = self.target.kind, self.target.ranks_on_host, usable(self.memory)
        known: dict[tuple[int, bool], float] = {}

        def between(option: MemoryPlan) -> float:
            key = option.slice_tokens, option.recompute_blocks == len(self.estimator.weight_sizes.blocks)
            if key not in known:
                extras = self._between_steps(option).values() if has_own_memory(kind) else ()
                known[key] = device - max((sum(parts.values()) for parts in extras), default=0)
            return known[key]

        host, besides = usable(self.host_memory) / ranks, sum(self._host_overhead().values())
        # An unknown machine has at least what filling the cache takes.
        spare = SPARE_SHARE * self.host_memory / ranks if host < math.inf else sum(self._host_in_caching().values())
        return Room(device, between, host - besides, spare - besides, lambda: self.speed)

    @property
    def speed(self) -> float:
        return UTILISATION * self.target.flops(self.dtype)

    @property
    def runs(self) -> int:
        """The number of runs of `steps` each: two if both experts are trained."""
        return 2 if self.recipe.model.expert == "both" else 1

    @property
    def steps(self) -> int | None:
        train, epoch = self.recipe.train, self.data.epoch_size
        by_epochs = train.epochs and epoch and math.ceil(train.epochs * epoch / train.batch_size)
        return min(filter(None, (train.steps, by_epochs)), default=None)

    @property
    def tokens_per_step(self) -> float:
        tokens = training_geometry(self.recipe, self.family).tokens
        return sum(tokens(shape) * count for shape, count in self._per_step.items())

    @property
    def flops_per_step(self) -> float:
        """The FLOPs without gradient checkpointing."""
        return self.estimator.trace.flops.of(training_geometry(self.recipe, self.family), self._per_step)

    @property
    def recomputed_share(self) -> float:
        flops = self.estimator.trace.flops
        return self.estimator.recomputed_flops(self.memory_plan) / flops.at(flops.tokens)

    @property
    def step_time(self) -> StepTime:
        batch, sequence = round(sum(self._per_step.values())), self.recipe.parallel.sequence
        busiest_share = math.ceil(batch * sequence / self.estimator.ranks) / batch
        tokens, clips = training_geometry(self.recipe, self.family).tokens, dict[int, float]()
        for shape, count in self._per_step.items():
            clips[tokens(shape)] = clips.get(tokens(shape), 0) + count * busiest_share
        return step_time(self.estimator, self.memory_plan, self.target, self.dtype, clips, self.graph_tokens)

    @property
    def seconds_per_step(self) -> float:
        return self.step_time.total

    @property
    def utilisation(self) -> float:
        """The share of the devices' peak FLOPs that the step reaches, counting what it recomputes."""
        flops = self.flops_per_step * (1 + self.recomputed_share)
        return flops / (self.seconds_per_step * self.target.flops(self.dtype) * self.target.count)

    def cache_bytes(self) -> float:
        """Returns an upper bound, in which every caption counts as the longest."""
        builder, shape = sample_builder(self.recipe, self.family, build_losses(self.recipe, self.family)), self.largest
        wanted = {
            (e.encoder, e.key): e
            for e in builder.encodings(stand_in_example(self.recipe, self.family, shape, self.data.paired_roles))
        }
        sizes: Counter[bool] = Counter()
        for encoding in wanted.values():
            tensors = encoding.encoder.placeholder(encoding.load()).values()
            sizes[encoding.encoder is self.family.text_encoder] += sum(tensor.nbytes for tensor in tensors)
        preservation = self.recipe.losses.preservation
        captions = (self.data.epoch_size or 1) * (2 if preservation and preservation.class_word else 1)
        volume = sum(each.volume * count for each, count in self.data.buckets.items()) / shape.volume
        return sizes[False] * volume * self.recipe.cache.latents + sizes[True] * captions

    def download_bytes(self) -> int | None:
        """Returns the size of the weights that the run needs and the disk lacks, or None if the hub does not tell."""
        try:
            with without_downloads() as absent:
                self.family.weight_files()
                if self.family.expert and (self.validates or self.runs > 1) and (other := self.family.other_expert()):
                    other.weight_files()
                for encoder in self.family.encoders:
                    encoder.files()
            with ThreadPoolExecutor(8) as pool:
                sizes = list(pool.map(lambda file: file.read_part(0, 1)[1] if file else 0, absent.values()))
        except ReeltrainError:
            return None
        return sum(sizes) if all(sizes) else None

    def with_changes(self, *changes: str) -> "Plan":
        """Returns the plan with overrides that keep the model and data. Only a new precision is traced again."""
        recipe = Recipe.from_dict(merge(self.recipe.to_dict(), *map(parse_override, changes)))
        if (dtype := _dtype(recipe, self.target)) != self.dtype:
            method = meta_method(recipe, self.family, dtype)
            return plan_step(recipe, self.family, self.target, self.data, method).with_best_settings()
        resident = resident_bytes(recipe, self.family, self.encoder_sizes)
        estimator = replace(self.estimator, recipe=recipe, resident_encoders=resident)
        if recipe.lora.rank != self.recipe.lora.rank:
            step = meta_method(recipe, self.family, dtype)
            estimator = estimator.for_weights(WeightSizes.of(step.denoiser, step))
        return replace(self, estimator=estimator).with_best_settings()

    def with_best_settings(self, compiled: bool | None = None) -> "Plan":
        """Chooses the memory settings. Whether the blocks are `compiled` follows the recipe, unless it is given."""
        if compiled is None and isinstance(self.recipe.train.compile, bool):
            compiled = self.recipe.train.compile
        if compiled is None:
            ahead = self.flops_per_step * (self.steps or 0) / self.target.count
            compiled = compiling_pays(ahead, self.target.flops(self.dtype), self.target.kind)
        estimator, kind = replace(self.estimator, compiled=compiled), self.target.kind
        plan = replace(self, estimator=estimator)
        roomy = choose_if_roomy(self.recipe, estimator.weight_sizes, estimator.trace.flops.tokens, self.memory, kind)
        return replace(plan, memory_plan=roomy or choose(estimator, plan.room, kind))

    def on(self, count: int) -> "Plan":
        return replace(self, target=self.target.times(count), estimator=replace(self.estimator, ranks=count))

    @property
    def _per_step(self) -> Mapping[Shape, float]:
        buckets, batch = self.data.buckets, self.recipe.train.batch_size
        return self.data.per_step or {shape: batch * count / buckets.total() for shape, count in buckets.items()}


def make_plan(recipe: Recipe, family: Family, target: Target) -> Plan:
    family, data = _with_data(recipe, family)
    method = meta_method(recipe, family, _dtype(recipe, target))
    if family.location and family.location.path.is_file():  # a folder may hold only configs, and the hub is not asked
        base_weights(family, method.denoiser.transformer, recipe.train.seed)
    refuse_oversized_files(method.denoiser, recipe.lora)
    return plan_step(recipe, family, target, data, method).with_best_settings()


def plan_step(recipe: Recipe, family: Family, target: Target, data: Data, step: Method) -> Plan:
    """Traces a `meta_method`, which is unusable afterwards. The memory settings are still to be chosen."""
    weight_sizes, sizes = WeightSizes.of(step.denoiser, step), _encoder_sizes(family)
    require_possible(recipe, weight_sizes, target.kind)
    traced = trace(recipe, family, step, max(data.buckets, key=family.geometry.tokens), target.kind)
    estimator = Estimator(recipe, weight_sizes, traced, target.count, resident_bytes(recipe, family, sizes))
    return Plan(family, target, data, step.denoiser.dtype, estimator, MemoryPlan("none", 0, 0, 1), sizes)


def _dtype(recipe: Recipe, target: Target) -> torch.dtype:
    return DTYPES[target.precision if recipe.train.precision == "auto" else recipe.train.precision]


def _encoder_sizes(family: Family) -> dict[str, EncoderSize]:
    return {encoder.role: EncoderSize.of(encoder) for encoder in family.encoders}


def _with_data(recipe: Recipe, family: Family) -> tuple[Family, Data]:
    recipes = stage_recipes(recipe)
    if any(each.data.path is None for each in recipes):
        return family, Data(Counter(largest_allowed(each.data, family.geometry) for each in recipes), None)
    stages = read_stages(recipe, family)
    for stage in stages:
        stage.dataset.require_items()
    return family_for_data(family, stages), Data.of(recipe, stages)


def _largest(*options: Parts) -> Parts:
    return max(options, key=lambda parts: sum(parts.values()))
