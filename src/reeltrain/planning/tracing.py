"""One training pass over tensors that have shapes but no data, noting its memory and FLOPs block by block."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from reeltrain.adapters.kinds import add_adapters
from reeltrain.api.batch import Batch
from reeltrain.api.example import Example, Pixels
from reeltrain.api.geometry import Shape
from reeltrain.diffusion.objectives import build_objective
from reeltrain.diffusion.path import masked_means
from reeltrain.families.denoiser import Denoiser
from reeltrain.families.family import Family
from reeltrain.model.attention import ATTENTION_KERNELS, is_self_attention
from reeltrain.planning.sizes import Flops
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import sample_builder, training_geometry
from reeltrain.rng import Slot


def outline(recipe: Recipe, family: Family, dtype: torch.dtype) -> Denoiser:
    """The denoiser on the meta device, without any text encoder that trains along with it."""
    denoiser = Denoiser(family, dtype)
    if recipe.lora.rank:
        add_adapters(denoiser, denoiser.lora_layers(recipe.lora), recipe.lora)
    else:
        denoiser.train_only(recipe.train.weights)
    denoiser.set_storage()
    return denoiser


def stand_in_example(recipe: Recipe, shape: Shape) -> Example:
    def blank(shape: Shape, *stills: Example) -> Example:
        clip = Pixels(str(shape), partial(torch.zeros(()).expand, 3, *shape))
        return Example(shape, ("",), clip=clip, stills=stills)

    count = recipe.conditioning.stills.count if recipe.conditioning.stills else 0
    return blank(shape, *[blank(shape._replace(frames=1))] * count)


def stand_in_batch(recipe: Recipe, family: Family, shape: Shape) -> Batch:
    frozen_text = recipe.model_copy(update={"lora": recipe.lora.model_copy(update={"text_encoder": False})})
    return sample_builder(frozen_text, family).build(
        stand_in_example(recipe, shape), lambda encoding: encoding.encoder.placeholder(encoding.load()), None
    )


@dataclass
class BlockTrace:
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
    """The blocks whose activations are being held."""
    peak: int = 0
    """Of all bytes but those of weights and their gradients."""
    gradients: int = 0
    """The bytes of gradients that exist by its end."""


class Trace(NamedTuple):
    """Of one sample, with nothing recomputed."""

    blocks: list[BlockTrace]
    phases: list[Phase]
    work: Flops


def trace(recipe: Recipe, family: Family, dtype: torch.dtype, shape: Shape) -> Trace:
    denoiser, batch = outline(recipe, family, dtype), stand_in_batch(recipe, family, shape)
    objective = build_objective(recipe.objective)
    draw = objective.draw(batch.latents.shape, Slot(0, 1, 0, 1))
    recorder = _Recorder([BlockTrace() for _ in denoiser.blocks])
    # On the meta device attention would take its unfused form, so the tensors pose as the CPU's.
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(denoiser, recorder)
        for number, block in enumerate(denoiser.blocks):
            block.register_forward_pre_hook(partial(recorder.begin_block, number))
            block.register_forward_hook(partial(recorder.end_block, number))
        with recorder:
            batch, draw = batch.map(_fake), draw.map(_fake)
            noisy = batch.restore_given(objective.corrupt(batch.latents, draw))
            loss = masked_means(objective.loss(denoiser(noisy, draw.time, batch), batch, noisy, draw), batch.scored)
            recorder.end_forward()
            loss.sum().backward()
    attention = 3 * sum(block.attention_flops for block in recorder.blocks)
    work = Flops(training_geometry(recipe, family).tokens(shape), recorder.linear_flops, attention)
    return Trace(recorder.blocks, recorder.phases, work)


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _make_fake(model: nn.Module, recorder: "_Recorder") -> None:
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            fake = nn.Parameter(_fake(weight), weight.requires_grad)
            module.register_parameter(name, fake)
            recorder.watch(fake)


@dataclass(eq=False)
class _Recorder(TorchDispatchMode):
    blocks: list[BlockTrace]
    phases: list[Phase] = field(default_factory=lambda: [Phase(0)])
    linear_flops: float = 0.0
    _bytes: int = 0
    _storages: dict[int, tuple[int, BlockTrace | None]] = field(default_factory=dict)
    _block: BlockTrace | None = None

    def __post_init__(self) -> None:
        TorchDispatchMode.__init__(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = sum(self._note(tensor) for tensor in tree_leaves(result) if isinstance(tensor, Tensor))
        self.phases[-1].peak = max(self.phases[-1].peak, self._bytes)
        if func in ATTENTION_KERNELS and self._block:
            flops = 4 * args[0].numel() * args[1].shape[2]
            self._block.attention_flops += flops
            if is_self_attention(func, args):
                self._block.self_attention += made
                self._block.self_attention_flops += flops
        elif (count := flop_registry.get(func.overloadpacket)) or func is torch.ops.aten.addmm_.default:
            flops = (count or flop_registry[torch.ops.aten.addmm])(*args, **(kwargs or {}), out_val=result)
            self.linear_flops += flops
            if self._block:
                self._block.linear_flops += flops
        return result

    def watch(self, weight: nn.Parameter) -> None:
        self._storages[id(weight.untyped_storage())] = (0, None)
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(self._set_gradient_aside)

    def begin_block(self, number: int, *_: Any) -> None:
        self._block = self.blocks[number]
        self._begin_phase(number)

    def end_block(self, number: int, block: nn.Module, inputs: Any, outputs: Any) -> None:
        tensors = [output for output in tree_leaves(outputs) if isinstance(output, Tensor)]
        self.blocks[number].output = sum(tensor.nbytes for tensor in tensors)
        if tensors[0].requires_grad:
            tensors[0].register_hook(lambda _: self._begin_phase(number))
        if number == len(self.blocks) - 1:
            self._block = None
            self._begin_phase(number + 1)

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
