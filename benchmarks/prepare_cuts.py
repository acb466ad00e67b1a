"""How well `prepare` finds known cuts and bars, beside FFmpeg's scdet filter at its default.

    python -m benchmarks.prepare_cuts OUT VIDEO... [--reels 6] [--seed 0] [--fixed 60]

Each VIDEO must be one shot, with no bars. Reels of 25 shots are spliced from them, in the new folder OUT.
Beside them go drawn clips from fixed cameras, with things that cross a plain floor. Each is one shot.
"""

import argparse
from collections import Counter
from itertools import pairwise
from pathlib import Path

import av
import av.filter

from reeltrain.prepare.manifest import read_rows
from reeltrain.prepare.run import Preparation
from tests.prepare.reels import NO_SHOT, bars_left, crossing, decode, judge, splice, write

BARS = [((0, 0),), ((0, 22),), ((0, 0), (0, 24), (40, 0), (108, 0))]


def scdet(path: Path) -> list[tuple[int, int]]:
    with av.open(str(path)) as container:
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(container.streams.video[0]), graph.add("scdet"), graph.add("buffersink")
        ).configure()
        cuts = [0]
        for number, frame in enumerate(container.decode(video=0)):
            graph.push(frame)
            cuts += [number] * ("lavfi.scd.time" in graph.pull().metadata)
    return list(pairwise([*cuts, number + 1]))


def fixed_cameras(out: Path, seeds: range) -> None:
    files = [write(out / f"fixed/{seed}.mp4", crossing(seed)) for seed in seeds]
    Preparation(out / "fixed", out / "dataset-fixed", {"seconds": 60, "captioner": "none"}).run()
    rows = Counter(row.path for row in read_rows(out / "dataset-fixed"))
    whole = {
        "prepare": sum(count == 1 for count in rows.values()),
        "scdet": sum(len(scdet(file)) == 1 for file in files),
    }
    for name, count in whole.items():
        print(f"{name}: {count} of {len(files)} fixed cameras are one shot")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--reels", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fixed", type=int, default=60)
    arguments = parser.parse_args()
    takes, out = [decode(video, end=300) for video in arguments.videos], arguments.out.absolute()
    joins, found, false, others, held = (Counter() for _ in range(5))
    for seed in range(arguments.seed, arguments.seed + arguments.reels):
        reel = splice(takes, seed, 25, BARS[seed % len(BARS)])
        file = write(out / f"reel-{seed}.mp4", reel.frames)
        Preparation(file, out / f"dataset-{seed}", {"seconds": 60, "captioner": "none"}).run()
        rows = [row for row in read_rows(out / f"dataset-{seed}") if row.left_out not in NO_SHOT]
        joins.update(kind for kind, *_ in reel.joins)
        for name, shots in (("prepare", [(row.start_frame, row.end_frame) for row in rows]), ("scdet", scdet(file))):
            missed, wrong = judge(reel, shots)
            found.update((name, join[0]) for join in reel.joins if join not in missed)
            false[name] += len(wrong)
            if name == "prepare" and (missed or wrong):
                print(f"{file.name}: missed {missed}, false {wrong}")
        kept = [row for row in rows if not row.left_out]
        others.update(kept=len(kept), barred=sum(max(bars_left(reel, row)) > 0 for row in kept))
        held.update(
            kind
            for row in kept
            for kind, first, clean in reel.joins
            if row.start_frame < first and clean < row.end_frame
        )
        others.update(overcropped=sum(min(bars_left(reel, row)) < -4 for row in kept))
    for name in ("prepare", "scdet"):
        shares = ", ".join(f"{kind} {found[name, kind]}/{count}" for kind, count in joins.items())
        print(f"{name}: {shares}; {false[name]} false")
    print(f"Of {others['kept']} kept shots, {others['barred']} keep a bar and {others['overcropped']} lose over 4 px.")
    print(f"Whole joins inside kept shots: {dict(held) or 'none'}.")
    fixed_cameras(out, range(arguments.seed, arguments.seed + arguments.fixed))


if __name__ == "__main__":
    main()
