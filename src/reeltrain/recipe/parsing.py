"""Reads recipes. Scalars stay text until the schema converts them, so `no` and `007` can be prompts."""

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.textfile import read_text
from reeltrain.recipe.trees import Tree, merge, nest

logger = logging.getLogger(__name__)

_NULLS = ("", "~", "null", "Null", "NULL")
# Text that is pasted from a web page has no-break spaces, which YAML does not take for indentation or after a key.
_PASTED_SPACES = re.compile(r"^[ \xa0-]*([\w.]+:[ \xa0]*)?", re.MULTILINE)
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 16
_MAX_VALUES = 50_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_QUOTED_BRACKETS = re.compile(r"""(['"])[\[{].*\1""", re.DOTALL)
_TOO_MUCH = f"is nested over {_MAX_DEPTH} deep or holds over {_MAX_VALUES:,} values. Simplify it"


def read_yaml(file: Path) -> Tree:
    if not file.is_file():
        raise ReeltrainError(f"The recipe {file} is not a file. Give a YAML file, or --model, --data and --out.")
    if file.stat().st_size > _MAX_BYTES:
        raise ReeltrainError(
            f"{file} is over {_MAX_BYTES >> 20} MiB, the most for a recipe. Give a list of clips as --data."
        )
    values = parse_yaml_file(file)
    if not isinstance(values, dict | None):
        raise ReeltrainError(f"{file} is not a recipe: it should hold sections such as `model:` and `data:`.")
    # A section whose keys are all commented out is empty, not null.
    return {key: value for key, value in (values or {}).items() if value is not None}


def parse_yaml_file(file: Path) -> Any:
    return parse_yaml(_PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), read_text(file)), str(file))


def parse_override(argument: str) -> Tree:
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise ReeltrainError(f"Cannot use {argument!r}. Write a setting as key=value, such as train.steps=2000.")
    if key.count(".") >= _MAX_DEPTH:
        raise ReeltrainError(f"{key:.80} is not a recipe key: it has over {_MAX_DEPTH} parts.")
    if (text.startswith(("[", "{")) and text.endswith(("]", "}"))) or _QUOTED_BRACKETS.fullmatch(text):
        return nest({key: parse_yaml(text, key)})
    return nest({key: None if text in _NULLS[1:] else text})


def parse_yaml(text: str, where: str) -> Any:
    try:
        _require_bounded(text, where)
        node = yaml.compose(text, Loader=_LOADER)
        return None if node is None else _Converter(where).convert(node, 0, where)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # the scanner looks ahead, and has a limit of its own
            raise ReeltrainError(f"{where} {_TOO_MUCH}.") from None
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark else ""
        raise ReeltrainError(
            f"{where}{line} is not valid YAML: {error.problem}. Indent with spaces, and put text that holds "
            "a colon or a backslash in single quotes."
        ) from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise ReeltrainError(f"{where} is not valid YAML ({type(error).__name__}). Save it as plain text.") from None


def _require_bounded(text: str, where: str) -> None:
    """Refuses deep or huge YAML before it is composed, which recurses."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=_LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH or count > _MAX_VALUES:
            raise ReeltrainError(f"{where} {_TOO_MUCH}.")


class _Converter:
    def __init__(self, where: str) -> None:
        self._where = where
        self._values = 0

    def convert(self, node: yaml.Node, depth: int, name: str) -> Any:
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise self._refusal(node, _TOO_MUCH)  # aliases can expand exponentially
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            if name.endswith("prompts"):
                self._warn_of_commas(node, name)
            return [self.convert(child, depth + 1, "") for child in node.value]
        inherited, own = [], {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(key, "has a key that is not a word. Put text that starts with { or [ in quotes")
            if key.value in own:
                raise self._refusal(key, f"sets {key.value} a second time. Keep one of the two")
            converted = self.convert(value, depth + 1 + key.value.count("."), key.value)
            if key.value == "<<" and isinstance(converted, dict):
                inherited.append(converted)
            else:
                own[key.value] = converted
        return merge(*inherited, nest(own))

    def _warn_of_commas(self, node: yaml.SequenceNode, name: str) -> None:
        bare = [child.value for child in node.value if isinstance(child, yaml.ScalarNode) and not child.style]
        # Parts that all begin with the same word, such as the trigger word, are meant as separate prompts.
        if node.flow_style and len({text.lower().partition(" ")[0] for text in bare}) > 1:
            logger.warning(
                "%s has %d prompts, since a comma between [ and ] starts the next: %s. For one prompt with commas, "
                "quote it: ['%s'], and on the command line put the whole setting in double quotes.",
                name,
                len(node.value),
                "; ".join(map(repr, bare[:4])),
                ", ".join(bare[:4]),
            )

    def _refusal(self, node: yaml.Node, problem: str) -> ReeltrainError:
        return ReeltrainError(f"{self._where}, line {node.start_mark.line + 1}, {problem}.")
