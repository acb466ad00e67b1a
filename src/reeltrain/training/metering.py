"""How fast a run goes and how much memory it takes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import profiler

from reeltrain.parallel.devices import peak_memory
from reeltrain.parallel.world import World
from reeltrain.planning.cards import peak_flops
from reeltrain.planning.footprint import Work
from reeltrain.training.loop import Outcome

logger = logging.getLogger(__name__)

_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Meter:
    work: Work
    dtype: torch.dtype
    world: World

    def figures(self, outcome: Outcome) -> dict[str, float]:
        """Recomputation is no work of the model's, so it does not count towards the utilisation."""
        tokens, device = outcome.update.tokens, self.world.device
        possible = outcome.seconds * self.world.size * peak_flops(device, self.dtype)
        return {
            "step_seconds": outcome.seconds,
            "data_seconds": outcome.data_seconds,
            "tokens": sum(tokens),
            "tokens_per_second": sum(tokens) / outcome.seconds,
            "mfu": sum(map(self.work.at, tokens)) / possible,
            "peak_memory": peak_memory(device),
        }


@contextmanager
def profiling(steps: int | None, steps_left: int, file: Path) -> Iterator[Callable[[], None]]:
    """Yield what to call after each step."""
    if not steps or not steps_left:
        yield lambda: None
        return

    def write(finished: profiler.profile) -> None:
        finished.export_chrome_trace(str(file))
        logger.info("The profile is in %s. Perfetto and chrome://tracing open it.", file)

    warm_up = min(_WARM_UP_STEPS, max(steps_left - steps, 0))
    schedule = profiler.schedule(wait=0, warmup=warm_up, active=steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as profile:
        yield profile.step
