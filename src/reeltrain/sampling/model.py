"""`reeltrain.load(...).sample(...)`."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from reeltrain.adapters.kinds import set_strength
from reeltrain.api.encoder import Autoencoder, Encoder, Tensors
from reeltrain.api.geometry import Shape
from reeltrain.data.samples import Fetch, SampleBuilder
from reeltrain.encoders.placing import running_on
from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import Denoiser, build_denoiser
from reeltrain.model.allocating import use_expandable_segments
from reeltrain.model.precision import DTYPES
from reeltrain.model.quantised import BYTES_PER_VALUE
from reeltrain.parallel.devices import best_precision, find_device, free_host_memory, free_memory
from reeltrain.parallel.world import World
from reeltrain.planning.choice import has_own_memory
from reeltrain.planning.sizes import WeightSizes
from reeltrain.planning.vae import needs_tiling
from reeltrain.progress import progress
from reeltrain.recipe.changes import require_read
from reeltrain.recipe.checks import check_against_family
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt
from reeltrain.recipe.trees import Tree, merge
from reeltrain.recipe.wiring import sample_builder
from reeltrain.runs.trained import Loras, TrainedModel
from reeltrain.sampling.requests import Request, guidance_branches, requested_example
from reeltrain.sampling.sampler import Sampler, Video, by_expert, stock_expert
from reeltrain.sampling.schedulers import build_scheduler

_ROOM_FOR_WEIGHTS = 0.7
_Encoder = TypeVar("_Encoder", bound=Encoder)


def load(source: str | Path, *, ema: bool | None = None, lora: Loras = None, overrides: Iterable[str] = ()) -> "Model":
    """Open a run, a checkpoint, a `final/` folder or a base model. Weights load with the first sample.

    `ema` chooses averaged or raw weights; the default is the average where there is one. `lora` is a LoRA to add, or
    a list of them, each a path or `FILE[:STRENGTH][:EXPERT]`. `overrides` are `key=value` changes to the recipe,
    such as `train.precision=fp32`.
    """
    # The device that a model was trained on says nothing about this machine.
    changes = merge({"train": {"device": "auto"}}, require_read(merge(*map(parse_override, overrides)), "sample"))
    return Model(TrainedModel.open(source, ema=ema, lora=lora, overrides=changes))


class Model:
    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        self._family = trained.family
        self._device = find_device(trained.recipe.train.device)
        self._loaded: dict[float, tuple[Denoiser, Denoiser | None]] = {}
        use_expandable_segments(self._device)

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
        asked = {"negative_prompt": negative_prompt, "steps": steps, "guidance": guidance}
        asked |= {"frames": frames, "height": height, "width": width, "fps": fps}
        asked |= {"reference_guidance": reference_guidance}
        sampling = {key: value for key, value in asked.items() if value is not None}
        conditions: Tree = {"prompt": prompt, "label": None if label is None else str(label), "shots": shots}
        conditions |= {"image": image, "last_image": last_image, "video": video, "mask": mask, "references": references}
        changes: Tree = {"sampling": sampling, "validation": {"prompts": [conditions]}}
        if image and self._family.frame_input:  # TI2V takes one whether or not the recipe trains with it
            changes["conditioning"] = {"first_frame": {}}
        recipe = Recipe.from_dict(merge(self._trained.recipe.to_dict(), changes))
        check_against_family(recipe, self._family)
        self._trained.require_strength(lora_strength)
        if reference_guidance is not None and not references:
            raise ReeltrainError("--reference-guidance has no effect without --reference. Give one, or leave it out.")
        if not 0 <= seed < 2**63:
            raise ReeltrainError(f"The seed cannot be {seed}. Give a whole number from 0 to 2^63 - 1.")
        wanted = Prompt(**conditions)
        if frames and wanted.shots and all(shot.frames for shot in wanted.shots):
            raise ReeltrainError("--frames has no effect when every shot has its own length. Leave it out.")
        example = requested_example(recipe, self._family, wanted)
        request = Request(guidance_branches(recipe, example), seed, recipe.sampling.steps)
        [result] = self._generate(recipe, [request], lora_strength)
        return result

    def _generate(self, recipe: Recipe, requests: list[Request], lora_strength: float) -> Iterator[Video]:
        build_scheduler(recipe, self._family)  # a wrong one is refused before any weights load
        family = self._family.with_tiling(self._encodes_in_tiles(recipe, requests))
        builder = sample_builder(recipe, family)
        fetch = self._encoded(builder, requests)
        own, other = self._denoisers(lora_strength)
        for denoiser in filter(None, (own, other)):
            set_strength(denoiser, lora_strength)
        predict = by_expert(family, own, lambda: other or stock_expert(family, own.dtype, self._device))
        with progress("Sampling", sum(request.steps for request in requests)) as advance:
            sampler = Sampler(recipe, family, builder, fetch, predict, self._decoder, World(self._device), 0, advance)
            yield from sampler.generate(requests)

    def _encodes_in_tiles(self, recipe: Recipe, requests: list[Request]) -> bool:
        builder, autoencoder = sample_builder(recipe, self._family), self._family.autoencoder
        examples = (branch.example for request in requests for branch in request.branches)
        return self._tiles(
            example.shape
            for example in examples
            if any(encoding.encoder is autoencoder for encoding in builder.encodings(example, training=False))
        )

    def _tiles(self, shapes: Iterable[Shape], *, decoding: bool = False) -> bool:
        autoencoder, tiling = self._family.autoencoder, self._trained.recipe.model.vae_tiling
        if tiling != "auto":
            return tiling
        return needs_tiling(autoencoder, shapes, free_memory(self._device), decoding=decoding)

    def _decoder(self, shape: Shape) -> AbstractContextManager[Autoencoder]:
        return self._visiting(self._family.autoencoder.with_tiling(self._tiles([shape], decoding=True)))

    def _denoisers(self, lora_strength: float) -> tuple[Denoiser, Denoiser | None]:
        """Added LoRAs are merged into the weights, so with them another strength loads the weights again."""
        merged_at = lora_strength if any(part.added for part in self._trained.experts) else 1.0
        if merged_at not in self._loaded:
            if self._loaded:
                self._loaded.clear()
                gc.collect()  # the device has no room for both
            self._loaded[merged_at] = self._load(merged_at)
        return self._loaded[merged_at]

    def _load(self, strength: float) -> tuple[Denoiser, Denoiser | None]:
        trained, device, train = self._trained, self._device, self._trained.recipe.train
        dtype = DTYPES[best_precision(device) if train.precision == "auto" else train.precision]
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
        return self._block_values * BYTES_PER_VALUE.get(self._trained.recipe.model.quantize or "", dtype.itemsize)

    @cached_property
    def _block_values(self) -> int:
        return sum(block.values for block in WeightSizes.of(build_denoiser(self._family, torch.float32)).blocks)

    def _encoded(self, builder: SampleBuilder, requests: list[Request]) -> Fetch:
        """With one encoder on the device at a time, before the transformer is there."""
        examples = [branch.example for request in requests for branch in request.branches]
        wanted = {(e.encoder, e.key): e for example in examples for e in builder.encodings(example, training=False)}
        results: dict[tuple[Encoder, str], Tensors] = {}
        for encoder in dict.fromkeys(encoder for encoder, _ in wanted):
            values = {name: encoding.load() for name, encoding in wanted.items() if encoding.encoder is encoder}
            with self._visiting(encoder):
                results |= {name: encoder.encode(value) for name, value in values.items()}
        return lambda encoding: results[encoding.encoder, encoding.key]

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
        swapped = 0 if "_denoisers" in vars(self) else self._block_bytes(torch.bfloat16) * (1 + self._family.is_expert)
        return encoder.weight_bytes() + swapped < _ROOM_FOR_WEIGHTS * free_host_memory()
