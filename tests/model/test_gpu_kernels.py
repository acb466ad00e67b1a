"""What a GPU's kernels are given."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from reeltrain.model.attention import attention
from reeltrain.model.precision import rms_norm
from reeltrain.model.quantised import quantise_loaded
from reeltrain.model.widening import Groups


def by_formula(query, key, value, bias):
    logits = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5 + bias
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), value).flatten(2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize("size", [12, 72, 128])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_bias_in_extra_channels_equals_the_formula(dtype, tolerance, size, grouped):
    torch.manual_seed(size)
    parts = [torch.randn(2, tokens, 3, size).to(dtype).requires_grad_() for tokens in (40, 24, 24)]
    bias = torch.randint(1, 512, (2, 1, 1, 24)).log()  # as for collapsed padding, which 16 bits would round
    bias[0, ..., 15:] = -torch.inf
    numbers = torch.tensor([0, 1, 2, 1024, 2047])
    groups = Groups(numbers[torch.randint(5, (2, 40))], numbers[torch.arange(24) % 5].expand(2, -1))
    apart = (groups.queries[:, :, None] != groups.keys[:, None])[:, None] & grouped
    exact = [part.detach().double().requires_grad_() for part in parts]
    expected = by_formula(*exact, torch.where(apart, -torch.inf, bias))
    found = attention(*parts, bias=bias, groups=groups if grouped else None)
    direction = torch.randn_like(found)
    gradients = torch.autograd.grad(found, parts, direction), torch.autograd.grad(expected, exact, direction.double())
    for ours, right in [(found, expected), *zip(*gradients, strict=True)]:
        assert (ours - right).norm() < tolerance * right.norm()


def test_rms_norm_keeps_16_bits_under_the_autocast_of_cuda():
    with FakeTensorMode(), torch.no_grad():
        norm, x = nn.RMSNorm(8), torch.empty(2, 8, dtype=torch.bfloat16, device="cuda:0")
        norm.weight = nn.Parameter(torch.empty(8, device="cuda:0"), requires_grad=False)
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would refuse on a machine with no GPU
        try:
            assert x.softmax(1).dtype == torch.float32
            assert rms_norm(norm, x).dtype == torch.bfloat16
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_no_generated_kernel_reads_fp8():
    """Triton refuses that type before compute capability 8.9."""
    from torch._dynamo.backends.common import aot_autograd

    torch.manual_seed(0)
    layer, readers = quantise_loaded(nn.Sequential(nn.Linear(64, 48)).requires_grad_(False), "fp8"), set()

    def compiler(graph, _):
        stored = [x for x in graph.graph.nodes if getattr(x.meta.get("val"), "dtype", None) == torch.float8_e4m3fn]
        readers.update(user.target.namespace for node in stored for user in node.users if user.op != "output")
        return graph

    x = torch.randn(3, 64, requires_grad=True)
    found, expected = torch.compile(layer, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)(x), layer(x)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(output.square().sum(), x)[0] for output in (found, expected)))
    assert readers == {"reeltrain"}
