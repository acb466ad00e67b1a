"""Which micro-batches are replayed as CUDA graphs (`train.cuda_graphs`), and the VRAM that this takes."""

from collections.abc import Iterable
from dataclasses import dataclass

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.family import Family
from reeltrain.model.blocks import OFFLOADING
from reeltrain.planning.memory import Estimator, MemoryPlan
from reeltrain.planning.timing import LAUNCH_SECONDS
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import plugin_classes

MOST_GRAPHS = 32
EVERY_SIZE = 1 << 40
_GRAPH_BYTES = 32 << 20  # an allowance for one graph's inputs and the driver's list of its kernels
_POOL_MARGIN = 1.25  # graphs of different shapes leave gaps in their pool
_FEWEST_SAMPLES = 100  # capturing and checking a shape costs about as much as six replays save


def asked_tokens(recipe: Recipe, family: Family) -> int | None:
    """Returns the most tokens of a replayed micro-batch, or None if that depends on the device."""
    classes = {key: kind for key, kind in plugin_classes(recipe, family).items() if not key.startswith("conditioning")}
    obstacles = {
        "parallel.shard and parallel.offload_optimizer move the weights": recipe.parallel.sharded,
        "parallel.sequence makes the ranks talk in every block": recipe.parallel.sequence > 1,
        "lora.text_encoder runs a network that waits for the device": recipe.lora.text_encoder,
        "train.attention_gradient=sampled draws anew at each step": recipe.train.attention_gradient == "sampled",
        "this method's step is not marked `replayable`": not classes["method"].replayable,
        "this method trains several networks": len(classes["method"].networks) > 1,
    }
    obstacle = next(filter(obstacles.get, obstacles), None)
    if recipe.train.cuda_graphs is True and obstacle:
        raise ReeltrainError(f"train.cuda_graphs=true cannot work, since {obstacle}. Remove it.")
    if recipe.train.cuda_graphs != "auto":
        return EVERY_SIZE * recipe.train.cuda_graphs
    # A plug-in may change its numbers from step to step in Python, which a replay would not follow.
    is_built_in = all(kind.__module__.startswith("reeltrain.") for kind in [type(family), *classes.values()])
    return None if is_built_in and not obstacle else 0


def leaves_the_device(memory_plan: MemoryPlan) -> bool:
    """Whether weights or activations visit the host, in which case a pass has no fixed addresses to replay."""
    return bool(memory_plan.swap_blocks) or memory_plan.recompute in OFFLOADING


@dataclass(frozen=True)
class GraphPlanner:
    estimator: Estimator
    memory_plan: MemoryPlan

    def bytes(self, tokens: int) -> float:
        """Returns what graphs of up to `tokens` hold for the whole run, beside the plain pass that checks them."""
        if not tokens or leaves_the_device(self.memory_plan):
            return 0
        estimator = self.estimator
        fullest = estimator.clips(self.memory_plan) * estimator.trace.flops.tokens
        pool = _POOL_MARGIN * estimator.pass_peak(self.memory_plan)["activations"] * min(tokens / fullest, 1)
        return pool + 2 * 4 * estimator.weight_sizes.trained_values + MOST_GRAPHS * _GRAPH_BYTES

    def tokens(self, clips: Iterable[int], samples: int, speed: float, spare: float) -> int:
        """Returns the most tokens of a micro-batch that waits for the host, and whose graphs fit in `spare` bytes.

        `clips` are the buckets' tokens, `samples` those of the whole run, and `speed` the device's FLOPs per second.
        """
        trace, budget = self.estimator.trace, self.memory_plan.micro_batch_tokens
        host_seconds = LAUNCH_SECONDS * sum(phase.work.launches for phase in trace.phases)
        waiting = (
            count * tokens
            for tokens in clips
            for count in range(1, min(max(budget // tokens, 1), self.estimator.samples_per_rank) + 1)
            if count * trace.flops.at(tokens) / speed < host_seconds and samples >= _FEWEST_SAMPLES
        )
        return next((tokens for tokens in sorted(set(waiting), reverse=True) if self.bytes(tokens) <= spare), 0)
