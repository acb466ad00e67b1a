from typing import Annotated

from pydantic import Field

from reeltrain.core.section import MayChange, NamedParts, Positive, Section


class PreservationConfig(Section):
    """Prior preservation: the LoRA is held to the base model's predictions wherever the trigger word is absent."""

    class_word: str | None = None
    """Such as `a man`. Each sample is run once more with it in place of `data.trigger`, and held to the base model."""
    weight: MayChange[Positive] = 1.0
    """Multiplies the term."""


class GuidanceConfig(Section):
    """For a guidance-distilled model: the diffusion loss scores its output with the guidance taken out again."""

    scale: Annotated[float, Field(gt=1, le=100)] = 3.5
    """The guidance that the model is to keep. It costs one more forward pass, with an empty caption."""


class LossesConfig(NamedParts):
    """Terms beside the diffusion loss. `true` turns one on with its defaults. Plug-ins add others."""

    group = "losses"

    preservation: PreservationConfig | None = None
    """On by default where a dataset is marked `prior`."""
    guidance: GuidanceConfig | None = None
    """On by default for MiniMax-H3."""
