"""Time and peak memory of a LoRA step: the real `train`, interleaved with a plain loop and with DiffSynth.

python -m benchmarks.step_speed [--case CASE] [--diffsynth PYTHON] [KEY=VALUE]...
It runs on a GPU if there is one. The machine should be idle.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks.work import DIFFSYNTH_HELP, HARDWARE, Work, Worker, peer, spread, write_work
from reeltrain.planning.choice import GIB, usable

CASES = {
    "scale": Work(15, 81, 208, 320, scale=6),  # 5,460 tokens at width 256, as Wan 1.3B has 32,760 at 1,536
    "real": Work(2, 81, 480, 832),
    "small": Work(4, 17, 256, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, default="scale")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--diffsynth", help=DIFFSYNTH_HELP)
    parser.add_argument("--rounds", type=int, default=5, help="in each, every trainer makes one step")
    parser.add_argument("--compiled", action="store_true", help="the blocks of every trainer")
    parser.add_argument("--no-memory", action="store_true", help="skip the steps that measure it, which also warm up")
    parser.add_argument("--also", action="append", default=[], metavar="KEYS", help="another row, with these keys")
    parser.add_argument("overrides", nargs="*", help="recipe keys for reeltrain, such as train.attention=cudnn")
    arguments = parser.parse_args()
    work = CASES[arguments.case]._replace(layers=arguments.layers or CASES[arguments.case].layers)
    peers = {"diffusers + peft": peer("plain", work, compiled=arguments.compiled)}
    if arguments.diffsynth:
        peers["DiffSynth"] = peer("diffsynth", work, arguments.diffsynth, compiled=arguments.compiled)

    def peaks_of(workers: dict[str, Worker]) -> dict[str, float]:
        return {name: math.nan if arguments.no_memory else worker.ask("memory") for name, worker in workers.items()}

    peaks = peaks_of(peers)
    limit = f"train.memory_gib={min(peaks.values()) / usable(GIB)}"
    variants = {"as given": []} if arguments.no_memory else {"in that memory": [limit]}
    variants |= {keys: keys.split() for keys in arguments.also}

    with tempfile.TemporaryDirectory() as scratch:
        common = [*write_work(Path(scratch), work), f"train.compile={arguments.compiled}", *arguments.overrides]
        ours = {
            f"reeltrain, {name}": Worker(sys.executable, "stepper", [*common, *keys, f"out={scratch}/{number}"])
            for number, (name, keys) in enumerate(variants.items())
        }
        peaks |= peaks_of(ours)
        workers = peers | ours
        rounds = [{name: worker.ask("step") for name, worker in workers.items()} for _ in range(arguments.rounds)]
        for worker in workers.values():
            worker.close()

    seconds = {name: [rows[name]["step_seconds"] for rows in rounds] for name in workers}
    steps = [rows[name] for rows in rounds for name in ours]
    print(f"{HARDWARE}; {steps[0]['tokens']:,} tokens, {work.layers} layers")
    print(f"| Trainer | Seconds | Peak tensors | {' | '.join(f'Against {name}' for name in peers)} |")
    for name, times in seconds.items():
        # Each ratio is taken within a round, since a machine's speed drifts.
        ratios = (spread([a / b for a, b in zip(seconds[other], times, strict=True)]) for other in peers)
        print(f"| {name} | {spread(times)} | {peaks[name] / 2**20:,.0f} MiB | {' | '.join(ratios)} |")
    waited, whole = (sum(row[key] for row in steps) for key in ("data_seconds", "step_seconds"))
    print(f"Waiting for data: {waited / whole:.3%}")


if __name__ == "__main__":
    main()
