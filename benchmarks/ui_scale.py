"""How quickly the web page answers for a large dataset.

    python -m benchmarks.ui_scale OUT [--clips N]

It prepares one small video in the new folder OUT, and lists it N times, under as many names and with long captions.
"""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from reeltrain.core.files import digest_of
from reeltrain.prepare.history import revising
from reeltrain.prepare.state import State
from tests.prepare.reels import scene, write
from tests.support.runs import COMMAND
from tests.ui.serving import serving


def fill(out: Path, clips: int) -> None:
    video = write(out / "raw/0.mp4", scene(0))
    subprocess.run([*COMMAND, "prepare", out / "raw", "--out", out / "set", "--captioner", "none"], check=True)
    state = State(out / "set")
    [facts] = state.digests.values()
    with revising(out / "set") as revision:
        rows = revision.rows
        for number in range(1, clips):
            os.link(video, out / f"raw/{number}.mp4")
            caption = f"clip {number}:" + " some words" * 30
            rows.append(rows[0].copy(number=0, path=f"../raw/{number}.mp4", caption=caption))
            state.digests[rows[-1].path] = facts
    state.save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--clips", type=int, default=10_000)
    options = parser.parse_args()
    out = options.out.resolve()
    fill(out, options.clips)
    print(f"Load average: {psutil.getloadavg()[0]:.1f}, on {psutil.cpu_count()} cores")
    with serving(out) as server:
        process, bases = psutil.Process(server.process.pid), [digest_of("")]

        def report(title: str, ask: Callable[[], object], times: int = 5) -> None:
            seconds, busy = [], sum(process.cpu_times()[:2])
            for _ in range(times):
                started = time.perf_counter()
                ask()
                seconds.append(time.perf_counter() - started)
            busy = (sum(process.cpu_times()[:2]) - busy) / times
            print(
                f"{title}: {statistics.median(seconds):.3f} s, at most {max(seconds):.3f}; the server's CPU {busy:.3f}"
            )

        def show(**query: object) -> str:
            screen: str = server.get("/dataset", path="set", **query).text
            assert "<video" in screen
            return screen

        def change(route: str, **fields: object) -> dict[str, str]:
            reply: dict[str, str] = server.post(route, path="set", **fields)
            assert not reply.keys() & {"error", "ask"}, reply
            show()
            return reply

        def caption() -> None:
            bases.append(change("/clip/caption", key=key, caption=str(time.time()), base=bases[-1])["base"])

        def after_an_editor() -> None:
            os.utime(out / "set/metadata.csv")
            caption()

        report("The first page", show, 1)
        key, ends = re.findall('data-key="(.*?)"', show())[0], itertools.count(20)
        report("A later page", lambda: show(page=200))
        report("A search", lambda: show(find="clip 99"))
        report("One clip, large", lambda: show(clip=key))
        print("With the page again:")
        report("Saving the first caption", caption, 1)
        report("Saving a caption", caption, 20)
        report("Trimming a clip", lambda: change("/clip/trim", key=key, end=next(ends)))
        report("Undoing that", lambda: change("/dataset/undo"))
        report("Saving a caption just after another program wrote the manifest", after_an_editor)
        report("Changing all captions", lambda: change("/dataset/bulk", how="after", new="more", confirmed="yes"))
        report("Undoing that", lambda: change("/dataset/undo"))


if __name__ == "__main__":
    main()
