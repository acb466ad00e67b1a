"""`train.attention_gradient=sampled` in a run: the keys of its draws, and when and on what its shares are measured."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core import rng
from reeltrain.core.batch import Batch
from reeltrain.core.errors import first_line
from reeltrain.core.rng import Slot
from reeltrain.core.status import phase
from reeltrain.data.loader import Loader
from reeltrain.methods.method import Method, Phase
from reeltrain.methods.optim.optimization import Optimization
from reeltrain.model.attention import attention
from reeltrain.model.names import DEFAULT
from reeltrain.model.sampled.backward import cost
from reeltrain.model.sampled.sampler import AttentionSampler, can_gain, self_attention
from reeltrain.model.sampled.shares import MOST_VARIANCE, Choice, Measurement
from reeltrain.parallel.world import World
from reeltrain.parallel.wrapping import local, own_rows
from reeltrain.recipe.stages import Stage
from reeltrain.training.data import TrainingData
from reeltrain.training.step import Passes

logger = logging.getLogger(__name__)

_SKETCH_SIDE = 32
_MOST_ERROR = 0.02


class SampledGradient:
    """Sets a run's `AttentionSampler` up for each step. Every rank measures the same samples, as FSDP requires."""

    def __init__(self, method: Method, data: TrainingData, world: World, stored: Mapping[str, Any] | None) -> None:
        """`stored` is the `record` of the checkpoint that the run resumes from."""
        self._method, self._data, self._world = method, data, world
        self._fixed = data.recipe.train.attention_share
        self.sampler = AttentionSampler(len(method.denoiser.blocks), always=self._fixed is not None)
        self.record = stored if stored and stored["fixed"] == self._fixed else None
        """The shares in use, for checkpoints."""
        self._step, self._network, self._passes = 0, DEFAULT, 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as held:
            held.enter_context(self.sampler.installed(*(network.blocks for network in self._method.denoisers)))
            held.enter_context(self._method.register_forward_pre_hook(self._begin_micro_batch))
            for network in self._method.denoisers:
                held.enter_context(network.register_forward_pre_hook(self._begin_pass))
            yield

    def prepare(self, step: int, loaders: Callable[[Stage], Loader], optimization: Optimization) -> None:
        """Call this before each step. It measures if that is due."""
        self._step = step
        if self.record is None or (self._data.measures_before(step) and self.record["step"] != step):
            loader = loaders(self._data.stage_at(step))
            choice = Choice(*self._world.from_main(self._measure(step, loader, optimization)))
            self.record = {"step": step, "fixed": self._fixed, **choice._asdict()}
        self.sampler.shares = self.record["shares"]

    def _begin_micro_batch(self, _: nn.Module, inputs: tuple[Any, Any, Phase]) -> None:
        self._network, self._passes = inputs[2].network, 0

    def _begin_pass(self, _: nn.Module, inputs: tuple[Tensor, Tensor, Batch]) -> None:
        if not torch.is_grad_enabled():
            return
        noisy, _time, batch = inputs
        tokens = self._data.geometry.patches(noisy.shape[2:]).volume
        slots = batch.ids if self.sampler.always or can_gain(tokens, noisy.device.type) else ()
        seed, self._passes = self._data.recipe.train.seed, self._passes + 1
        self.sampler.begin_pass([(seed, self._step, slot, self._network, self._passes) for slot in slots])

    @phase("Measuring the sampled gradient")
    def _measure(self, step: int, loader: Loader, optimization: Optimization) -> Choice:
        method, world, count = self._method, self._world, len(self.sampler.shares)
        examples, phases = self._data.measured_examples(step), [p for p in method.phases(step) if p.network == DEFAULT]
        if not (examples and phases):
            logger.info("Attention's gradient is exact, since sampling it would not be faster on clips this short.")
            return Choice([self._fixed or 1.0] * count, 0.0)
        alone, seed = replace(loader, world=World(world.device)), self._data.recipe.train.seed
        slots = [Slot(seed, step, index, len(examples)) for index in range(len(examples))]
        batches = [alone.begin([example], [slot])()[0] for example, slot in zip(examples, slots, strict=True)]
        weights = list(optimization.weights.values())
        sketch, had_gradients = _Sketch(weights, method.denoiser.blocks, world), weights[0].grad is not None

        def gradient(number: int) -> list[Tensor]:
            method.zero_grad(set_to_none=not had_gradients)
            Passes(method, world).backpropagate(
                phases[0], batches[number].placed(world), optimization.loss_scale.factor
            )
            return sketch.of_gradients()

        self.sampler.shares = [1.0] * count
        measurement = Measurement(self.sampler, gradient, len(batches), world.device)
        world.sum(measurement.noise)  # the ranks of a sequence split have different heads
        if self._fixed is None:
            tokens = max(self._data.geometry.tokens(example.shape) for example in examples)
            choice = measurement.choose(lambda share: cost(share, tokens, world.device.type) < 1)
        else:
            variance = measurement.added_variance([self._fixed] * count)
            choice = Choice([self._fixed] * count, variance if math.isfinite(variance) else 0.0)
        method.zero_grad(set_to_none=not had_gradients)
        _announce(choice, step)
        return choice


