"""Pins the datasets that a recipe takes from the Hugging Face Hub to a commit."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.storage import retried

_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(/.*)?")
_KEYS = ("stages", "data", "more", "path", "root")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def with_commits(keys: Any, earlier: Any = None) -> Any:
    """Returns recipe keys with a commit in each hub URL: the one in the `earlier` keys, or else the newest."""
    commits = {url[1]: url[2] for url in _urls(earlier) if _COMMIT.fullmatch(url[2] or "")}

    def pinned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pinned(inner) if key in _KEYS else inner for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(pinned, value))
        if not isinstance(value, str) or not (url := _URL.fullmatch(value)) or _COMMIT.fullmatch(url[2] or ""):
            return value
        return f"hf://datasets/{url[1]}@{commits.get(url[1]) or _newest(url[1], url[2])}{url[3] or ''}"

    return pinned(keys)


def _urls(value: Any) -> Iterator[re.Match[str]]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _urls(inner)
    elif isinstance(value, str) and (url := _URL.fullmatch(value)):
        yield url


def _newest(repository: str, revision: str | None) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    def ask() -> str:
        try:
            return str(HfApi().dataset_info(repository, revision=revision and unquote(revision), expand=["sha"]).sha)
        except (HFValidationError, RepositoryNotFoundError, RevisionNotFoundError) as error:
            raise ReeltrainError(
                f"data.path: the hub has no dataset {repository}{f'@{revision}' * bool(revision)} that you may read "
                f"({first_line(error)}). Correct the name, or accept its terms and run `hf auth login`."
            ) from None

    return retried(ask, f"hf://datasets/{repository}")
