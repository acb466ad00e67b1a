"""Counting what code would launch on an H100, with no card and no data: kernels, bytes moved and FLOPs.

Tensors are fake, and pose as the CPU's, since autograd needs a driver for any other. Attention is cuDNN's. Each graph
of `torch.compile` is moved to CUDA and goes through Inductor as far as fusion. A kernel counts each tensor that it
reads or writes once, so caches and a reduction's second loop are not seen. A call of cuBLAS or cuDNN is one launch.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils.flop_counter import flop_registry

from benchmarks.profiles import BACKWARD, COPIES, FORWARD, GROUPS, PRODUCTS, REST
from reeltrain.model.compat import map_tensors, tensors_in

aten, CPU, CUDA = torch.ops.aten, torch.device("cpu"), torch.device("cuda", 0)
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
_FACTORS = {aten.mm: 0, aten.bmm: 0, aten._scaled_mm: 0, aten._int_mm: 0, aten.addmm: 1, aten.addmm_: 1}
"""Where each product's first factor stands."""
_NO_KERNEL = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_FORMATS = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
_MADE_OF_ATEN = ("reeltrain.model.products", "reeltrain.model.quantised")
"""The modules whose custom operators are counted by what they call."""


@dataclass
class Tally:
    kernels: list[tuple[str, str, int]] = field(default_factory=list)
    """The group, name and bytes of each launch."""
    flops: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By group and format."""

    def launches(self, *groups: str) -> int:
        return sum(group in (groups or GROUPS) for group, _, _ in self.kernels)

    def moved(self, *groups: str) -> int:
        return sum(size for group, _, size in self.kernels if group in (groups or GROUPS))


def _bytes(*tree: Any) -> int:
    def distinct(tensor: Tensor) -> int:
        sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        return torch.Size(sizes).numel() * tensor.itemsize

    return sum(map(distinct, tensors_in(tree)))


class Counting(FakeTensorMode):
    """Adds each operator to `tally`, except those that Inductor has fused."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.tally, self.is_fused, self._depth = Tally(), False, 0
        self.attention_share = 1.0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        body = getattr(OPDEFS.get(getattr(func, "_name", "")), "_init_fn", None)
        if body and body.__module__ in _MADE_OF_ATEN and not self._depth:
            with self, mock.patch.object(self, "is_fused", False):
                return body(*args, **kwargs or {})
        if func in (aten.linear.default, aten.matmul.default, aten.pad.default):  # there, autograd has not split them
            with self:
                return func.decompose(*args, **kwargs or {})
        self._depth += 1
        try:
            result = super().dispatch(func, types, args, kwargs)
        finally:
            self._depth -= 1
        if not self._depth and isinstance(func, torch._ops.OpOverload) and tensors_in(result):
            self._note(func, args, kwargs or {}, result)
        return result

    def _note(self, func: Any, args: Any, options: dict[str, Any], result: Any) -> None:
        name, packet, size = func._name.partition("::")[2], func.overloadpacket, _bytes(args, result)
        kernels, flops = self.tally.kernels, self.tally.flops
        if packet in _FACTORS:
            left, right = args[_FACTORS[packet] :][:2]
            if packet is aten.addmm and args[0].ndim > 1:  # cuBLAS adds in place, so ATen first copies the summand
                kernels.append((COPIES, "addmm's copy", _bytes(args[0], result)))
            kernels.append((PRODUCTS, f"{name} {list(left.shape)} {list(right.shape)}", size))
            flops[PRODUCTS][_FORMATS[left.dtype]] += 2 * left.numel() * right.shape[-1]
        elif "attention" in name:
            group = BACKWARD if "backward" in name else FORWARD
            kernels.append((group, name, size))
            if name.startswith("self_attention"):  # the sampled kind, without its ordering and scoring of the blocks
                query = tensors_in(args)[0]
                passes = 2.5 * self.attention_share if group == BACKWARD else 1
                flops[group][_FORMATS[query.dtype]] += int(4 * passes * query.numel() * query.shape[1])
            elif packet in flop_registry:
                flops[group][_FORMATS[args[0].dtype]] += flop_registry[packet](*args, **options, out_val=result)
        elif func.namespace not in ("aten", "prims") or not (self.is_fused or func.is_view or packet in _NO_KERNEL):
            is_read = packet is not aten.copy_
            kernels.append((REST, name, size if is_read else _bytes(args)))