def _announce(choice: Choice, step: int) -> None:
    if min(choice.shares) == 1:
        logger.info("From step %d, attention's gradient is exact: no faster share was accurate enough.", step)
        return
    logger.info(
        "From step %d, attention's gradient is sampled on %.0f%% of its blocks, which adds %.3f to the variance "
        "between samples. Percent by layer: %s.",
        step,
        100 * sum(choice.shares) / len(choice.shares),
        choice.variance,
        " ".join(f"{100 * share:.0f}" for share in choice.shares),
    )
    if choice.variance > MOST_VARIANCE:
        logger.warning("That much noise slows learning. Raise train.attention_share, or set it to null.")


class _Sketch:
    """Projects each weight's gradient to 32 x 32 values with random signs, which keeps norms and takes no memory."""

    def __init__(self, weights: Sequence[nn.Parameter], blocks: Sequence[nn.Module], world: World) -> None:
        self._weights, self._world = weights, world
        layer_of = {id(weight): number for number, block in enumerate(blocks) for weight in block.parameters()}
        # Most weights outside the blocks are embeddings, whose gradient has passed through every layer.
        layers = torch.tensor([layer_of.get(id(weight), 0) for weight in weights])
        self._members = [layers == number for number in range(len(blocks))]
        longest = max(max(len(weight), weight.numel() // len(weight)) for weight in weights if weight.ndim)
        signs = rng.generator("sketch").choice([-1.0, 1.0], (2, longest, _SKETCH_SIDE))
        self._left, self._right = torch.from_numpy(signs).float().to(world.device)

    def of_gradients(self) -> list[Tensor]:
        """Returns each layer's sketch, summed over the ranks: each may hold only some rows, or some tokens' part."""
        found = self._left.new_zeros(len(self._weights), _SKETCH_SIDE, _SKETCH_SIDE)
        for sketch, weight in zip(found, self._weights, strict=True):
            if weight.grad is not None and (own := torch.atleast_1d(local(weight.grad))).numel():
                rows, own = own_rows(weight) or slice(len(own)), own.reshape(len(own), -1).to(found.device)
                sketch.copy_(self._left[rows].T @ own @ self._right[: own.shape[1]])
        found = self._world.sum(found).cpu()
        return [found[members].flatten() for members in self._members]


def why_not_sampled(device: torch.device, dtype: torch.dtype) -> str:
    """Checks the operator's exact passes against torch's own attention, and returns what is wrong, or ""."""
    *parts, gradient = torch.randn(4, 1, 200, 2, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    parts, bias = (
        [part.requires_grad_() for part in parts],
        functional.pad(torch.zeros(1, 1, 1, 190), (0, 10), value=-3),
    )
    try:
        for own in (None, bias.to(device)):
            outputs = self_attention(*parts, own, torch.tensor([-1, 0]))[0], attention(*parts, bias=own)
            found, right = (
                torch.stack([x.view_as(gradient), *torch.autograd.grad(x, parts, gradient.view_as(x))]).float()
                for x in outputs
            )
            if not (found - right).norm() <= _MOST_ERROR * right.norm():
                return "torch's attention kernel gives other results when it is called directly"
    except (RuntimeError, TypeError) as error:
        return f"it needs a CPU, or bf16 or fp16 on a GPU of the RTX 30 series or later ({first_line(error)})"
    return ""


@contextmanager
def sampling_attention(
    method: Method, data: TrainingData, world: World, stored: Mapping[str, Any] | None
) -> Iterator[SampledGradient | None]:
    """Yields None if the run's gradient is exact."""
    if data.recipe.train.attention_gradient == "exact":
        yield None
    elif reason := next(filter(None, world.gather(why_not_sampled(world.device, method.denoiser.dtype))), ""):
        logger.warning("train.attention_gradient=sampled falls back to the exact gradient: %s.", reason)
        yield None
    else:
        with (sampled := SampledGradient(method, data, world, stored)).installed():
            yield sampled
