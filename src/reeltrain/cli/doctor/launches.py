"""Checks of the two ways to launch fewer kernels on a GPU: CUDA graphs, and compiled slices.

A run falls back from either with only a message, so these checks read its log.
"""

import importlib.util
import logging
import re
import statistics
from pathlib import Path

from reeltrain.cli.doctor.real_size import WAN_1_3B, Size, clip_keys, lora_runs
from reeltrain.cli.doctor.testbed import BRIEF, ROUNDING, Testbed, Unavailable, require_close
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows
from reeltrain.training.contract import Contract, require

_FALLBACK = re.compile(r"WARNING (.*(?:without CUDA graphs|has no CUDA graphs, since|runs eagerly|recompiled).*)")
_NO_COMPILER = re.compile(r"Running eagerly.*")
_AGREES = "agrees with the plain pass"


def replays(testbed: Testbed, *, compiled: bool = False) -> str:
    """Checks that clips of several shapes, with captions of several lengths, train the same LoRA as graphs."""
    testbed.need_cuda()
    keys = [*BRIEF, "train.batch_size=12", "train.micro_batch_tokens=1", f"train.precision={testbed.precision}"]
    name = "compiled" if compiled else "eager"
    more = ["train.compile=true", "train.recompute=all"] * compiled
    run, log = _watched(testbed.lora, f"graphs-{name}", *keys, *more, "train.cuda_graphs=true")
    require(log.count(_AGREES) > 1, "Fewer than two shapes were replayed.")
    plain = testbed.lora.run(f"no-graphs-{name}", *keys, "train.cuda_graphs=false")
    return f"{log.count(_AGREES)} graphs. {require_close(run, plain, ROUNDING[testbed.precision])}"


def still(testbed: Testbed, size: Size = WAN_1_3B) -> str:
    """Checks a graph with the kernels of a real width, and times it on a still."""
    runs = lora_runs(testbed, size)
    keys = [*clip_keys(runs, 1, *size.tokens[0][1:]), "train.precision=auto", "train.steps=10", "optimizer.lr=1e-5"]
    run, log = _watched(runs, "still-graphs", *keys, "train.cuda_graphs=true")
    require(_AGREES in log, "No graph was replayed.")
    plain = runs.run("still-plain", *keys, "train.cuda_graphs=false")
    replayed, launched = (
        1000 * statistics.median(row["step_seconds"] for row in list(read_rows(RunFolder(each).metrics))[4:])
        for each in (run, plain)
    )
    closeness = require_close(run, plain, 2 * ROUNDING[testbed.precision])
    return f"A step on a still takes {replayed:.0f} ms as a graph, and {launched:.0f} ms without. {closeness}"


def compiled_slices(testbed: Testbed) -> str:
    """Checks that a small card's settings compile whole before step 1, and train the LoRA of eager blocks."""
    testbed.need_cuda()
    keys = [*BRIEF, "train.batch_size=4", "train.micro_batch_tokens=1", f"train.precision={testbed.precision}"]
    keys += ["train.recompute=offload_attention", "train.slice_tokens=16", "train.swap_blocks=3"]
    keys += ["model.quantize=nf4" if importlib.util.find_spec("bitsandbytes") else "model.quantize=int8"]
    run, _ = _watched(testbed.lora, "slices-compiled", *keys, "train.compile=true")
    return require_close(run, testbed.lora.run("slices-eager", *keys), ROUNDING[testbed.precision])


def _watched(runs: Contract, name: str, *changes: str) -> tuple[Path, str]:
    """Returns a run that fell back from nothing, and its log."""
    package = logging.getLogger("reeltrain")
    level = package.level
    package.setLevel(logging.INFO)
    try:
        run = runs.run(name, *changes)
    finally:
        package.setLevel(level)
    log = RunFolder(run).log_file(0).read_text("utf-8")
    if found := _NO_COMPILER.search(log):
        raise Unavailable(found[0])
    require(not (found := _FALLBACK.search(log)), found[1] if found else "")
    return run, log
