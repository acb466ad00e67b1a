"""Runs and samples as the commands leave them, for screens that only read them."""

import json
import shutil

from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import retitle, sample_name
from tests.report.logs import append
from tests.support.clips import write_clip
from tests.ui.serving import stored_run


def trained_run(path, step, saves=(), **keys):
    """A LoRA's run of 1,000 steps of 9 s, with a sample at each save."""
    usual = {"lora": {"rank": 2}, "train": {"steps": 1000}, "conditioning": {"text": {}}}
    run = RunFolder(stored_run(path, usual | keys, saves))
    append(run.metrics, ({"step": n, "loss": 1 / n, "step_seconds": 9} for n in range(1, step + 1)))
    for save in saves:
        write_clip(run.samples / sample_name(save, 0, is_still=False), None, seed=save)
        run.lora_file(save).write_text(f"step {save}")
    if saves:
        retitle(run, ["Prompt 1"], step, is_trained_at_start=False)
    return run


def samples_of(folder, source, rows, video=None):
    """Each row gets a copy of `video`, or else a file that holds its number."""
    folder.mkdir(parents=True)
    rows = [{"file_name": f"{number}.mp4", "id": f"{folder}{number}"} | row for number, row in enumerate(rows)]
    (folder / "reeltrain-samples.json").write_text(json.dumps({"model": {"source": source}, "videos": rows}))
    for number in range(len(rows)):
        file = folder / f"{number}.mp4"
        shutil.copy(video, file) if video else file.write_text(str(number))
    return folder


def grid_of(folder, source, steps, strengths, video=None):
    for step in steps:
        for strength in strengths:
            samples_of(folder / f"step-{step}_strength-{strength}", source, [{"prompt": "a cat asleep"}], video)
