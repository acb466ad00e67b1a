"""Turns pydantic's validation errors into messages that name the key and the remedy."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.nearest import did_you_mean, meant_keys
from reeltrain.core.section import Section

_MOST_SHOWN = 10
_Section = TypeVar("_Section", bound=Section)


def fields_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if nested := section_in(field.annotation):
            yield from fields_of(nested, f"{prefix}{name}.")


def section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next((found for argument in get_args(annotation) if (found := section_in(argument))), None)


def validated(section: type[_Section], values: Any, prefix: str = "") -> _Section:
    """Validates `values`. `prefix` is the section's dotted path in a recipe, such as "data."."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise ReeltrainError(explain(error, section, prefix)) from None


def explain(error: ValidationError, root: type[Section], prefix: str) -> str:
    fields = dict(fields_of(root, prefix))
    lines: list[str] = []
    wrong_values: dict[str, list[ErrorDetails]] = defaultdict(list)
    for detail in error.errors(include_url=False)[:_MOST_SHOWN]:
        parts = [*prefix.split(".")[:-1], *(part for part in detail["loc"] if isinstance(part, str))]
        if detail["type"] == "extra_forbidden":
            value = detail["input"]
            parts += [next(iter(value))] if isinstance(value, dict) and value else []
            remedy = _instead_of(parts, fields)
            if " takes: " in remedy and any(remedy in line for line in lines):
                remedy = ""  # a section's keys are listed once
            if not prefix and parts[0] in ("losses", "conditioning") and ".".join(parts[:2]) not in fields:
                remedy += f" If a plug-in adds it, install that, or give {parts[0]}.{parts[1]}.class=module:Class."
            if parts[:2] == ["validation", "prompts"]:
                remedy += " Put a prompt that holds a colon in quotes."
            lines.append(f"{'.'.join(parts):.200} is not a recipe key. {remedy.strip()}".rstrip())
            continue
        if detail["type"] == "missing" and ".".join(parts) in fields and isinstance(detail["input"], dict):
            lines.append(f"{'.'.join(parts)} is not set, and has no default. Set it.")
            continue
        # The rest of a location names the branch of a union that was tried.
        while parts and ".".join(parts) not in fields:
            parts.pop()
        wrong_values[".".join(parts) or prefix[:-1]].append(detail)
    lines += [_wrong_value(key, details, fields.get(key)) for key, details in wrong_values.items()]
    return "\n".join(lines + ["There are more mistakes."] * (error.error_count() > _MOST_SHOWN))


def _instead_of(parts: list[str], keys: Collection[str]) -> str:
    """Names the key that was meant, or else those of the nearest section that exists."""
    if meant := meant_keys(".".join(parts)[-80:], keys):
        return did_you_mean(meant).strip()
    for depth in reversed(range(len(parts))):
        section = ".".join(parts[:depth])
        if names := [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == section]:
            return f"{section or 'A recipe'} takes: {', '.join(names)}."
    return "Remove it."


def _wrong_value(key: str, details: list[ErrorDetails], field: FieldInfo | None) -> str:
    value = details[0]["input"]
    if details[0]["type"] == "model_type" and field and (section := section_in(field.annotation)):
        example = min(section.model_fields, key=lambda name: name == "class")
        return f"{key} is a section, not a value. Set one of its keys, such as {key}.{example}."
    if isinstance(value, list | dict) and all(detail["type"] == "string_type" for detail in details):
        typed = yaml.safe_dump(value, default_flow_style=True, width=1000).strip().replace(": null", "")[:80]
        return (
            f"{key} takes text, and brackets made {typed} a {'list' if isinstance(value, list) else 'mapping'}. Put it "
            f"in quotes: '{typed}' in a recipe, or \"{key}='{typed}'\" on the command line."
        )
    demands = dict.fromkeys(
        detail["msg"].removeprefix("Value error, ").replace("Input should", "it should").split(", unable to")[0]
        for detail in details
    )
    meaning = f" ({field.description})" if field and field.description else ""
    return f"{key} cannot be {value!r:.80}: {', or '.join(demands)}.{meaning}"


def config_of(plugin: Any, keys: Mapping[str, Any], section: str) -> Any:
    return validated(plugin.Config, {key: value for key, value in keys.items() if key != "class"}, f"{section}.")
