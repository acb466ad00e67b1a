"""The transformer's weights before any training: stored ones, fresh ones, or a mix."""

import logging
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core import rng
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.family import Family
from reeltrain.model.names import is_adapter, named_state, plain_name
from reeltrain.model.weights.reading import Weights

logger = logging.getLogger(__name__)


def base_weights(family: Family, network: nn.Module, seed: int) -> Weights:
    """Returns the whole state of `network` except its adapters. The network must not be quantised yet."""
    state = {name: tensor for name, tensor in named_state(network).items() if not is_adapter(name)}
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    buffers = {plain_name(name) for name, _ in network.named_buffers()}
    stored = family.pretrained_weights() if family.has_weights else Weights({}, {})

    def fresh(name: str) -> Tensor:
        if name in buffers:
            return state[name]
        return family.initial_weight(name, shapes[name], rng.generator(seed, "initial weight", name))

    def reshaped(name: str) -> Tensor:
        return stored[name].reshape(shapes[name])  # GGUF tools drop axes of size 1

    def widened(name: str) -> Tensor:
        # New input channels start at zero, so that the layer begins as it was.
        extra = shapes[name][1] - stored.shapes[name][1]
        return functional.pad(stored[name].float(), (0, 0) * (len(shapes[name]) - 2) + (0, extra))

    readers: dict[str, Callable[[], Tensor]] = {}
    misfits: dict[str, list[str]] = {"missing": [], "of another shape": [], "widened with zeros": []}
    for name, shape in shapes.items():
        found = stored.shapes.get(name)
        if found == shape:
            readers[name] = partial(stored.__getitem__, name)
        elif found is not None and [n for n in found if n > 1] == [n for n in shape if n > 1]:
            readers[name] = partial(reshaped, name)
        elif found and len(found) > 1 and (found[0], found[2:]) == (shape[0], shape[2:]) and found[1] < shape[1]:
            readers[name] = partial(widened, name)
            misfits["widened with zeros"].append(name)
        else:
            readers[name] = partial(fresh, name)
            misfits["missing" if found is None else "of another shape"].append(name)
    if family.has_weights:
        loaded = len(shapes) - sum(map(len, misfits.values()))
        _report(family, loaded, misfits | {"unused": [name for name in stored if name not in shapes]})
    return Weights(readers, shapes)


def _report(family: Family, loaded: int, misfits: dict[str, list[str]]) -> None:
    partial_allowed = family.source.config.partial
    shown = None if partial_allowed else 2
    lines = [f"{len(names)} {kind} ({', '.join(names[:shown])})" for kind, names in misfits.items() if names]
    if not lines:
        return
    if not partial_allowed or not loaded:
        remedy = ", or set model.partial=true to start the rest fresh" if loaded else ""
        raise ReeltrainError(
            f"The weights in {family.location} do not fit the architecture: {loaded} fit, {'; '.join(lines)}. "
            f"Name matching weights{remedy}."
        )
    logger.warning("Warm start from %s: %d weights loaded.\n  %s", family.location, loaded, "\n  ".join(lines))
