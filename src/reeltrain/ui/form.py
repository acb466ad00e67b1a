"""A recipe as a form: a field for each key of the schema, with the file's value and any error."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.mistakes import fields_of, section_in
from reeltrain.methods.config import METHOD_CONFIGS
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree
from reeltrain.results.report.markup import Markup, tag
from reeltrain.ui import widgets as w
from reeltrain.ui.splicing import REMOVE, one_line

_PROMPTS = "validation.prompts"
_YAML = re.compile(r"""null|\[.*\]|\{.*\}|'.*'|".*\"""", re.DOTALL)
_MAIN_KEYS = {
    "model.name": "Model",
    "data.path": "Dataset",
    "out": "Run folder",
    "data.trigger": "Trigger word",
    "train.steps": "Steps",
    "optimizer.lr": "Learning rate",
    "lora.rank": "LoRA rank",
    "train.batch_size": "Batch size",
    "data.resolution": "Resolution",
    "data.frames": "Frames",
    _PROMPTS: "Sample prompts",
}
_SHORT_HINTS = {
    "model.name": "A hub id, a folder or a file.",
    "data.path": "A folder, a manifest or prompts.",
    "out": "Where its results go.",
    "data.trigger": "Starts each caption that lacks it.",
    "train.steps": "You can train longer afterwards.",
    "optimizer.lr": "Its peak, after the warm-up.",
    "lora.rank": "0 trains the whole model.",
    "train.batch_size": "Clips in each step.",
    "data.resolution": "`480` for the area of 480 x 480, or `[height, width]`.",
    "data.frames": "The length of the longest clip.",
    _PROMPTS: "One on each line, sampled as the run goes on. The default is the first caption, and `[]` is none.",
}
"""In place of the reference's full descriptions."""
_CONTROL = {"data.control_folder": "Control videos"}


_METHOD_FIELDS = {kind: dict(fields_of(config, "method.")) for kind, config in METHOD_CONFIGS.items()}
_OF_ANY_METHOD = {key: field for fields in _METHOD_FIELDS.values() for key, field in fields.items()}


@cache
def keys() -> dict[str, FieldInfo]:
    """Returns every field by key. A list of sections, or an optional section's switch, is one field."""
    found: dict[str, FieldInfo] = {}
    lists: tuple[str, ...] = ()
    for key, field in fields_of(Recipe):
        if key.startswith(lists) or key == "version":
            continue
        kinds = (field.annotation, *get_args(field.annotation))
        if any(list in (get_origin(kind), *map(get_origin, get_args(kind))) for kind in kinds):
            lists += (f"{key}.",)
        if field.annotation is not section_in(field.annotation):
            found[key] = field
    return found | _OF_ANY_METHOD


def value_at(values: Tree, key: str) -> Any:
    found: Any = values
    for part in key.split("."):
        if not isinstance(found, dict) or part not in found:
            return REMOVE
        found = found[part]
    return found


def _is_lines(key: str, value: Any) -> bool:
    listed = [value] if isinstance(value, str) else [] if value is REMOVE else value
    is_plain = isinstance(listed, list) and all(isinstance(each, str) and each and "\n" not in each for each in listed)
    return (
        key == _PROMPTS
        and is_plain
        and value != []
        and not (listed and listed[0].startswith("[") and listed[-1].endswith("]"))
    )


def text_of(key: str, value: Any) -> str:
    """Returns a field's text: a plain string as it is, and any other value as one line of YAML."""
    if value is REMOVE:
        return ""
    if _is_lines(key, value):
        return value if isinstance(value, str) else "\n".join(value)
    is_plain = isinstance(value, str) and value and value == value.strip() and value.isprintable()
    if is_plain and not _YAML.fullmatch(value):
        return value
    return "'{}'".format(value.replace("'", "''")) if is_plain else one_line(value)


def value_of(key: str, text: str) -> Any:
    """Inverts `text_of`. An empty field gives `REMOVE`."""
    if key not in keys():
        raise ReeltrainError(f"{key:.80} is not a recipe key.")
    if not (text := text.strip()):
        return REMOVE
    if key == _PROMPTS and text != "null" and not (text.startswith("[") and text.endswith("]")):
        return [line.strip() for line in text.splitlines() if line.strip()]
    return parse_yaml(text, key) if _YAML.fullmatch(text) else text


