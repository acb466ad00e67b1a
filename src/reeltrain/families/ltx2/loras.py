"""What LTX-2's LoRAs hold besides the transformer's layers: text connectors' layers, and a control video's scale."""

import re
from collections.abc import Iterable

from reeltrain.conditioning.config import ControlVideoConfig
from reeltrain.core.errors import ReeltrainError
from reeltrain.model.adapters.reading import LoraFile

_CONNECTORS = re.compile(r"text_embedding_projection|embeddings_connector|^connectors\.")
_HEADER_KEYS = {
    "downscale": ("reference_downscale_factor", "reference_spatial_scale_factor"),
    "frame_step": ("reference_temporal_scale_factor",),
}
"""Lightricks' names for the keys of `conditioning.control_video`."""


def connector_layers(lora: LoraFile) -> list[str]:
    return [stem for stem in lora.stems_for(None) if _CONNECTORS.search(stem)]


def control_scale(config: ControlVideoConfig, loras: Iterable[LoraFile]) -> dict[str, int]:
    """Returns `downscale` and `frame_step`: the recipe's, else what the LoRAs' headers say, else 1."""
    scale, loras = {}, list(loras)
    for key, names in _HEADER_KEYS.items():
        stated = {_factor(lora, name): lora.path for lora in loras for name in names if name in lora.header}
        if len(stated) > 1 and not getattr(config, key):
            found = " and ".join(f"{factor} in {path}" for factor, path in stated.items())
            raise ReeltrainError(f"{names[0]} is {found}. Choose one with conditioning.control_video.{key}.")
        scale[key] = getattr(config, key) or next(iter(stated), 1)
    return scale


def control_header(scale: dict[str, int]) -> dict[str, str]:
    return {name: str(scale[key]) for key, names in _HEADER_KEYS.items() for name in names if scale[key] > 1}


def _factor(lora: LoraFile, name: str) -> int:
    if not (match := re.fullmatch(r"([1-9]\d{0,2})(\.0*)?", lora.header[name].strip())):
        raise ReeltrainError(
            f"The header of {lora.path} has {name}={lora.header[name]!r:.40}, which is no whole number from 1 to 999. "
            "Correct it."
        )
    return int(match[1])
