"""Recording the memory and the work of a pass, operator by operator and block by block."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from reeltrain.model.attention import is_self_attention
from reeltrain.model.compat import attention_kernels, tensors_in

_WITHOUT_KERNEL = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::lift", "prim::")


@dataclass
class Work:
    """What eager kernels do, apart from attention's arithmetic."""

    linear_flops: float = 0.0
    streamed: float = 0.0
    """Bytes that elementwise kernels, norms and copies read and write."""
    launches: float = 0.0

    def times(self, factor: float) -> "Work":
        return Work(*(value * factor for value in vars(self).values()))

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))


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
    kept_compiled: int = 0
    forward: Work = field(default_factory=Work)
    backward: Work = field(default_factory=Work)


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
    peak_compiled: int = 0
    work: Work = field(default_factory=Work)


class _Storage(NamedTuple):
    size: int
    compiled: int
    block: BlockTrace | None


@dataclass(eq=False)
class Recorder:
    """Counts memory twice: as eager blocks hold it, and as compiled ones do.

    A 16-bit block makes fp32 tensors around its norms and gates. The compiler computes those inside its kernels, and
    holds at most their 16-bit source.
    """

    is_16_bit: bool = False
    blocks: list[BlockTrace] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=lambda: [Phase(0)])
    no_grad: BlockTrace = field(default_factory=lambda: BlockTrace(-1))
    """The sum of all block calls without a backward pass."""
    held: int = 0
    _held_compiled: int = 0
    _storages: dict[int, _Storage] = field(default_factory=dict)
    _block: BlockTrace | None = None
    _first_inputs: list[weakref.ref[Any]] = field(default_factory=list)
    _places: dict[tuple[int, bool], int] = field(default_factory=dict)
    """The index in `phases` of each call's forward pass (false) and backward pass (true)."""

    def note_memory(self, operator: Any, arguments: Any, options: Any, result: Any) -> None:
        self._note_result(result)

    def _note_result(self, result: Any) -> int:
        made = sum(map(self._note, [result] if isinstance(result, Tensor) else tensors_in(result)))
        phase = self.phases[-1]
        phase.peak, phase.peak_compiled = max(phase.peak, self.held), max(phase.peak_compiled, self._held_compiled)
        return made

    def note_operator(self, operator: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        if operator.is_view or operator is torch.ops.prim.device.default:
            return
        made, work = self._note_result(result), self.phases[-1].work
        if operator.name().startswith(_WITHOUT_KERNEL):
            return
        work.launches += 1
        if operator in attention_kernels() and self._block:
            flops = 4 * arguments[0].numel() * arguments[1].shape[2]
            self._block.attention_flops += flops
            if is_self_attention(operator, arguments):
                self._block.self_attention += made
                self._block.head_size = arguments[0].shape[3]
                self._block.self_attention_flops += flops
        elif "_scaled_dot_product" in operator.name():
            pass  # its backward pass, which is counted from the forward pass
        elif (count := flop_registry.get(operator.overloadpacket)) or operator is torch.ops.aten.addmm_.default:
            flops = (count or flop_registry[torch.ops.aten.addmm])(*arguments, **options, out_val=result)
            work.linear_flops += flops
            if self._block:
                self._block.linear_flops += flops
        else:
            tensors = tensors_in([arguments, result])
            work.streamed += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    def ignore(self, tensor: Tensor) -> None:
        self._storages[id(tensor.untyped_storage())] = _Storage(0, 0, None)

    def watch(self, weight: nn.Parameter) -> None:
        self.ignore(weight)
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(self._set_gradient_aside)

    def begin_block(self, number: int, block: nn.Module, inputs: Any) -> None:
        self.begin_phase(len(self.blocks), number)
        if not self.blocks:
            self._first_inputs = [weakref.ref(tensor.untyped_storage()) for tensor in tensors_in(inputs[:1])]
        self._block = BlockTrace(number, forward=self.phases[-1].work) if torch.is_grad_enabled() else self.no_grad
        if self._block is not self.no_grad:
            self._places[len(self.blocks), False] = len(self.phases) - 1
            self.blocks.append(self._block)

    def end_block(self, is_last: bool, block: nn.Module, inputs: Any, outputs: Any) -> None:
        if self._block is not self.no_grad:
            tensors, before = tensors_in(outputs), len(self.blocks) - 1
            self.blocks[-1].output = sum(tensor.nbytes for tensor in tensors)
            for tensor in tensors:
                if tensor.requires_grad:
                    tensor.register_hook(lambda _: self._begin_backward(before))
        if is_last:
            self._block = None
            self.begin_phase(len(self.blocks))

    def end_forward(self) -> None:
        for size, compiled, block in self._storages.values():
            if block:
                block.kept += size
                block.kept_compiled += compiled

    def begin_phase(self, blocks_before: int = 0, block: int | None = None) -> None:
        self.phases.append(Phase(blocks_before, gradients=self.phases[-1].gradients, block=block))

    def fill_in(self, repeats: dict[int, int]) -> None:
        """Gives each call that was skipped the figures of the call that it repeats."""
        blocks = [replace(self.blocks[repeats.get(n, n)], number=own.number) for n, own in enumerate(self.blocks)]
        recorded, whole = _kept_before(self.blocks), _kept_before(blocks)
        sources = {
            place: self._places.get((repeats.get(call, call), backward), place)
            for (call, backward), place in self._places.items()
        }

        def filled(own: Phase, like: Phase) -> Phase:
            eager, compiled = (whole[n][own.blocks_before] - recorded[n][like.blocks_before] for n in (0, 1))
            return replace(own, peak=like.peak + eager, peak_compiled=like.peak_compiled + compiled, work=like.work)

        self.phases = [filled(own, self.phases[sources.get(place, place)]) for place, own in enumerate(self.phases)]
        self.blocks = blocks

    def _begin_backward(self, call: int) -> None:
        if (call, True) in self._places:  # by another of its outputs
            return
        self.begin_phase(call, self.blocks[call].number)
        self._places[call, True], self.blocks[call].backward = len(self.phases) - 1, self.phases[-1].work
        first = {id(storage()) for storage in self._first_inputs}
        self.phases[-1].outside = sum(
            size for key, (size, _, block) in self._storages.items() if block is None and key not in first
        )

    def _note(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if id(storage) in self._storages or tensor.device.type == "meta":
            return 0
        size = storage.nbytes()
        is_widened = self.is_16_bit and tensor.dtype == torch.float32 and self.phases[-1].block is not None
        self._storages[id(storage)] = noted = _Storage(size, size // 2 if is_widened else size, self._block)
        self.held, self._held_compiled = self.held + size, self._held_compiled + noted.compiled
        weakref.finalize(storage, self._forget, id(storage))
        return size

    def _forget(self, key: int) -> None:
        size, compiled, _ = self._storages.pop(key)
        self.held, self._held_compiled = self.held - size, self._held_compiled - compiled

    def _set_gradient_aside(self, weight: Tensor) -> None:
        self.phases[-1].gradients += weight.nbytes
        weight.grad = None


def _kept_before(blocks: Sequence[BlockTrace]) -> list[list[int]]:
    """Returns the bytes that the calls before each have saved, eagerly and compiled."""
    sizes = [block.kept for block in blocks], [block.kept_compiled for block in blocks]
    return [list(accumulate(each, initial=0)) for each in sizes]
