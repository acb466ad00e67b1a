"""`data.filter`: a condition on a dataset's columns. Python's parser reads it, and nothing of it is ever run."""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from reeltrain.core.errors import ReeltrainError, suggest

MEASURED = ("width", "height", "frames", "fps", "duration")
"""Columns that come from the file itself, unless its row has them."""
BUILT_IN = (*MEASURED, "caption", "label", "path")
_COMPARISONS = {ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.Gt: "greater"}
_COMPARISONS |= {ast.LtE: "less_equal", ast.GtE: "greater_equal"}
_ARITHMETIC = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}
_WORDS = {"true": True, "false": False, "null": None}
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
_NUMERAL = r"^\PL{0,2}\pN"
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|`([^`]+)`""")
_FALSE = ("false", "no", "0", "0.0", "nan")
_LONGEST = 4000
_EXAMPLE = """Write it like: motion > 2 and (label == 'cat' or 'dog' in caption). `Backticks` hold an odd name."""

Column = Callable[[str], Any]
"""Returns a column's cells as an Arrow array of text, with null for an empty cell."""


class Filter:
    def __init__(self, text: str) -> None:
        self._odd_names: dict[str, str] = {}
        self.names: list[str] = []
        """The columns that it reads."""
        self.misspelt: dict[str, str] = {}
        """For each column that was compared as a number, a cell that only looks like one, such as `2,5`."""
        try:
            if len(text) > _LONGEST:
                raise ValueError(f"it is longer than {_LONGEST:,} characters")
            self._tree = ast.parse(f"({_QUOTED.sub(self._stand_in, text)}\n)", mode="eval").body
            self._check_condition(self._tree)
        except (SyntaxError, RecursionError, MemoryError) as error:
            hint = "compare with ==" if re.search(r"[^=!<>]=[^=]", text) else getattr(error, "msg", "it is too deep")
            raise ValueError(f"it is not a condition ({hint}). {_EXAMPLE}") from None

    def _stand_in(self, match: re.Match[str]) -> str:
        return match[1] or f" {self._odd_names.setdefault(match[2], f'_column_{len(self._odd_names)}')} "

    def _name(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute) and (outer := self._name(node.value)):
            return f"{outer}.{node.attr}"
        if not isinstance(node, ast.Name) or node.id in _WORDS:
            return None
        return next((name for name, stand_in in self._odd_names.items() if stand_in == node.id), node.id)

    def _check_condition(self, node: ast.expr) -> None:
        match node:
            case ast.BoolOp(values=parts):
                for part in parts:
                    self._check_condition(part)
            case ast.UnaryOp(op=ast.Not(), operand=part):
                self._check_condition(part)
            case ast.Compare():
                for operator, (left, right) in zip(node.ops, pairwise([node.left, *node.comparators]), strict=True):
                    self._check_comparison(node, operator, left, right)
            case _ if self._name(node):
                self._check_value(node)
            case _:
                raise _refused(node)

    def _check_comparison(self, node: ast.expr, operator: ast.cmpop, left: ast.expr, right: ast.expr) -> None:
        values, is_among = [left, right], isinstance(operator, ast.In | ast.NotIn)
        if is_among and isinstance(right, ast.List | ast.Tuple | ast.Set) and right.elts:
            values = [left, *right.elts]
        elif (is_among and not (isinstance(_constant(left), str) and self._name(right))) or (
            isinstance(operator, ast.Is | ast.IsNot) and _constant(right) is not None
        ):
            raise _refused(node)
        for value in values:
            self._check_value(value)
        is_ordered = isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
        constants = list(map(_constant, values))
        if ... not in constants or (is_ordered and any(isinstance(each, bool | None) for each in constants)):
            raise _refused(node)

    def _check_value(self, node: ast.expr) -> None:
        if name := self._name(node):
            self.names += [name] * (name not in self.names)
        elif isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            for side in (node.left, node.right):
                if isinstance(_constant(side), str | bool | None):
                    raise _refused(node)
                self._check_value(side)
        elif _constant(node) is ...:
            raise _refused(node)

    def require(self, known: Collection[str], where: object) -> None:
        known = [*dict.fromkeys([*known, *BUILT_IN])]
        if unknown := next((name for name in self.names if name not in known), None):
            raise ReeltrainError(
                f"data.filter: {where} has no column {unknown!r}.{suggest(unknown, known[:200])} Its columns are "
                f"{', '.join(known[:40])}. Put text in quotes."
            )

    def keeps(self, column: Column, count: int) -> np.ndarray:
        """Marks the rows that meet the condition. A comparison with an empty cell is neither true nor false."""
        import pyarrow

        found = self._condition(self._tree, {name: column(name) for name in self.names})
        if isinstance(found, pyarrow.Scalar):
            return np.full(count, bool(found.as_py()))
        return np.asarray(found.fill_null(False), bool)

    def _condition(self, node: ast.expr, cells: Mapping[str, Any]) -> Any:
        from pyarrow import compute

        if isinstance(node, ast.BoolOp):
            join = compute.and_kleene if isinstance(node.op, ast.And) else compute.or_kleene
            return reduce(join, (self._condition(part, cells) for part in node.values))
        if isinstance(node, ast.UnaryOp):
            return compute.invert(self._condition(node.operand, cells))
        if isinstance(node, ast.Compare):
            pairs = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
            return reduce(compute.and_kleene, (self._compare(operator, *pair, cells) for operator, pair in pairs))
        return _truth(cells[self._name(node) or ""])

    def _compare(self, operator: ast.cmpop, left: ast.expr, right: ast.expr, cells: Mapping[str, Any]) -> Any:
        from pyarrow import compute

        if opposite := {ast.NotIn: ast.In, ast.IsNot: ast.NotEq, ast.NotEq: ast.Eq}.get(type(operator)):
            return compute.invert(self._compare(ast.In() if opposite is ast.In else ast.Eq(), left, right, cells))
        if isinstance(right, ast.List | ast.Tuple | ast.Set):
            return reduce(compute.or_kleene, (self._compare(ast.Eq(), left, each, cells) for each in right.elts))
        if isinstance(operator, ast.In):
            return compute.match_substring(cells[self._name(right) or ""], _constant(left), ignore_case=True)
        for word, other in ((left, right), (right, left)):
            if isinstance(value := _constant(word), bool | None):
                own = cells[name] if (name := self._name(other)) else self._number(other, cells).cast("string")
                return compute.is_null(own) if value is None else compute.equal(_truth(own), value)
        compare = getattr(compute, _COMPARISONS.get(type(operator), "equal"))
        texts = [cells[name] if (name := self._name(side)) else _constant(side) for side in (left, right)]
        if any(isinstance(text, str) for text in texts) and not any(text is ... for text in texts):
            return compare(*texts)
        by_number = compare(self._number(left, cells), self._number(right, cells))
        return compute.coalesce(by_number, compare(*texts)) if self._name(left) and self._name(right) else by_number

    def _number(self, node: ast.expr, cells: Mapping[str, Any]) -> Any:
        import pyarrow
        from pyarrow import compute

        if isinstance(node, ast.BinOp):
            left, right = self._number(node.left, cells), self._number(node.right, cells)
            if isinstance(node.op, ast.Div):
                right = compute.if_else(compute.equal(right, 0), None, right)
            return getattr(compute, _ARITHMETIC[type(node.op)])(left, right)
        text = cells[name] if (name := self._name(node)) else pyarrow.scalar(str(_constant(node)))
        is_number = compute.match_substring_regex(text, _NUMBER)
        if name and len(odd := text.filter(compute.and_not(compute.match_substring_regex(text, _NUMERAL), is_number))):
            self.misspelt.setdefault(name, odd[0].as_py())
        return compute.if_else(is_number, text, None).cast("float64")


def _refused(node: ast.expr) -> ValueError:
    return ValueError(f"{ast.unparse(node):.80} is not a comparison of a column. {_EXAMPLE}")


def _constant(node: ast.expr) -> Any:
    """Returns the number, text, truth value or null that is written, or else `...`."""
    match node:
        case ast.Name(id=word) if word in _WORDS:
            return _WORDS[word]
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
    return ...


def _truth(cells: Any) -> Any:
    import pyarrow
    from pyarrow import compute

    is_false = compute.is_in(compute.utf8_lower(cells), pyarrow.array(_FALSE))
    return compute.and_(compute.is_valid(cells), compute.invert(is_false))


def cell_text(value: Any) -> str | None:
    """Every cell is held as text, since a CSV file has no other type."""
    if value is None or value != value or isinstance(value, bytes):
        return None
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | tuple) else str(value)
    return text.strip().encode(errors="replace").decode() or None


def flat_cells(row: Mapping[str, Any] | None, prefix: str = "") -> dict[str, str | None]:
    """Returns a row's cells as text. Those of a nested object are named `outer.inner`."""
    cells: dict[str, str | None] = {}
    for name, value in (row or {}).items():
        name = f"{prefix}{name}".strip()
        cells |= flat_cells(value, f"{name}.") if isinstance(value, dict) else {name: cell_text(value)}
    return cells
