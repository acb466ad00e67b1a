"""Kill runs with SIGKILL at random moments, and resume them: python -m benchmarks.fault_drill [--kills N]

Half run in one process, and half on two sharded ranks of which one is killed. Each starts with an empty cache. A
resumed run must equal the unbroken one bit for bit: losses, gradient norms, weights, average and optimizer state.
"""

import argparse
import itertools
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.clips import write_mixed_clips
from tests.support.drill import MOMENTS, Drill
from tests.support.models import save_wan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, clips = save_wan(folder / "model"), write_mixed_clips(folder / "clips")
        for ranks, kills in ((1, arguments.kills // 2), (2, -(-arguments.kills // 2))):
            drill, hits, moments = Drill(model, clips, folder / str(ranks), ranks), Counter(), itertools.cycle(MOMENTS)
            while hits.total() < kills:
                if interrupted := drill.kill_and_resume(folder / "trial", next(moments), chance):
                    hits[interrupted] += 1
                shutil.rmtree(folder / "trial")
            print(f"{ranks} rank(s): {kills} kills, all resumed exactly. They interrupted: {dict(hits)}", flush=True)


if __name__ == "__main__":
    main()
