"""A LoRA step on Wan beside compiled diffusers + peft, with its kernels by group: python -m benchmarks.gpu

It is sized for ten minutes on an H100 with 16 cores and 128 GiB of RAM. Each row is a process of the real `train`, or
of a peer, with random weights. The rows of a wave start and compile together, and are then timed one at a time. Without
a GPU it rehearses at small sizes. With --count it needs no GPU, and counts each row's launches, bytes and FLOPs.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.profiles import BACKWARD, FORWARD, GROUPS
from benchmarks.work import DEVICE, HARDWARE, Process, Work, Worker, WorkerError, peer, write_work
from reeltrain.core.errors import first_line
from reeltrain.planning.choice import GIB

CLIP, STILL, LARGE = Work(30, 81, 480, 832), Work(30, 1, 480, 832), Work(40, 81, 480, 832, heads=40, ffn=13824)
COMPILED, KEPT = "train.compile=true", "train.recompute=keep_attention"
SLICED = "train.slice_tokens=4095"
BOTH = "train.attention_gradient=sampled train.attention_share=0.25 train.matmul=fp8"
SMALL_CARD = "train.memory_gib=22.5 train.host_memory_gib=56"
_TIMED_SECONDS, _TIMED_STEPS = 4, 15
_WAVE_SHARE = 0.4  # of the time limit, for a wave to get ready


class Row(NamedTuple):
    title: str
    work: Work
    wave: int | None
    """With None, the row is only counted."""
    keys: str | None = None
    """With None, the row is the peer's."""
    counted: str = ""
    """The memory settings with which its block is counted."""


ROWS = {
    "peer": Row("Wan 1.3B: diffusers + peft, compiled", CLIP, 0),
    "exact": Row("Wan 1.3B, exact, in 22 GiB", CLIP, 0, f"{COMPILED} train.memory_gib=22", KEPT),
    "lean": Row("The same, in the peer's 10.5 GiB", CLIP, 0, f"{COMPILED} train.memory_gib=10.5", f"{KEPT} {SLICED}"),
    "both": Row("In 22 GiB, sampled and in fp8", CLIP, 1, f"{COMPILED} train.memory_gib=22 {BOTH}", KEPT),
    "still-peer": Row("A still: diffusers + peft, compiled", STILL, 0),
    "still": Row("A still, at the defaults", STILL, 0, "train.memory_gib=16", "train.recompute=none"),
    "still-compiled": Row("A still, compiled", STILL, 0, f"{COMPILED} train.memory_gib=16", "train.recompute=none"),
    "14b-peer": Row("Wan 14B: diffusers + peft, compiled", LARGE, None),
    "14b": Row("Wan 14B in 24 GB", LARGE, 1, f"{COMPILED} {SMALL_CARD}", f"{KEPT} {SLICED}"),
    "14b-both": Row("The same, sampled and in fp8", LARGE, 1, f"{COMPILED} {SMALL_CARD} {BOTH}", f"{KEPT} {SLICED}"),
}
START = "start"
"""The name of the last row: the default command, up to step 1."""


def small(work: Work) -> Work:
    """A stand-in with two blocks, two heads and at most 48 tokens."""
    return Work(2, min(work.frames, 9), 64, 64, scale=8, heads=16, ffn=512)


def timed_wave(rows: dict[str, Row], folder: Path, deadline: float, overrides: Sequence[str]) -> dict[str, Any]:
    """Returns each row's figures, or the reason why it has none."""
    results: dict[str, Any] = {}

    def attempt(name: str, action: Any) -> None:
        try:
            results[name] = action(name)
        except WorkerError as error:
            results[name] = str(error)
            workers[name].kill()

    def warm_up(name: str) -> None:
        for _ in range(1 if rows[name].work.heads == LARGE.heads else 4):  # CUDA graphs are recorded in the first few
            workers[name].ask("step", deadline)

    def measure(name: str) -> dict[str, Any]:
        seconds: list[float] = []
        while len(seconds) < _TIMED_STEPS and sum(seconds) < _TIMED_SECONDS:
            seconds.append(workers[name].ask("step", end)["step_seconds"])
        return workers[name].ask("profile", end) | {"step_seconds": statistics.median(seconds)}

    with ExitStack() as held:
        workers = {name: held.enter_context(_start(row, folder, name, overrides)) for name, row in rows.items()}
        with ThreadPoolExecutor(len(rows)) as pool:
            list(pool.map(lambda name: attempt(name, warm_up), rows))
        for name in (name for name in rows if results[name] is None):
            end = time.monotonic() + 60  # a row that is ready is timed, however long the others took
            attempt(name, measure)
    return results


