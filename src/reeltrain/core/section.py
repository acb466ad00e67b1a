"""The base of every section of a recipe."""

import re
from collections.abc import Mapping
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from reeltrain.core.errors import URL_REMEDY, is_url
from reeltrain.core.plugins import Group, plugin_names
from reeltrain.core.storage import public

MOST = 10**15
"""The largest count. Beyond it, arithmetic in floats is no longer exact."""
_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "hf", "http", "https")


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _require_local(value: Any) -> Any:
    if value == "":
        raise ValueError("the path is empty")
    if isinstance(value, str) and is_url(value):
        raise ValueError(URL_REMEDY)
    return value


def _path_or_url(value: Path | str) -> Path | str:
    if isinstance(value, Path) or not is_url(value):
        return Path(_require_local(value)).expanduser()
    if value.partition("://")[0].lower() not in _STORES or "::" in value.partition("://")[2].partition("/")[2]:
        raise ValueError("use a local path, or a URL that starts with s3://, gs://, az://, hf://datasets/ or https://")
    return public(value).rstrip("/")


def _as_number(value: Any) -> Any:
    """Takes 1e3 for a count, and 30000/1001 for a rate."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\d|\d{1,9}/[1-9]\d{0,8}", value):
        return float(Fraction(value))
    return value


class OnResume(Enum):
    """Whether a key may change when a run is resumed. An unmarked key is fixed."""

    FIXED = "no"
    FREE = "yes"
    WHILE_ON = "not to or from 0"
    ALTERS_DATA = "with `data.allow_changes`"


_T = TypeVar("_T")
MayChange = Annotated[_T, OnResume.FREE]
AltersData = Annotated[_T, OnResume.ALTERS_DATA]

Count = Annotated[int, Field(ge=1, le=MOST), BeforeValidator(_as_number)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_as_number)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Switch = Literal["auto"] | bool
Texts = Annotated[list[str], BeforeValidator(as_list)]
UserPath = Annotated[Path, BeforeValidator(_require_local), AfterValidator(Path.expanduser)]
DataPath = Annotated[Path | str, AfterValidator(_path_or_url)]
"""A local `Path`, or a URL as a `str`, without its credentials."""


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

    @classmethod
    def on_resume(cls, key: str) -> OnResume:
        marks = cls.model_fields[key].metadata if key in cls.model_fields else []
        return next((mark for mark in marks if isinstance(mark, OnResume)), OnResume.FIXED)

    def is_changed(self, *keys: str) -> bool:
        """Whether any of these keys differs from its default. A key may be dotted."""
        for key, _, rest in (key.partition(".") for key in keys):
            value = getattr(self, key)
            if (value and value.is_changed(rest)) if rest else value != type(self).model_fields[key].default:
                return True
        return False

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


if TYPE_CHECKING:

    class Pluggable(Section): ...

else:  # a class body cannot declare a field that is called `class`
    _ABOUT_CLASS = "A [plug-in](plug-ins.md) that is in no package, as `module:Class`."
    Pluggable = create_model(
        "Pluggable", __base__=Section, **{"class": (str | None, Field(None, description=_ABOUT_CLASS))}
    )


def class_name(section: Section) -> str | None:
    return getattr(section, "class")


class NamedParts(Section):
    """A section with a subsection for each part that is on: built-in ones as fields, and plug-ins by their names.

    A plug-in's keys stay a plain mapping here, and are checked against its own `Config` when the recipe is resolved.
    """

    model_config = ConfigDict(extra="allow")
    group: ClassVar[Group]

    @model_validator(mode="before")
    @classmethod
    def _switches(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        meanings: dict[str, Any] = {"true": {}, "false": None}
        values = {name: meanings.get(str(value).lower(), value) for name, value in values.items()}
        for name, value in values.items():
            if name not in cls.model_fields and not isinstance(value, dict | None) and name in plugin_names(cls.group):
                raise ValueError(f"{name} takes true, false or its own keys")
            is_known = name in cls.model_fields or (isinstance(value, dict) and value.get("class"))
            if not is_known and value is not None and name not in plugin_names(cls.group):
                raise ValidationError.from_exception_data(
                    cls.__name__, [{"type": "extra_forbidden", "loc": (name,), "input": value}]
                )
        return values

    @property
    def active(self) -> list[str]:
        return [name for name, value in self if value is not None]

    @property
    def plugins(self) -> dict[str, Any]:
        return {name: keys for name, keys in (self.model_extra or {}).items() if keys is not None}
