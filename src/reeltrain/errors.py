"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable


class ReeltrainError(Exception):
    """A problem that the user can fix. The message names the file or key, and the remedy."""

    exit_code = 1


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice nearest to `word`, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
