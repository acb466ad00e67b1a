"""Selecting one of torch's attention kernels, and timing them to find the fastest on this device."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn import attention, functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from reeltrain.core.errors import ReeltrainError, first_line

logger = logging.getLogger(__name__)

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
_TIMED = ("flash", "efficient", "cudnn", "flash3")
FEWEST_TIMED_TOKENS = 4096  # on shorter clips, attention is a small part of a step
_MOST_TIMED_TOKENS, _TIMED_HEADS, _ROUNDS = 16_384, 8, 3
_CLEAR_GAIN = 0.95
_MOST_DISAGREEMENT = 0.03


@contextmanager
def attention_backend(name: str, device: torch.device, *, alone: bool = False) -> Iterator[None]:
    """Prefers the named kernel. Calls that it rejects (flash rejects fp32) fall back to another, unless `alone`."""
    with ExitStack() as stack:
        if name == "flash3":
            _activate_flash3(device)
            stack.callback(attention.restore_flash_attention_impl)
        if name != "auto":
            if device.type == "cuda":  # on an H100, torch's first call puts cuDNN in front of whatever order is set
                tokens = torch.zeros(1, 1, 8, 8, device=device)
                functional.scaled_dot_product_attention(tokens, tokens, tokens)
            order = [KERNELS[name], *(() if alone or name == "math" else KERNELS.values())]
            stack.enter_context(sdpa_kernel(list(dict.fromkeys(order)), set_priority=True))
        yield


def _activate_flash3(device: torch.device) -> None:
    """Registers FlashAttention 3 as the flash kernel in torch's dispatcher."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        raise ReeltrainError("train.attention=flash3 needs an H100 or H200. Use auto.")
    try:
        attention.activate_flash_attention_impl("FA3")
    except (ImportError, RuntimeError, AttributeError) as error:
        raise ReeltrainError(
            f"train.attention=flash3 needs FlashAttention 3, and a torch that can use it ({first_line(error)}). "
            "Install the flash-attn-3 package that is built for this torch, or use auto."
        ) from error


def time_kernels(
    device: torch.device, dtype: torch.dtype, tokens: int, head_size: int, names: Sequence[str] = _TIMED
) -> dict[str, float]:
    """Returns the seconds of a forward and backward pass for each kernel that runs and agrees with the first."""
    shape = (4, 1, min(tokens, _MOST_TIMED_TOKENS), _TIMED_HEADS, head_size)
    parts = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype).transpose(2, 3)
    seconds: dict[str, float] = {}
    expected = None
    for name in names:
        try:
            with attention_backend(name, device, alone=True):
                found = _gradients(parts)
                best = min(_seconds(parts) for _ in range(_ROUNDS))
        except (RuntimeError, ReeltrainError) as error:
            logger.debug("The %s attention kernel does not run here: %s", name, first_line(error))
            continue
        reference = found if expected is None else expected
        if (found - reference).norm() <= _MOST_DISAGREEMENT * reference.norm():
            seconds[name], expected = best, reference
        else:
            logger.warning("The %s attention kernel gives wrong gradients here, and is not used.", name)
    return seconds


def fastest(seconds: dict[str, float]) -> str:
    """Returns the first kernel, unless another is clearly faster."""
    first = next(iter(seconds), "auto")
    return min(seconds, key=lambda name: seconds[name] * (_CLEAR_GAIN if name == first else 1), default=first)


def _gradients(parts: Tensor) -> Tensor:
    """Returns attention's input gradients. `parts` are the query, key, value and output gradient."""
    query, key, value = (part.detach().requires_grad_() for part in parts[:3])
    output = functional.scaled_dot_product_attention(query, key, value)
    return torch.stack(torch.autograd.grad(output, (query, key, value), parts[3])).float()


def _seconds(parts: Tensor) -> float:
    parts[0, 0, 0, 0, 0].item()  # waits for the device
    started = time.perf_counter()
    _gradients(parts)[0, 0, 0, 0, 0].item()
    return time.perf_counter() - started
