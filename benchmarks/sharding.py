"""What sharding and background saves bring: python -m benchmarks.sharding

A full fine-tune of 4 layers at Wan 1.3B's width, with EMA. Each rank reports the bytes of the weights and
optimizer state that it holds. A save's stall is the time for which the loop stands still at a step that saves.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import reeltrain
from benchmarks.work import HARDWARE, Work, spread, write_work
from reeltrain.parallel.launch import place_in_job
from reeltrain.parallel.wrapping import local
from reeltrain.training.checkpointing import Saver
from tests.support.ranks import torchrun

KEYS = ["lora.rank=0", "ema.decay=0.9", "train.batch_size=4", "train.steps=1"]


def report_memory(keys: list[str]) -> None:
    def report(optimizer: torch.optim.Optimizer, *_: object) -> None:
        tensors = [tensor for weight, state in optimizer.state.items() for tensor in (weight, *state.values())]
        held, resident = sum(local(tensor).nbytes for tensor in tensors), psutil.Process().memory_info().rss
        print(f"{place_in_job().size} rank(s): {held / 2**20:.0f} MiB held, {resident / 2**20:.0f} MiB resident")

    register_optimizer_step_post_hook(report)
    reeltrain.train(reeltrain.Recipe.load(None, keys))


def stalls(keys: list[str]) -> list[float]:
    seconds, untimed = [], Saver.save_async

    def timed(saver: Saver, step: int) -> None:
        started = time.perf_counter()
        untimed(saver, step)
        seconds.append(time.perf_counter() - started)

    Saver.save_async = timed
    reeltrain.train(reeltrain.Recipe.load(None, keys))
    Saver.save_async = untimed
    return seconds


def main() -> None:
    print(HARDWARE, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        keys = write_work(Path(scratch), Work(4, 17, 32, 32)) + KEYS
        for ranks in (1, 2, 4):
            job = torchrun(
                ranks, "-m", "benchmarks.sharding", *keys, f"out={scratch}/{ranks}", f"parallel.shard={ranks}"
            )
            errors = job.communicate()[1]
            assert job.returncode == 0, errors
        saving = [*keys, "train.steps=25", "checkpoint.every=6", "checkpoint.keep=1"]
        blocking, background = (
            stalls([*saving, f"out={scratch}/{flag}", f"checkpoint.background={flag}"]) for flag in ("false", "true")
        )
    ratio = statistics.median(background) / statistics.median(blocking)
    print(f"Stall: blocking {spread(blocking)}, in the background {spread(background)}: {ratio:.0%}")


if __name__ == "__main__":
    report_memory(sys.argv[1:]) if sys.argv[1:] else main()
