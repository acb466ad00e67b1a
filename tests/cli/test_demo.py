import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from reeltrain.cli.demo import FRAMES, SCENES, SIDE, draw, observe, write_clips
from reeltrain.data.media.read import probe, read_frames
from reeltrain.data.media.source import Source
from tests.support.runs import metrics

ROOT = Path(__file__).resolve().parents[2]


def test_the_judge_reads_every_scene_from_its_video_file(tmp_path):
    write_clips(tmp_path, takes=1)
    for scene in SCENES:
        source = Source(str(tmp_path / f"{'-'.join(scene)}-0.mp4"))
        frames = read_frames(source, probe(source), range(FRAMES), (SIDE, SIDE))
        assert observe(frames) == (scene.colour, scene.direction)
        assert observe(frames[::-1]) != (scene.colour, scene.direction)


def test_the_judge_passes_nothing_that_is_blank_noisy_or_still():
    clip = draw(SCENES[0], np.random.default_rng(0))
    noise = np.random.default_rng(0).integers(0, 256, clip.shape)
    assert [observe(frames) for frames in (0 * clip, noise, clip[[0] * 8])] == [None] * 3


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*install, "--target", tmp_path / "site", ROOT], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output(
        [sys.executable, "-c", "import reeltrain; print(reeltrain.__file__)"], env=environment, text=True
    )
    assert where.startswith(str(tmp_path))
    command = [
        sys.executable,
        "-m",
        "reeltrain",
        "demo",
        "--out",
        "shown",
        "train.steps=12",
        "sampling.steps=2",
        "validation.steps=1",
    ]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "of 32 fresh samples" in result.stdout
    assert probe(Source(str(tmp_path / "shown/demo.gif"))).width > 800
    losses = metrics(tmp_path / "shown", "loss")
    assert losses[-1] < losses[0] == pytest.approx(1, abs=0.2)
