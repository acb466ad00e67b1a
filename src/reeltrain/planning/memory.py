"""The memory that a run needs under a given strategy, worked out from one trace."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from reeltrain.core.progress import count_of
from reeltrain.methods.config import FROM_PROMPTS
from reeltrain.model.blocks import KEEPING_ATTENTION, OFFLOADING, checkpoint_mode, set_recomputation
from reeltrain.model.offloading import spread
from reeltrain.model.sampled.backward import workspace
from reeltrain.planning.recorder import BlockTrace, Work
from reeltrain.planning.tracing import Flops, SlicedTrace, Trace, WeightSizes
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import largest_batch
from reeltrain.recipe.wiring import frozen_format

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
    slice_tokens: int = 0
    with_attention: int = 0
    """The number of checkpointed blocks that recompute attention instead of keeping its output."""

    def checkpoint_mode(self, block: int) -> str:
        return checkpoint_mode(block, self.recompute, self.recompute_blocks, self.with_attention)

    def apply(self, runners: Sequence[nn.Module]) -> None:
        set_recomputation(runners, self.recompute, self.recompute_blocks, self.with_attention, self.slice_tokens)

    def __str__(self) -> str:
        parts = ["no gradient checkpointing"]
        if self.recompute != "none":
            kept = self.recompute_blocks - self.with_attention if self.recompute in KEEPING_ATTENTION else 0
            parts = [f"gradient checkpointing on {count_of(self.recompute_blocks, 'block')}"]
            parts[0] += f" in slices of {self.slice_tokens:,} tokens" * bool(self.slice_tokens)
            parts += ["attention's output kept" + f" in {kept}" * bool(self.with_attention)] * bool(kept)
            parts += ["activations offloaded to RAM"] * (self.recompute in OFFLOADING)
        parts += [f"{count_of(self.swap_blocks, 'block')} swapped"] * bool(self.swap_blocks)
        return ", ".join([*parts, f"up to {self.micro_batch_tokens:,} tokens in a micro-batch"])


def optimizer_bytes(recipe: Recipe, sizes: WeightSizes) -> int:
    return sizes.trained_values * _OPTIMIZER_BYTES[recipe.optimizer.name]


def whole_state(recipe: Recipe, sizes: WeightSizes) -> Parts:
    """Returns the run's state before sharding or offloading."""
    trained, blocks = sizes.trained_values * _FP32, sizes.frozen_block_bytes(frozen_format(recipe))
    return {
        "frozen weights": sizes.frozen_bytes_outside_blocks + sum(blocks),
        "trained weights": trained,
        "optimizer state": optimizer_bytes(recipe, sizes),
        "weight average": trained if recipe.ema.decay else 0,
    }


