"""CUDA graphs of whole micro-batches, forward and backward, for the stills and short clips that wait for the host.

A shape is captured when it comes for the second time. Until its graph has agreed with the plain pass on two batches,
the step takes the plain pass's result. One failure ends all replays, and the run goes on.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.errors import first_line
from reeltrain.data.loader import MicroBatch
from reeltrain.families.family import Family
from reeltrain.methods.method import Method, Phase
from reeltrain.model.replay import Capturer, NotReplayable, has_cuda_graphs
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import replicate
from reeltrain.planning.graphs import EVERY_SIZE, MOST_GRAPHS, leaves_the_device
from reeltrain.training.auto import AutoChoices
from reeltrain.training.step import Losses, Passes

logger = logging.getLogger(__name__)

_SHORTEST_TEXT = 64
_CHECKED_AT = frozenset([0, 1, *(16**n for n in range(2, 8))])  # later too, since Python's numbers may change
_FP32_ROUNDING, _HALF_ROUNDING = 1e-3, 0.02
_NOISE_MARGIN = 3
_ALIGNMENT = 64  # values; the optimizer's kernels are slower on unaligned tensors


@dataclass(frozen=True)
class ShortBatches:
    """The micro-batches that are replayed: those of up to `tokens`."""

    family: Family
    tokens: int

    @classmethod
    def of(cls, family: Family, choices: AutoChoices, device: torch.device) -> "ShortBatches":
        """Takes the run's final choices, which a trial may have made leaner than planned."""
        obstacle = ""
        if leaves_the_device(choices.memory_plan):
            obstacle = "blocks are swapped or activations offloaded"
        elif choices.compile and not has_cuda_graphs(device):
            obstacle = "compiled kernels can be replayed only on CUDA"
        if obstacle and choices.graph_tokens:
            logger.warning("This run has no CUDA graphs, since %s.", obstacle)
        return cls(family, 0 if obstacle else choices.graph_tokens)

    def __contains__(self, batch: Batch) -> bool:
        return len(batch.latents) * self.family.geometry.patches(batch.latents.shape[2:]).volume <= self.tokens

    def padded(self, batch: Batch) -> Batch:
        """Pads a short batch's captions to 64, 128, 256, ... tokens, if the network masks them."""
        if not (self.family.masks_text and batch in self):
            return batch
        inputs, targets = dict(batch.inputs), dict(batch.targets)
        for named in (inputs, targets):
            for name in [name for name in named if name.endswith("text") and f"{name}_mask" in named]:
                text, mask = named[name], named[f"{name}_mask"]
                missing = max(1 << (mask.shape[-1] - 1).bit_length(), _SHORTEST_TEXT) - mask.shape[-1]
                named[name] = functional.pad(text, (0, 0) * (text.ndim - mask.ndim) + (0, missing))
                for key in named.keys() & {f"{name}_mask", f"{name}_shot"}:
                    named[key] = functional.pad(named[key], (0, missing))
        return replace(batch, inputs=inputs, targets=targets, has_padded_text=True)


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    output: Losses
    uses: int = 0


