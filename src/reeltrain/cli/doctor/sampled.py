"""The check of the sampled attention gradient."""

import importlib.util
import time

import torch
from torch import Tensor, nn

from reeltrain.cli.doctor.testbed import ROUNDING, Testbed, Unavailable, error_of
from reeltrain.model.attention import attention
from reeltrain.model.precision import DTYPES
from reeltrain.model.sampled.backward import ASSUMED_SHARE, backend_for, cost
from reeltrain.model.sampled.choice import block_size
from reeltrain.model.sampled.sampler import AttentionSampler
from reeltrain.training.attention_gradient import why_not_sampled
from reeltrain.training.contract import require

_WAN = (32_760, 12)  # tokens and heads of Wan 1.3B at 81 x 480 x 832
_SMALL = (333, 2)


class _Attention(nn.Module):
    def forward(self, *parts: Tensor) -> Tensor:
        return attention(*parts)


def sampled_gradient(testbed: Testbed) -> str:
    """On all of its blocks the sampled pass must equal the exact one. On a GPU, it is also timed."""
    device, format_name = testbed.device, "fp32" if testbed.device.type == "cpu" else testbed.precision
    if device.type != "cpu" and importlib.util.find_spec("triton") is None:
        raise Unavailable("It needs Triton.")
    if device.type != "cpu" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0)):
        raise Unavailable("It needs a GPU of the RTX 30 series or later.")
    dtype, (tokens, heads) = DTYPES[format_name], _SMALL if device.type == "cpu" else _WAN
    require(not (reason := why_not_sampled(device, dtype)), f"It cannot run: {reason}.")
    require(backend_for(device, dtype, 128, block_size(tokens)) is not None, "Its kernels failed their own check.")
    drawn = torch.randn(4, 1, tokens, heads, 128, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    layer, sampler = _Attention(), AttentionSampler(1, always=True)

    def backward(share: float) -> tuple[Tensor, float]:
        sampler.shares, inputs = [share], [part.requires_grad_() for part in drawn[:3].clone().unbind()]
        sampler.begin_pass([(0,)] if share < 1 else [])
        (output := layer(*inputs))[0, 0, 0].item()  # waits for the device
        started = time.perf_counter()
        gradients = torch.autograd.grad(output, inputs, drawn[3].flatten(2))
        gradients[0][0, 0, 0, 0].item()
        seconds = time.perf_counter() - started
        return torch.stack(gradients), seconds

    with sampler.installed([layer]):
        error = error_of(backward(1 - 1e-7)[0], backward(1)[0])
        detail = f"Relative error {error:.1e} on all blocks, in {format_name}."
        require(error <= ROUNDING[format_name] / 4, detail)
        if device.type == "cpu":
            return detail
        sampled, exact = (min(backward(share)[1] for _ in range(3)) for share in (ASSUMED_SHARE, 1))
    expected = cost(ASSUMED_SHARE, tokens, device.type)
    detail += f" A quarter of them takes {sampled / exact:.2f} of the exact pass's time; runs assume {expected:.2f}."
    require(sampled < exact, detail)
    return detail
