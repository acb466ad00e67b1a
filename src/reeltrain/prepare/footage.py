"""Finding the raw files, and analysing those that the dataset has not seen."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import progress
from reeltrain.core.threads import prefetch
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.media import read
from reeltrain.data.media.source import MediaError, Source
from reeltrain.data.records import Listing
from reeltrain.prepare.analysis import Analyses

_MOST_WORKERS = 16
_MEGABYTE = 10**6


class _Stopped(Exception):
    pass


def list_footage(raw: Path, layout: str) -> Listing:
    try:
        return read_dataset(raw, layout=layout)
    except ReeltrainError as error:
        raise ReeltrainError(in_own_words(str(error))) from error


def in_own_words(message: str) -> str:
    """The readers' messages name the keys of a recipe."""
    message = message.replace("set data.encoding", "save it as UTF-8")
    return message.replace("data.layout=", "--layout ").replace("data.path", "RAW")


def digests_of(sources: Sequence[Source], workers: int) -> list[str | MediaError]:
    def digest(source: Source) -> str | MediaError:
        try:
            return read.content_digest(source)
        except MediaError as error:
            return error

    found = []
    with progress("Reading", len(sources)) as advance:
        for result in prefetch(digest, sources, workers):
            found.append(result)
            advance()
    return found


def share_out(sizes: dict[str, int], ranks: int) -> list[list[str]]:
    """The largest first, each to the rank that has least."""
    shares: list[list[str]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        rank = loads.index(min(loads))
        shares[rank].append(key)
        loads[rank] += sizes[key] + 1
    return shares


def worker_count(ranks_on_host: int = 1) -> int:
    return min(max((os.cpu_count() or 1) // ranks_on_host, 1), _MOST_WORKERS)


def analyse_all(
    files: dict[str, tuple[Source, int]],
    analyses: Analyses,
    workers: int,
    failed: Callable[[str, ReeltrainError], None],
    *,
    pictures: bool = True,
) -> None:
    """`files` has, by digest, a source and its size. A file that fails costs only itself."""
    units = {digest: size // _MEGABYTE + 1 for digest, (_, size) in files.items()}
    stopping, counting = threading.Event(), threading.Lock()

    with progress("Finding shots (MB)", sum(units.values())) as advance:

        def analyse(digest: str) -> ReeltrainError | None:
            source, done = files[digest][0], 0

            def tick(share: float) -> None:
                nonlocal done
                if stopping.is_set():  # or Ctrl-C would wait for the end of a long file
                    raise _Stopped
                with counting:
                    while done < int(min(share, 1) * units[digest]):
                        done += 1
                        advance(os.path.basename(str(source)))

            try:
                analyses.make(source, digest, pictures=pictures, tick=tick)
            except ReeltrainError as error:
                return error
            finally:
                tick(1)
            return None

        with closing(prefetch(analyse, files, workers)) as results:
            try:
                for digest, error in zip(files, results, strict=True):
                    if error:
                        failed(digest, error)
            finally:
                stopping.set()
