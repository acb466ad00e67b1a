"""Resolving the `auto` settings: once, stored with each checkpoint, and reused on the same hardware."""

import logging
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from reeltrain.cache.config import default_folder
from reeltrain.errors import ReeltrainError, first_line
from reeltrain.nn.precision import DTYPES
from reeltrain.parallel.devices import best_precision, device_memory, device_name
from reeltrain.parallel.world import World
from reeltrain.planning.cards import peak_flops
from reeltrain.planning.choice import GIB, choose, choose_if_roomy, fits
from reeltrain.planning.encoders import resident_bytes, tiles_in_training
from reeltrain.planning.footprint import Footprint, Work
from reeltrain.planning.memory import Estimator, Strategy
from reeltrain.planning.tracing import trace
from reeltrain.progress import size_text
from reeltrain.training.preparation import Prepared

logger = logging.getLogger(__name__)

# Compiling takes a minute or two and saves a tenth or more, so it repays itself after about this long at peak speed.
_COMPILE_FROM_SECONDS = 10 * 60
_MEMORY_KEYS = {"memory_gib", "recompute", "recompute_blocks", "swap_blocks", "micro_batch_tokens"}


@dataclass
class Settings:
    """Ranks must agree, so each choice is the main rank's."""

    prepared: Prepared
    world: World
    stored: dict[str, Any]
    traced: bool = False
    """Whether memory was worth working out, and so is worth trying out too."""

    def __post_init__(self) -> None:
        recipe, device = self.prepared.recipe, self.world.device
        if recipe.train.attention in ("efficient", "cudnn") and device.type != "cuda":
            raise ReeltrainError(f"train.attention={recipe.train.attention} needs a CUDA device. Use auto or math.")
        hardware = [device_name(device), self.world.size, recipe.parallel.shard, recipe.parallel.sequence]
        self._earlier = self.stored.get("chosen", {}) if self.stored.get("hardware") == hardware else {}
        self.record: dict[str, Any] = {"hardware": hardware, "chosen": {}}
        free = min(self.world.gather(device_memory(device, self.world.ranks_on_host)))
        self._memory = recipe.train.memory_gib * GIB if recipe.train.memory_gib else free

    @cached_property
    def dtype(self) -> torch.dtype:
        return DTYPES[
            self._choose("precision", self.prepared.recipe.train.precision, best_precision(self.world.device))
        ]

    def vae_tiling(self) -> bool:
        prepared = self.prepared
        needed = tiles_in_training(prepared.recipe, prepared.family.autoencoder, prepared.buckets, self._memory)
        return self._choose("vae_tiling", self.prepared.recipe.model.vae_tiling, needed)

    def strategy(self, footprint: Footprint) -> tuple[Strategy, Work]:
        recipe, family, shape = self.prepared.recipe, self.prepared.family, self.prepared.largest
        kind, work = self.world.device.type, footprint.rough_work()
        chosen = choose_if_roomy(recipe, footprint, self.prepared.geometry.tokens(shape), self._memory, kind)
        if chosen is None:
            traced = trace(recipe, family, self.dtype, shape)
            estimator = Estimator(recipe, footprint, traced, self.world.size, resident_bytes(recipe, family))
            chosen, work, self.traced = choose(estimator, self._memory, kind), traced.work, True
            if not fits(estimator, chosen, self._memory):
                logger.warning(
                    "This run is estimated to need %s of %s, which may be too much. `reeltrain plan` lists what fits.",
                    size_text(sum(estimator.training(chosen).values())),
                    size_text(self._memory),
                )
        earlier = self._earlier.get("memory", {})
        same = earlier.get("for") == self._memory_question
        return self.settle(Strategy(**earlier["strategy"]) if same else chosen), work

    def settle(self, strategy: Strategy) -> Strategy:
        agreed = self.world.from_main(strategy._asdict())
        self.record["chosen"]["memory"] = {"for": self._memory_question, "strategy": agreed}
        return Strategy(**agreed)

    def compile(self, work: Work, steps_left: int) -> bool:
        prepared, device = self.prepared, self.world.device
        total = (
            work.mean(prepared.geometry, prepared.buckets) * prepared.stream.batch_size * steps_left / self.world.size
        )
        repays = total / peak_flops(device, self.dtype) > _COMPILE_FROM_SECONDS and device.type != "mps"
        return self._choose("compile", prepared.recipe.train.compile, repays) and _can_compile(device)

    @property
    def _memory_question(self) -> dict[str, Any]:
        asked = self.prepared.recipe.train.model_dump(include=_MEMORY_KEYS)
        return asked | {"largest": list(self.prepared.largest), "bytes_per_value": self.dtype.itemsize}

    def _choose(self, name: str, asked: Any, automatic: Any) -> Any:
        if asked != "auto":
            return asked
        self.record["chosen"][name] = self.world.from_main(self._earlier.get(name, automatic))
        return self.record["chosen"][name]


def _can_compile(device: torch.device) -> bool:
    """Trying is the only reliable test: it takes a C++ compiler, or Triton, and their headers."""
    # torch's own default is a temporary folder, which it puts into the variable as soon as anything asks for it.
    # Compiled code is run, so it goes to this user's folder and never to a `cache.dir` that others may write to.
    if "torchinductor_" in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(default_folder().absolute() / "compiled")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        cause = first_line(getattr(error, "inner_exception", error))
        logger.warning("Running eagerly, since torch.compile has no working compiler here (%s).", cause)
        return False
    return True
