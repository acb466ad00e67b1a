"""Optimizers that a trainer takes by name, with keyword arguments, from any library."""

import re
from collections.abc import Mapping
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft
from reeltrain.migrate.settings import TRUTHS, number

_NAMES = {
    r"adamw?(_optimi)?|offload": "adamw",
    r"(paged)?adamw?8(bit)?(kahan)?": "adamw_8bit",
    r"prodigy(8bit)?": "prodigy",
    r"came": "came",
}
_AT_ADAMS_RATE = re.compile(r"(stable|paged)?(adam|ademamix)w?(\d+bit)?|adafactor")
_PRODIGY_SWITCHES = {
    "decouple": "decouple",
    "weight_decouple": "decouple",
    "use_bias_correction": "bias_correction",
    "bias_correction": "bias_correction",
    "safeguard_warmup": "safeguard_warmup",
}
KINDS = "Adam, AdamW, their 8-bit forms, Prodigy or CAME. Any other becomes AdamW, with a note."
KEYS = "optimizer.betas optimizer.weight_decay optimizer.eps"


def put_optimizer(draft: Draft, named: str, rate: float | None, arguments: Mapping[str, Any]) -> None:
    """What `arguments` leave out has the default of the optimizer's own library."""
    kind = named.rpartition(".")[2].lower()
    name = next((name for pattern, name in _NAMES.items() if re.fullmatch(pattern, kind)), None)
    if name is None:
        _put_stand_in(draft, named, rate, arguments)
        return
    keys: dict[str, Any] = {
        "name": name,
        "lr": rate,
        "weight_decay": 0.01 if "adamw" in kind or kind == "offload" else 0.0,
    }
    keys |= {"betas": [0.9, 0.99], "eps": 1e-6} if kind == "adamw_optimi" else {}
    keys |= {"bias_correction": False, "safeguard_warmup": False} if name == "prodigy" else {}
    for word, value in arguments.items():
        if word == "betas":
            betas = _numbers(word, value, 3 if name == "came" else 2)
            keys |= {"betas": betas[:2], "beta3": betas[2] if betas[2:] else None}
        elif word == "weight_decay" or (word == "eps" and name != "came") or (word, name) == ("beta3", "prodigy"):
            [keys[word]] = _numbers(word, value, 1)
        elif word in _PRODIGY_SWITCHES and name == "prodigy" and str(value).lower() in TRUTHS:
            keys[_PRODIGY_SWITCHES[word]] = TRUTHS[str(value).lower()]
        else:
            draft.note(f"The optimizer's {word} has no counterpart, and is left out.")
    for key, value in keys.items():
        draft.put(f"optimizer.{key}", value)
    if name.startswith("adamw") and "adamw" not in kind and kind != "offload" and keys["weight_decay"]:
        draft.note(f"{named} becomes {name}, whose weight decay is decoupled from the gradient.")


def _put_stand_in(draft: Draft, named: str, rate: float | None, arguments: Mapping[str, Any]) -> None:
    """The rate of an optimizer that works in another way would be far off for AdamW."""
    name = "adamw_8bit" if "8bit" in named.lower() else "adamw"
    keeps_rate = _AT_ADAMS_RATE.fullmatch(named.rpartition(".")[2].lower()) and rate and rate <= 1e-3
    draft.put("optimizer.name", name)
    draft.put("optimizer.lr", rate if keeps_rate else None)
    draft.note(
        f"The optimizer {named} has no counterpart, and becomes {name} at "
        + ("the same learning rate." if keeps_rate else "reeltrain's default learning rate.")
        + f" Left out with it: {', '.join(arguments)}." * bool(arguments)
    )


def _numbers(word: str, value: Any, count: int) -> list[float]:
    texts = value if isinstance(value, list) else str(value).strip("()[] ").split(",")
    found = [number(str(text), whole=False) for text in texts]
    if len(found) != count or None in found:
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise ReeltrainError(f"the optimizer's {word} cannot be {value!s:.60}. Give {wanted}.")
    return [entry or 0.0 for entry in found]
