"""Measuring a network without data: its weights' sizes, and the memory and FLOPs of a step on fake tensors."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.example import Example, Pixels
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.objective import Draw
from reeltrain.core.rng import Slot
from reeltrain.data.examples import as_pair
from reeltrain.families.denoiser import Denoiser, build_denoiser
from reeltrain.families.family import Family
from reeltrain.methods.flows import RolloutMethod
from reeltrain.methods.method import Method, summed
from reeltrain.methods.method import Phase as MethodPhase
from reeltrain.model.blocks import block_width, eager_stage
from reeltrain.model.compat import fake_tensors, map_tensors, tensors_in, watching_operators
from reeltrain.model.names import DEFAULT, TRANSFORMER, is_adapter
from reeltrain.model.offloading import frozen_weights
from reeltrain.model.precision import autocast
from reeltrain.model.quantised import BYTES_PER_VALUE, frozen_linear_layers
from reeltrain.model.slicing import Slicing, can_slice
from reeltrain.planning.cuda_kernels import kernels_of
from reeltrain.planning.recorder import BlockTrace, Phase, Recorder, Work
from reeltrain.planning.repeats import skip_repeats
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import build_losses, build_method, sample_builder, training_geometry

# A block keeps about one value per input and output of its linear layers. This covers its fp32 norms too.
_ACTIVATION_FACTOR = 1.4
_USUAL_SIDES = 20  # in widths, for a block that has no linear layers
_STREAMED_PER_KEPT, _USUAL_LAUNCHES = 4, 110  # in each pass of a block that cannot be traced


class Flops(NamedTuple):
    """The FLOPs of one sample of `tokens`."""

    tokens: int
    linear: float
    attention: float

    def at(self, tokens: int) -> float:
        ratio = tokens / self.tokens
        return self.linear * ratio + self.attention * ratio**2

    def of(self, geometry: Geometry, clips: Mapping[Shape, float]) -> float:
        return sum(self.at(geometry.tokens(shape)) * count for shape, count in clips.items())


class BlockWeights(NamedTuple):
    values: int
    frozen_bytes: int
    quantisable_values: int


@dataclass(frozen=True)
class WeightSizes:
    """The sizes of a denoiser's weights, taken on the meta device once its trained weights and formats are set."""

    trained_values: int
    frozen_bytes_outside_blocks: int
    blocks: tuple[BlockWeights, ...]
    value_bytes: int
    width: int
    largest_layer: int
    rough_bytes_per_token: float
    """Activations, without gradient checkpointing."""
    can_slice: bool = False

    @classmethod
    def of(cls, denoiser: Denoiser, root: nn.Module | None = None) -> "WeightSizes":
        """Measures `root`, a module that holds the denoiser, or else the denoiser alone."""
        root = denoiser if root is None else root
        blocks = tuple(
            BlockWeights(
                sum(weight.numel() for weight in block.parameters()),
                sum(weight.nbytes for weight in frozen_weights(block)),
                sum(layer.weight.numel() for layer in frozen_linear_layers(block).values()),
            )
            for block in denoiser.blocks
        )
        first = denoiser.blocks[0].named_modules()
        layers = [layer for name, layer in first if isinstance(layer, nn.Linear) and not is_adapter(name)]
        width, size = block_width(denoiser.blocks[0]), denoiser.dtype.itemsize
        sides = sum(layer.in_features + layer.out_features for layer in layers) or _USUAL_SIDES * width
        return cls(
            sum(weight.numel() for weight in root.parameters() if weight.requires_grad),
            sum(weight.nbytes for weight in frozen_weights(root)) - sum(block.frozen_bytes for block in blocks),
            blocks,
            size,
            min((layer.out_features for layer in layers), default=width),
            max((layer.weight.numel() for layer in layers), default=0),
            _ACTIVATION_FACTOR * size * sides * (len(blocks) + 0.5),
            all(map(can_slice, denoiser.blocks)),
        )

    def frozen_block_bytes(self, quantize: str | None) -> list[float]:
        saved = self.value_bytes - BYTES_PER_VALUE[quantize] if quantize else 0
        return [block.frozen_bytes - saved * block.quantisable_values for block in self.blocks]

    @property
    def attention_break_even(self) -> int:
        return max(sum(block.values for block in self.blocks) // (2 * len(self.blocks) * self.width), 1)

    def rough_flops(self) -> Flops:
        """Returns forward and backward FLOPs with full attention. A frozen layer has no weight gradient."""
        linear = sum(6 * block.values - 2 * block.quantisable_values for block in self.blocks)
        return Flops(1, linear, 12 * len(self.blocks) * self.width)


_SLOT = Slot(0, 1, 0, 1)


class SlicedTrace(NamedTuple):
    """The peak bytes of one block that runs in slices."""

    forward: int
    """The no-grad peak, without the input."""
    backward: int
    """The backward peak, without the input, attention's output and the incoming gradient."""
    late_backward: int
    """The part of `backward` during which the next block's tensors may be prefetched from the host."""
    work: Work
    """Of its forward and backward pass, with all that it recomputes."""


class Trace(NamedTuple):
    """The trace of one sample, without gradient checkpointing."""

    blocks: list[BlockTrace]
    """Calls in running order. A loss that runs the network again repeats each block."""
    phases: list[Phase]
    flops: Flops
    note: str | None = None
    """The reason, if this is a rough estimate."""
    in_slices: Callable[[int], SlicedTrace] | None = None
    """Traces one block at a given slice size. It is lazy, since most runs never need it."""
    alone: bool = False
    """Whether each clip needs a pass of its own."""
    backward_passes: float = 1
    """How often a step does the work of `blocks`, forward and backward. Only one such pass is traced."""
    forward_passes: float = 0
    """How often it also runs them without a gradient, beyond what is traced. `flops` counts both kinds."""

    def compiled(self) -> "Trace":
        """Returns the trace with the memory of compiled blocks."""
        blocks = [replace(block, kept=block.kept_compiled) for block in self.blocks]
        phases = [replace(phase, peak=phase.peak_compiled) for phase in self.phases]
        return self if self.note else self._replace(blocks=blocks, phases=phases)


def meta_method(recipe: Recipe, family: Family, dtype: torch.dtype, stored: Iterable[str] | None = None) -> Method:
    """The step on the meta device, without a text encoder that trains along with it, which would have to be read."""
    recipe = _with_frozen_text(recipe)
    names = None if stored is None else [name for name in stored if name.startswith(TRANSFORMER)]
    denoiser = build_denoiser(family, dtype, recipe.lora, trains=recipe.train.weights, stored=names)
    return build_method(recipe, denoiser, build_losses(recipe, family))


def _with_frozen_text(recipe: Recipe) -> Recipe:
    if not recipe.lora.text_encoder:
        return recipe
    return recipe.model_copy(update={"lora": recipe.lora.model_copy(update={"text_encoder": False, "init_from": None})})


def stand_in_example(recipe: Recipe, family: Family, shape: Shape, paired_roles: Iterable[str]) -> Example:
    def blank(shape: Shape) -> Example:
        return Example(shape, ("",), clip=Pixels(str(shape), partial(torch.zeros(()).expand, 3, *shape)))

    example, count = blank(shape), recipe.conditioning.stills.count if recipe.conditioning.stills else 0
    paired = {role: example.clip for role in paired_roles if example.clip}
    still = blank(shape._replace(frames=1))
    views = (still.clip,) * family.geometry.extra_frames if still.clip else ()
    example = replace(example, paired=paired, fps=recipe.data.fps)
    return as_pair(replace(example, stills=(still,) * count, references=(views,) if views else ()))


def trace(recipe: Recipe, family: Family, step: Method, shape: Shape, kind: str) -> Trace:
    """Traces a `meta_method`, which is unusable afterwards, for this kind of device."""
    sizes, tokens = WeightSizes.of(step.denoiser, step), training_geometry(recipe, family).tokens(shape)
    try:
        # torch logs the traceback of an operator that cannot be faked
        with quiet():
            traced = _traced(recipe, family, step, shape, tokens, kind)
        return traced._replace(alone=training_geometry(recipe, family).alone)
    except ReeltrainError:
        raise
    except Exception as error:  # noqa: BLE001  (a forward pass that reads values can fail in any way)
        note = (
            f"The step cannot be traced without data ({type(error).__name__}: {first_line(error)}), so its memory "
            "and time are rough estimates."
        )
        return _rough(sizes, tokens, 1 + len(step.losses), note)


def _traced(recipe: Recipe, family: Family, step: Method, shape: Shape, tokens: int, kind: str) -> Trace:
    builder = replace(sample_builder(_with_frozen_text(recipe), family, step.named_losses), drops=False)
    example = stand_in_example(recipe, family, shape, builder.paired_roles)
    batch = builder.build(example, lambda request: request.encoder.placeholder(request.load()), _SLOT)
    draw, recorder = step.objective.draw(batch.latents.shape, _SLOT), Recorder(step.denoiser.dtype.itemsize == 2)
    # On the meta device attention would take its unfused form, so the tensors pose as the CPU's.
    with (faking := fake_tensors()):
        _make_fake(step, recorder)
        batch, draw = step.for_trial(batch.map(_fake)), draw.map(_fake)
        phase, more = _passes_of_a_step(step, batch, draw)
        for number, block in enumerate(blocks := step.denoiser.blocks):
            block.register_forward_pre_hook(partial(recorder.begin_block, number))
            block.register_forward_hook(partial(recorder.end_block, number == len(blocks) - 1))
        last_call: list[Any] = []

        def note_call(block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            if can_slice(block) and torch.is_grad_enabled():
                last_call[:] = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), (arguments, named))

        blocks[-1].register_forward_pre_hook(note_call, with_kwargs=True)
        repeats = skip_repeats(blocks, recorder)
        with watching_operators(recorder.note_operator), kernels_of(kind):
            batch, draw = batch.map(_fake), draw.map(_fake)  # made here, their memory counts too
            loss = summed(step(batch, draw, phase))
            recorder.end_forward()
            loss.sum().backward()
    recorder.fill_in(repeats)
    forward, backward = (len(blocks) * more[has_gradient] / len(recorder.blocks) for has_gradient in (False, True))
    attention = (3 + 3 * backward + forward) * sum(block.attention_flops for block in recorder.blocks)
    linear = sum(phase.work.linear_flops for phase in recorder.phases) + sum(
        (forward + backward) * block.forward.linear_flops + backward * block.backward.linear_flops
        for block in recorder.blocks
    )
    flops = Flops(tokens, linear, attention + recorder.no_grad.attention_flops)
    setting = (faking, step.denoiser.dtype, kind)
    in_slices = cache(partial(_traced_in_slices, blocks[-1], last_call, *setting)) if last_call else None
    return Trace(recorder.blocks, recorder.phases, flops, None, in_slices, False, 1 + backward, forward)


