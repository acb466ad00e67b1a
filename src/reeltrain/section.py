"""The base of every section of a recipe."""

import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _refuse_blank(value: Any) -> Any:
    if value == "":
        raise ValueError("the path is empty")
    return value


def _as_number(value: Any) -> Any:
    """Takes 1e3 for a count, and 30000/1001 for a rate."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\d|\d{1,9}/[1-9]\d{0,8}", value):
        return float(Fraction(value))
    return value


Count = Annotated[int, Field(ge=1), BeforeValidator(_as_number)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_as_number)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Switch = Literal["auto"] | bool
Texts = Annotated[list[str], BeforeValidator(as_list)]
UserPath = Annotated[Path, BeforeValidator(_refuse_blank), AfterValidator(Path.expanduser)]


class Section(BaseModel):
    """Strict settings. A field's docstring is its entry in the recipe reference."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    only_with: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {}
    """Keys that take effect only while another key of the section has one of certain values."""

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("true and false are not accepted here")
        return value

    def given(self) -> dict[str, Any]:
        """The keys that were set explicitly, nested, as JSON values."""
        values = self.model_dump(mode="json")
        given = {}
        for name, value in self:
            if isinstance(value, Section):
                if (nested := value.given()) or name in self.model_fields_set:
                    given[name] = nested
            elif name in self.model_fields_set:
                given[name] = values[name]
        return given
