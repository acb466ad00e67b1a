"""What a recipe will need on a given device, from configs alone."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from reeltrain.api.geometry import Geometry, Shape
from reeltrain.data.buckets import frame_size
from reeltrain.data.clips import ClipSampler
from reeltrain.data.config import DataConfig
from reeltrain.families.family import Family
from reeltrain.model.precision import DTYPES
from reeltrain.planning import encoders
from reeltrain.planning.choice import GIB, choose, choose_if_roomy, require_possible, usable
from reeltrain.planning.gpus import Target
from reeltrain.planning.memory import Estimator, MemoryPlan, Parts
from reeltrain.planning.sizes import WeightSizes
from reeltrain.planning.tracing import outline, stand_in_example, trace
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import merge
from reeltrain.recipe.wiring import build_losses, read_items, sample_builder, training_geometry

_SQUARE = (4096, 4096)
_WIDESCREEN = (2160, 3840)


def largest_allowed(data: DataConfig, geometry: Geometry) -> Shape:
    sizes = [
        frame_size(geometry, own, None, resolution, data.max_pixels)
        for own in (_WIDESCREEN, _SQUARE)
        for resolution in data.resolutions or [data.resolution]
    ]
    clip_sampler = ClipSampler(data, geometry)
    return max((Shape(clip_sampler.most_frames(size), *size) for size in sizes), key=lambda shape: shape.volume)


UTILISATION = 0.45
"""The assumed share of a device's peak FLOPs."""


