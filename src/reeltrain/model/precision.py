"""Compute precision: dtypes, autocast and TF32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Runs matrix products in `dtype`. fp32 suspends an enclosing autocast."""
    if device.type == "meta":  # torch 2.11 cannot compile `torch.amp.is_autocast_available`
        return nullcontext()
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    # The cache would keep a low-precision copy of every trained weight until the end of the pass.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def compute_dtype(like: Tensor) -> torch.dtype:
    """Returns the autocast dtype, or the tensor's if autocast is off."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else like.dtype


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Switches TF32, which rounds the inputs of fp32 products to 10 bits and is several times faster."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    earlier, (matmul.allow_tf32, cudnn.allow_tf32) = (matmul.allow_tf32, cudnn.allow_tf32), (enabled, enabled)
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = earlier


def rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    """Applies `norm` in the dtype of `x`. The kernel sums in fp32, but is fused only if the weight's dtype matches."""
    with autocast(x.device, torch.float32):  # since torch 2.12, CUDA's autocast would copy `x` to fp32 and keep it
        return functional.rms_norm(x, norm.normalized_shape, norm.weight.type_as(x), norm.eps)