def _passes_of_a_step(step: Method, batch: Batch, draw: Draw) -> tuple[MethodPhase, Counter[bool]]:
    """Returns the pass to trace, and the step's other calls of a network, by whether they have a gradient."""
    parts = [part for phase in step.phases(1) for part in phase.parts]
    traced, calls = next((part for part in parts if part.network == DEFAULT), parts[0]), Counter[bool]()

    def count(noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        calls[torch.is_grad_enabled()] += 1
        output = noisy.new_zeros(len(noisy), step.denoiser.family.output_channels, *noisy.shape[2:])
        return (output, batch.audio.latents) if batch.audio else output

    for network in step.denoisers:
        vars(network)["forward"] = count
    parts.remove(traced)
    for part in parts:
        step(batch, draw, part)
    if isinstance(step, RolloutMethod):
        with torch.no_grad():
            step.generate(batch, lambda _: step.sampling_network)
    for network in step.denoisers:
        del vars(network)["forward"]
    return traced, calls


def _traced_in_slices(
    block: Any,
    arguments: Sequence[Any],
    faking: AbstractContextManager[object],
    dtype: torch.dtype,
    kind: str,
    tokens: int,
) -> SlicedTrace:
    def stage(method: Callable[..., Any], *call: Any) -> Any:
        def on_device(*arguments: Any) -> Any:
            with kernels_of(kind):
                return method(*arguments)

        return eager_stage(on_device, *call)

    recorder = Recorder()
    slicing = Slicing(tokens, stage, after_attention_gradients=recorder.begin_phase)
    with faking:
        placed, named = map_tensors(_fake, arguments)
        x, *context = placed or [named.pop(next(iter(named)))]
        inputs = [tensor.requires_grad_() for tensor in tensors_in(x)]
        for tensor in [*block.parameters(), *tensors_in([x, context, named])]:
            recorder.ignore(tensor)
        run = partial(block.in_slices, slicing, x, *context, **named)
        with watching_operators(recorder.note_operator):
            with autocast(inputs[0].device, dtype):
                with torch.no_grad():
                    run()
                recorder.begin_phase()
                # As in a network, nothing holds the output or its gradient for longer than the backward pass does.
                loss = torch.stack([(output * 2).sum() for output in tensors_in(run())]).sum()
            given = recorder.held + sum(tensor.nbytes for tensor in inputs)
            recorder.begin_phase()
            trained = [weight for weight in block.parameters() if weight.requires_grad]
            torch.autograd.grad(loss, [*inputs, *trained], allow_unused=True)  # another adapter takes no part
    peaks = [phase.peak - given for phase in recorder.phases[2:]]
    work = Work.total(phase.work for phase in recorder.phases[1:])
    return SlicedTrace(recorder.phases[0].peak, max(peaks), peaks[-1], work)


def _rough(sizes: WeightSizes, tokens: int, passes: int, note: str) -> Trace:
    """Estimates from the layers' sizes, as if each loss ran the network once more."""
    count, flops = len(sizes.blocks), sizes.rough_flops()
    kept, output = int(sizes.rough_bytes_per_token * tokens / count), tokens * sizes.width * sizes.value_bytes
    linear, attention = flops.linear * tokens / 3 / count, flops.attention * tokens**2 / 3 / count
    work = Work(linear, _STREAMED_PER_KEPT * kept, _USUAL_LAUNCHES)
    block = BlockTrace(0, kept, output, output, linear, attention, attention, forward=work, backward=work)
    blocks, both = [replace(block, number=n % count) for n in range(passes * count)], Work.total([work, work])
    phases = [Phase(0), *(Phase(n, (n + 2) * kept, 4 * sizes.trained_values, work=both) for n in range(len(blocks)))]
    return Trace(blocks, phases, Flops(tokens, 3 * len(blocks) * linear, 3 * len(blocks) * attention), note)


@contextmanager
def quiet() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(earlier)


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _make_fake(model: nn.Module, recorder: Recorder) -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            fake = nn.Parameter(_fake(weight), weight.requires_grad)
            module.register_parameter(name, fake)
            recorder.watch(fake)
