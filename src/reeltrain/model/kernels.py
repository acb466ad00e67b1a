"""Selecting one of torch's attention kernels, and timing them to find the fastest on this device."""

import logging
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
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
_MOST_TIMED_TOKENS, _TIMED_HEADS, _ROUNDS = 16_384, 8, 7
_CLEAR_GAIN, _GAIN_FOR_A_CHANGE = 0.95, 0.8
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


def usual_kernel(device: torch.device) -> str:
    """Returns the kernel that is fastest on most cards of this kind: cuDNN's on an H100 or a B200, and else flash."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return "cudnn" if is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10) else "flash"


def time_kernels(
    device: torch.device, dtype: torch.dtype, tokens: int, head_size: int, names: Sequence[str] = _TIMED
) -> dict[str, list[float]]:
    """Returns each round's seconds for a forward and backward pass, of each kernel that runs and agrees with the first.

    The kernels take turns, so that another program that uses the device slows all of them, and not one.
    """
    shape = (4, 1, min(tokens, _MOST_TIMED_TOKENS), _TIMED_HEADS, head_size)
    parts = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype).transpose(2, 3)
    seconds: dict[str, list[float]] = {name: [] for name in _working(parts, names)}
    for _ in range(_ROUNDS):
        for name, rounds in seconds.items():
            with attention_backend(name, device, alone=True):
                rounds.append(_seconds(parts))
    return seconds


def _working(parts: Tensor, names: Sequence[str]) -> Iterator[str]:
    expected = None
    for name in names:
        try:
            with attention_backend(name, parts.device, alone=True):
                found = _gradients(parts)
        except torch.OutOfMemoryError:
            raise  # it says nothing about the kernel
        except (RuntimeError, ReeltrainError) as error:
            logger.debug("The %s attention kernel does not run here: %s", name, first_line(error))
            continue
        expected = found if expected is None else expected
        if (found - expected).norm() <= _MOST_DISAGREEMENT * expected.norm():
            yield name
        else:
            logger.warning("The %s attention kernel gives wrong gradients here, and is not used.", name)


def fastest(seconds: Mapping[str, Sequence[float]], usual: str, *, is_in_use: bool = False) -> str:
    """Returns the `usual` kernel, unless most rounds of another clearly beat its best round.

    Other programs only ever add time, so the usual kernel loses only if none of its rounds was quiet. One that a run
    has used must lose by more, since a change alters the rounding.
    """
    usual = usual if usual in seconds else next(iter(seconds), "auto")
    gain = _GAIN_FOR_A_CHANGE if is_in_use else _CLEAR_GAIN
    times = {name: gain * min(each) if name == usual else statistics.median(each) for name, each in seconds.items()}
    return min(times, key=times.__getitem__, default=usual)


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