class Data(NamedTuple):
    buckets: Counter[Shape]
    epoch_size: int | None
    """None where the recipe names no data, and one clip of its largest shape stands for it."""
    paired_roles: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Plan:
    family: Family
    target: Target
    data: Data
    dtype: torch.dtype
    estimator: Estimator
    memory_plan: MemoryPlan
    encoder_bytes: dict[str, int]

    @property
    def recipe(self) -> Recipe:
        return self.estimator.recipe

    @property
    def largest(self) -> Shape:
        return max(self.data.buckets, key=self.family.geometry.tokens)

    @property
    def memory(self) -> float:
        return self.recipe.train.memory_gib * GIB if self.recipe.train.memory_gib else self.target.memory

    def stages(self) -> dict[str, Parts]:
        """The device's memory at the peak of each stage of the run."""
        recipe, autoencoder, tiling = self.recipe, self.family.autoencoder, self.recipe.model.vae_tiling
        tiled = (
            encoders.tiles_in_training(recipe, autoencoder, self.data.buckets, self.memory)
            if tiling == "auto"
            else tiling
        )
        encoding: Parts = {"VAE": self.encoder_bytes["latents"]}
        encoding["VAE at work"] = encoders.working_bytes(autoencoder, self.largest, tiled=tiled)
        others = ({f"{role} encoder": float(size)} for role, size in self.encoder_bytes.items() if role != "latents")
        stages = {"caching": _largest(encoding, *others), "training": self.estimator.training(self.memory_plan)}
        state = self.estimator.state(self.memory_plan)
        if not recipe.cache.latents:
            stages["live encoding"] = state | encoding | {"VAE": encoding["VAE"] * recipe.model.offload_encoders}
        if recipe.validation.prompts != [] or recipe.validation.items or recipe.validation.held_out:
            decoding = encoding | {
                "VAE at work": encoders.working_bytes(autoencoder, self.largest, tiled=tiling is not False)
            }
            weight_sizes = self.estimator.weight_sizes
            visiting = weight_sizes.frozen_bytes_outside_blocks + 2 * max(
                weight_sizes.frozen_block_bytes(recipe.model.quantize)
            )
            denoising = {
                "activations": self.estimator.forward_bytes(),
                "other expert": visiting * self.family.is_expert,
            }
            stages["validation"] = state | _largest(decoding, denoising)
        return {stage: {name: size for name, size in parts.items() if size} for stage, parts in stages.items()}

    def host(self) -> Parts:
        """For each rank. Encoders pass through host memory, one at a time, before the rest is there."""
        running = self.estimator.host(self.memory_plan)
        if self.family.is_expert:
            running["other expert"] = sum(self.estimator.weight_sizes.frozen_block_bytes(self.recipe.model.quantize))
        loading: Parts = {"encoder, while it loads": max(self.encoder_bytes.values())}
        return {name: size for name, size in _largest(running, loading).items() if size}

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.stages().values())

    @property
    def fits(self) -> bool:
        return self.peak <= usable(self.memory)

    @property
    def steps(self) -> int | None:
        train, epoch = self.recipe.train, self.data.epoch_size
        of_epochs = train.epochs and epoch and math.ceil(train.epochs * epoch / train.batch_size)
        return min(filter(None, (train.steps, of_epochs)), default=None)

    @property
    def tokens_per_step(self) -> float:
        tokens, buckets = training_geometry(self.recipe, self.family).tokens, self.data.buckets
        return sum(tokens(shape) * count for shape, count in buckets.items()) / buckets.total() * self._batch

    @property
    def flops_per_step(self) -> float:
        """Without recomputation."""
        return (
            self.estimator.trace.flops.mean(training_geometry(self.recipe, self.family), self.data.buckets)
            * self._batch
        )

    @property
    def recomputed_share(self) -> float:
        flops = self.estimator.trace.flops
        return self.estimator.recomputed_flops(self.memory_plan) / flops.at(flops.tokens)

    @property
    def seconds_per_step(self) -> float:
        of_busiest = self.estimator.samples_per_rank / self._batch / self.recipe.parallel.sequence
        speed = UTILISATION * self.target.flops(self.dtype)
        return self.flops_per_step * of_busiest * (1 + self.recomputed_share) / speed

    def cache_bytes(self) -> float:
        """An upper bound, since every caption counts as the longest."""
        builder, shape = sample_builder(self.recipe, self.family, build_losses(self.recipe, self.family)), self.largest
        wanted = {
            (e.encoder, e.key): e
            for e in builder.encodings(stand_in_example(self.recipe, shape, self.data.paired_roles))
        }
        sizes: Counter[bool] = Counter()
        for encoding in wanted.values():
            tensors = encoding.encoder.placeholder(encoding.load()).values()
            sizes[encoding.encoder is self.family.text_encoder] += sum(tensor.nbytes for tensor in tensors)
        preservation = self.recipe.losses.preservation
        captions = (self.data.epoch_size or 1) * (2 if preservation and preservation.class_word else 1)
        volume = sum(each.volume * count for each, count in self.data.buckets.items()) / shape.volume
        return sizes[False] * volume * self.recipe.cache.latents + sizes[True] * captions

    def with_changes(self, *changes: str) -> "Plan":
        """For keys that leave the trace as it is."""
        recipe = Recipe.from_dict(merge(self.recipe.to_dict(), *map(parse_override, changes)))
        estimator, sizes = replace(self.estimator, recipe=recipe), self.encoder_bytes
        if recipe.model.text_encoder_precision != self.recipe.model.text_encoder_precision:
            sizes = _encoder_bytes(resolve(recipe).family)
        changed = replace(self, estimator=estimator, encoder_bytes=sizes)
        memory, kind = changed.memory, self.target.kind
        roomy = choose_if_roomy(recipe, estimator.weight_sizes, estimator.trace.flops.tokens, memory, kind)
        return replace(changed, memory_plan=roomy or choose(estimator, memory, kind))

    def on(self, count: int) -> "Plan":
        return replace(self, target=replace(self.target, count=count), estimator=replace(self.estimator, ranks=count))

    @property
    def _batch(self) -> int:
        return self.recipe.train.batch_size


def make_plan(recipe: Recipe, family: Family, target: Target) -> Plan:
    dtype = DTYPES[target.precision if recipe.train.precision == "auto" else recipe.train.precision]
    data, step = _data(recipe, family), outline(recipe, family, dtype)
    weight_sizes = WeightSizes.of(step.denoiser, step)
    require_possible(recipe, weight_sizes)
    sizes = _encoder_bytes(family)
    traced = trace(recipe, family, step, max(data.buckets, key=family.geometry.tokens), target.kind)
    estimator = Estimator(recipe, weight_sizes, traced, target.count, encoders.resident_bytes(recipe, family))
    return Plan(family, target, data, dtype, estimator, MemoryPlan("none", 0, 0, 1), sizes).with_changes()


def _encoder_bytes(family: Family) -> dict[str, int]:
    return {encoder.role: encoder.weight_bytes() for encoder in family.encoders}


def _data(recipe: Recipe, family: Family) -> Data:
    if recipe.data.path is None:
        return Data(Counter([largest_allowed(recipe.data, family.geometry)]), None)
    dataset = read_items(recipe, family)
    dataset.require_items()
    roles = frozenset(role for item in dataset.items for role, _ in item.paired)
    return Data(dataset.buckets(recipe.cache.variants or dataset.useful_variants), dataset.epoch_size, roles)


def _largest(*options: Parts) -> Parts:
    return max(options, key=lambda parts: sum(parts.values()))
