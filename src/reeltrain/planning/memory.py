"""The memory that a run needs under a given strategy, worked out from one trace."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from reeltrain.model.swapping import spread
from reeltrain.planning.sizes import WeightSizes
from reeltrain.planning.tracing import BlockTrace, Trace
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import largest_batch

Parts = dict[str, float]
"""Bytes, by what holds them."""

_FP32 = 4
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "prodigy": 16, "came": 4, "muon": 4}


class MemoryPlan(NamedTuple):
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


def optimizer_bytes(recipe: Recipe, weight_sizes: WeightSizes) -> int:
    return weight_sizes.trained_values * _OPTIMIZER_BYTES[recipe.optimizer.name]


def whole_state(recipe: Recipe, weight_sizes: WeightSizes) -> Parts:
    """Before any of it is sharded or moved to the host."""
    trained, blocks = weight_sizes.trained_values * _FP32, weight_sizes.frozen_block_bytes(recipe.model.quantize)
    return {
        "frozen weights": weight_sizes.frozen_bytes_outside_blocks + sum(blocks),
        "trained weights": trained,
        "optimizer state": optimizer_bytes(recipe, weight_sizes),
        "weight average": trained if recipe.ema.decay else 0,
    }


@dataclass(frozen=True)
class Estimator:
    """Every figure is for one rank."""

    recipe: Recipe
    weight_sizes: WeightSizes
    trace: Trace
    ranks: int
    resident_encoders: int = 0

    @property
    def samples_per_rank(self) -> int:
        return math.ceil(largest_batch(self.recipe) * self.recipe.parallel.sequence / self.ranks)

    def for_weights(self, weight_sizes: WeightSizes) -> "Estimator":
        """For a LoRA of a lower rank, whose activations are a little smaller than the traced ones."""
        ratio = weight_sizes.trained_values / self.weight_sizes.trained_values
        phases = [replace(phase, gradients=math.ceil(phase.gradients * ratio)) for phase in self.trace.phases]
        return replace(self, weight_sizes=weight_sizes, trace=self.trace._replace(phases=phases))

    def state(self, memory_plan: MemoryPlan) -> Parts:
        """What stays on the device between updates."""
        recipe, weight_sizes = self.recipe, self.weight_sizes
        share = 0 if recipe.parallel.offload_optimizer else 1 / recipe.parallel.shard
        parts = {name: size * share for name, size in whole_state(recipe, weight_sizes).items()}
        swapped = self._swapped_bytes(memory_plan)
        parts["frozen weights"] -= sum(sorted(swapped)[:-2])
        parts["weight average"] *= not recipe.ema.on_host
        if recipe.model.quantize:
            parts["dequantised layer"] = weight_sizes.largest_layer * sum({_FP32, weight_sizes.value_bytes})
        if recipe.parallel.sharded:
            blocks = sorted(block.values * weight_sizes.value_bytes for block in weight_sizes.blocks)
            # Trained weights outside the blocks are gathered in fp32, and each gradient is whole until it is scattered.
            trained_in_blocks = [
                block.values - block.frozen_bytes / weight_sizes.value_bytes for block in weight_sizes.blocks
            ]
            outside = weight_sizes.frozen_bytes_outside_blocks + 2 * _FP32 * max(
                weight_sizes.trained_values - sum(trained_in_blocks), 0
            )
            parts["unscattered gradients"] = max(*trained_in_blocks, 0) * (weight_sizes.value_bytes + _FP32)
            parts["gathered weights"] = outside + sum(blocks if recipe.parallel.keep_gathered else blocks[-3:])
        return parts | {"encoders": self.resident_encoders}

    def training(self, memory_plan: MemoryPlan) -> Parts:
        """At the moment of a step's peak."""
        parallel, clips = self.recipe.parallel, self._clips(memory_plan)
        all_gradients = self.weight_sizes.trained_values * _FP32
        # With several passes or replicas, the gradients are there all the time. Otherwise they come as blocks finish.
        lasting = self.samples_per_rank > clips or self.ranks > parallel.shard
        share = 0 if parallel.offload_optimizer else 1 / parallel.shard
        moments = [
            (activations * clips / parallel.sequence, share * (all_gradients if lasting else gradients))
            for activations, gradients in self._moments(memory_plan)
        ]
        activations, gradients = max(moments, key=sum)
        return self.state(memory_plan) | {"gradients": gradients, "activations": activations}

    def forward_bytes(self) -> float:
        """For a pass with no gradients, in which a block holds under half of what it would keep for them."""
        return (self.trace.phases[1].peak - self.trace.blocks[0].kept / 2) / self.recipe.parallel.sequence

    def host(self, memory_plan: MemoryPlan) -> Parts:
        """What waits there throughout training."""
        recipe, state = self.recipe, whole_state(self.recipe, self.weight_sizes)
        offloaded = self._recomputed(memory_plan) if memory_plan.recompute == "offload" else []
        inputs = sum(block.output for block in offloaded) * self._clips(memory_plan) / recipe.parallel.sequence
        everything = (sum(state.values()) + state["trained weights"]) / recipe.parallel.shard
        return {
            "swapped blocks": sum(self._swapped_bytes(memory_plan)),
            "offloaded inputs": inputs,
            "weight average": state["weight average"] * recipe.ema.on_host,
            "offloaded state": everything * recipe.parallel.offload_optimizer,
        }

    @property
    def checkpoint_bytes(self) -> float:
        return sum(
            size for name, size in whole_state(self.recipe, self.weight_sizes).items() if name != "frozen weights"
        )

    def recomputed_flops(self, memory_plan: MemoryPlan) -> float:
        """For one sample of the traced shape."""
        spared = memory_plan.recompute == "keep_attention"
        blocks = self._recomputed(memory_plan)
        return sum(block.linear_flops + block.attention_flops - spared * block.self_attention_flops for block in blocks)

    def _recomputed(self, memory_plan: MemoryPlan) -> list[BlockTrace]:
        return [block for block in self.trace.blocks if block.number < memory_plan.recompute_blocks]

    def _clips(self, memory_plan: MemoryPlan) -> float:
        return min(max(memory_plan.micro_batch_tokens / self.trace.flops.tokens, 1), self.samples_per_rank)

    def _swapped_bytes(self, memory_plan: MemoryPlan) -> list[float]:
        sizes = self.weight_sizes.frozen_block_bytes(self.recipe.model.quantize)
        return [sizes[number] for number in spread(memory_plan.swap_blocks, len(sizes))]

    def _moments(self, memory_plan: MemoryPlan) -> list[tuple[float, float]]:
        """The peak activations and the gradients of each phase, had the trace been made under this strategy."""

        def saving(block: BlockTrace) -> int:
            if block.number >= memory_plan.recompute_blocks:
                return 0
            attention = block.self_attention if memory_plan.recompute == "keep_attention" else 0
            return block.kept - attention - (0 if memory_plan.recompute == "offload" else block.output)

        savings = list(accumulate(map(saving, self.trace.blocks), initial=0))
        own_input = self.trace.blocks[0].output if memory_plan.recompute_blocks else 0
        return [(phase.peak - savings[phase.blocks_before] + own_input, phase.gradients) for phase in self.trace.phases]
