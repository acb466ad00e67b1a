"""Making a trace on the CPU's fake tensors keep what CUDA's kernels keep, where the two differ by much."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from reeltrain.model.compat import map_tensors


class _FusedRmsNorm(torch.autograd.Function):
    """CUDA's kernel saves its input. The CPU has none, and its steps save up to four times as much in fp32."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = context.saved_tensors
        return gradient * x, torch.empty_like(weight) if context.needs_input_grad[1] else None


def _rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if weight is not None and weight.dtype != x.dtype:
        return functional.rms_norm(x, shape, weight, eps)
    return _FusedRmsNorm.apply(x, weight)


class _AsOnCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        if func in _IN_FP32 and torch.is_autocast_enabled("cpu"):
            call = map_tensors(Tensor.float, call)
        return (_rms_norm if func is functional.rms_norm else func)(*call[0], **call[1])


_IN_FP32 = {functional.layer_norm, functional.group_norm}
"""What CUDA's autocast runs in fp32, and the CPU's does not."""
_IN_FP32 |= {functional.rms_norm} if torch.__version__ >= "2.12" else set()


def kernels_of(kind: str) -> AbstractContextManager[object]:
    """Returns the context for a trace of this kind of device. It does not reach into a backward pass."""
    return _AsOnCuda() if kind == "cuda" else nullcontext()
