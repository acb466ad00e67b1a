"""Measuring a network without data: its weights' sizes, and the memory and FLOPs of a step on fake tensors."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.example import Example, Pixels
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.rng import Slot
from reeltrain.families.denoiser import Denoiser, build_denoiser
from reeltrain.families.family import Family
from reeltrain.methods.method import Method
from reeltrain.model.attention import is_self_attention
from reeltrain.model.blocks import block_width, eager_stage
from reeltrain.model.compat import attention_kernels, fake_tensors, map_tensors, tensors_in, watching_operators
from reeltrain.model.names import TRANSFORMER, is_adapter
from reeltrain.model.offloading import frozen_weights
from reeltrain.model.precision import autocast
from reeltrain.model.quantised import BYTES_PER_VALUE, frozen_linear_layers
from reeltrain.model.slicing import Slicing, can_slice
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import build_losses, build_method, sample_builder, training_geometry

# A block keeps about one value per input and output of its linear layers. This covers its fp32 norms too.
_ACTIVATION_FACTOR = 1.4
_USUAL_SIDES = 20  # in widths, for a block that has no linear layers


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


@dataclass
class BlockTrace:
    """One call of a block that has a backward pass."""

    number: int
    kept: int = 0
    """Bytes saved for the backward pass."""
    output: int = 0
    self_attention: int = 0
    """Bytes of self-attention's output."""
    linear_flops: float = 0.0
    attention_flops: float = 0.0
    self_attention_flops: float = 0.0
    """Included in `attention_flops`. All three count the forward pass only."""
    head_size: int = 0
    operators: int = 0
    """The forward pass's operators that launch a kernel."""


@dataclass
class Phase:
    blocks_before: int
    """The number of block calls whose activations are held."""
    peak: int = 0
    """Peak bytes, without weights and their gradients."""
    gradients: int = 0
    """Bytes of gradients at the phase's end."""
    block: int | None = None
    outside: int | None = None
    """Bytes that no block has saved, including the incoming gradient, as a block's backward pass starts."""


class SlicedTrace(NamedTuple):
    """The peak bytes of one block that runs in slices."""

    forward: int
    """The no-grad peak, without the input."""
    backward: int
    """The backward peak, without the input, attention's output and the incoming gradient."""
    late_backward: int
    """The part of `backward` during which the next block's tensors may be prefetched from the host."""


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
    return replace(example, stills=(still,) * count, references=(views,) if views else ())


def trace(recipe: Recipe, family: Family, step: Method, shape: Shape) -> Trace:
    """Traces a `meta_method`, which is unusable afterwards."""
    sizes, tokens = WeightSizes.of(step.denoiser, step), training_geometry(recipe, family).tokens(shape)
    try:
        # torch logs the traceback of an operator that cannot be faked
        with quiet():
            traced = _traced(recipe, family, step, shape, tokens)
        return traced._replace(alone=training_geometry(recipe, family).alone)
    except ReeltrainError:
        raise
    except Exception as error:  # noqa: BLE001  (a forward pass that reads values can fail in any way)
        note = (
            f"The step cannot be traced without data ({type(error).__name__}: {first_line(error)}), so its memory "
            "and time are rough estimates."
        )
        return _rough(sizes, tokens, 1 + len(step.losses), note)


def _traced(recipe: Recipe, family: Family, step: Method, shape: Shape, tokens: int) -> Trace:
    builder = replace(sample_builder(_with_frozen_text(recipe), family, step.named_losses), drops=False)
    example = stand_in_example(recipe, family, shape, builder.paired_roles)
    batch = builder.build(example, lambda request: request.encoder.placeholder(request.load()), _SLOT)
    draw, recorder = step.objective.draw(batch.latents.shape, _SLOT), Recorder()
    # On the meta device attention would take its unfused form, so the tensors pose as the CPU's.
    with (faking := fake_tensors()):
        _make_fake(step, recorder)
        for number, block in enumerate(blocks := step.denoiser.blocks):
            block.register_forward_pre_hook(partial(recorder.begin_block, number))
            block.register_forward_hook(partial(recorder.end_block, number == len(blocks) - 1))
        last_call: list[Any] = []

        def note_call(block: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            if can_slice(block) and torch.is_grad_enabled():
                last_call[:] = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), (arguments, named))

        blocks[-1].register_forward_pre_hook(note_call, with_kwargs=True)
        with watching_operators(recorder.note_operator):
            step.trial(batch.map(_fake), draw.map(_fake), recorder.end_forward)
    attention = 3 * sum(block.attention_flops for block in recorder.blocks) + recorder.no_grad.attention_flops
    flops, setting = Flops(tokens, recorder.linear_flops, attention), (faking, step.denoiser.dtype)
    in_slices = cache(partial(_traced_in_slices, blocks[-1], last_call, *setting)) if last_call else None
    return Trace(recorder.blocks, recorder.phases, flops, None, in_slices)


