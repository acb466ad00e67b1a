"""Names of weights: free of wrappers, and chosen by pattern."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn

from reeltrain.core.errors import ReeltrainError

TRANSFORMER, LOSSES, EXTRA = "transformer.", "losses.", "extra."
DEFAULT = "default"
"""The network that a run exports. The weights of a method's other networks start with `extra.NAME.`."""

_WRAPPER_PARTS = re.compile(r"^denoiser\.|\.(_block|base_layer)(?=\.|$)")
_ADAPTER_PART = re.compile(r"(\.(?:lora_[AB]|lora_magnitude_vector|lokr_w\w+))(?:\.(?!weight\b)(\w+))?(?=\.|$)")


def plain_name(name: str) -> str:
    """Returns the name without the parts that the method, checkpointing and adapters add. Stored names are plain."""
    adapter = found[2] if (found := _ADAPTER_PART.search(name)) else None
    prefix = "" if adapter in (None, DEFAULT) else f"{EXTRA}{adapter}."
    return prefix + _ADAPTER_PART.sub(r"\1", _WRAPPER_PARTS.sub("", name))


def network_of(name: str) -> str:
    return name.split(".")[1] if name.startswith(EXTRA) else DEFAULT


def default_name(name: str) -> str:
    """Returns the weight's name in the default network."""
    return name.split(".", 2)[2] if name.startswith(EXTRA) else name


def is_adapter(name: str) -> bool:
    return _ADAPTER_PART.search(name) is not None


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): weight for name, weight in model.named_parameters()}


def named_state(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}


def select(
    names: Iterable[str],
    patterns: Sequence[str],
    presets: Mapping[str, Sequence[str]],
    alias: Callable[[str], str],
    key: str,
) -> list[str]:
    """Returns the names that a pattern matches, directly or through their `alias`.

    A pattern is the name of a preset, or a run of whole dotted parts in which `*` stands for anything.
    """
    aliases = {name: alias(name) for name in names}
    chosen: set[str] = set()
    for pattern in patterns:
        options = "|".join(re.escape(part).replace(r"\*", ".*") for part in presets.get(pattern, [pattern]))
        matches = re.compile(rf"(^|\.)({options})($|\.)").search
        found = {name for name, other in aliases.items() if matches(name) or matches(other)}
        if not found:
            examples = ", ".join(list(aliases)[len(aliases) // 2 :][:3])
            raise ReeltrainError(
                f"{key}: {pattern!r} matches nothing in this model. Use a preset ({', '.join(presets)}) "
                f"or parts of names such as {examples}. Write several as a list: [to_q, to_k]."
            )
        chosen |= found
    return [name for name in aliases if name in chosen]
