"""The error that users are meant to read."""

import difflib
import logging
import re
from collections.abc import Iterable
from functools import cache

URL_REMEDY = "reeltrain reads and writes local paths only. Copy the files here, or mount their storage"


class ReeltrainError(Exception):
    """A problem that the user can fix. The message names the file or key, and the remedy."""

    exit_code = 1


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice nearest to `word`, or ""."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def is_url(text: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", text) is not None


def refuse(*rules: tuple[object, str]) -> None:
    """Raise one error with the message of every rule whose condition is true."""
    if messages := [message for broken, message in rules if broken]:
        raise ReeltrainError("\n".join(messages))


@cache
def log_once(message: str, level: int = logging.WARNING) -> None:
    """For what is found out each time that a model is opened."""
    logging.getLogger(__name__).log(level, "%s", message)