def _start(row: Row, folder: Path, name: str, overrides: Sequence[str]) -> Worker:
    log = folder / f"{name}.log"
    if row.keys is None:
        return peer("plain", row.work, compiled="train.compile=false" not in overrides, log=log)
    keys = [*write_work(folder / name, row.work, one_block=True), *row.keys.split(), f"out={folder / name / 'run'}"]
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] >= 9:
        keys.append("train.attention=cudnn")  # as the peers have there. The other rows would disturb `auto`'s timing.
    return Worker(sys.executable, "stepper", [*keys, *overrides], log)


def seconds_to_step_1(deadline: float, folder: Path) -> str:
    sizes = "--clip 81 480 832 --text-layers 24 --steps 20 --compile" if DEVICE.type == "cuda" else "--blocks 1"
    command = [sys.executable, "-m", "benchmarks.start_up", "--commands", "train", *sizes.split()]
    cold = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cold")}
    with Process(command, folder / f"{START}.log", cold) as worker:
        try:
            while not (found := re.match(r"\| train: all \| (\S+) \|", worker.read(deadline))):
                pass
        except WorkerError as error:
            return str(error)
    return f"{found[1]} s"


def timed_lines(rows: dict[str, Row], with_start: bool, minutes: float, overrides: Sequence[str]) -> Iterator[str]:
    deadline, results = time.monotonic() + 60 * minutes, {}
    yield HARDWARE
    yield from _header("Step, s", "Times the peer's speed", "Memory, GiB", "Launches", *(f"{g}, ms" for g in GROUPS))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{scratch}/compiled")
        for wave in sorted({row.wave for row in rows.values() if row.wave is not None}):
            own = {name: row for name, row in rows.items() if row.wave == wave}
            ready_by = min(deadline - 60, time.monotonic() + 60 * minutes * _WAVE_SHARE)
            results |= timed_wave(own, Path(scratch), ready_by, overrides)
            for name, row in own.items():
                if isinstance(found := results[name], str):
                    yield _line(row.title, found)
                    continue
                other = results.get(_peer_of(name))
                ratio = f"{other['step_seconds'] / found['step_seconds']:.2f}" if isinstance(other, dict) else ""
                parts = (f"{1000 * found['groups'].get(group, 0):,.0f}" for group in GROUPS)
                memory = f"{found['peak_memory'] / GIB:.1f}"
                yield _line(row.title, f"{found['step_seconds']:.3f}", ratio, memory, f"{found['launches']:,}", *parts)
        if with_start:
            yield _line("The default command, to step 1", seconds_to_step_1(deadline, Path(scratch)))


def counted_lines(rows: dict[str, Row], overrides: Sequence[str]) -> Iterator[str]:
    from benchmarks.counted import count_ours, count_peer

    yield f"Counted, not timed, with torch {torch.__version__}: one block's two passes, times the number of blocks"
    yield from _header("Launches", "GB moved", *(f"{g}, GB" for g in GROUPS), "TFLOP of attention", "Of products")
    for row in rows.values():
        try:
            if row.keys is None:
                tally = count_peer(row.work.sizes(), compiled="train.compile=false" not in overrides)
            else:
                tally = count_ours(row.work.sizes(), [*row.keys.split(), *row.counted.split(), *overrides])
        except Exception as error:  # noqa: BLE001  (it uses Inductor's internals, and the other rows may still work)
            traceback.print_exc()
            yield _line(row.title, f"Failed: {first_line(error)}")
            continue
        blocks = row.work.layers
        moved = (f"{blocks * tally.moved(*groups) / 1e9:,.1f}" for groups in (GROUPS, *zip(GROUPS)))
        attention = blocks * (tally.flops[FORWARD].total() + tally.flops[BACKWARD].total()) / 1e12
        products = (f"{blocks * flops / 1e12:,.1f} {name}" for name, flops in sorted(tally.flops["products"].items()))
        yield _line(row.title, f"{blocks * tally.launches():,}", *moved, f"{attention:,.1f}", ", ".join(products))


def _peer_of(name: str) -> str | None:
    return next((other for other, row in ROWS.items() if row.keys is None and row.work == ROWS[name].work), None)


def _header(*columns: str) -> list[str]:
    return [
        _line("Trainer", *(column[0].upper() + column[1:] for column in columns)),
        "|---" * (1 + len(columns)) + "|",
    ]


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", action="store_true", help="count at the real sizes, in place of timing")
    parser.add_argument("--row", action="append", choices=[*ROWS, START], help="only these")
    parser.add_argument("--minutes", type=float, default=10, help="rows that are not ready by then are given up")
    parser.add_argument("overrides", nargs="*", help="recipe keys for reeltrain; train.compile=false is the peers' too")
    options = parser.parse_args(arguments)
    names = options.row or [*ROWS, START]
    rows = {name: row for name, row in ROWS.items() if name in names}
    if options.count:
        lines = counted_lines(rows, options.overrides)
    else:
        rows = (
            rows if DEVICE.type == "cuda" else {name: row._replace(work=small(row.work)) for name, row in rows.items()}
        )
        lines = timed_lines(rows, START in names, options.minutes, options.overrides)
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