def _traced_in_slices(
    block: Any, arguments: Sequence[Any], faking: AbstractContextManager[object], dtype: torch.dtype, tokens: int
) -> SlicedTrace:
    recorder = Recorder()
    slicing = Slicing(tokens, eager_stage, after_attention_gradients=recorder.begin_phase)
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
                forward = recorder.phases[0].peak
                # As in a network, nothing holds the output or its gradient for longer than the backward pass does.
                loss = torch.stack([(output * 2).sum() for output in tensors_in(run())]).sum()
            given = recorder.held + sum(tensor.nbytes for tensor in inputs)
            recorder.begin_phase()
            torch.autograd.grad(loss, [*inputs, *(weight for weight in block.parameters() if weight.requires_grad)])
    peaks = [phase.peak - given for phase in recorder.phases[1:]]
    return SlicedTrace(forward, max(peaks), peaks[-1])


def _rough(sizes: WeightSizes, tokens: int, passes: int, note: str) -> Trace:
    """Estimates from the layers' sizes, as if each loss ran the network once more."""
    count, flops = len(sizes.blocks), sizes.rough_flops()
    kept, output = int(sizes.rough_bytes_per_token * tokens / count), tokens * sizes.width * sizes.value_bytes
    linear, attention = flops.linear * tokens / 3 / count, flops.attention * tokens**2 / 3 / count
    blocks = [BlockTrace(n % count, kept, output, output, linear, attention, attention) for n in range(passes * count)]
    phases = [Phase(0), *(Phase(n, (n + 2) * kept, 4 * sizes.trained_values) for n in range(len(blocks)))]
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


def _make_fake(model: nn.Module, recorder: "Recorder") -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            fake = nn.Parameter(_fake(weight), weight.requires_grad)
            module.register_parameter(name, fake)
            recorder.watch(fake)


@dataclass(eq=False)
class Recorder:
    blocks: list[BlockTrace] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=lambda: [Phase(0)])
    no_grad: BlockTrace = field(default_factory=lambda: BlockTrace(-1))
    """The sum of all block calls without a backward pass."""
    linear_flops: float = 0.0
    held: int = 0
    _storages: dict[int, tuple[int, BlockTrace | None]] = field(default_factory=dict)
    _block: BlockTrace | None = None
    _first_inputs: list[weakref.ref[Any]] = field(default_factory=list)

    def note_memory(self, operator: Any, arguments: Any, options: Any, result: Any) -> None:
        self._note_result(result)

    def _note_result(self, result: Any) -> int:
        made = sum(map(self._note, tensors_in(result)))
        self.phases[-1].peak = max(self.phases[-1].peak, self.held)
        return made

    def note_operator(self, operator: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        made = self._note_result(result)
        if self._block and made:
            self._block.operators += 1
        if operator in attention_kernels() and self._block:
            flops = 4 * arguments[0].numel() * arguments[1].shape[2]
            self._block.attention_flops += flops
            if is_self_attention(operator, arguments):
                self._block.self_attention += made
                self._block.head_size = arguments[0].shape[3]
                self._block.self_attention_flops += flops
        elif (count := flop_registry.get(operator.overloadpacket)) or operator is torch.ops.aten.addmm_.default:
            flops = (count or flop_registry[torch.ops.aten.addmm])(*arguments, **options, out_val=result)
            self.linear_flops += flops
            if self._block:
                self._block.linear_flops += flops

    def ignore(self, tensor: Tensor) -> None:
        self._storages[id(tensor.untyped_storage())] = (0, None)

    def watch(self, weight: nn.Parameter) -> None:
        self.ignore(weight)
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(self._set_gradient_aside)

    def begin_block(self, number: int, block: nn.Module, inputs: Any) -> None:
        self.begin_phase(len(self.blocks), number)
        if not self.blocks:
            self._first_inputs = [weakref.ref(tensor.untyped_storage()) for tensor in tensors_in(inputs[:1])]
        self._block = BlockTrace(number) if torch.is_grad_enabled() else self.no_grad
        if self._block is not self.no_grad:
            self.blocks.append(self._block)

    def end_block(self, is_last: bool, block: nn.Module, inputs: Any, outputs: Any) -> None:
        if self._block is not self.no_grad:
            tensors, before = tensors_in(outputs), len(self.blocks) - 1
            self.blocks[-1].output = sum(tensor.nbytes for tensor in tensors)
            if tensors[0].requires_grad:
                tensors[0].register_hook(lambda _: self._begin_backward(before))
        if is_last:
            self._block = None
            self.begin_phase(len(self.blocks))

    def end_forward(self) -> None:
        for size, block in self._storages.values():
            if block:
                block.kept += size

    def begin_phase(self, blocks_before: int = 0, block: int | None = None) -> None:
        self.phases.append(Phase(blocks_before, gradients=self.phases[-1].gradients, block=block))

    def _begin_backward(self, call: int) -> None:
        self.begin_phase(call, self.blocks[call].number)
        first = {id(storage()) for storage in self._first_inputs}
        self.phases[-1].outside = sum(
            size for key, (size, block) in self._storages.items() if block is None and key not in first
        )

    def _note(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if id(storage) in self._storages or tensor.device.type == "meta":
            return 0
        self._storages[id(storage)] = (storage.nbytes(), self._block)
        self.held += storage.nbytes()
        weakref.finalize(storage, self._forget, id(storage))
        return storage.nbytes()

    def _forget(self, key: int) -> None:
        self.held -= self._storages.pop(key)[0]

    def _set_gradient_aside(self, weight: Tensor) -> None:
        self.phases[-1].gradients += weight.nbytes
        weight.grad = None
