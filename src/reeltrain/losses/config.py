from reeltrain.section import MayChange, NamedParts, Positive, Section


class PreservationConfig(Section):
    """Prior preservation: the LoRA is held to the base model's predictions wherever the trigger word is absent."""

    class_word: str | None = None
    """Such as `a man`. Each sample is run once more with it in place of `data.trigger`, and held to the base model."""
    weight: MayChange[Positive] = 1.0
    """Multiplies the term."""


class LossesConfig(NamedParts):
    """Terms beside the diffusion loss. `true` turns one on with its defaults. Plug-ins add others."""

    group = "losses"

    preservation: PreservationConfig | None = None
    """On by default where a dataset is marked `prior`."""