class GraphedPasses(Passes):
    """Replays short micro-batches, and runs the others plainly.

    All gradients are views of one buffer, which stays in place. Replicas average it in one collective without DDP, so
    that no pass holds a collective, and each rank can capture its own shapes.
    """

    def __init__(self, method: Method, weights: Sequence[nn.Parameter], world: World, short: ShortBatches) -> None:
        super().__init__(method, world)
        self._weights, self._short = weights, short
        sizes = [weight.numel() + -weight.numel() % _ALIGNMENT for weight in weights]
        self._gradient = torch.zeros(sum(sizes), device=world.device)
        pieces = zip(self._gradient.split(sizes), weights, strict=True)
        self._views = [piece[: weight.numel()].view_as(weight) for piece, weight in pieces]
        self._factor = torch.zeros((), device=world.device)
        self._state = [*method.parameters(), *method.buffers()]
        self._addresses: list[int] = []
        self._capturer: Capturer | None = None
        self._graphs: dict[tuple[Phase, str], _Graph] = {}
        self._visits = Counter[tuple[Phase, str]]()
        self._limit = _FP32_ROUNDING if method.denoiser.dtype == torch.float32 else _HALF_ROUNDING
        self._has_failed = False

    def accumulate(self, phase: Phase, micro_batches: Sequence[MicroBatch], factor: float) -> list[Losses]:
        if (addresses := [tensor.data_ptr() for tensor in self._state]) != self._addresses:
            self._drop_graphs()  # they would read the weights' old places
            self._addresses = addresses
        while (losses := self._try(phase, micro_batches, factor)) is None:
            self._drop_graphs()
        self._attach_gradients()
        if self.world.size > 1:
            self.world.sum(self._gradient).div_(self.world.size)
        return losses

    def _try(self, phase: Phase, micro_batches: Sequence[MicroBatch], factor: float) -> list[Losses] | None:
        """Returns None if the graphs have failed, so that the step must begin again without them."""
        self._gradient.zero_()
        try:
            return [self.in_parts(phase, micro.placed(self.world), factor) for micro in micro_batches]
        except (NotReplayable, torch.OutOfMemoryError) as error:
            if self._has_failed:
                raise
            logger.warning("Going on without CUDA graphs, with the same results: %s.", first_line(error).rstrip("."))
            self._has_failed = True
            return None

    def _run(self, phase: Phase, micro: MicroBatch, factor: float) -> Losses:
        self._factor.fill_(0.0 if micro.is_filler else factor)
        micro = MicroBatch(_in_order(self._short.padded(micro.batch)), micro.draw)
        if self._has_failed or micro.batch not in self._short:
            return self._plain(phase, micro)
        key = phase, _signature(micro)
        if key not in self._graphs:
            self._visits[key] += 1
            if self._visits[key] < 2 or len(self._graphs) == MOST_GRAPHS:
                return self._plain(phase, micro)
            self._graphs[key] = self._capture(phase, micro)
        graph = self._graphs[key]
        if graph.uses in _CHECKED_AT:
            return self._checked(graph, phase, micro)
        graph.uses += 1
        return _replayed(graph, micro)

    def _plain(self, phase: Phase, micro: MicroBatch) -> Losses:
        self._attach_gradients()
        return self.backpropagate(phase, micro, self._factor)

    def _capture(self, phase: Phase, micro: MicroBatch) -> _Graph:
        self._capturer = self._capturer or Capturer(self.world.device, self._weights)
        static, outputs = micro.map(Tensor.clone), list[Losses]()
        try:
            with self._gradient_aside():
                replay = self._capturer.capture(lambda: outputs.append(self._plain(phase, static)))
        except RuntimeError as error:
            raise NotReplayable(f"the step cannot be captured, since {first_line(error)}") from error
        if len(self._graphs) + 1 == MOST_GRAPHS:
            logger.info("There are %d CUDA graphs now. Any further shapes run plainly.", MOST_GRAPHS)
        return _Graph(_tensors(static), replay, outputs[-1])

    def _checked(self, graph: _Graph, phase: Phase, micro: MicroBatch) -> Losses:
        """Runs the plain pass, whose result counts, and compares a replay with it."""
        plain = partial(self._plain, phase, micro)
        losses, errors = self._compared(plain, partial(_replayed, graph, micro), keep=True)
        if errors is None:  # fp16 overflowed, or there is no gradient: the next batch will tell
            return losses
        if not all(error <= self._limit for error in errors):  # attention's backward pass sums in an order that varies
            noise = self._compared(plain, plain, keep=False)[1] or (0.0, 0.0)
            if not all(error <= self._limit + _NOISE_MARGIN * own for error, own in zip(errors, noise, strict=True)):
                differences = f"{errors[0]:.1e} in its losses, and {errors[1]:.1e} in its gradient"
                raise NotReplayable(f"a replay differs from the plain pass by {differences}")
        graph.uses += 1
        if graph.uses == 2:
            shape = " x ".join(map(str, micro.batch.latents.shape))
            logger.info("A CUDA graph for latents of %s agrees with the plain pass, and replaces it.", shape)
        return losses

    def _compared(
        self, first: Callable[[], Losses], second: Callable[[], Losses], *, keep: bool
    ) -> tuple[Losses, tuple[float, float] | None]:
        """Returns the first pass's losses, and the second's relative errors in losses and gradient, if it has any."""
        with self._gradient_aside() as earlier:
            losses = first()
            if keep:
                earlier += self._gradient
            size = torch.linalg.vector_norm(self._gradient)
            self._gradient.neg_()
            losses_error = torch.linalg.vector_norm(second().values - losses.values) / losses.values.norm()
            figures = torch.stack([size, losses_error, torch.linalg.vector_norm(self._gradient) / size]).tolist()
        return losses, (figures[1], figures[2]) if 0 < figures[0] < math.inf else None

    @contextmanager
    def _gradient_aside(self) -> Iterator[Tensor]:
        """Zeroes the gradient, and yields the copy from which it is restored afterwards."""
        earlier = self._gradient.clone()
        self._gradient.zero_()
        yield earlier
        self._gradient.copy_(earlier)

    def _attach_gradients(self) -> None:
        for weight, view in zip(self._weights, self._views, strict=True):
            weight.grad = view

    def _drop_graphs(self) -> None:
        """All go together, since destroying one may free the cuBLAS workspace that they share."""
        self._graphs.clear()
        self._capturer = None


def passes_of(method: Method, weights: Sequence[nn.Parameter], world: World, short: ShortBatches) -> Passes:
    """Returns what runs the micro-batches that train `weights`."""
    if not short.tokens:
        return Passes(replicate(method, weights, world), world)
    sizes = "" if short.tokens == EVERY_SIZE else f" of up to {short.tokens:,} tokens"
    logger.info("Micro-batches%s are replayed as CUDA graphs. train.cuda_graphs=false turns that off.", sizes)
    if not has_cuda_graphs(world.device):
        logger.warning("This device has no CUDA graphs. Their operators are replayed instead, which only tests them.")
    return GraphedPasses(method, weights, world, short)


def _replayed(graph: _Graph, micro: MicroBatch) -> Losses:
    for target, tensor in zip(graph.inputs, _tensors(micro), strict=True):
        target.copy_(tensor)
    graph.replay()
    names, values = graph.output
    return Losses(names, values.clone())  # the next graph may write there


def _tensors(micro: MicroBatch) -> list[Tensor]:
    found: list[Tensor] = []
    micro.map(lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _in_order(batch: Batch) -> Batch:
    """Sorts the inputs by name, so that the order in which they were read does not make another shape."""
    inputs, targets = ({name: named[name] for name in sorted(named)} for named in (batch.inputs, batch.targets))
    return replace(batch, inputs=inputs, targets=targets, audio=batch.audio and _in_order(batch.audio))


def _signature(micro: MicroBatch) -> str:
    """Returns all about a micro-batch but its values and slots."""

    def without_slots(batch: Batch) -> Batch:
        return replace(batch, ids=(), slots=(), audio=batch.audio and without_slots(batch.audio))

    described = micro.map(lambda tensor: (tensor.shape, tensor.dtype))  # type: ignore[arg-type, return-value]
    return repr((without_slots(described.batch), described.draw))
