"""Detectors and scored validation on CUDA."""

import numpy as np
import torch

from reeltrain.runs.logs import read_rows
from reeltrain.sampling.metrics.detectors import load_detector
from tests.support.clips import pattern
from tests.support.detectors import save_dino, save_vjepa
from tests.support.runs import train


def test_features_in_batches_are_the_cpus(tmp_path):
    clips = [pattern(16, 48, 64, seed) for seed in range(9)]
    for folder in (save_dino(tmp_path / "dino"), save_vjepa(tmp_path / "vjepa")):
        with torch.autocast("cuda", torch.bfloat16):
            found = load_detector(folder, "cuda").features(clips)
        np.testing.assert_allclose(found, load_detector(folder).features(clips), atol=2e-3)


def test_a_run_is_scored(wan, clips, tmp_path):
    keys = [f"validation.score.features={save_dino(tmp_path / 'dino')}", "validation.score.count=2", "train.steps=1"]
    run = train(wan, clips, tmp_path / "run", *keys, "validation.steps=1", "train.device=cuda")
    assert [row["step"] for row in read_rows(run / "scores.jsonl") if np.isfinite(row["kvd"])] == [0, 1]
