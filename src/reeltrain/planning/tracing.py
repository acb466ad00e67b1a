"""One training step over tensors that have shapes but no data, noting its memory and FLOPs block by block."""

import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from reeltrain.api.example import Example, Pixels
from reeltrain.api.geometry import Shape
from reeltrain.diffusion.objectives import build_objective
from reeltrain.errors import ReeltrainError, first_line
from reeltrain.families.denoiser import build_denoiser
from reeltrain.families.family import Family
from reeltrain.losses.step import TrainStep
from reeltrain.model.attention import is_self_attention, without_masks
from reeltrain.model.compat import attention_kernels, fake_tensors, tensors_in, watching_operators
from reeltrain.model.names import TRANSFORMER
from reeltrain.planning.sizes import Flops, WeightSizes
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import build_losses, sample_builder, training_geometry
from reeltrain.rng import Slot

_SLOT = Slot(0, 1, 0, 1)


@dataclass
class BlockTrace:
    """One call of a block that has a backward pass."""

    number: int
    kept: int = 0
    """Bytes that it leaves for the backward pass."""
    output: int = 0
    self_attention: int = 0
    """Bytes that its self-attention gives."""
    linear_flops: float = 0.0
    attention_flops: float = 0.0
    self_attention_flops: float = 0.0
    """All of the forward pass. The last is a part of the one before."""


@dataclass
class Phase:
    blocks_before: int
    """The calls whose activations are being held."""
    peak: int = 0
    """Of all bytes but those of weights and their gradients."""
    gradients: int = 0
    """The bytes of gradients that exist by its end."""


class Trace(NamedTuple):
    """Of one sample, with nothing recomputed."""

    blocks: list[BlockTrace]
    """In running order. A loss that runs the network again adds each block once more."""
    phases: list[Phase]
    flops: Flops
    note: str | None = None
    """Why it is only a rough estimate, if it is."""


def outline(recipe: Recipe, family: Family, dtype: torch.dtype, stored: Iterable[str] | None = None) -> TrainStep:
    """The step on the meta device, without a text encoder that trains along with it, which would have to be read."""
    recipe = _with_frozen_text(recipe)
    names = None if stored is None else [name for name in stored if name.startswith(TRANSFORMER)]
    denoiser = build_denoiser(family, dtype, recipe.lora, trains=recipe.train.weights, stored=names)
    return TrainStep(denoiser, build_objective(recipe.objective, family), build_losses(recipe, family))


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
    return replace(example, paired=paired, stills=(still,) * count, references=(views,) if views else ())


def trace(recipe: Recipe, family: Family, step: TrainStep, shape: Shape, device_type: str = "cpu") -> Trace:
    """`step` is an `outline`, and is of no other use afterwards."""
    sizes, tokens = WeightSizes.of(step.denoiser, step), training_geometry(recipe, family).tokens(shape)
    try:
        # torch logs the traceback of an operator that cannot be faked
        with quiet(), without_masks(device_type != "cpu"):
            return _traced(recipe, family, step, shape, tokens)
    except ReeltrainError:
        raise
    except Exception as error:  # noqa: BLE001  (a forward pass that reads values can fail in any way)
        note = (
            f"The step cannot be traced without data ({type(error).__name__}: {first_line(error)}), so its memory "
            "and time are rough estimates."
        )
        return _rough(sizes, tokens, 1 + len(step.losses), note)


