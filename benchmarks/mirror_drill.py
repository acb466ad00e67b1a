"""Take runs' machines away at random moments: python -m benchmarks.mirror_drill [--trials N]

Each run has a mirror on an S3 server on the loopback address, behind a proxy that drops, delays and refuses requests.
Its process is killed and its folders are deleted, once or twice, and the same command runs on a new machine. The result
must equal the unbroken run bit for bit, and must have gone on from the last mirrored save.
"""

import argparse
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.clips import write_mixed_clips
from tests.support.mirror_drill import MirrorDrill
from tests.support.models import save_wan
from tests.support.stores import s3_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, s3_server() as endpoint:
        folder, losses = Path(scratch), []
        drill = MirrorDrill(save_wan(folder / "model"), write_mixed_clips(folder / "clips"), folder, endpoint)
        for trial in range(arguments.trials):
            losses += (own := drill.trial(folder / "trial", random.Random(f"{arguments.seed} {trial}")))
            shutil.rmtree(folder / "trial")
            print(f"{trial + 1} of {arguments.trials}: {own}", file=sys.stderr, flush=True)
    print(f"{arguments.trials} runs lost {len(losses)} machines, and all equal the unbroken run.")
    print("Losses by the step that was mirrored:", dict(sorted(Counter(loss.mirrored for loss in losses).items())))


if __name__ == "__main__":
    main()
