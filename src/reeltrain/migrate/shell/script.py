"""Lists the commands of a bash, batch or PowerShell script. Every branch is read, and each loop once."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.shell.words import MAX_CHARACTERS, Expander, Scanner, Statement, Token, Variables, Word, joined

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_KEYWORDS = ("if", "then", "elif", "else", "fi", "while", "until", "do", "done", "esac", "{", "}", "!", "time")
_TESTS = ("[", "[[", "test")
_SHELL = re.compile(r"(.*/)?(ba|z)?sh -l?c")
_SBATCH = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
_SLURM_OPTION = re.compile(r"(?<!\S)(--[\w-]+|-[Nn])[= ]*(?:gpu:)?(?:[a-zA-Z]\w*:)?(\d+)(?!\S)")
_SLURM_VARIABLES = {
    ("--nodes", "-N"): ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    ("--ntasks", "-n"): ("SLURM_NTASKS",),
    ("--ntasks-per-node",): ("SLURM_NTASKS_PER_NODE",),
    ("--gres", "--gpus-per-node"): ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
}
_MAX_STATEMENTS = 20_000


class Command(NamedTuple):
    line: int
    words: list[Word]
    variables: Mapping[str, Word]
    """The variables that select devices and nodes."""
    folder: str
    """The target of the last `cd`, or empty."""


def read_commands(text: str, where: str, variables: Mapping[str, str]) -> list[Command]:
    reader = _Reader(where, variables)
    for option, count in _SLURM_OPTION.findall(" ".join(_SBATCH.findall(text))):
        names = next((names for options, names in _SLURM_VARIABLES.items() if option in options), ())
        reader.expander.variables |= {name: [Word(count)] for name in names}
    try:
        reader.read(Scanner(text, where).statements())
    except RecursionError:
        raise ReeltrainError(f"{where} is nested too deeply. Import a file with only the training command.") from None
    return reader.commands


class _Reader:
    def __init__(self, where: str, variables: Mapping[str, str]) -> None:
        self.expander = Expander(where, variables)
        self.commands: list[Command] = []
        self._functions: dict[str, list[Statement]] = {}
        self._branches: list[Variables] = []  # the variables as they were before each open branch
        self._folder = ""
        self._count = 0

    def read(self, statements: Iterable[Statement]) -> None:
        rest, is_guarded = iter(statements), False
        for line, tokens, end in rest:
            self._count += 1
            if self._count > _MAX_STATEMENTS:
                raise ReeltrainError(
                    f"{self.expander.where} has over {_MAX_STATEMENTS:,} commands. Import a file with only the "
                    "training command and its variables."
                )
            if tokens and (end == "()" or tokens[0].typed == "function"):
                name, *inside = tokens[tokens[0].typed == "function" :] or tokens
                self._functions[name.typed] = list(_body(chain([Statement(line, inside, "")], rest)))
                continue
            tokens = self._after_keywords(tokens)
            first = tokens[0].typed if tokens else ""
            if first == "exit" and not (is_guarded or self._branches):
                return
            if is_guarded:
                self._enter_branch()
            self._statement(line, tokens)
            if is_guarded:
                self._leave_branch()
            if end.startswith(";;"):
                self._leave_branch()
                self._enter_branch()
            is_guarded = end == "||" or (end == "&&" and (is_guarded or first in _TESTS))

    def _after_keywords(self, tokens: list[Token]) -> list[Token]:
        while tokens and (keyword := tokens[0].typed) in _KEYWORDS:
            if keyword in ("elif", "else", "fi", "done", "esac"):
                self._leave_branch()
            if keyword in ("if", "elif", "else", "while", "until"):
                self._enter_branch()
            tokens = tokens[1:]
        return tokens

    def _statement(self, line: int, tokens: list[Token]) -> None:
        first = tokens[0].typed if tokens else ""
        if first in ("for", "select", "case"):
            self._enter_branch()
            if first != "case" and (values := self._words(tokens[3:])):
                doubt = (
                    f"The script loops over {tokens[1].typed}, and its first value is taken. --variable sets another."
                )
                self.expander.variables[tokens[1].typed] = [values[0].followed_by(Word("", doubts=(doubt,)))]
            return
        if first in _DECLARATIONS:
            tokens = [token for token in tokens if _ASSIGNMENT.match(token.typed)]
        tokens = tokens[first == "env" :]
        count = next((index for index, token in enumerate(tokens) if not _ASSIGNMENT.match(token.typed)), len(tokens))
        words = self._words(tokens[count:])
        # Assignments in front of a command last for that command only, and come after its words are expanded.
        before = dict(self.expander.variables)
        for token in tokens[:count]:
            self._assign(token)
        if words:
            lasting = self._command(line, words)
            self.expander.variables = self.expander.variables if lasting else before

    def _command(self, line: int, words: list[Word]) -> bool:
        """Handles one command, and returns whether its assignments persist."""
        expander, texts = self.expander, [word.text for word in words]
        if texts[0] == "unset":
            expander.variables = {name: value for name, value in expander.variables.items() if name not in texts}
        elif texts[0] == "cd" and len(words) > 1:
            is_relative = self._folder and words[1].known and not texts[1].startswith(("/", "~"))
            self._folder = f"{self._folder}/{texts[1]}" if is_relative else texts[1]
        elif texts[0] == "eval":
            self.read(Scanner(joined(words[1:]).text, expander.where, line).statements())
        elif inner := _inner_script(texts):
            start = len(self.commands)
            self.read(Scanner(texts[inner], expander.where, line).statements())
            self.commands[start:] = [
                command._replace(words=words[: inner - 2] + command.words) for command in self.commands[start:]
            ]
            return False
        elif texts[0] in self._functions:
            outer = {name: value for name, value in expander.variables.items() if _is_positional(name)}
            self._set_positional({"@": words[1:]} | {str(at): [word] for at, word in enumerate(words) if at})
            self.read(self._functions[texts[0]])
            self._set_positional(outer)
        else:
            names = ("CUDA_VISIBLE_DEVICES", *(names[0] for names in _SLURM_VARIABLES.values()))
            variables = {name: joined(value) for name in names if (value := expander.value_of(name))}
            self.commands.append(Command(line, words, variables, self._folder))
            return texts[0] == ":"
        return True

    def _set_positional(self, values: Variables) -> None:
        named = {name: value for name, value in self.expander.variables.items() if not _is_positional(name)}
        self.expander.variables = named | values

    def _words(self, tokens: list[Token]) -> list[Word]:
        return [word for token in tokens for word in self.expander.words(token.parts)]

    def _assign(self, token: Token) -> None:
        expander, target = self.expander, _ASSIGNMENT.match(token.typed)
        assert target is not None
        earlier = expander.variables.get(target[1], []) if target[2] else []
        if token.elements is None:
            # Unquoted text has a part for each character.
            value = [joined(earlier).followed_by(joined(expander.words(token.parts[target.end() :], split=False)))]
        else:
            value = earlier + [word for parts in token.elements for word in expander.words(parts)]
        expander.require_small(value)
        expander.variables[target[1]] = value

    def _enter_branch(self) -> None:
        self._branches.append(dict(self.expander.variables))

    def _leave_branch(self) -> None:
        """Restores each variable's first value, which is usually the script's default."""
        before = self._branches.pop() if self._branches else self.expander.variables
        for name, value in self.expander.variables.items():
            if value != before.get(name):
                doubt = f"{name} is set under a condition, and its first value is taken. --variable sets another."
                first, *others = before.get(name, value) or [Word("", known=False)]
                self.expander.variables[name] = [first.followed_by(Word("", doubts=(doubt,))), *others]


def _inner_script(texts: list[str]) -> int:
    """Returns the position of the argument of `bash -c`, or 0."""
    return next((at for at in range(2, len(texts)) if _SHELL.fullmatch(f"{texts[at - 2]} {texts[at - 1]}")), 0)


def _is_positional(name: str) -> bool:
    return name == "@" or name.isdecimal()


def _body(rest: Iterator[Statement]) -> Iterator[Statement]:
    """Yields the statements up to a function's closing brace."""
    depth = 0
    for statement in rest:
        yield statement
        first = statement.tokens[0].typed if statement.tokens else ""
        depth += (first == "{") - (first == "}")
        if first and not depth:
            return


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
_BASH_MARK = re.compile(r"\A#!|\\[ \t]*\n")
_BARE_WINDOWS_PATH = re.compile(r"""(?<!\S)--[\w-]+[ =][\w.:-]+\\\w""")
_ENDS_THE_COMMAND = re.compile(r"[|&;]|[\d*]?>")


def windows_dialect(file: Path, text: str) -> Dialect | None:
    """Detects batch or PowerShell by suffix or content, since bash would drop the backslashes of paths."""
    if file.suffix.lower() in _BY_SUFFIX or _BASH_MARK.search(text):
        return _BY_SUFFIX.get(file.suffix.lower())
    for dialect in (BATCH, POWERSHELL):
        if re.search(rf" {re.escape(dialect.continuation)}[ \t]*\n", text):
            return dialect
    return BATCH if _BARE_WINDOWS_PATH.search(text) else None


def read_windows_commands(dialect: Dialect, text: str, where: str, given: Mapping[str, str]) -> list[Command]:
    """Lists the commands. A variable that a branch reassigns keeps its first value."""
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
            if len(word.text) > MAX_CHARACTERS:
                raise ReeltrainError(f"{where} makes a value of over {MAX_CHARACTERS:,} characters. Simplify it.")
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
    """Normalises a program's or script's path, so that its name can be recognised."""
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
