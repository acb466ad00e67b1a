"""Running an encoder on a device that may be too small for its weights."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.encoder import Encoder
from reeltrain.core.progress import size_text
from reeltrain.encoders.text import PretrainedText
from reeltrain.model.quantised import QuantisedLinear
from reeltrain.parallel.devices import free_memory

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_WHOLE_SHARE = 0.8  # the rest is for its activations
_RESIDENT_SHARE = 0.5


def bytes_on_device(encoder: Encoder, size: float, room: float) -> float:
    """How much of its weights' `size` stays on a device that has this much room."""
    if size <= _WHOLE_SHARE * room:
        return size
    return _RESIDENT_SHARE * room if isinstance(encoder, PretrainedText) else 0


@contextmanager
def running_on(encoder: Encoder, device: torch.device, limit: float = math.inf) -> Iterator[None]:
    """Load it whole if it fits within `limit` and the free memory; else a layer at a time, or on the CPU.

    Afterwards the caller unloads it, or moves it to the host.
    """
    size = 0 if device == _CPU else encoder.weight_bytes()
    resident = size and bytes_on_device(encoder, size, min(free_memory(device), limit))
    with ExitStack() as stack:
        module = encoder.load(device if resident == size else _CPU)
        if resident < size:
            how = "a layer at a time" if resident else "on the CPU"
            logger.info(
                "The %s encoder (%s) does not fit the device, so it runs %s.", encoder.role, size_text(size), how
            )
        if 0 < resident < size:
            stack.enter_context(layer_by_layer(module, device, resident))
            encoder.device = device
        yield


@contextmanager
def layer_by_layer(module: nn.Module, device: torch.device, resident: float) -> Iterator[None]:
    """`module` is on the host. Linear layers past the first `resident` bytes visit the device only while they run.

    The arithmetic is that of the whole module on the device, so the result is the same bit for bit.
    """
    vocabulary = max((layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)), default=0)
    with ExitStack() as hooks:
        for layer in module.modules():
            own = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
            size = sum(tensor.nbytes for tensor in own.values())
            if isinstance(layer, nn.Embedding) and layer.num_embeddings == vocabulary:  # a caption needs few rows
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: inputs[0].cpu()))
                hooks.enter_context(layer.register_forward_hook(lambda _, inputs, rows: rows.to(device)))
            elif isinstance(layer, nn.Linear | QuantisedLinear) and size > resident:
                hooks.enter_context(layer.register_forward_pre_hook(partial(_place, own, device)))
                hooks.enter_context(layer.register_forward_hook(partial(_place, own, _CPU), always_call=True))
            else:
                _place(own, device, layer)
                resident -= size
        yield


def _place(on_host: Mapping[str, Tensor], device: torch.device, layer: nn.Module, *_: Any) -> None:
    """Going back to the host copies nothing."""
    for name, tensor in on_host.items():
        moved = tensor.to(device)
        setattr(layer, name, nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved)