def _traced(recipe: Recipe, family: Family, step: TrainStep, shape: Shape, tokens: int) -> Trace:
    builder = replace(sample_builder(_with_frozen_text(recipe), family, step.named_losses), drops=False)
    example = stand_in_example(recipe, family, shape, builder.paired_roles)
    batch = builder.build(example, lambda request: request.encoder.placeholder(request.load()), _SLOT)
    draw, recorder = step.objective.draw(batch.latents.shape, _SLOT), _Recorder()
    # On the meta device attention would take its unfused form, so the tensors pose as the CPU's.
    with fake_tensors():
        _make_fake(step, recorder)
        for number, block in enumerate(blocks := step.denoiser.blocks):
            block.register_forward_pre_hook(partial(recorder.begin_block, number))
            block.register_forward_hook(partial(recorder.end_block, number == len(blocks) - 1))
        with watching_operators(recorder.note_operator):
            batch, draw = batch.map(_fake), draw.map(_fake)
            loss = torch.stack(list(step(batch, draw).values()))
            recorder.end_forward()
            loss.sum().backward()
    attention = 3 * sum(block.attention_flops for block in recorder.blocks) + recorder.unkept.attention_flops
    return Trace(recorder.blocks, recorder.phases, Flops(tokens, recorder.linear_flops, attention))


def _rough(sizes: WeightSizes, tokens: int, passes: int, note: str) -> Trace:
    """From the sizes of the layers, as if each loss ran the network once more."""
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


def _make_fake(model: nn.Module, recorder: "_Recorder") -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            fake = nn.Parameter(_fake(weight), weight.requires_grad)
            module.register_parameter(name, fake)
            recorder.watch(fake)


@dataclass(eq=False)
class _Recorder:
    blocks: list[BlockTrace] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=lambda: [Phase(0)])
    unkept: BlockTrace = field(default_factory=lambda: BlockTrace(-1))
    """All calls of blocks that have no backward pass."""
    linear_flops: float = 0.0
    _bytes: int = 0
    _storages: dict[int, tuple[int, BlockTrace | None]] = field(default_factory=dict)
    _block: BlockTrace | None = None

    def note_operator(self, operator: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        made = sum(map(self._note, tensors_in(result)))
        self.phases[-1].peak = max(self.phases[-1].peak, self._bytes)
        if operator in attention_kernels() and self._block:
            flops = 4 * arguments[0].numel() * arguments[1].shape[2]
            self._block.attention_flops += flops
            if is_self_attention(operator, arguments):
                self._block.self_attention += made
                self._block.self_attention_flops += flops
        elif (count := flop_registry.get(operator.overloadpacket)) or operator is torch.ops.aten.addmm_.default:
            flops = (count or flop_registry[torch.ops.aten.addmm])(*arguments, **options, out_val=result)
            self.linear_flops += flops
            if self._block:
                self._block.linear_flops += flops

    def watch(self, weight: nn.Parameter) -> None:
        self._storages[id(weight.untyped_storage())] = (0, None)
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(self._set_gradient_aside)

    def begin_block(self, number: int, *_: Any) -> None:
        self._begin_phase(len(self.blocks))
        self._block = BlockTrace(number) if torch.is_grad_enabled() else self.unkept
        if self._block is not self.unkept:
            self.blocks.append(self._block)

    def end_block(self, is_last: bool, block: nn.Module, inputs: Any, outputs: Any) -> None:
        if self._block is not self.unkept:
            tensors, before = tensors_in(outputs), len(self.blocks) - 1
            self.blocks[-1].output = sum(tensor.nbytes for tensor in tensors)
            if tensors[0].requires_grad:
                tensors[0].register_hook(lambda _: self._begin_phase(before))
        if is_last:
            self._block = None
            self._begin_phase(len(self.blocks))

    def end_forward(self) -> None:
        for size, block in self._storages.values():
            if block:
                block.kept += size

    def _begin_phase(self, blocks_before: int) -> None:
        self.phases.append(Phase(blocks_before, gradients=self.phases[-1].gradients))

    def _note(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if id(storage) in self._storages:
            return 0
        self._storages[id(storage)] = (storage.nbytes(), self._block)
        self._bytes += storage.nbytes()
        weakref.finalize(storage, self._forget, id(storage))
        return storage.nbytes()

    def _forget(self, key: int) -> None:
        self._bytes -= self._storages.pop(key)[0]

    def _set_gradient_aside(self, weight: Tensor) -> None:
        self.phases[-1].gradients += weight.nbytes
        weight.grad = None
