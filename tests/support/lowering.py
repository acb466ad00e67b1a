"""What Inductor would allocate on a GPU, found with a CPU build of torch.

A run is compiled as usual, as far as its forward and backward graphs, which then run on the CPU. Each is also traced
again on fake CUDA tensors, with the attention kernels that CUDA would choose, and lowered by Inductor. No Triton code
is generated.
"""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import ir
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)
RTX_4090 = DeviceProperties("cuda", 0, 128, 89, 8, 65536, 1536, warp_size=32)


class Lowered(NamedTuple):
    kernels: set[str]
    """Of attention."""
    largest: int
    """The values in the largest buffer."""


@contextmanager
def recording_graphs():
    """Yields a list, to which each graph is added when it first runs, with the layouts of its inputs."""
    graphs = []

    def compiler(graph, _):
        def run(*inputs):
            if all(graph is not known for known, _ in graphs):
                graphs.append((graph, [_layout(x) if isinstance(x, torch.Tensor) else x for x in inputs]))
            return graph(*inputs)

        return make_boxed_func(run)

    backend = aot_autograd(
        fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition, decompositions=select_decomp_table()
    )
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield graphs


def _layout(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def lower_for_cuda(graph, inputs):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    with mode, mock.patch.object(DeviceProperties, "create", return_value=RTX_4090), torch.no_grad():
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA) for x in _tensors(inputs)]

        def run(*tensors):
            given = iter(tensors)
            outputs = _OnCuda(graph).run(*(next(given) if isinstance(x, torch.Tensor) else x for x in inputs))
            return _tensors(outputs)

        traced = make_fx(run, select_decomp_table())(*fakes)
        lowering = GraphLowering(traced, fakes, mode.shape_env)
        with V.set_fake_mode(mode), V.set_graph_handler(lowering), V.set_debug_handler(DebugContext()):
            lowering.run(*fakes)
            layouts = [buffer.get_output_spec() for buffer in lowering.buffers]
            sizes = [_extent(layout) for layout in layouts if isinstance(layout, ir.Layout)]
    return Lowered({str(node.target) for node in traced.graph.nodes if "attention" in str(node.target)}, max(sizes))


def _tensors(values):
    return [value for value in values if isinstance(value, torch.Tensor)]


def _extent(layout):
    return 1 + sum(int((size - 1) * stride) for size, stride in zip(layout.size, layout.stride, strict=True))


class _OnCuda(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        # Recomputed attention is wrapped as if it had dropout.
        if target is torch.ops.higher_order.run_and_save_rng_state:
            return None, self.call_function(args[0], args[1:], kwargs)
        if target is torch.ops.higher_order.run_with_rng_state:
            return self.call_function(args[1], args[2:], kwargs)
        if target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            return _attention(*args[:3], **kwargs)
        if target is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            return _attention_backward(*args[:6], **kwargs)
        if target is aten.view.default:  # the kernels of the two devices lay their outputs out differently
            target = aten.reshape.default
        return target(*args, **({**kwargs, "device": CUDA} if "device" in kwargs else kwargs))


def _as_bias(mask, query, key):
    """As ATen prepares it: rows aligned to 8 values, and then a view for every head and query."""
    keys = key.shape[2]
    if keys % 8:
        mask = aten.slice(aten.constant_pad_nd(mask, [0, -keys % 8]), 3, 0, keys)
    return aten.expand(mask, [*query.shape[:3], keys])


def _attention(query, key, value, attn_mask=None, scale=None):
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[:2]
    bias = _as_bias(attn_mask, query, key)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=scale)[:2]


def _attention_backward(gradient, query, key, value, output, sums, attn_mask=None, scale=None):
    seed, parts = torch.zeros((), dtype=torch.long, device=CUDA), (gradient, query, key, value)
    if attn_mask is None:
        lengths = (None, None, query.shape[2], key.shape[2])
        backward = aten._scaled_dot_product_flash_attention_backward
        return backward(*parts, output, sums, *lengths, 0.0, False, seed, seed, scale=scale)
    bias, wanted = _as_bias(attn_mask, query, key), [True, True, True, False]
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(*parts, bias, output, sums, seed, seed, 0.0, wanted, scale=scale)[:3]