@dataclass(frozen=True)
class Estimator:
    """Estimates one rank's memory and recomputation under a `MemoryPlan`."""

    recipe: Recipe
    weight_sizes: WeightSizes
    trace: Trace
    ranks: int
    resident_encoders: int = 0
    compiled: bool = False

    @cached_property
    def _compiled_trace(self) -> Trace:
        return self.trace.compiled()

    @property
    def samples_per_rank(self) -> int:
        return math.ceil(largest_batch(self.recipe) * self.recipe.parallel.sequence / self.ranks)

    def for_weights(self, weight_sizes: WeightSizes) -> "Estimator":
        """Returns the estimator for a lower LoRA rank. It slightly overestimates the activations."""
        ratio = weight_sizes.trained_values / self.weight_sizes.trained_values
        phases = [replace(phase, gradients=math.ceil(phase.gradients * ratio)) for phase in self.trace.phases]
        return replace(self, weight_sizes=weight_sizes, trace=self.trace._replace(phases=phases))

    def state(self, memory_plan: MemoryPlan) -> Parts:
        """Returns what stays on the device between updates."""
        recipe, sizes = self.recipe, self.weight_sizes
        share = 0 if recipe.parallel.offload_optimizer else 1 / recipe.parallel.shard
        parts = {name: size * share for name, size in whole_state(recipe, sizes).items()}
        swapped = self._swapped_bytes(memory_plan)
        parts["frozen weights"] -= sum(sorted(swapped)[:-2])
        parts["weight average"] *= not recipe.ema.on_host
        if frozen_format(recipe):
            parts["dequantised layer"] = sizes.largest_layer * sum({_FP32, sizes.value_bytes})
        if recipe.parallel.sharded:
            blocks = sorted(block.values * sizes.value_bytes for block in sizes.blocks)
            # Trained weights outside the blocks are gathered in fp32, and each gradient is whole until it is scattered.
            trained_in_blocks = [block.values - block.frozen_bytes / sizes.value_bytes for block in sizes.blocks]
            outside = sizes.frozen_bytes_outside_blocks + 2 * _FP32 * max(
                sizes.trained_values - sum(trained_in_blocks), 0
            )
            parts["unscattered gradients"] = max(*trained_in_blocks, 0) * (sizes.value_bytes + _FP32)
            parts["gathered weights"] = outside + sum(blocks if recipe.parallel.keep_gathered else blocks[-3:])
        if recipe.model.expert and recipe.method.kind in FROM_PROMPTS:  # its blocks pass through, two at a time
            blocks_bytes = sizes.frozen_block_bytes(frozen_format(recipe))
            parts["other expert"] = sizes.frozen_bytes_outside_blocks + 2 * max(blocks_bytes)
        return parts | {"encoders": self.resident_encoders}

    def training(self, memory_plan: MemoryPlan) -> Parts:
        """Returns the device memory at a step's peak."""
        return self.state(memory_plan) | self.pass_peak(memory_plan)

    def pass_peak(self, memory_plan: MemoryPlan) -> Parts:
        """Returns the gradients and activations at a step's peak. Swapping does not change them."""
        parallel, clips = self.recipe.parallel, self.clips(memory_plan)
        all_gradients = self.weight_sizes.trained_values * _FP32
        # With gradient accumulation or replicas, all gradients persist. Otherwise they appear block by block.
        lasting = self.samples_per_rank > clips or self.ranks > parallel.shard
        share = 0 if parallel.offload_optimizer else 1 / parallel.shard
        peaks = [
            (activations * clips / parallel.sequence, share * (all_gradients if lasting else gradients))
            for activations, gradients in self._phase_peaks(memory_plan)
        ]
        activations, gradients = max(peaks, key=sum)
        if self.recipe.train.matmul != "auto":  # a layer's sums and their scaled copy, which the trace did not see
            tokens = memory_plan.slice_tokens or self.trace.flops.tokens * clips / parallel.sequence
            copies = 1 if self.compiled else 2
            activations += copies * _FP32 * tokens * self.weight_sizes.largest_layer / self.weight_sizes.width
        if self.recipe.train.attention_gradient == "sampled":
            sizes = self.weight_sizes
            activations += workspace(self.trace.flops.tokens * sizes.width / parallel.sequence) * sizes.value_bytes
        return {"gradients": gradients, "activations": activations}

    def forward_bytes(self, memory_plan: MemoryPlan) -> float:
        """Returns the peak of a no-grad pass, in which a block holds under half of what it saves in training."""
        first, sliced = self.trace.blocks[0], self._sliced(memory_plan)
        if sliced and memory_plan.recompute_blocks == len(self.weight_sizes.blocks):
            return self.trace.phases[0].peak + first.output + sliced.forward
        return (self.trace.phases[1].peak - first.kept / 2) / self.recipe.parallel.sequence

    def host(self, memory_plan: MemoryPlan) -> Parts:
        """Returns what stays in host memory throughout training."""
        recipe, state = self.recipe, whole_state(self.recipe, self.weight_sizes)
        everything = (sum(state.values()) + state["trained weights"]) / recipe.parallel.shard
        return {
            "swapped blocks": sum(self._swapped_bytes(memory_plan)),
            "offloaded inputs": self._offloaded_bytes(memory_plan) * self.clips(memory_plan),
            "weight average": state["weight average"] * recipe.ema.on_host,
            "offloaded state": everything * recipe.parallel.offload_optimizer,
        }

    @property
    def checkpoint_bytes(self) -> float:
        return sum(
            size for name, size in whole_state(self.recipe, self.weight_sizes).items() if name != "frozen weights"
        )

    def recomputed(self, memory_plan: MemoryPlan) -> Flops:
        """Returns the FLOPs that checkpointing adds to one sample of the traced shape."""
        # In slices, the queries, keys and values are made once more for each time that attention needs them.
        projections = 6 * self.weight_sizes.width**2 * self.trace.flops.tokens * bool(memory_plan.slice_tokens)
        linear = attention = 0.0
        for block in self._recomputed(memory_plan):
            keeps = memory_plan.checkpoint_mode(block.number) in KEEPING_ATTENTION
            linear += block.linear_flops + projections * (1 if keeps else 2)
            attention += block.attention_flops - block.self_attention_flops * keeps
        passes = self.trace.backward_passes
        return Flops(self.trace.flops.tokens, linear * passes, attention * passes)

    def recomputed_flops(self, memory_plan: MemoryPlan) -> float:
        return self.recomputed(memory_plan).at(self.trace.flops.tokens)

    def work(self, memory_plan: MemoryPlan) -> Work:
        """Returns the eager work on one sample of the traced shape, with what checkpointing adds."""
        trace, blocks = self.trace, self._recomputed(memory_plan)
        in_blocks = Work.total(work for block in trace.blocks for work in (block.forward, block.backward))
        if (sliced := self._sliced(memory_plan)) is None:
            added = [block.forward for block in blocks]
        else:
            added = [
                work for block in blocks for work in (sliced.work, block.forward.times(-1), block.backward.times(-1))
            ]
        return Work.total(
            [
                *(phase.work for phase in trace.phases),
                in_blocks.times(trace.backward_passes - 1),
                *(work.times(trace.backward_passes) for work in added),
                *(block.forward.times(trace.forward_passes) for block in trace.blocks),
            ]
        )

    def copied_bytes(self, memory_plan: MemoryPlan) -> float:
        """Returns the traffic between host and device for one sample of the traced shape."""
        trace, swapped = self.trace, sum(self._swapped_bytes(memory_plan))
        return (
            2 * trace.backward_passes * (self._offloaded_bytes(memory_plan) + swapped) + trace.forward_passes * swapped
        )

    def _offloaded_bytes(self, memory_plan: MemoryPlan) -> float:
        blocks = self._recomputed(memory_plan) if memory_plan.recompute in OFFLOADING else []
        return sum(_saved_bytes(block, memory_plan) for block in blocks) / self.recipe.parallel.sequence

    def _sliced(self, memory_plan: MemoryPlan) -> SlicedTrace | None:
        tokens, in_slices = memory_plan.slice_tokens, self.trace.in_slices
        return in_slices(tokens) if tokens and in_slices else None

    def _recomputed(self, memory_plan: MemoryPlan) -> list[BlockTrace]:
        return [block for block in self.trace.blocks if block.number < memory_plan.recompute_blocks]

    def clips(self, memory_plan: MemoryPlan) -> float:
        return min(max(memory_plan.micro_batch_tokens / self.trace.flops.tokens, 1), self.samples_per_rank)

    def _swapped_bytes(self, memory_plan: MemoryPlan) -> list[float]:
        sizes = self.weight_sizes.frozen_block_bytes(frozen_format(self.recipe))
        return [sizes[number] for number in spread(memory_plan.swap_blocks, len(sizes))]

    def _phase_peaks(self, memory_plan: MemoryPlan) -> list[tuple[float, float]]:
        """Returns each phase's peak activations and its gradients, had the trace run under this plan."""
        trace = self._compiled_trace if self.compiled else self.trace
        blocks, sliced, offloads = trace.blocks, self._sliced(memory_plan), memory_plan.recompute in OFFLOADING

        def on_device(block: BlockTrace) -> int:
            if block.number >= memory_plan.recompute_blocks:
                return block.kept
            return 0 if offloads else _saved_bytes(block, memory_plan)

        held = list(accumulate(map(on_device, blocks), initial=0))
        traced = list(accumulate((block.kept for block in blocks), initial=0))
        first_input = blocks[0].output if memory_plan.recompute_blocks else 0
        peaks: list[tuple[float, float]] = []
        for earlier, phase in zip([trace.phases[0], *trace.phases], trace.phases, strict=False):
            before = phase.blocks_before
            if not sliced or phase.block is None or phase.block >= memory_plan.recompute_blocks:
                peaks.append((phase.peak - traced[before] + held[before] + first_input, phase.gradients))
            elif phase.outside is not None:  # the backward pass takes more than the forward pass
                block, coming = (
                    blocks[before],
                    _saved_bytes(blocks[before - 1], memory_plan) * (offloads and before > 0),
                )
                working = block.output + block.self_attention + max(sliced.backward, sliced.late_backward + coming)
                peaks.append((phase.outside + held[before] + working, earlier.gradients))  # `working` has its gradients
        return peaks


def _saved_bytes(block: BlockTrace, memory_plan: MemoryPlan) -> int:
    return block.output + block.self_attention * (memory_plan.checkpoint_mode(block.number) in KEEPING_ATTENTION)
