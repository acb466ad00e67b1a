"""How well a detector tells real clips from spoilt ones, and copies from new ones.

    python benchmarks/detectors.py DETECTOR ACTIONS [--count N]

ACTIONS holds person1-bend.mp4 and so on, of the Weizmann data set. Clips of four people are compared with four others'.
"""

import argparse
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageFilter

from reeltrain.sampling.metrics.detectors import load_detector
from reeltrain.sampling.metrics.distances import nearest
from reeltrain.sampling.metrics.scoring import COPY_RATIO, distances, with_error

ACTIONS = ("bend", "jack", "wave1", "wave2")
FRAMES = 16


def clips_of(folder: Path, people: range, count: int) -> list[np.ndarray]:
    """Any four in a row have each person and each action once."""
    clips = []
    for number in range(count):
        turn, place = divmod(number, len(people))
        with av.open(folder / f"person{people[place]}-{ACTIONS[(place + turn) % len(ACTIONS)]}.mp4") as file:
            clips.append(np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])[:FRAMES])
    return clips


def blurred(clip: np.ndarray, radius: float) -> np.ndarray:
    return np.stack([Image.fromarray(frame).filter(ImageFilter.GaussianBlur(radius)) for frame in clip])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("actions", type=Path)
    parser.add_argument("--count", type=int, default=16, choices=range(2, 17))
    options = parser.parse_args()
    detector, rng = load_detector(options.detector), np.random.default_rng(0)
    reference, others = (clips_of(options.actions, people, options.count) for people in (range(1, 5), range(5, 9)))
    real, started = detector.features(reference), time.process_time()
    sets = {
        "other people": others,
        "frozen": [clip[[0] * FRAMES] for clip in others],
        "shuffled": [clip[rng.permutation(FRAMES)] for clip in others],
        "blurred": [blurred(clip, 1.5) for clip in others],
        "soft copies": [blurred(clip, 0.5) for clip in reference],
    }
    for name, clips in sets.items():
        found = distances(features := detector.features(clips), real)
        neighbours = nearest(features, real, range(len(real)))
        own = sum(neighbour.row == number for number, neighbour in enumerate(neighbours))
        ratios = np.array([neighbour.ratio for neighbour in neighbours])
        print(
            f"{name:13} KVD {with_error(found['kvd'], found['kvd_error'])}, FVD {found['fvd']:.0f}; nearest to its own "
            f"number {own}, ratios {ratios.min():.2f} to {ratios.max():.2f}, copies {(ratios < COPY_RATIO).sum()}",
            flush=True,
        )
    print(f"{(time.process_time() - started) / len(sets) / options.count:.2f} CPU seconds a clip")


if __name__ == "__main__":
    main()
