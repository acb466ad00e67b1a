"""The recipe's `method` and `losses` sections."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from reeltrain.core.section import MayChange, NamedParts, NonNegative, Pluggable, Positive, Section


class MethodConfig(Pluggable):
    """What a step does. The keys of a plug-in's method stand beside `class`."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["diffusion"] = "diffusion"
    """`diffusion` adds noise to each clip, and scores the network's prediction by `objective` and `losses`."""


class DiffusionLossConfig(Section):
    """The objective's own loss."""

    weight: MayChange[NonNegative] = 1.0
    """Multiplies the term. At 0 only the other losses train. The held-out loss is never weighted."""


class PreservationConfig(Section):
    """Prior preservation: keeps the LoRA close to the base model's predictions wherever the trigger word is absent."""

    class_word: str | None = None
    """The class, such as `a man`. Each sample runs again with it in place of `data.trigger`, to match the base
    model."""
    weight: MayChange[Positive] = 1.0
    """Multiplies the term."""


class GuidanceConfig(Section):
    """Keeps a model's guidance distillation: the diffusion loss scores its output with the guidance taken out."""

    scale: Annotated[float, Field(gt=1, le=100)] = 3.5
    """The guidance scale for the model to keep. This loss costs one more forward pass, with an empty caption."""


class LossesConfig(NamedParts):
    """The terms of the loss. `true` turns one on with its defaults. Plug-ins add others."""

    group = "losses"

    diffusion: DiffusionLossConfig = Field(default_factory=DiffusionLossConfig)
    preservation: PreservationConfig | None = None
    """Prior preservation. On by default where a dataset is marked `prior`."""
    guidance: GuidanceConfig | None = None
    """Keeps a guidance distillation. On by default for MiniMax-H3."""
