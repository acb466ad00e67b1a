"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for three kinds of card.

Triton comes with torch's CUDA build, so `make test-floors` runs these.
"""

import os
import re
import subprocess
import sys

import pytest
import torch

from reeltrain.model.sampled import backward
from tests.model.test_gpu_kernels import by_formula
from tests.support.ranks import ROOT

triton = pytest.importorskip("triton", reason="this build of torch comes without Triton")

SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448}  # the most that a program may use, by compute capability
TYPES = {"counts": "*i32", "partners": "*i32", "scale": "fp32", "count": "i32"}


def interpret():
    from reeltrain.model.sampled import kernels

    cpu = torch.device("cpu")
    # The interpreter has no bf16. Blocks of 128 are cut into tiles of 64 here, as on an RTX 4090.
    for size, block in ((24, 32), (64, 128)):
        assert backward.disagreement(kernels, cpu, torch.float16, size, block) < 2e-3
    kernels.tiling = lambda block, width, _, real=kernels.tiling: real(block, width, SHARED_MEMORY[90])
    assert backward.disagreement(kernels, cpu, torch.float16, 128, 128) < 2e-3

    torch.manual_seed(0)
    *parts, gradient = torch.randn(4, 1, 75, 2, 24) + 0.5
    parts, bias = [part.requires_grad_() for part in parts], torch.where(torch.arange(75) % 7 == 0, -torch.inf, 0.3)
    output = by_formula(*parts, bias).view_as(gradient)
    sums = (torch.einsum("qhd,khd->hqk", parts[0][0], parts[1][0]) / 24**0.5 + bias).logsumexp(2).detach()
    clip = backward.Clip(*(x[0].detach() for x in (*parts, output, gradient)), sums, bias)
    found = [torch.empty_like(clip.query) for _ in range(3)]
    backward.sample_gradients(clip, 1.001, torch.rand(3), kernels, found)
    torch.testing.assert_close(found, [x[0] for x in torch.autograd.grad(output, parts, gradient)], atol=1e-4, rtol=0)


def test_the_kernels_equal_the_plain_functions_and_the_formula():
    """Triton reads TRITON_INTERPRET when it is imported."""
    command = [sys.executable, "-c", "from tests.model.test_sampled_kernels import interpret; interpret()"]
    job = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr[-3000:]


def compiled(kernel, capability, vectors, sizes):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def kind(name):
        is_vector = name in ("queries", "keys", "values", "gradients") or name.endswith("_out")
        return "constexpr" if name in sizes else TYPES.get(name, vectors if is_vector else "*fp32")

    signature = {name: kind(name) for name in kernel.arg_names}
    aligned = {(n,): [["tt.divisibility", 16]] for n, name in enumerate(signature) if signature[name][0] == "*"}
    source = ASTSource(kernel, signature, {name: sizes[name] for name in signature if name in sizes}, aligned)
    options = {name: sizes[name] for name in sizes if name.startswith("num_")}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def spilled_bytes(binary, tmp_path):
    (file := tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_kernels_compile_for_the_released_head_size_and_fit_the_card(capability, tmp_path):
    from reeltrain.model.sampled import kernels

    sizes = kernels.tiling(128, 128, SHARED_MEMORY[capability])
    for binary in (
        compiled(kernels.key_gradients, capability, "*bf16", sizes),
        compiled(kernels.query_gradients, capability, "*bf16", sizes),
        compiled(kernels.largest_logits, capability, "*i8", {"block": 128, "width": 128, "num_stages": 3}),
    ):
        assert binary.metadata.shared <= SHARED_MEMORY[capability]
        assert ("wgmma" if capability == 90 else "mma.sync") in binary.asm["ptx"]  # tensor cores
        assert "cp.async" in binary.asm["ptx"]  # the next block loads during this one's products
        assert spilled_bytes(binary, tmp_path) <= 64
