"""How quickly the web page answers for a large dataset.

    python -m benchmarks.ui_scale OUT [--clips N]

It prepares one small video in the new folder OUT, and lists it N times, under as many names and with long captions.
"""

import argparse
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from reeltrain.core.files import digest_of
from reeltrain.prepare.history import editing
from reeltrain.prepare.state import State
from reeltrain.ui.manifests import key_of
from tests.prepare.reels import scene, write
from tests.support.runs import COMMAND
from tests.ui.serving import serving


def fill(out: Path, clips: int) -> None:
    video = write(out / "raw/0.mp4", scene(0))
    subprocess.run([*COMMAND, "prepare", out / "raw", "--out", out / "set", "--captioner", "none"], check=True)
    state = State(out / "set")
    [facts] = state.digests.values()
    with editing(out / "set") as rows:
        for number in range(1, clips):
            os.link(video, out / f"raw/{number}.mp4")
            rows.append(replace(rows[0], path=f"../raw/{number}.mp4", caption=f"clip {number}: " + "some words " * 30))
            state.digests[rows[-1].path] = facts
    state.save()


def report(title: str, ask: Callable[[], object], times: int = 5) -> None:
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        ask()
        seconds.append(time.perf_counter() - started)
    print(f"{title}: {statistics.median(seconds):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--clips", type=int, default=10_000)
    options = parser.parse_args()
    out = options.out.resolve()
    fill(out, options.clips)
    with serving(out) as server:

        def show(**query: object) -> None:
            assert re.search("<video", server.get("/dataset", path="set", **query).text)

        def edit() -> None:
            fields = {"key": key_of(first, 0), "caption": str(time.time()), "base": digest_of(""), "confirmed": "yes"}
            assert "note" in server.post("/clip/caption", path="set", **fields)
            show()

        def edit_all() -> None:
            assert "note" in server.post("/dataset/bulk", path="set", how="after", new="more", confirmed="yes")
            show()

        with editing(out / "set") as rows:
            first = rows[0]
        report("The first page", show, 1)
        report("A later page", lambda: show(page=200))
        report("A search", lambda: show(find="clip 99"))
        report("Saving a caption, and the page again", edit)
        report("Changing all captions, and the page again", edit_all)


if __name__ == "__main__":
    main()
