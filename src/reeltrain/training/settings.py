"""Resolving the `auto` settings: once, stored with each checkpoint, and reused on the same hardware."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from reeltrain.errors import first_line
from reeltrain.parallel.devices import best_precision, device_memory, device_name
from reeltrain.parallel.world import World
from reeltrain.planning.memory import Footprint, needs_tiling
from reeltrain.training.preparation import Prepared

logger = logging.getLogger(__name__)

# Compiling takes a minute or two and saves a tenth or more, so it repays itself after about this long.
_COMPILE_FROM_SECONDS = 20 * 60
_ROUGH_FLOPS_PER_CPU_THREAD = 1e11
_ROUGH_GPU_FLOPS = 1e14
_SATURATING_TOKENS = {"cpu": 8192}
_SATURATING_GPU_TOKENS = 65_536


@dataclass
class Settings:
    """Ranks must agree, so each choice is the main rank's."""

    prepared: Prepared
    world: World
    stored: dict[str, Any]

    def __post_init__(self) -> None:
        recipe = self.prepared.recipe
        hardware = [device_name(self.world.device), self.world.size, recipe.parallel.shard, recipe.parallel.sequence]
        self._earlier = self.stored.get("chosen", {}) if self.stored.get("hardware") == hardware else {}
        self.record: dict[str, Any] = {"hardware": hardware, "chosen": {}}
        self._memory = min(self.world.gather(device_memory(self.world.device, self.world.ranks_on_host)))

    def precision(self) -> str:
        return self._choose("precision", self.prepared.recipe.train.precision, best_precision(self.world.device))

    def vae_tiling(self) -> bool:
        autoencoder = self.prepared.family.autoencoder
        needed = any(needs_tiling(autoencoder, shape, self._memory) for shape in self.prepared.buckets)
        return self._choose("vae_tiling", self.prepared.recipe.model.vae_tiling, needed)

    def recompute(self, footprint: Footprint) -> bool:
        fits = self._tokens_that_fit(footprint, recompute=False) >= self._largest_tokens
        return self._choose("recompute", self.prepared.recipe.train.recompute, "none" if fits else "all") == "all"

    def micro_batch_tokens(self, footprint: Footprint, recompute: bool) -> int:
        enough = _SATURATING_TOKENS.get(self.world.device.type, _SATURATING_GPU_TOKENS)
        tokens = max(min(self._tokens_that_fit(footprint, recompute=recompute), enough), self._largest_tokens)
        return self._choose("micro_batch_tokens", self.prepared.recipe.train.micro_batch_tokens, tokens)

    def compile(self, footprint: Footprint, steps_left: int) -> bool:
        prepared, device = self.prepared, self.world.device
        flops = sum(
            footprint.training_flops(prepared.family.geometry.tokens(s)) * n for s, n in prepared.buckets.items()
        )
        work = flops / prepared.buckets.total() * prepared.stream.batch_size * steps_left / self.world.size
        speed = _ROUGH_FLOPS_PER_CPU_THREAD * torch.get_num_threads() if device.type == "cpu" else _ROUGH_GPU_FLOPS
        repays = work / speed > _COMPILE_FROM_SECONDS and device.type != "mps"
        return self._choose("compile", prepared.recipe.train.compile, repays) and _can_compile(device)

    @property
    def _largest_tokens(self) -> int:
        return self.prepared.family.geometry.tokens(self.prepared.largest)

    def _tokens_that_fit(self, footprint: Footprint, *, recompute: bool) -> int:
        recipe = self.prepared.recipe
        own = footprint.tokens_that_fit(
            self._memory, recompute=recompute, ema=bool(recipe.ema.decay), shard=recipe.parallel.shard
        )
        return own * self.world.sequence

    def _choose(self, name: str, asked: Any, automatic: Any) -> Any:
        if asked != "auto":
            return asked
        self.record["chosen"][name] = self.world.from_main(self._earlier.get(name, automatic))
        return self.record["chosen"][name]


def _can_compile(device: torch.device) -> bool:
    """Trying is the only reliable test: it takes a C++ compiler, or Triton, and their headers."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        cause = first_line(getattr(error, "inner_exception", error))
        logger.warning("Running eagerly, since torch.compile has no working compiler here (%s).", cause)
        return False
    return True
