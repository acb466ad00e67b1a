"""Reading recipes. Every scalar stays text until the schema converts it, so `no` and `007` can be prompts."""

import re
from pathlib import Path
from typing import Any

import yaml

from reeltrain.errors import ReeltrainError
from reeltrain.recipe.trees import Tree, merge, nest
from reeltrain.textfile import read_text

_NULLS = ("", "~", "null", "Null", "NULL")
# Text that is pasted from a web page has no-break spaces, which YAML does not take for indentation or after a key.
_PASTED_SPACES = re.compile(r"^[ \xa0-]*([\w.]+:[ \xa0]*)?", re.MULTILINE)
_MAX_BYTES = 4 << 20
_MAX_DEPTH = 16
_MAX_VALUES = 200_000


def read_yaml(file: Path) -> Tree:
    if not file.is_file():
        raise ReeltrainError(f"The recipe {file} is not a file. Give a YAML file, or --model, --data and --out.")
    if file.stat().st_size > _MAX_BYTES:
        raise ReeltrainError(f"{file} is over {_MAX_BYTES >> 20} MiB, too large for a recipe. Give data with --data.")
    values = parse_yaml(_PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), read_text(file)), str(file))
    if not isinstance(values, dict | None):
        raise ReeltrainError(f"{file} is not a recipe: it should hold sections such as `model:` and `data:`.")
    # A section whose keys are all commented out is empty, not null.
    return {key: value for key, value in (values or {}).items() if value is not None}


def parse_override(argument: str) -> Tree:
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise ReeltrainError(f"Cannot use {argument!r}. Write a setting as key=value, such as train.steps=2000.")
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        return nest({key: parse_yaml(text, key)})
    return nest({key: None if text in _NULLS[1:] else text})


def parse_yaml(text: str, where: str) -> Any:
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
        return None if node is None else _Converter(where).convert(node, 0)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark else ""
        raise ReeltrainError(
            f"{where}{line} is not valid YAML: {error.problem}. Indent with spaces, and put text that holds "
            "a colon or a backslash in single quotes."
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ReeltrainError(f"{where} is not valid YAML ({type(error).__name__}). Save it as plain text.") from None


class _Converter:
    def __init__(self, where: str) -> None:
        self._where = where
        self._values = 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise self._refusal(
                node, f"is nested over {_MAX_DEPTH} deep or holds over {_MAX_VALUES:,} values. Simplify it"
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(child, depth + 1) for child in node.value]
        inherited, own = [], {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(key, "has a key that is not a word. Put text that starts with { or [ in quotes")
            if key.value in own:
                raise self._refusal(key, f"sets {key.value} a second time. Keep one of the two")
            converted = self.convert(value, depth + 1)
            if key.value == "<<" and isinstance(converted, dict):
                inherited.append(converted)
            else:
                own[key.value] = converted
        return merge(*inherited, nest(own))

    def _refusal(self, node: yaml.Node, problem: str) -> ReeltrainError:
        return ReeltrainError(f"{self._where}, line {node.start_mark.line + 1}, {problem}.")
