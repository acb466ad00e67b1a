"""Variables and sums in words. What only a running shell could know stays as it was typed."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.shell.syntax import Part, Parts, Scanner

_REFERENCE = re.compile(r"(#?)(\w+|[@*])(?:\[(\d+|[@*])\])?(?:(:?[-=+?]|##?|%%?|//?)(.*))?", re.DOTALL)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: operator.mod,
}
_MAX_CHARACTERS = 100_000
_MAX_WORDS = 10_000


class Word(NamedTuple):
    text: str
    known: bool = True
    """False if some of the text is still as it was typed."""
    doubts: tuple[str, ...] = ()
    """Notes for the user, if the word turns out to matter."""

    def followed_by(self, other: "Word") -> "Word":
        doubts = tuple(dict.fromkeys(self.doubts + other.doubts))
        return Word(self.text + other.text, self.known and other.known, doubts)


Variables = dict[str, list[Word]]


def joined(words: list[Word]) -> Word:
    doubts = tuple(dict.fromkeys(doubt for word in words for doubt in word.doubts))
    return Word(" ".join(word.text for word in words), all(word.known for word in words), doubts)


class Expander:
    def __init__(self, where: str, given: Mapping[str, str]) -> None:
        """The `given` variables outrank the script's own."""
        self.where = where
        # A recipe understands ~, and so stays good for another account.
        self.variables: Variables = {"HOME": [Word("~")], "PWD": [Word(".")]}
        self._given = {name: [Word(text)] for name, text in given.items()}

    def value_of(self, name: str) -> list[Word] | None:
        return self._given.get(name, self.variables.get(name))

    def words(self, parts: Parts, *, split: bool = True) -> list[Word]:
        words: list[Word] = []
        is_open = False  # whether the next text goes on the last word
        for part in parts:
            values = self._values(part)
            if not values and part.quoted and words == [Word("")]:  # "${EMPTY[@]}" is no word at all
                words, is_open = [], False
            for index, value in enumerate(values):
                splits = split and value.known and not part.quoted
                for number, piece in enumerate(re.split(r"[ \t\n]+", value.text) if splits else [value.text]):
                    is_open = is_open and not (index or number)
                    if is_open:
                        words[-1] = words[-1].followed_by(value._replace(text=piece))
                    elif piece or part.quoted or not split:
                        words.append(value._replace(text=piece))
                        is_open = True
                    elif value.doubts:
                        words.append(Word("", False, value.doubts))
            self.require_small(words)
        return words

    def require_small(self, words: list[Word]) -> None:
        if len(words) > _MAX_WORDS or sum(len(word.text) for word in words) > _MAX_CHARACTERS:
            raise ReeltrainError(
                f"{self.where} has a value of over {_MAX_CHARACTERS:,} characters or {_MAX_WORDS:,} words. Import a "
                "file with only the training command and its variables."
            )

    def _values(self, part: Part) -> list[Word]:
        if part.kind == "text":
            return [Word(part.text)]
        if part.kind == "command":
            return [_as_typed(part, "is a command, and import runs nothing. Write its result in its place")]
        if part.kind == "sum":
            return [self._sum(part)]
        reference = _REFERENCE.fullmatch(part.text)
        if reference is None:
            return [_as_typed(part, "cannot be worked out. Write its value in its place")]
        counts, name, index, operation, operand = reference.groups("")
        values = self.value_of(name.replace("*", "@"))
        if values and "*" in (name, index):
            values = [joined(values)]
        elif values and "@" not in (name, index):
            values = values[int(index or 0) :][:1] or None
        if operation.endswith(("-", "=", "+")):
            return self._with_default(name, values, operation, Scanner(operand, self.where).parts(quoted=part.quoted))
        if values is None:
            remedy = "Add any flags that you passed to the script" if name in "@*" else f"Give --variable {name}=VALUE"
            return [_as_typed(part, f"is not set in the script. {remedy}")]
        if not (whole := joined(values)).known:
            return values
        if counts:
            return [whole._replace(text=str(len(values) if index == "@" else len(whole.text)))]
        if operation.startswith(("#", "%", "/")):
            argument = self._text(operand)
            return [
                value._replace(text=_edited(value.text, operation, argument.text)) if argument.known else argument
                for value in values
            ]
        return values

    def _with_default(self, name: str, values: list[Word] | None, operation: str, other: Parts) -> list[Word]:
        is_set = values is not None and (not operation.startswith(":") or any(value.text for value in values))
        if operation.endswith("+") and not is_set:
            return [Word("")]
        if not operation.endswith("+") and is_set:
            return values or []
        words = self.words(other, split=False) or [Word("")]
        if operation.endswith("="):
            self.variables[name] = words
        return words

    def _sum(self, part: Part) -> Word:
        formula = self._text(re.sub(r"(?<![\w${#])[A-Za-z_]\w*", r"${\g<0>}", part.text))
        if not formula.known:
            return formula._replace(text=part.typed)
        try:
            return formula._replace(text=str(_evaluated(ast.parse(formula.text, mode="eval").body)))
        except (SyntaxError, ValueError, ArithmeticError):
            return _as_typed(part, "is not a simple sum. Write its value in its place")

    def _text(self, typed: str) -> Word:
        return joined(self.words(Scanner(typed, self.where).parts(), split=False))


def _as_typed(part: Part, problem: str) -> Word:
    return Word(part.typed, False, (f"{part.typed} {problem}.",))


def _edited(text: str, operation: str, argument: str) -> str:
    if operation.startswith("/"):
        old, _, new = argument.partition("/")
        return text.replace(old, new, -1 if operation == "//" else 1)
    cuts = range(len(text) + 1)[:: 1 if operation in ("#", "%%") else -1]
    if operation.startswith("#"):
        return next((text[cut:] for cut in cuts if fnmatchcase(text[:cut], argument)), text)
    return next((text[:cut] for cut in cuts if fnmatchcase(text[cut:], argument)), text)


def _evaluated(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluated(node.left), _evaluated(node.right))
    raise ValueError("not a sum of whole numbers")
