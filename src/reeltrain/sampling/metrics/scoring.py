"""`score`: the distance between two sets of videos, with all that is needed to compare it with another."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of
from reeltrain.data.records import Skip
from reeltrain.data.remote import base_of
from reeltrain.sampling.metrics.clips import PAPERS_COUNT, PRESETS, Cut, Footage, Protocol, usual_fps
from reeltrain.sampling.metrics.detectors import ClipFeatures, FeatureCache
from reeltrain.sampling.metrics.distances import frechet_distance, kernel_distance, nearest, standard_error

logger = logging.getLogger(__name__)

VERSION = 1
COPY_RATIO = 0.5
"""A sample this much nearer to one training clip than to any other may be its copy."""
COPY_LIKENESS = 0.93
"""It is one if their pixels correlate this well too. A detector of motion puts all who wave in one place."""
_LIKENESS_SIDE = 32
_RATE_TOLERANCE = 0.1
_SIZE_TOLERANCE = 0.8


def distances(generated: np.ndarray, real: np.ndarray) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for name, distance in (("fvd", frechet_distance), ("kvd", kernel_distance)):
        figures |= {name: distance(generated, real), f"{name}_error": standard_error(distance, generated, real)}
    return figures | {"too_few_for_fvd": min(len(generated), len(real)) <= real.shape[1]}


def with_error(value: float, error: float | None) -> str:
    return f"{value:.5g}" if error is None else f"{value:.5g} +/- {float(f'{error:.2g}'):g}"


@dataclass
class Scorer:
    """Scores videos against real clips, whose features come first so that mistakes show before any sampling."""

    cache: FeatureCache
    protocol: Protocol
    preset: str | None
    footage: Footage
    real: ClipFeatures

    @classmethod
    def against(cls, footage: Footage, protocol: Protocol, preset: str | None, cache: FeatureCache) -> "Scorer":
        size = protocol.size or min(footage.usual_side, cache.detector.side)
        cuts = footage.cuts(
            size, protocol.seed, count=protocol.count, offset=protocol.real_offset, choice=protocol.real_choice
        )
        cache.keep(cuts, Path(base_of(str(footage.config.require_path()))))
        real = _two_or_more(cache.describe(cuts, "Real clips"), footage)
        return cls(cache, replace(protocol, size=size), preset, footage, real)

    @property
    def size(self) -> int:
        return self.protocol.size or self.cache.detector.side

    def every_cut(self, footage: Footage) -> list[Cut]:
        """Returns a clip of every video, cut as the real ones are."""
        return footage.cuts(self.size, self.protocol.seed, offset=self.protocol.real_offset)

    def score(self, footage: Footage, training: Sequence[Cut], training_path: Path | str | None) -> dict[str, Any]:
        """Returns what `score --json` prints. Copies are searched for only if there are `training` clips."""
        detector, real = self.cache.detector, self.real
        cuts = footage.cuts(self.size, self.protocol.seed, count=self.protocol.count)
        generated = _two_or_more(self.cache.describe(cuts, "Generated clips"), footage)
        sides = {"generated": _side(footage, generated), "real": _side(self.footage, real)}
        width = real.features.shape[1]
        result = distances(generated.features, real.features) | {
            "features": {
                "name": str(detector.location),
                "kind": detector.kind,
                "digest": detector.digest,
                "width": width,
            },
            "protocol": {"preset": self.preset, **asdict(self.protocol), "crop": "center"}
            | {"kernel": f"(a.b / {width} + 1)^3"},
            **sides,
        }
        if training and training_path:
            self.cache.keep(training, Path(base_of(str(training_path))))
            result |= _copying(generated, self.cache.describe(training, "Training clips"), training_path)
        return result | {"warnings": self._warnings(result), "version": VERSION}

    def _warnings(self, result: dict[str, Any]) -> list[str]:
        generated, real, width = result["generated"], result["real"], result["features"]["width"]
        fewest, notes = min(generated["clips"], real["clips"]), []
        for side in (generated, real, result.get("training")):
            if side and (skipped := side["skipped"]):
                notes.append(
                    f"{count_of(len(skipped), 'file')} of {side['path']} left out, such as {skipped[0]['path']}: "
                    f"{skipped[0]['reason']}"
                )
        if result["too_few_for_fvd"]:
            notes.append(
                f"{fewest:,} clips are too few for FVD, which needs more than its {width:,} features on each side, "
                "and comes out far too high with fewer. Use KVD, which is unbiased."
            )
        elif fewest < PAPERS_COUNT:
            notes.append(f"FVD falls as clips are added. Compare this one only with others of {fewest:,} clips.")
        if self.preset:
            return notes + self._unlike_papers(fewest)
        if generated["fps"] and real["fps"] and abs(generated["fps"] / real["fps"] - 1) > _RATE_TOLERANCE:
            notes.append(
                f"The generated clips are read at {generated['fps']:g} fps and the real ones at {real['fps']:g}, so "
                f"their speeds differ. --fps {min(generated['fps'], real['fps']):g} reads both at one rate."
            )
        if generated["side"] < _SIZE_TOLERANCE * min(self.size, real["side"]):
            notes.append(
                f"The generated clips are enlarged from {generated['side']} to {self.size} pixels, which counts as "
                f"blur. --size {generated['side']} compares both at their size."
            )
        return notes

    def _unlike_papers(self, fewest: int) -> list[str]:
        published = PRESETS[self.preset or ""]
        differences = [
            f"it has {what}"
            for differs, what in (
                (self.cache.detector.kind != "i3d", "another detector than I3D (--features i3d_torchscript.pt)"),
                (fewest != PAPERS_COUNT, f"{fewest:,} clips in place of {PAPERS_COUNT:,}"),
                (replace(self.protocol, seed=0, count=PAPERS_COUNT) != published, "settings of its own"),
            )
            if differs
        ]
        return [f"This is not the published {self.preset} protocol: {', and '.join(differences)}."] * bool(differences)


def _two_or_more(described: ClipFeatures, footage: Footage) -> ClipFeatures:
    if len(described.cuts) < 2:
        reasons = "".join(f"\n  {skip.path}: {skip.reason}" for skip in described.skipped[:5])
        raise ReeltrainError(f"Fewer than 2 videos of {footage.config.path} can be decoded. Repair them.{reasons}")
    return described


def _side(footage: Footage, described: ClipFeatures) -> dict[str, Any]:
    return {
        **_listed(footage.config.require_path(), described, footage.skipped),
        "side": footage.usual_side,
        "fps": usual_fps(described.cuts),
    }


def _listed(path: Path | str, described: ClipFeatures, skipped: Sequence[Skip] = ()) -> dict[str, Any]:
    return {"path": str(path), "clips": len(described.cuts), "skipped": [*map(asdict, [*skipped, *described.skipped])]}


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the correlation of two clips [T, H, W, 3] at thumbnail size, where blur and noise hardly count."""

    def centred(clip: np.ndarray) -> np.ndarray:
        small = np.array([Image.fromarray(frame).resize((_LIKENESS_SIDE,) * 2, Image.Resampling.BOX) for frame in clip])
        return (small - small.mean((0, 1, 2))).ravel()

    a, b = centred(first), centred(second)
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / norms) if norms else float(np.array_equal(a, b))


def _copying(generated: ClipFeatures, training: ClipFeatures, path: Path | str) -> dict[str, Any]:
    """Returns the nearest training clips, copies first. Windows and duplicates of one video count as one clip."""
    rows = []
    if training.cuts:
        _, videos = np.unique([cut.item.digest for cut in training.cuts], return_inverse=True)
        rows = [
            {
                "sample": sample.name,
                "clip": training.cuts[row].name,
                "first_frame": training.cuts[row].first_frame,
                "distance": distance,
                "ratio": ratio,
                "copy": not distance
                or (
                    ratio is not None
                    and ratio < COPY_RATIO
                    and likeness(sample.read(), training.cuts[row].read()) >= COPY_LIKENESS
                ),
            }
            for sample, (row, distance, ratio) in zip(
                generated.cuts, nearest(generated.features, training.features, videos), strict=True
            )
        ]
    return {
        "training": _listed(path, training),
        "copies": sum(bool(row["copy"]) for row in rows),
        "nearest": sorted(rows, key=lambda row: (not row["copy"], row["distance"])),
    }
