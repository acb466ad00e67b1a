"""What writing report.html costs in a very long run.

    python benchmarks/report_scale.py OUT [--steps N] [--video FILE]

It fills the new folder OUT with made-up logs, and with copies of FILE as the samples of four prompts.
"""

import argparse
import json
import math
import random
import shutil
import time
from pathlib import Path

from reeltrain.results.report.page import Report
from reeltrain.runs.folder import RunFolder


def log(folder: RunFolder, steps: range) -> None:
    with open(folder.metrics, "a") as metrics, open(folder.held_out, "a") as held_out:
        for step in steps:
            loss = 0.08 + 0.9 / step**0.3
            row = {
                "step": step,
                "loss": loss * random.lognormvariate(0, 0.2),
                "lr": 1e-4 * min(step / 1000, 1),
                "grad_norm": random.lognormvariate(math.log(loss), 0.3),
                "step_seconds": random.gauss(2, 0.05),
                "data_seconds": random.expovariate(50),
                "tokens": 32760,
                "epoch": step / 5000,
                "skipped": False,
                "tokens_per_second": random.gauss(16000, 400),
                "mfu": random.gauss(0.4, 0.01),
                "peak_memory": 60 * 2**30,
            }
            metrics.write(json.dumps(row) + "\n")
            if step % 250 == 0:
                by_noise = [loss * factor for factor in (1.4, 1.1, 0.8, 0.7)]
                held_out.write(json.dumps({"step": step, "loss": loss, "by_noise": by_noise}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--video", type=Path)
    arguments = parser.parse_args()
    folder, steps = RunFolder(arguments.out), arguments.steps
    folder.path.mkdir(parents=True)
    folder.samples.mkdir()
    log(folder, range(1, steps + 1))
    for step in range(0, steps + 1, steps // 10) if arguments.video else ():
        for prompt in range(4):
            shutil.copy(arguments.video, folder.samples / f"step-{step:08d}-{prompt}.mp4")

    def timed(name: str, report: Report, step: int) -> None:
        started = time.perf_counter()
        report.write(step)
        print(f"{name}: {time.perf_counter() - started:.2f} s, {folder.report.stat().st_size / 1e6:.2f} MB")

    timed("From nothing", Report(folder), steps)
    timed("First write of a resumed run", report := Report(folder), steps)
    log(folder, range(steps + 1, steps + 101))
    timed("Each later write", report, steps + 100)


if __name__ == "__main__":
    main()
