"""The features of clips on disk, each worked out once."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from reeltrain.core.files import digest_of
from reeltrain.core.progress import progress
from reeltrain.core.threads import prefetch
from reeltrain.data.cache.folder import CacheFolder, claim, read_entry, write_entry
from reeltrain.data.media.read import DECODER_VERSION
from reeltrain.data.media.source import MediaError
from reeltrain.data.records import Skip
from reeltrain.sampling.metrics.clips import Cut
from reeltrain.sampling.metrics.detectors import Detector

_ROLE = "features"


class Described(NamedTuple):
    cuts: list[Cut]
    """Those that decoded."""
    features: np.ndarray
    """[N, D]"""
    skipped: list[Skip]


@dataclass
class FeatureCache:
    """It holds the pixels of one batch, and of one clip for each worker."""

    detector: Detector
    folder: CacheFolder
    workers: int
    _failures: dict[str, str] = field(default_factory=dict)

    def describe(self, cuts: Sequence[Cut], title: str) -> Described:
        keys = [self._key(cut) for cut in cuts]
        rows = {key: entry[_ROLE].numpy() for key in keys if (entry := read_entry(self.folder.entry(_ROLE, key)))}
        missing = {key: cut for key, cut in zip(keys, cuts, strict=True) if not (key in rows or key in self._failures)}
        rows |= self._extract(missing, title)
        found = [(cut, rows[key]) for cut, key in zip(cuts, keys, strict=True) if key in rows]
        skipped = [Skip(cut.name, self._failures[key]) for cut, key in zip(cuts, keys, strict=True) if key not in rows]
        return Described([cut for cut, _ in found], np.array([row for _, row in found], np.float32), skipped)

    def keep(self, cuts: Sequence[Cut], owner: Path) -> None:
        """`cache --prune` spares these for as long as `owner` exists."""
        keys = list(map(self._key, cuts))
        claim(self.folder, owner.absolute(), f"{_ROLE} {digest_of(keys)}", keys)

    def _key(self, cut: Cut) -> str:
        return digest_of(self.detector.digest, DECODER_VERSION, cut.key)

    def _extract(self, missing: dict[str, Cut], title: str) -> dict[str, np.ndarray]:
        rows: dict[str, np.ndarray] = {}
        batch: dict[str, np.ndarray] = {}
        with (
            progress(title, len(missing)) as advance,
            closing(prefetch(_read, missing.values(), self.workers)) as clips,
        ):
            for number, ((key, cut), clip) in enumerate(zip(missing.items(), clips, strict=True), start=1):
                if isinstance(clip, MediaError):
                    self._failures[key] = clip.reason
                else:
                    batch[key] = clip
                if batch and (number == len(missing) or len(batch) >= self.detector.batch_size(cut.clip.shape.frames)):
                    rows |= self._store(dict(zip(batch, self.detector.features(batch.values()), strict=True)))
                    batch.clear()
                advance()
        return rows

    def _store(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            for key, row in rows.items():
                write_entry(self.folder.entry(_ROLE, key), {_ROLE: torch.tensor(row)})
        except OSError as error:
            raise self.folder.unwritable(error) from error
        return rows


def _read(cut: Cut) -> np.ndarray | MediaError:
    try:
        return cut.read()
    except MediaError as error:
        return error
