"""A log file for each rank."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reeltrain.errors import ReeltrainError


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """Copy the package's messages into `file`, along with the error that ends the block, if one does."""
    file.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("reeltrain")
    # Python prints warnings by itself only while there is no handler at all.
    handlers = [handler] if package.hasHandlers() or logging.lastResort is None else [handler, logging.lastResort]
    package.handlers += handlers
    try:
        yield
    except Exception as error:
        trace = None if isinstance(error, ReeltrainError) else (type(error), error, error.__traceback__)
        handler.handle(package.makeRecord(package.name, logging.ERROR, __file__, 0, "%s", (error,), trace))
        raise
    finally:
        for added in handlers:
            package.removeHandler(added)
        handler.close()
