"""From a script's text to statements. `shlex` would lose which parts of a word are quoted, and cannot nest `$(...)`."""

import re
from collections.abc import Iterator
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


class Part(NamedTuple):
    kind: Literal["text", "variable", "sum", "command"]
    text: str
    """The characters themselves, or what stands between the brackets."""
    quoted: bool = False
    typed: str = ""


Parts = list[Part]


class Token(NamedTuple):
    typed: str
    parts: Parts
    elements: list[Parts] | None = None
    """Those of `NAME=(...)`."""


class Statement(NamedTuple):
    line: int
    tokens: list[Token]
    end: str
    """The operator after it."""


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
        """Up to the first of `ends` that is outside quotes and brackets."""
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
