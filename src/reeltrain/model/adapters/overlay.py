"""LoRAs that act on a loaded network for a while, and leave its weights untouched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.model.adapters.kinds import adapter_layers
from reeltrain.model.adapters.updates import Change, Changes, LowRank, Update, changed
from reeltrain.model.names import plain_name
from reeltrain.model.precision import autocast
from reeltrain.model.quantised import QuantisedLinear

_Target = tuple[nn.Module, str, Sequence[Change]]


@contextmanager
def overlaid_loras(network: nn.Module, blocks: Sequence[nn.Module], changes: Changes) -> Iterator[None]:
    """Adds `changes` to the network's eager passes, for sampling.

    A quantised or adapted layer gets their product added to its output. Any other weight is replaced by a changed copy
    while its block runs, which is the only time that a swapped or sharded weight is whole. Updates are read as they are
    needed, so none stays in VRAM.
    """
    block_of = {module: block for block in blocks for module in block.modules()}
    adapted = set(adapter_layers(network))
    inner = {layer.base_layer: layer for layer in adapted}
    targets: dict[nn.Module, list[_Target]] = defaultdict(list)
    with ExitStack() as hooks:
        for path, _ in network.named_parameters():
            if not (parts := changes.get(plain_name(path))):
                continue
            owner, _, name = path.rpartition(".")
            layer = network.get_submodule(owner)
            if name == "weight" and (layer in inner or isinstance(layer, QuantisedLinear)):
                hook = partial(_add_products, layer, parts)
                hooks.enter_context(inner.get(layer, layer).register_forward_hook(hook))
            else:
                targets[block_of.get(layer, network)].append((layer, name, parts))
        for unit, own in targets.items():  # after the hooks that fetch a block, and before those that free it
            originals = hooks.enter_context(ExitStack())
            hooks.enter_context(unit.register_forward_pre_hook(partial(_replace_weights, own, originals)))
            restore = partial(_restore_weights, originals)
            hooks.enter_context(unit.register_forward_hook(restore, prepend=True, always_call=True))
        yield


def _replace_weights(targets: Sequence[_Target], originals: ExitStack, *_: Any) -> None:
    for layer, name, parts in targets:
        weight = getattr(layer, name)
        with autocast(weight.device, torch.float32):
            moved = [Change(partial(_on_device, read(), weight.device), strength) for read, strength in parts]
            value = changed(weight.detach, moved).to(weight.dtype)
        originals.callback(setattr, layer, name, weight)
        setattr(layer, name, nn.Parameter(value, requires_grad=False))


def _restore_weights(originals: ExitStack, *_: Any) -> None:
    originals.close()


def _add_products(base: Any, parts: Sequence[Change], _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    x = inputs[0].type_as(output)
    for read, strength in parts:
        update = _on_device(read(), x.device)
        if isinstance(update, LowRank):
            middle, last = functional.linear(x, update.down.flatten(1).type_as(x)), update.up
        else:
            with autocast(x.device, torch.float32):
                weight = base.dequantised(torch.float32) if isinstance(base, QuantisedLinear) else base.weight.float()
                middle, last = x, update.delta(weight)
        output = output + functional.linear(middle, (last * strength).type_as(x))
    return output


def _on_device(update: Any, device: torch.device) -> Update:
    values = {field.name: getattr(update, field.name) for field in fields(update)}
    moved: dict[str, Any] = {name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)}
    moved |= {name: _on_device(value, device) for name, value in values.items() if isinstance(value, Update)}
    return replace(update, **moved)
