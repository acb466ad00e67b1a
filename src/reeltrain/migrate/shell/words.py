"""Splits a bash script into statements, and expands variables and arithmetic in their words.

`shlex` would lose which parts of a word are quoted, and cannot nest `$(...)`.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from reeltrain.core.errors import ReeltrainError

_BLANKS = re.compile(r"(?:[ \t\xa0]|\\[ \t]*\n|\\\Z|#.*)*")
_CONTINUATION = re.compile(r"\\[ \t]*\n|\\\Z")
_HEREDOC = re.compile(r"<<(?!<)-?[ \t]*")
_REDIRECTION = re.compile(r"(?:\d*(?:<<<|[<>]&|>>|>\||[<>])|&>>?)(?!\()[ \t]*")
_OPERATOR = re.compile(r"\n|;;&?|&&|\|\||\|&|\([ \t]*\)|\((?!\()|[;&|)]")
_ARRAY = re.compile(r"[A-Za-z_]\w*\+?=\(")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])", re.ASCII)
_C_STRING = re.compile(r"\$'((?:\\.|[^'\\])*)'", re.DOTALL)
_C_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_WORD_ENDS = " \t\xa0\n;&|()<>"


_REFERENCE = re.compile(r"(#?)(\w+|[@*])(?:\[(\d+|[@*])\])?(?:(:?[-=+?]|##?|%%?|//?)(.*))?", re.DOTALL)
MAX_CHARACTERS = 100_000
_MAX_WORDS = 10_000


class Part(NamedTuple):
    kind: Literal["text", "variable", "sum", "command"]
    text: str
    """The literal text, or what is between the brackets."""
    quoted: bool = False
    typed: str = ""


Parts = list[Part]


class Token(NamedTuple):
    typed: str
    parts: Parts
    elements: list[Parts] | None = None
    """The elements of an array, `NAME=(...)`."""


class Statement(NamedTuple):
    line: int
    tokens: list[Token]
    end: str
    """The operator that ends the statement."""


class Scanner:
    def __init__(self, text: str, where: str, line: int = 1) -> None:
        self._text, self._where, self._at = text, where, 0
        self._line, self._counted = line, 0

    def statements(self) -> Iterator[Statement]:
        tokens: list[Token] = []
        heredocs: list[str] = []
        line = self._current_line()
        while self._take(_BLANKS) and self._at < len(self._text):
            line = line if tokens else self._current_line()
            if self._take(_HEREDOC):
                heredocs.append("".join(part.text for part in self.parts(_WORD_ENDS)))
            elif self._take(_REDIRECTION):
                self._token()
            elif operator := self._take(_OPERATOR):
                yield Statement(line, tokens, "".join(operator[0].split()))
                tokens = []
                while operator[0] == "\n" and heredocs:
                    self._take(re.compile(rf"(?ms).*?(^\t*{re.escape(heredocs.pop(0))} *$|\Z)"))
            else:
                tokens.append(self._token())
        yield Statement(line, tokens, "")

    def parts(self, ends: str = "", *, quoted: bool = False) -> Parts:
        """Scans up to the first of `ends` outside quotes and brackets."""
        parts: Parts = []
        while self._at < len(self._text) and (character := self._text[self._at]) not in ends:
            if self._take(_CONTINUATION):
                continue
            if character == '"':
                parts += [Part("text", "", True), *self._enclosed('"', '"', quoted=True)]
            elif character == "'" and not quoted:
                parts.append(Part("text", self._verbatim("'"), True))
            elif character == "\\":
                escaped = self._text[self._at + 1]
                parts.append(Part("text", "\\" * (quoted and escaped not in '$`"\\') + escaped, True))
                self._at += 2
            elif part := self._substitution(quoted):
                parts.append(part)
            else:
                parts.append(Part("text", character, quoted))
                self._at += 1
        return parts

    def _token(self) -> Token:
        start = self._at
        if self._text.startswith(("((", "<(", ">("), start):
            self._at += self._text[start] != "("
            self._bracketed()
            typed = self._text[start : self._at]
            return Token(typed, [Part("command", typed, typed=typed)])
        if not (array := self._take(_ARRAY)):
            parts = self.parts(_WORD_ENDS)
            return Token(self._text[start : self._at], parts)
        elements = []
        while self._take(_BLANKS) and not self._text.startswith(")", self._at):
            if self._at == len(self._text):
                raise self._unclosed("(", start)
            if parts := self.parts(_WORD_ENDS):
                elements.append(parts)
            elif not self._text.startswith(")", self._at):
                self._at += 1
        self._at += 1
        return Token(array[0], [], elements)

    def _substitution(self, quoted: bool) -> Part | None:
        start, text = self._at, self._text
        if text.startswith("`", start):
            inside = self._verbatim("`")
            # The idiom for a comment between continued lines.
            is_comment = inside.lstrip().startswith("#")
            return Part("text", "") if is_comment else Part("command", inside, quoted, text[start : self._at])
        if text.startswith("$(", start):
            self._at += 1
            inside = self._bracketed()
            return Part("sum" if inside.startswith("(") else "command", inside, quoted, text[start : self._at])
        if text.startswith("${", start):
            self._enclosed("${", "}", quoted=quoted)
            return Part("variable", text[start + 2 : self._at - 1], quoted, text[start : self._at])
        if name := self._take(_VARIABLE):
            return Part("variable", name[1], quoted, name[0])
        if not quoted and (string := self._take(_C_STRING)):
            return Part("text", re.sub(r"\\(.)", lambda found: _C_ESCAPES.get(found[1], found[0]), string[1]), True)
        return None

    def _enclosed(self, opening: str, closing: str, *, quoted: bool) -> Parts:
        start = self._at
        self._at += len(opening)
        parts = self.parts(closing, quoted=quoted)
        if self._at == len(self._text):
            raise self._unclosed(opening, start)
        self._at += 1
        return parts

    def _bracketed(self) -> str:
        start, depth = self._at, 0
        while self._at < len(self._text):
            depth += 1 if self._text[self._at] == "(" else -1
            self._at += 1
            if not depth:
                return self._text[start + 1 : self._at - 1]
            self.parts("()")
        raise self._unclosed("(", start)

    def _verbatim(self, quote: str) -> str:
        start, end = self._at, self._text.find(quote, self._at + 1)
        if end < 0:
            raise self._unclosed(quote, start)
        self._at = end + 1
        return self._text[start + 1 : end]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _current_line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _unclosed(self, opening: str, start: int) -> ReeltrainError:
        line = self._line + self._text.count("\n", self._counted, start)
        return ReeltrainError(
            f"{self._where}, line {line}: the {opening} is never closed. Close it, or put a backslash before it."
        )


_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: operator.mod,
}


class Word(NamedTuple):
    text: str
    known: bool = True
    """False if only a running shell could expand the word, which then stays as typed."""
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
        """`given` variables outrank the script's."""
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
        if len(words) > _MAX_WORDS or sum(len(word.text) for word in words) > MAX_CHARACTERS:
            raise ReeltrainError(
                f"{self.where} has a value of over {MAX_CHARACTERS:,} characters or {_MAX_WORDS:,} words. Import a "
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
