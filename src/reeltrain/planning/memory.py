"""The memory that a run needs under a given strategy, worked out from one trace."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from reeltrain.nn.swapping import spread
from reeltrain.planning.footprint import Footprint
from reeltrain.planning.tracing import BlockTrace, Trace
from reeltrain.recipe.schema import Recipe

Parts = dict[str, float]
"""Bytes, by what holds them."""

_FP32 = 4
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "prodigy": 16, "came": 4, "muon": 4}


class Strategy(NamedTuple):
    """Settings that trade time for memory, and change results only by rounding."""

    recompute: str
    recompute_blocks: int
    swap_blocks: int
    micro_batch_tokens: int

    def __str__(self) -> str:
        blocks = f"{self.recompute_blocks} block{'s' * (self.recompute_blocks != 1)} recomputed"
        recomputed = {
            "none": "nothing recomputed",
            "keep_attention": f"{blocks} but for attention",
            "all": blocks,
            "offload": f"{blocks} from inputs on the host",
        }[self.recompute]
        swapped = f", {self.swap_blocks} swapped" if self.swap_blocks else ""
        return f"{recomputed}{swapped}, up to {self.micro_batch_tokens:,} tokens a pass"


def optimizer_bytes(recipe: Recipe, footprint: Footprint) -> int:
    return footprint.trained_values * _OPTIMIZER_BYTES[recipe.optimizer.name]


def whole_state(recipe: Recipe, footprint: Footprint) -> Parts:
    """Before any of it is sharded or moved to the host."""
    trained, blocks = footprint.trained_values * _FP32, footprint.frozen_block_bytes(recipe.model.quantize)
    return {
        "frozen weights": footprint.frozen_bytes_outside_blocks + sum(blocks),
        "trained weights": trained,
        "optimizer state": optimizer_bytes(recipe, footprint),
        "weight average": trained if recipe.ema.decay else 0,
    }


@dataclass(frozen=True)
class Estimator:
    """Every figure is for one rank."""

    recipe: Recipe
    footprint: Footprint
    trace: Trace
    ranks: int
    resident_encoders: int = 0

    @property
    def samples_per_rank(self) -> int:
        return math.ceil(self.recipe.train.batch_size * self.recipe.parallel.sequence / self.ranks)

    def state(self, strategy: Strategy) -> Parts:
        """What stays on the device between updates."""
        recipe, footprint = self.recipe, self.footprint
        share = 0 if recipe.parallel.offload_optimizer else 1 / recipe.parallel.shard
        parts = {name: size * share for name, size in whole_state(recipe, footprint).items()}
        swapped = self._swapped_bytes(strategy)
        parts["frozen weights"] -= sum(sorted(swapped)[:-2])
        parts["weight average"] *= not recipe.ema.on_host
        if recipe.model.quantize:
            parts["dequantised layer"] = footprint.largest_layer * sum({_FP32, footprint.value_bytes})
        if recipe.parallel.sharded:
            blocks = sorted(block.values * footprint.value_bytes for block in footprint.blocks)
            # Trained weights outside the blocks are gathered in fp32, and each gradient is whole until it is scattered.
            trained_in_blocks = [
                block.values - block.frozen_bytes / footprint.value_bytes for block in footprint.blocks
            ]
            outside = footprint.frozen_bytes_outside_blocks + 2 * _FP32 * max(
                footprint.trained_values - sum(trained_in_blocks), 0
            )
            parts["unscattered gradients"] = max(*trained_in_blocks, 0) * (footprint.value_bytes + _FP32)
            parts["gathered weights"] = outside + sum(blocks if recipe.parallel.keep_gathered else blocks[-3:])
        return parts | {"encoders": self.resident_encoders}

    def training(self, strategy: Strategy) -> Parts:
        """At the moment of a step's peak."""
        parallel, clips = self.recipe.parallel, self._clips(strategy)
        all_gradients = self.footprint.trained_values * _FP32
        # With several passes or replicas, the gradients are there all the time. Otherwise they come as blocks finish.
        lasting = self.samples_per_rank > clips or self.ranks > parallel.shard
        share = 0 if parallel.offload_optimizer else 1 / parallel.shard
        moments = [
            (activations * clips / parallel.sequence, share * (all_gradients if lasting else gradients))
            for activations, gradients in self._moments(strategy)
        ]
        activations, gradients = max(moments, key=sum)
        return self.state(strategy) | {"gradients": gradients, "activations": activations}

    def forward_bytes(self) -> float:
        """For a pass with no gradients, in which a block holds under half of what it would keep for them."""
        return (self.trace.phases[1].peak - self.trace.blocks[0].kept / 2) / self.recipe.parallel.sequence

    def host(self, strategy: Strategy) -> Parts:
        recipe, state = self.recipe, whole_state(self.recipe, self.footprint)
        offloaded = self.trace.blocks[: strategy.recompute_blocks] if strategy.recompute == "offload" else []
        sizes = (block.output * self._clips(strategy) / recipe.parallel.sequence for block in offloaded)
        inputs = sum(2 ** math.ceil(math.log2(size)) for size in sizes)  # pinned memory comes in powers of two
        everything = (sum(state.values()) + state["trained weights"]) / recipe.parallel.shard
        return {
            "swapped blocks": sum(self._swapped_bytes(strategy)),
            "offloaded inputs": inputs,
            "weight average": state["weight average"] * recipe.ema.on_host,
            "offloaded state": everything * recipe.parallel.offload_optimizer,
            "checkpoint copy": self.checkpoint_bytes / recipe.parallel.shard * recipe.checkpoint.background,
        }

    @property
    def checkpoint_bytes(self) -> float:
        return sum(size for name, size in whole_state(self.recipe, self.footprint).items() if name != "frozen weights")

    def recomputed_flops(self, strategy: Strategy) -> float:
        """For one sample of the traced shape."""
        spared = strategy.recompute == "keep_attention"
        blocks = self.trace.blocks[: strategy.recompute_blocks]
        return sum(block.linear_flops + block.attention_flops - spared * block.self_attention_flops for block in blocks)

    def _clips(self, strategy: Strategy) -> float:
        return min(max(strategy.micro_batch_tokens / self.trace.work.tokens, 1), self.samples_per_rank)

    def _swapped_bytes(self, strategy: Strategy) -> list[float]:
        sizes = self.footprint.frozen_block_bytes(self.recipe.model.quantize)
        return [sizes[number] for number in spread(strategy.swap_blocks, len(sizes))]

    def _moments(self, strategy: Strategy) -> list[tuple[float, float]]:
        """The peak activations and the gradients of each phase, had the trace been made under this strategy."""

        def saving(block: BlockTrace) -> int:
            attention = block.self_attention if strategy.recompute == "keep_attention" else 0
            return block.kept - attention - (0 if strategy.recompute == "offload" else block.output)

        savings = list(accumulate(map(saving, self.trace.blocks[: strategy.recompute_blocks]), initial=0))
        own_input = self.trace.blocks[0].output if strategy.recompute_blocks else 0
        return [
            (phase.peak - savings[min(phase.blocks_before, len(savings) - 1)] + own_input, phase.gradients)
            for phase in self.trace.phases
        ]
