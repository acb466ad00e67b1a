"""Time and peak memory of a LoRA step: the real `train`, interleaved with a plain loop and with DiffSynth.

python -m benchmarks.step_speed [--diffsynth PYTHON] [--size HEIGHT WIDTH] [KEY=VALUE]...
It runs on a GPU if there is one. The machine should be idle.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.work import DIFFSYNTH_HELP, HARDWARE, Worker, peer, spread, write_work

MODES = ("eager", "compiled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--diffsynth", help=DIFFSYNTH_HELP)
    parser.add_argument("--size", type=int, nargs=2, default=(256, 256), help="of the 17 frames")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7, help="in each, every trainer makes one step")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="`auto` compiles any long run")
    parser.add_argument("overrides", nargs="*", help="recipe keys for reeltrain, such as train.attention=cudnn")
    arguments = parser.parse_args()
    size, layers, peers = tuple(arguments.size), arguments.layers, {}
    if arguments.diffsynth:
        peers["DiffSynth"] = peer("diffsynth", layers, size, arguments.diffsynth)
    peers["diffusers + peft"] = peer("plain", layers, size)
    # `train.recompute=all` alone spares the last block, which would flatter a shallow model.
    every_block = ["train.recompute=all", f"train.recompute_blocks={layers}"]
    variants = {
        f"{name}, {mode}": [*keys, f"train.compile={mode == 'compiled'}"]
        for name, keys in (("every block recomputed", every_block), ("defaults", []))
        for mode in arguments.modes
    }

    with tempfile.TemporaryDirectory() as scratch:
        common = write_work(Path(scratch), layers, size) + arguments.overrides
        workers = peers | {
            f"reeltrain, {name}": Worker(sys.executable, "stepper", [*common, *keys, f"out={scratch}/{name}"])
            for name, keys in variants.items()
        }
        peaks = {name: worker.ask("memory") for name, worker in workers.items()}
        rounds = [{name: worker.ask("step") for name, worker in workers.items()} for _ in range(arguments.rounds)]
        for worker in workers.values():
            worker.close()

    seconds = {name: [rows[name]["step_seconds"] for rows in rounds] for name in workers}
    ours = [rows[f"reeltrain, defaults, {arguments.modes[-1]}"] for rows in rounds]
    print(f"{HARDWARE}; {ours[0]['tokens']:,} tokens, {layers} layers")
    print(f"| Trainer | Seconds | Peak tensors | {' | '.join(f'Against {name}' for name in peers)} |")
    for name, times in seconds.items():
        # Each ratio is taken within a round, since a machine's speed drifts.
        ratios = (spread([a / b for a, b in zip(seconds[other], times, strict=True)]) for other in peers)
        print(f"| {name} | {spread(times)} | {peaks[name] / 2**20:,.0f} MiB | {' | '.join(ratios)} |")
    print(
        f"Waiting for data: {sum(row['data_seconds'] for row in ours) / sum(row['step_seconds'] for row in ours):.3%}"
    )


if __name__ == "__main__":
    main()
