"""Number formats."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Run matrix products in `dtype`. With fp32, it suspends an enclosing autocast."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    # The cache would keep a low-precision copy of every trained weight until the end of the pass.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def rms_norm(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    """The kernel accumulates in fp32 anyway, but is fused only when the weight has the input's type."""
    return functional.rms_norm(x, norm.normalized_shape, norm.weight.type_as(x), norm.eps)
