"""Time to quality on real footage: python -m benchmarks.quality [CASE]... [KEY=VALUE]...

Each case trains from scratch on six people of ../shared/actions, in clips of 16 x 64 x 64 at every second frame. It is
stopped by the clock at each of `--minutes`, and resumed. The clock counts starting, encoding and saving, not scoring.

At each stop it makes 32 videos, eight of each action. KVD is on I3D's logits, against three people that it never saw.
An action is recognised if a ridge classifier on those logits, fitted on the six people's real clips, names it.
"""

import argparse
import csv
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import reeltrain
from benchmarks import i3d
from reeltrain.core.files import digest_of
from reeltrain.data.cache.config import default_folder
from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.metrics.detectors import Detector, load_detector
from reeltrain.sampling.metrics.distances import kernel_distance, standard_error
from reeltrain.sampling.pipeline import Model
from reeltrain.training.stopping import Stopped

ACTIONS = Path(__file__).resolve().parents[2] / "shared" / "actions"
FRAMES, STRIDE, SIDE = 16, 2, 64
WINDOWS = 4
HELD_OUT = {"person7", "person8", "person9"}
COMMON = f"""model.name=tiny data.frames={FRAMES} data.stride={STRIDE} data.resolution={SIDE} data.window=random
    cache.variants=32 train.precision=fp32 train.compile=false train.steps=1000000 checkpoint.every=null
    checkpoint.keep=1 validation.prompts=[] validation.every=1000000"""
# The originals' objectives send noise through the network, so it must be wider than a patch has values.
_ORIGINALS = """model.vae=pixels model.config.num_attention_heads=8 model.config.ffn_dim=512
    model.config.patch_size=[1,8,8] optimizer.name=adamw optimizer.lr=3e-3 train.batch_size=2 objective.stratify=false
    ema.decay=0.995"""
CASES = {
    "default": "",
    "pixels": "model.vae=pixels",
    "flow": f"{_ORIGINALS} objective.prediction=velocity objective.logit_mean=0 objective.logit_std=1",
    "shifted-flow": f"{_ORIGINALS} objective.prediction=velocity objective.time_density=uniform objective.shift=5",
    "ddpm": f"{_ORIGINALS} objective.kind=ddpm objective.prediction=velocity objective.weighting=min_snr",
}


class Clips(NamedTuple):
    """Windows of real clips, by their features."""

    features: np.ndarray
    actions: np.ndarray
    people: np.ndarray

    def of(self, people: set[str]) -> "Clips":
        return Clips(*(column[np.isin(self.people, list(people))] for column in self))


def rows() -> list[dict[str, str]]:
    with (ACTIONS / "metadata.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def windows(row: dict[str, str]) -> list[np.ndarray]:
    source, span = Source(str(ACTIONS / row["path"])), (FRAMES - 1) * STRIDE + 1
    info = read.probe(source)
    frames = read.read_frames(source, info, range(info.frames), (SIDE, SIDE))
    starts = np.linspace(0, info.frames - span, WINDOWS).round().astype(int)
    return [frames[start : start + span : STRIDE] for start in starts]


@cache
def detector() -> Detector:
    return load_detector(i3d.fetch())


@cache
def real_clips() -> Clips:
    file = default_folder() / "benchmarks" / f"actions-{digest_of(rows(), FRAMES, STRIDE, SIDE, WINDOWS)}.npy"
    if not file.exists():
        np.save(file, detector().features([window for row in rows() for window in windows(row)]))
    return Clips(np.load(file), *(np.repeat([row[key] for row in rows()], WINDOWS) for key in ("label", "person")))


def ridge(features: np.ndarray, labels: np.ndarray, penalty: float = 10.0) -> Callable[[np.ndarray], np.ndarray]:
    """A classifier, as a function from features to labels."""
    names, mean = np.unique(labels), features.mean(0)
    centred, wanted = features - mean, (labels[:, None] == names) - 1 / len(names)
    weights = centred.T @ np.linalg.solve(centred @ centred.T + penalty * np.eye(len(centred)), wanted)
    return lambda others: names[((others - mean) @ weights).argmax(1)]


def write_manifest(file: Path, chosen: list[dict[str, Any]]) -> list[str]:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps([{"path": row["path"], "caption": row["caption"]} for row in chosen]), encoding="utf-8")
    return [f"data.path={file}", f"data.root={ACTIONS}"]


def train_for(minutes: float, settings: list[str]) -> float:
    """Returns the minutes that it took."""
    started = time.monotonic()
    with suppress(Stopped):
        reeltrain.train(reeltrain.Recipe.load(None, [*settings, f"train.max_minutes={minutes}"]))
    return (time.monotonic() - started) / 60


def generate(model: Model, prompts: list[str], sheet: Path) -> list[np.ndarray]:
    """Video n has seed n. The sheet shows three frames of each."""
    videos = [video.frames for video in model.sample_many([{"prompt": p, "seed": n} for n, p in enumerate(prompts)])]
    strips = [np.hstack(video[2::5]) for video in videos]
    Image.fromarray(np.vstack([np.hstack(strips[first : first + 4]) for first in range(0, len(strips), 4)])).save(sheet)
    return videos


def score(features: np.ndarray, actions: np.ndarray) -> str:
    real = real_clips()
    known, unseen = real.of(set(real.people) - HELD_OUT), real.of(HELD_OUT).features
    right = (ridge(known.features, known.actions)(features) == actions).sum()
    error = standard_error(kernel_distance, features, unseen)
    return f"{kernel_distance(features, unseen):.0f} ± {error:.0f} | {right} of {len(actions)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="*", metavar="CASE|KEY=VALUE", help=f"Cases: {', '.join(CASES)}")
    parser.add_argument("--minutes", type=float, nargs="+", default=[3, 9, 30])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("runs/quality"), help="For the runs, and sheets of samples")
    options = parser.parse_args()
    overrides = [argument for argument in options.arguments if "=" in argument]
    cases = [argument for argument in options.arguments if "=" not in argument] or ["default"]
    data = write_manifest(options.out / "six.json", [row for row in rows() if row["person"] not in HELD_OUT])
    captions = {row["label"]: row["caption"] for row in rows()}
    actions = np.tile(sorted(captions), 8)
    known = real_clips().of(set(real_clips().people) - HELD_OUT)

    print("| Case | Seed | Minutes | Steps | KVD | Recognised |\n|---|---|---|---|---|---|")
    print(f"| The real training clips | | | | {score(known.features, known.actions)} |", flush=True)
    for case in cases:
        for seed in options.seeds:
            out, spent = options.out / f"{case}-{digest_of(overrides)[:6]}-{seed}", 0.0
            if out.exists():
                raise SystemExit(f"{out} holds a run whose time is not known. Delete it, or name another --out.")
            settings = [*COMMON.split(), *CASES[case].split(), *data, *overrides, f"train.seed={seed}"]
            for minutes in sorted(options.minutes):
                spent += train_for(minutes - spent, [*settings, f"out={out}", f"cache.dir={out / 'cache'}"])
                videos = generate(reeltrain.load(out), [captions[a] for a in actions], out / f"{minutes:g}-min.png")
                name, step = " ".join([case, *overrides]), RunFolder(out).steps()[-1]
                result = score(detector().features(videos), actions)
                print(f"| {name} | {seed} | {spent:.1f} | {step:,} | {result} |", flush=True)


if __name__ == "__main__":
    main()
