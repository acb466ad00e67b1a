"""Time and peak memory of a LoRA step: the real `train`, interleaved with a plain loop and with DiffSynth.

python -m benchmarks.step_speed [--diffsynth PYTHON] [--size HEIGHT WIDTH] [KEY=VALUE]...
It runs on a GPU if there is one. The machine should be idle.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import reeltrain
from benchmarks.work import DEVICE, DIFFSYNTH_HELP, HARDWARE, Peer, spread, write_work
from tests.support.memory import tensor_memory
from tests.support.runs import metrics

# `train.recompute=all` alone spares the last block, which would flatter a shallow model.
VARIANTS = {
    "reeltrain, every block recomputed": "train.recompute=all train.recompute_blocks={}",
    "reeltrain, defaults": "",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--diffsynth", help=DIFFSYNTH_HELP)
    parser.add_argument("--size", type=int, nargs=2, default=(256, 256), help="of the 17 frames")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="for each variant in each round; the first is not counted")
    parser.add_argument("overrides", nargs="*", help="recipe keys for reeltrain, such as train.compile=true")
    arguments = parser.parse_args()
    size, steps, peers = tuple(arguments.size), arguments.steps, {}
    if arguments.diffsynth:
        peers["DiffSynth"] = Peer("diffsynth", arguments.layers, size, arguments.diffsynth)
    peers["diffusers + peft"] = Peer("plain", arguments.layers, size)
    seconds: dict[str, list[float]] = {name: [] for name in (*peers, *VARIANTS)}

    with tempfile.TemporaryDirectory() as scratch:
        common = write_work(Path(scratch), arguments.layers, size) + arguments.overrides

        def train(name: str, last_step: int) -> Path:
            own = [f"out={scratch}/{list(VARIANTS).index(name)}", f"train.steps={last_step}"]
            own += VARIANTS[name].format(arguments.layers).split()
            return reeltrain.train(reeltrain.Recipe.load(None, common + own))

        peaks = {name: peer.ask("memory") for name, peer in peers.items()}
        for name in VARIANTS:
            with tensor_memory(DEVICE) as memory:
                train(name, 2)
            peaks[name] = memory.peak
        for number in range(1, arguments.rounds + 1):
            for name, peer in peers.items():
                seconds[name] += peer.ask(steps - 1)
            for name in VARIANTS:
                rows = metrics(train(name, 2 + number * steps))[1 - steps :]
                seconds[name] += [row["step_seconds"] for row in rows]

    print(f"{HARDWARE}; {rows[0]['tokens']:,} tokens, {arguments.layers} layers")
    print(f"| Trainer | Step: median (range) | Peak tensors | {' | '.join(f'Against {name}' for name in peers)} |")
    for name, times in seconds.items():
        ratios = (f"{statistics.median(seconds[peer]) / statistics.median(times):.2f}" for peer in peers)
        print(f"| {name} | {spread(times)} | {peaks[name] / 2**20:,.0f} MiB | {' | '.join(ratios)} |")
    waiting = sum(row["data_seconds"] for row in rows) / sum(row["step_seconds"] for row in rows)
    print(f"Waiting for data: {waiting:.3%} of a step")


if __name__ == "__main__":
    main()
