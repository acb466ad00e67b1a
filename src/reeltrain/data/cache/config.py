import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from reeltrain.core.section import AltersData, Count, MayChange, Section, UserPath


def default_folder() -> Path:
    if folder := os.environ.get("REELTRAIN_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reeltrain"


def fetched_runs() -> Path:
    """The folder with what commands have read of mirrors."""
    return default_folder().expanduser() / "mirrors"


class CacheConfig(Section):
    """Latents and text embeddings on disk. Any number of runs can share one cache."""

    dir: MayChange[UserPath] = Field(default_factory=default_folder)
    """The default is `$REELTRAIN_CACHE`, or else `~/.cache/reeltrain`."""
    latents: AltersData[bool] = True
    """False encodes clips at every step, so that each epoch draws new windows, crops and masks."""
    variants: AltersData[Annotated[Count, Field(le=10_000)] | None] = None
    """How many versions of each clip are cached, each with its own random window, crop and flip. The default is 1 with
    no augmentation, 2 with only a flip, and else 4."""
