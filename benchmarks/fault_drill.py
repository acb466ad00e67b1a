"""Kill and disturb runs at random moments, and resume them: python -m benchmarks.fault_drill [--faults N]

The faults take turns: SIGKILL at four kinds of moment, a full disk, SIGHUP, a moved run folder, a deleted cache, a lost
index.json and a clip that is replaced while the cache fills. A third of the runs have two sharded ranks, and the rest
one process. Each starts with an empty cache. A resumed run must equal the unbroken one bit for bit: losses, gradient
norms, weights, average and optimizer state.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.clips import write_mixed_clips
from tests.support.drill import FAULTS, MOMENTS, Drill
from tests.support.models import save_wan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", dest="faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[1, 2], default=[1, 2], help="run only these parts")
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, clips = save_wan(folder / "model"), write_mixed_clips(folder / "clips")
        for ranks in arguments.ranks:
            faults = arguments.faults // 3 if ranks == 2 else arguments.faults - arguments.faults // 3
            drill, hits, moments = (
                Drill(model, clips, folder / str(ranks), ranks),
                Counter(),
                itertools.cycle(MOMENTS + FAULTS),
            )
            while hits.total() < faults:
                trial = drill.kill_and_resume if (fault := next(moments)) in MOMENTS else drill.disturb_and_resume
                if interrupted := trial(folder / "trial", fault, chance):
                    hits[interrupted] += 1
                    print(f"{ranks} rank(s): {hits.total()} of {faults}", end="\r", file=sys.stderr, flush=True)
                shutil.rmtree(folder / "trial")
            print(f"{ranks} rank(s): {faults} faults, all resumed exactly: {dict(hits)}", flush=True)


if __name__ == "__main__":
    main()
