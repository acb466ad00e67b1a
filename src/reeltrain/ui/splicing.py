"""Setting one key in a recipe's text. All other bytes stay, including comments, which a load and dump would lose."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.recipe.trees import Tree, flatten, nest

REMOVE: Any = object()


class _Dumper(yaml.SafeDumper):
    """Quotes only words that mean null, since a recipe reads every other scalar as text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0].endswith(":null")]
        for first, pairs in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }

    def represent_word(self, data: object) -> yaml.ScalarNode:
        text = str(data).lower() if isinstance(data, bool) else str(data)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if "\n" in text else None)


for _kind in (str, bool, int, float):
    _Dumper.add_representer(_kind, _Dumper.represent_word)


def one_line(value: Any) -> str:
    return yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=10**9, sort_keys=False
    )[1:-2]


def with_key(text: str, key: str, value: Any) -> str:
    """Returns the text with the key set, after parsing it again to check that nothing else changed."""
    before = settings_of(text)
    root = yaml.compose(text, Loader=yaml.SafeLoader)
    edited = _edit(text, root if isinstance(root, yaml.MappingNode) else None, key.split("."), value, 0)
    wanted = {name: old for name, old in before.items() if not _related(name, key)}
    try:
        after = settings_of(edited)
    except ReeltrainError:
        after = None
    if after is not None and {name: new for name, new in after.items() if not _related(name, key)} == wanted:
        changed = {name: new for name, new in after.items() if f"{name}.".startswith(f"{key}.")}
        if changed == ({} if value is REMOVE else flatten(nest({key: value}))):
            return edited
    raise ReeltrainError(f"{key} is written in a way that the form cannot change alone. Change it in the YAML.")


def settings_of(text: str) -> Tree:
    values = parse_yaml(text, "The recipe")
    if not isinstance(values, dict | None):
        raise ReeltrainError("The recipe should hold sections such as `model:` and `data:`. Correct the YAML first.")
    return flatten(values or {})


def line_of(text: str, key: str) -> int | None:
    """Returns the line, from 1, that sets the key or a part of it, or else the nearest section above it."""

    def lines(node: yaml.Node | None, prefix: str) -> Iterator[tuple[int, int]]:
        for name, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if _related(whole := f"{prefix}{name.value}", key):
                yield min(len(whole), len(key)), -name.start_mark.line
                yield from lines(value, f"{whole}.")

    try:
        best = max(lines(yaml.compose(text, Loader=yaml.SafeLoader), ""), default=None)
    except (yaml.YAMLError, RecursionError):
        return None
    return None if best is None else 1 - best[1]


def _related(name: str, key: str) -> bool:
    return f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.")


