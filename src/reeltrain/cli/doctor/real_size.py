"""Checks on a few blocks of the size of Wan 1.3B's, with random weights, for what small ones cannot show."""

import gc
import statistics
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from reeltrain.cli.doctor.testbed import BRIEF, ROUNDING, Testbed, Unavailable, require_close
from reeltrain.core.progress import size_text
from reeltrain.parallel.devices import device_memory
from reeltrain.planning.choice import GIB, usable
from reeltrain.planning.gpus import find_target
from reeltrain.planning.plan import Plan, make_plan
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows
from reeltrain.training.contract import Contract, require, write_waves


class Size(NamedTuple):
    heads: int
    ffn: int
    tokens: tuple[tuple[int, int, int], ...]
    """Clips to choose from, the largest first, as frames x rows x columns of tokens."""


WAN_1_3B = Size(12, 8960, ((21, 30, 52), (9, 30, 52), (3, 30, 52)))
"""Wan 1.3B's width, and the tokens of 81, 33 and 9 frames at 480 x 832."""

_BLOCKS = 4
_PATCH = 4  # pixels stand in for latents: 48 values a token, for Wan's 64
_LEAST_MEMORY, _MOST_MEMORY = 3 * GIB, 10 * GIB
_LONGEST_STEP_SECONDS = 3.0
_MOST_OVERESTIMATE = 1.5
_LEAST_UTILISATION = 0.05  # far below any healthy card's, a laptop's included


class Measurement(NamedTuple):
    plan: Plan
    peak: int
    rows: list[dict[str, Any]]


def swapping(testbed: Testbed, size: Size = WAN_1_3B) -> str:
    """Checks block swapping on short clips, where copies outlast compute and a missing wait gives wrong results."""
    runs = lora_runs(testbed, size)
    changes = [*BRIEF, "train.steps=3", "train.recompute=all"]
    resident, whole = _measured(runs, "resident", *changes, "train.swap_blocks=0")
    swapped, peak = _measured(runs, "swapped", *changes, f"train.swap_blocks={_BLOCKS}")
    detail = f"{require_close(swapped, resident, ROUNDING['fp32'])} VRAM {size_text(peak)}, for {size_text(whole)}."
    require(peak < whole, f"Swapping saved no memory. {detail}")
    return detail


def memory(testbed: Testbed, size: Size = WAN_1_3B) -> str:
    """Checks that `plan` underestimates peak VRAM by no more than the share that it keeps in reserve."""
    plan, peak, _ = _long_clip(testbed, size)
    planned = sum(plan.stages()["training"].values())
    detail = f"`plan` says {size_text(planned)}, and the allocator's peak is {size_text(peak)} ({plan.memory_plan})."
    require(usable(peak) <= planned <= _MOST_OVERESTIMATE * peak, detail)
    return detail


def speed(testbed: Testbed, size: Size = WAN_1_3B) -> str:
    plan, _, rows = _long_clip(testbed, size)
    seconds, utilisation = (statistics.median(row[key] for row in rows[1:]) for key in ("step_seconds", "mfu"))
    detail = (
        f"{_BLOCKS} blocks take {seconds:.2f} s a step at {rows[-1]['tokens']:,} tokens, eager, and `plan` says "
        f"{plan.seconds_per_step:.2f} s. MFU {utilisation:.0%}."
    )
    require(utilisation >= _LEAST_UTILISATION, f"{detail} Is the GPU shared, throttled or out of VRAM?")
    return detail


@cache
def lora_runs(testbed: Testbed, size: Size) -> Contract:
    testbed.need_cuda()
    if (free := device_memory(testbed.device)) < _LEAST_MEMORY:
        raise Unavailable(f"It needs {size_text(_LEAST_MEMORY)} of free VRAM, and there is {size_text(free)}.")
    network = {"num_layers": _BLOCKS, "num_attention_heads": size.heads, "attention_head_dim": 128}
    network |= {"ffn_dim": size.ffn, "freq_dim": 256}
    settings = ["model.name=tiny", *(f"model.config.{key}={value}" for key, value in network.items())]
    settings += [f"model.config.patch_size=[1,{_PATCH},{_PATCH}]", "data.resolution=32", "data.fps=16", "ema.decay=0"]
    # Gradients reach the blocks once the last layer has left zero. Training only that keeps the checkpoint small.
    settings += ["train.weights=proj_out", "train.steps=1", "optimizer.lr=1e-4", "train.compile=false"]
    base = Contract(settings, testbed.folder / "wide", device="cuda").run() / "final"
    lora = [f"model.name={base}", "lora.rank=32", "train.compile=false", "train.batch_size=1"]
    return Contract(lora, testbed.folder / "wide-lora", device="cuda")


@cache
def _long_clip(testbed: Testbed, size: Size) -> Measurement:
    """Measures the longest clip that this GPU trains quickly, with the memory settings that `auto` chooses."""
    runs = lora_runs(testbed, size)
    # Given one budget, `plan` and the run make the same choice.
    budget = f"train.memory_gib={min(device_memory(testbed.device), _MOST_MEMORY) / GIB:.2f}"
    for grid in size.tokens:
        changes = [*clip_keys(runs, *grid), budget, "train.precision=auto", "train.steps=4", "optimizer.lr=1e-4"]
        recipe, family = resolve(Recipe.load(None, [*runs.settings, *changes]))
        plan = make_plan(recipe, family, find_target(recipe, None, 1))
        if plan.fits and plan.seconds_per_step <= _LONGEST_STEP_SECONDS:
            break
    run, peak = _measured(runs, "long", *changes)
    return Measurement(plan, peak, list(read_rows(RunFolder(run).metrics)))


def clip_keys(runs: Contract, frames: int, rows: int, columns: int) -> list[str]:
    """Writes a clip of this many tokens, and returns the keys that train on it."""
    clip, height, width = runs.folder / f"{frames}-frames" / "clip.mp4", rows * _PATCH, columns * _PATCH
    write_waves(clip, (frames, height, width), 0)
    clip.with_suffix(".txt").write_text("a cat")
    return [f"data.path={clip.parent}", f"data.frames={frames}", f"data.resolution=[{height},{width}]"]


def _measured(runs: Contract, name: str, *changes: str) -> tuple[Path, int]:
    """Trains a new run of three steps or more. Returns it, and the peak VRAM of its last step in bytes."""
    folder = Path(tempfile.mkdtemp(prefix=name, dir=runs.folder))  # a finished run would not train again
    gc.collect()
    before, peaks = torch.cuda.memory_allocated(), []

    # Loading, and the products that time an unknown card after step 1, are no part of a step.
    def note_peak(*_: Any) -> None:
        peaks.append(torch.cuda.max_memory_allocated() - before)
        torch.cuda.reset_peak_memory_stats()

    with register_optimizer_step_post_hook(note_peak):
        run = runs.run(folder.name, *changes)
    require(peaks, "Every update was skipped, since its loss or gradient was not finite.")
    return run, peaks[-1]