def errors_by_key(message: str) -> dict[str, str]:
    """Groups an error's lines by the key that each starts with, or under "" if the form has no such field."""
    found = defaultdict(list)
    for line in message.splitlines():
        named = re.match(r"[\w.]*", line)
        key = named[0].rstrip(".") if named else ""
        while key and key not in keys():
            key = key.rpartition(".")[0]
        found[key].append(line)
    return {key: "\n".join(lines) for key, lines in found.items()}


def _choices(annotation: Any) -> tuple[list[str], bool]:
    """Returns the values that a type lists, and whether it allows no others."""
    if annotation is bool or section_in(annotation) is annotation:
        return ["true", "false"], True
    if annotation is type(None):
        return ["null"], True
    if get_origin(annotation) is Literal:
        return [str(each) for each in get_args(annotation)], True
    if get_origin(annotation) in (list, dict, tuple) or not get_args(annotation):
        return [], False
    inner = [_choices(each) for each in get_args(annotation)]
    return [name for names, _ in inner for name in names], all(is_closed for _, is_closed in inner)


def _method_fields(values: Tree) -> dict[str, FieldInfo]:
    """Returns the fields of the chosen method, and another's that are still set, so that they can be emptied."""
    left = {key: field for key, field in _OF_ANY_METHOD.items() if value_at(values, key) is not REMOVE}
    own = _METHOD_FIELDS.get(str(value_at(values, "method.kind")), {})
    return own | {key: field for key, field in left.items() if key not in own}


def _field(action: str, key: str, values: Tree, planned: Tree, error: str, title: str | None = None) -> Markup:
    field, value = _method_fields(values).get(key) or keys()[key], value_at(values, key)
    section, (choices, is_closed) = section_in(field.annotation), _choices(field.annotation)
    hint = _SHORT_HINTS.get(key) or field.description or (section and inspect.getdoc(section)) or ""
    text = "true" if section and is_closed and isinstance(value, dict) else text_of(key, value)
    default = "Default"
    if (chosen := value_at(planned, key)) not in (REMOVE, None, "", []) and not isinstance(chosen, dict):
        default += f": {one_line(chosen)[:40]}"
    aria: dict[str, object] = {"aria_label": key, "aria_invalid": "true" if error else None}
    if key == _PROMPTS:
        control = w.text_area("value", text, rows=3, **aria)
    elif is_closed:
        listed = {"": default} | {name: name for name in (*choices, text) if name}
        control = w.select("value", listed, text, **aria)
    else:
        listed_as = f"for-{key}" if key in ("model.name", "data.path") else None
        control = tag("input", name="value", value=text, placeholder=default, list=listed_as, **aria)
        hint += (
            f" Such as {', '.join(f'`{name}`' for name in named)}."
            if key not in _SHORT_HINTS and (named := [n for n in choices if n != "null"])
            else ""
        )
    label = [title, " ", tag("code", key)] if title else tag("code", key)
    return w.form(
        action,
        w.hidden(key=key),
        w.labelled(label, control, None if hint in error else w.with_code(hint)),
        w.problem(error),
        class_="setting" + " set" * (value is not REMOVE) + " long" * (key == _PROMPTS),
        id=f"key-{key}",
        data_auto=True,
    )


def settings(action: str, values: Tree, planned: Tree, errors: dict[str, str]) -> tuple[Markup, Markup]:
    """Returns the main fields, and the others.

    `planned` has the defaults, which depend on the model and so come from a plan.
    """
    has_control = value_at(values, "conditioning.control_video") is not REMOVE
    method = {"method.kind": "Method"} | dict.fromkeys(_method_fields(values), "")
    front = _MAIN_KEYS | (_CONTROL if has_control else {})
    titles = front | method
    sections: dict[str, list[str]] = defaultdict(list)
    for key in (key for key in keys() if key not in titles and key not in _OF_ANY_METHOD):
        sections[key.partition(".")[0]].append(key)

    def fields(members: Iterable[str]) -> Markup:
        return w.fields(_field(action, key, values, planned, errors.get(key, ""), titles.get(key)) for key in members)

    def folded(name: str, members: list[str]) -> Markup:
        count, faulty = (
            sum(value_at(values, key) is not REMOVE for key in members),
            any(key in errors for key in members),
        )
        title = [name, tag("small", f" {count} set") if count else None]
        return w.details(title, fields(members), id=f"section-{name}", open=faulty)

    return (
        w.card(None, fields(front), fields(method), id="front"),
        w.card("All other settings", (folded(name, members) for name, members in sections.items()), id="others"),
    )
