"""Batch files and PowerShell, as far as launch scripts go: variables, continued lines, comments and `cd`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.shell.expansion import Word
from reeltrain.migrate.shell.script import Command

_MAX_CHARACTERS = 100_000


class Dialect(NamedTuple):
    continuation: str
    comment: re.Pattern[str]
    assignment: re.Pattern[str]
    variable: re.Pattern[str]
    word: re.Pattern[str]
    quoted: re.Pattern[str]


BATCH = Dialect(
    "^",
    re.compile(r"^[ \t@]*(?:rem\b|::).*", re.IGNORECASE | re.MULTILINE),
    re.compile(r'set\s+(?P<quote>"?)(?P<name>\w+)=(?P<value>.*)(?P=quote)', re.IGNORECASE),
    re.compile(r"%(~dp0|\d|\*)|%(\w+)%|!(\w+)!"),
    re.compile(r'(?:"[^"]*"|[^\s"])+'),
    re.compile(r'"([^"]*)"'),
)
POWERSHELL = Dialect(
    "`",
    re.compile(r"""(?s:<#.*?(?:#>|\Z))|(?P<kept>"[^"\n]*"|'[^'\n]*')|(?<!\S)#.*"""),
    re.compile(r"""\$(?:env:)?(?P<name>\w+)\s*=\s*(?P<quote>["']?)(?P<value>.*)(?P=quote)""", re.IGNORECASE),
    re.compile(r"\$\{(?:env:)?(\w+)\}|\$(?:env:)?(\w+)", re.IGNORECASE),
    re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s"'])+"""),
    re.compile(r""""([^"]*)"|'([^']*)'"""),
)
_BY_SUFFIX = {".bat": BATCH, ".cmd": BATCH, ".ps1": POWERSHELL}
_OF_BASH = re.compile(r"\A#!|\\[ \t]*\n")
_BARE_WINDOWS_PATH = re.compile(r"""(?<!\S)--[\w-]+[ =][\w.:-]+\\\w""")
_ENDS_THE_COMMAND = re.compile(r"[|&;]|[\d*]?>")


def windows_dialect(file: Path, text: str) -> Dialect | None:
    """A command that is pasted into any file counts too, since bash would drop the backslashes of its paths."""
    if file.suffix.lower() in _BY_SUFFIX or _OF_BASH.search(text):
        return _BY_SUFFIX.get(file.suffix.lower())
    for dialect in (BATCH, POWERSHELL):
        if re.search(rf" {re.escape(dialect.continuation)}[ \t]*\n", text):
            return dialect
    return BATCH if _BARE_WINDOWS_PATH.search(text) else None


def read_windows_commands(dialect: Dialect, text: str, where: str, given: Mapping[str, str]) -> list[Command]:
    """As for bash, no condition is tested, and a variable that a branch sets anew keeps its first value."""
    fixed = {name.upper(): Word(value) for name, value in given.items()}
    variables = {"~DP0": Word("./"), "PSSCRIPTROOT": Word(".")} | fixed
    commands, folder, depth = [], "", 0

    def expanded(typed: str) -> Word:
        word, at = Word(""), 0
        for found in dialect.variable.finditer(typed):
            name = "".join(found.groups(""))
            doubt = f"The script does not set {name} to plain text. Give its value with --variable."
            value = variables.get(name.upper()) or Word(found[0], False, (doubt,))
            word, at = word.followed_by(Word(typed[at : found.start()])).followed_by(value), found.end()
            if len(word.text) > _MAX_CHARACTERS:
                raise ReeltrainError(f"{where} makes a value of over {_MAX_CHARACTERS:,} characters. Simplify it.")
        return word.followed_by(Word(typed[at:]))

    for line, statement in _statements(text, dialect):
        depth = max(depth + statement.endswith(("(", "{")) - statement.startswith((")", "}")), 0)
        if assigned := dialect.assignment.fullmatch(statement):
            name, value = assigned["name"].upper(), expanded(assigned["value"])
            if dialect is POWERSHELL and re.search(assigned["quote"] or r"[\s(@\[]", assigned["value"]):
                variables.pop(name, None)  # an expression
            elif depth and name in variables and name not in fixed:
                doubt = f"Line {line} may change {assigned['name']}. Its first value is taken; see --variable."
                variables[name] = variables[name].followed_by(Word("", doubts=(doubt,)))
            elif name not in fixed:
                variables[name] = value
            continue
        typed = dialect.word.findall(statement)
        end = next((at for at, word in enumerate(typed) if _ENDS_THE_COMMAND.match(word)), len(typed))
        words = []
        for word in map(expanded, typed[:end]):
            # cmd splits a line after it has put the values in, and PowerShell before.
            for part in dialect.word.findall(word.text) if dialect is BATCH else [word.text]:
                bare = dialect.quoted.sub(lambda found: "".join(found.groups("")), part)
                words.append(word._replace(text=_with_slashes(bare)))
        if len(words) > 1 and words[0].text.lower() in ("cd", "pushd", "set-location"):
            folder = "" if words[-1].text in ("./", ".") else words[-1].text
        elif words:
            devices = {name: value for name, value in variables.items() if name == "CUDA_VISIBLE_DEVICES"}
            commands.append(Command(line, words, devices, folder))
    return commands


def _with_slashes(word: str) -> str:
    """Programs and scripts are known by the last part of their paths."""
    return re.sub(r"\.exe$", "", word.replace("\\", "/")) if word.endswith((".py", ".exe")) else word


def _statements(text: str, dialect: Dialect) -> Iterator[tuple[int, str]]:
    text = dialect.comment.sub(lambda found: found.groupdict().get("kept") or "\n" * found[0].count("\n"), text)
    first, parts = 0, list[str]()
    for number, line in enumerate([*text.split("\n"), ""], 1):
        first, line = first if parts else number, line.strip()
        parts.append(line.removesuffix(dialect.continuation))
        if not line.endswith(dialect.continuation):
            for statement in " ".join(parts).split(" && "):
                yield first, statement.lstrip("@& ").rstrip()
            parts = []