def _lower(mode: Counting, graph: Any, inputs: Any, **options: Any) -> Callable[[list[Any]], Any]:
    """Stands in for Inductor's last stage. Its kernels' sizes are those of the first call."""
    compile_fx.view_to_reshape(graph)
    with (own_mode := detect_fake_mode(inputs)), torch.no_grad():
        inputs = map_tensors(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA), inputs)
        for node in graph.graph.nodes:
            node.args, node.kwargs = _moved((node.args, node.kwargs), CUDA)
        compile_fx.fake_tensor_prop(graph, inputs)
    compile_fx._recursive_record_original_output_strides(graph)
    with V.set_fake_mode(own_mode), V.set_debug_handler(DebugContext()):
        compile_fx._recursive_post_grad_passes(graph)
        lowering = GraphLowering(graph, inputs, own_mode.shape_env, is_backward=options.get("is_backward", False))
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            unfused = (scheduler.ExternKernelSchedulerNode, scheduler.NopKernelSchedulerNode)
            nodes = [node for node in lowering.scheduler.nodes if not isinstance(node, unfused)]
            fused = [(REST, _name(node), int(node.get_read_write_buffers_sizes())) for node in nodes]

    def run(arguments: list[Any]) -> Any:
        mode.tally.kernels += fused
        with mode, mock.patch.object(mode, "is_fused", True):
            return _OnCpu(graph).run(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _moved(arguments: Any, device: torch.device) -> Any:
    return torch.fx.node.map_aggregate(arguments, lambda value: device if isinstance(value, torch.device) else value)


def _name(node: Any) -> str:
    origins = (origin for part in node.get_nodes() for origin in part.node.get_origins())
    sources = {origin.meta["original_aten"].overloadpacket.__name__ for origin in origins if _has_source(origin)}
    return "fused " + " ".join(sorted(sources))


def _has_source(origin: Any) -> bool:
    return hasattr(origin.meta.get("original_aten"), "overloadpacket")


class _OnCpu(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(target, *_moved((args, kwargs), CPU))


def _cudnn_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, scale: float | None = None, **__: Any) -> Any:
    return aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, scale=scale)[0]


@contextmanager
def counting() -> Iterator[Counting]:
    """Yields the mode in which to make tensors. Compiled code must be called outside it."""
    mode = Counting()
    card = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
    with ExitStack() as held:
        for change in (
            mock.patch.object(torch.cuda, "get_device_properties", return_value=card),
            mock.patch("torch._functorch.partitioners.has_recomputable_rng_ops", return_value=False),  # no dropout
            mock.patch.object(Tensor, "copy_", lambda *given: aten.copy_(*given)),  # its binding needs a CUDA build
            # Code that asks `is_cuda` takes the GPU's path, in eager mode and under Dynamo.
            mock.patch.object(FakeTensor, "is_cuda", True),
            mock.patch.object(TensorVariable, "method_attr_is_cuda", return_value=ConstantVariable.create(True)),
            mock.patch.object(torch.cpu, "_is_vnni_supported", return_value=True),
            mock.patch.object(DeviceProperties, "create", return_value=_H100),
            mock.patch.object(scheduler, "has_triton", return_value=True),
            mock.patch.object(
                compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=partial(_lower, mode))
            ),
            torch._inductor.config.patch(fx_graph_cache=False, shape_padding=False),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            held.enter_context(change)
        library = held.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for key in ("AutogradCPU", "CPU"):
            library.impl("scaled_dot_product_attention", _cudnn_attention, key)
        held.callback(torch.compiler.reset)
        yield mode
