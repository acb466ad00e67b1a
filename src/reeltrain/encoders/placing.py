"""Running an encoder whose weights may not fit in VRAM."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from reeltrain.core.encoder import Encoder
from reeltrain.core.progress import size_text
from reeltrain.encoders.text import PretrainedText
from reeltrain.model.quantised import QuantisedLinear
from reeltrain.parallel.devices import free_memory

logger = logging.getLogger(__name__)

_Encoder = TypeVar("_Encoder", bound=Encoder)
_CPU = torch.device("cpu")
_WHOLE_SHARE = 0.8  # the rest is for activations
_RESIDENT_SHARE = 0.5


def bytes_on_device(encoder: Encoder, size: float, room: float) -> float:
    """Returns how many of the encoder's `size` bytes of weights stay on a device with `room` bytes free."""
    if size <= _WHOLE_SHARE * room:
        return size
    return _RESIDENT_SHARE * room if isinstance(encoder, PretrainedText) else 0


@contextmanager
def on_device(
    encoder: _Encoder,
    device: torch.device,
    limit: float | None = math.inf,
    *,
    then: Literal["unload", "host", "stay"] = "unload",
) -> Iterator[_Encoder]:
    """Lend a loaded encoder, and `then` free its weights, move them to RAM or leave them on the device.

    It runs whole if it fits within `limit` and the free VRAM, and otherwise a layer at a time or on the CPU.
    A `limit` of None skips that check.
    """
    size = 0 if device == _CPU or limit is None else encoder.weight_bytes()
    resident = size and bytes_on_device(encoder, size, min(free_memory(device), limit or math.inf))
    with encoder.in_use, ExitStack() as stack:
        if then != "stay":
            stack.callback(
                lambda: encoder.load(_CPU) if then == "host" and encoder.module is not None else encoder.unload()
            )
        if then == "host" and device != _CPU and resident == size:
            stack.enter_context(_kept_on_host(encoder.load(_CPU)))
        encoder.load(device if resident == size else _CPU)
        if resident < size:
            how = "a layer at a time" if resident else "on the CPU"
            logger.info(
                "The %s encoder (%s) does not fit the device, so it runs %s.", encoder.role, size_text(size), how
            )
        if 0 < resident < size:
            stack.enter_context(layer_by_layer(encoder.load(_CPU), device, resident))
            encoder.device = device
        yield encoder


@contextmanager
def _kept_on_host(module: nn.Module) -> Iterator[None]:
    """Gives a frozen module its tensors in host memory back, so that leaving the device copies nothing."""
    weights = [(weight, weight.data) for weight in module.parameters()]
    try:
        yield
    finally:
        for weight, on_host in weights:
            weight.data = on_host


@contextmanager
def layer_by_layer(module: nn.Module, device: torch.device, resident: float) -> Iterator[None]:
    """Runs a module from host memory: linear layers past the first `resident` bytes move to the device only to run.

    All arithmetic is on the device, so the result equals that of the whole module there, bit for bit.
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
    """Puts a layer's tensors on `device`. The host's copies are kept, so moving back copies nothing."""
    for name, tensor in on_host.items():
        moved = tensor.to(device)
        setattr(layer, name, nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved)