def _end(text: str, node: yaml.Node) -> int:
    """Returns the index after a node's last character. A block's `end_mark` lies past the comments that follow."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        return _end(text, node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])
    start = node.start_mark.index
    return start + len(text[start : node.end_mark.index].rstrip())


def _line_end(text: str, place: int) -> int:
    return found if (found := text.find("\n", place)) >= 0 else len(text)


def _lines(parts: list[str], value: Any, indent: int) -> str:
    """Returns the key and value on a new line, below the headings of its sections."""
    heads = "".join(f"\n{' ' * (indent + 2 * depth)}{part}:" for depth, part in enumerate(parts))
    if isinstance(value, list) and value and parts[-1] == "prompts":  # in brackets, a comma would split a prompt
        return heads + "".join(f"\n{' ' * (indent + 2 * len(parts))}- {one_line(entry)}" for entry in value)
    return f"{heads} {one_line(value)}"


def _edit(text: str, mapping: yaml.MappingNode | None, parts: list[str], value: Any, depth: int) -> str:
    entries = mapping.value if mapping else []
    found = [(name, node, prefix) for name, node in entries if parts[: len(prefix := name.value.split("."))] == prefix]
    if not found:
        return text if value is REMOVE else _added(text, mapping, parts, value)
    assert mapping is not None
    name, node, prefix = max(found, key=lambda each: len(each[2]))
    rest = parts[len(prefix) :]
    if rest and isinstance(node, yaml.MappingNode):
        edited = _edit(text, node, rest, value, depth + 1)
        if edited == text or value is not REMOVE or len(node.value) > 1 or node.value[0][0].value != ".".join(rest):
            return edited
        if depth == 0 and not mapping.flow_style:
            return _removed(text, mapping, name, node)
        # An empty section such as `conditioning.shots: {}` is on, whereas null would turn it off.
        return edited if node.flow_style else _replaced(text, mapping, name, node, [], {})
    if value is REMOVE:
        return text if rest else _removed(text, mapping, name, node)
    return _replaced(text, mapping, name, node, rest, value)


def _added(text: str, mapping: yaml.MappingNode | None, parts: list[str], value: Any) -> str:
    if mapping is None:
        return (text.rstrip("\n") + _lines(parts, value, 0)).lstrip("\n") + "\n"
    if mapping.flow_style:
        place = _end(text, mapping.value[-1][1]) if mapping.value else mapping.end_mark.index - 1
        new = ", " * bool(mapping.value) + one_line(nest({".".join(parts): value}))[1:-1]
    else:
        place, new = _line_end(text, _end(text, mapping)), _lines(parts, value, mapping.value[0][0].start_mark.column)
    return text[:place] + new + text[place:]


def _comments(text: str, name: yaml.Node, node: yaml.Node) -> str:
    """Returns the comments between a key and the end of its value, one per line."""
    start, between = name.end_mark.index, []
    for scalar in _scalars(node):
        between.append(text[start : scalar.start_mark.index])
        start = max(start, scalar.end_mark.index)
    found = re.findall(r"#.*", "\n".join([*between, text[start : _end(text, node)]]))
    return "".join(f"\n{' ' * name.start_mark.column}{comment}" for comment in found)


def _scalars(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.ScalarNode):
        return [node]
    inner = (each for entry in node.value for each in (entry if isinstance(entry, tuple) else (entry,)))
    return [scalar for each in inner for scalar in _scalars(each)]


def _replaced(
    text: str, mapping: yaml.MappingNode, name: yaml.Node, node: yaml.Node, rest: list[str], value: Any
) -> str:
    start, end = name.end_mark.index, _end(text, node)
    if end < start:  # an alias, whose node stands where its anchor does
        alias = re.compile(r"\s*:\s*\*[^\s,\]}]+").match(text, start)
        if rest or not alias:
            return text
        end = alias.end()
    if mapping.flow_style:
        return f"{text[:start]}: {one_line(nest({'.'.join(rest): value}) if rest else value)}{text[end:]}"
    written = _lines([name.value.rpartition(".")[2], *rest], value, name.start_mark.column).partition(":")[2]
    first, newline, others = written.partition("\n")
    line_end = _line_end(text, end)
    kept = _comments(text, name, node)
    return f"{text[:start]}:{first}{text[end:line_end]}{kept}{newline}{others}{text[line_end:]}"


def _removed(text: str, mapping: yaml.MappingNode, name: yaml.Node, node: yaml.Node) -> str:
    start, end = name.start_mark.index, _end(text, node)
    if end < start:
        return text
    if mapping.flow_style:
        if following := re.compile(r"\s*,[ \t]*").match(text, end):
            return text[:start] + text[following.end() :]
        return re.sub(r",\s*$", "", text[:start]) + text[end:]
    line_start, line_end = start - name.start_mark.column, _line_end(text, end)
    trailing = text[end:line_end].strip()
    kept = _comments(text, name, node) + f"\n{text[line_start:start]}{trailing}" * bool(trailing)
    return text[:line_start] + (kept[1:] + "\n" if kept else "") + text[line_end + 1 :]
