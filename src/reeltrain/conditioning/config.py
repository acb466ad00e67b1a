from typing import Any

from pydantic import Field, model_validator

from reeltrain.section import Section, Share, Texts


class TextConfig(Section):
    """Captions."""

    dropout: Share = 0.1
    """How often a caption is replaced by the empty one, which is what guidance steers away from."""


class LabelConfig(Section):
    """Class labels."""

    dropout: Share = 0.1
    """How often the label is replaced by "no class"."""
    classes: Texts = Field(default=[])
    """The names, in the order of the model's label table. The default is the data's labels, sorted."""


class ConditioningConfig(Section):
    """What the model is told. `true` turns one on with its defaults, and `false` turns it off."""

    text: TextConfig | None = None
    """On by default where the model has a text encoder."""
    label: LabelConfig | None = None
    """On by default where the model has classes."""

    @model_validator(mode="before")
    @classmethod
    def _switches(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        meanings: dict[str, Any] = {"true": {}, "false": None}
        return {name: meanings.get(str(value).lower(), value) for name, value in values.items()}

    @property
    def active(self) -> list[str]:
        return [name for name, value in self if value is not None]
