"""What shorter clips and 8-bit arithmetic do to a LoRA: python -m benchmarks.approximate BASE [--also KEYS]...

It trains the LoRA of `benchmarks.identity` on whole clips, exactly and with each case's keys. Every checkpoint gets the
loss of `eval` on those clips: at fixed noise, with full attention. A case needs as many more steps as it takes to reach
the exact run's loss. `benchmarks.step_speed --also KEYS` says what such a step costs on a long clip.
"""

import argparse
import math
from itertools import pairwise
from pathlib import Path

import reeltrain
from benchmarks import identity
from reeltrain.results.trained import TrainedModel
from reeltrain.training.evaluation import evaluate

EVERY, LAST, MARKS = 25, 325, (100, 200)
CASES = {
    "Exact": [],
    "int8": ["train.matmul=int8"],
    "Stages": ["stages=[{steps: 100, data.frames: 4}, {steps: 125, data.frames: 8}, {steps: 100}]"],
}


def losses(keys: list[str]) -> list[float]:
    saving = [f"train.steps={LAST}", f"checkpoint.every={EVERY}", "checkpoint.keep=null"]
    run = reeltrain.train(reeltrain.Recipe.load(None, [*keys, *saving]))
    steps = sorted(run.glob("checkpoints/step-*"))
    return [evaluate(TrainedModel.open(step), all_items=True)[0].loss for step in steps]


def steps_to(loss: float, curve: list[float]) -> float:
    """Until it first gets there. Between checkpoints, a straight line."""
    for number, (before, after) in enumerate(pairwise(curve), start=1):
        if after <= loss:
            return EVERY * (number + (before - loss) / (before - after))
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", type=Path)
    parser.add_argument("--also", action="append", default=[], metavar="KEYS", help="Another case, with these keys")
    parser.add_argument("--minutes", type=float, default=identity.MINUTES, help="For BASE, if it is not there")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/approximate"))
    options = parser.parse_args()
    common = identity.lora_keys(options.base, options.minutes, options.out)

    print("| Case | Seed |", *(f"Loss at step {mark} | Steps to the exact run's |" for mark in MARKS))
    for seed in options.seeds:
        exact: list[float] = []
        for number, (name, keys) in enumerate((CASES | {keys: keys.split() for keys in options.also}).items()):
            out = options.out / f"{number}-{seed}"
            curve = losses([*common, f"train.seed={seed}", f"out={out}", *keys])
            exact, places = exact or curve, [mark // EVERY - 1 for mark in MARKS]
            cells = (f"{curve[at]:.4f} | {steps_to(exact[at], curve):.0f} |" for at in places)
            print(f"| {name} | {seed} |", *cells, flush=True)


if __name__ == "__main__":
    main()
