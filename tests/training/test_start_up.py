"""What happens around the step: the default preview's length, writing large videos, and the benchmark of it all."""

import av
import numpy as np
import pytest

import reeltrain
from benchmarks import start_up
from reeltrain.data.media.write import write_video
from reeltrain.recipe.resolve import resolve
from reeltrain.training import previews
from reeltrain.training.data import read_data
from tests.support.clips import pattern, write_clip


def frames_in(file):
    with av.open(file) as opened:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in opened.decode(video=0)])


@pytest.mark.parametrize(
    ("keys", "frames"),
    [
        (["data.resolution=[480,832]"], 33),
        (["data.resolution=[240,416]"], 81),
        (["data.resolution=[480,832]", "sampling.frames=81"], 81),
        (["data.resolution=[480,832]", "validation.prompts=['a cat']"], 81),
    ],
    ids=str,
)
def test_only_the_default_preview_of_a_long_clip_is_short(keys, frames, wan, tmp_path):
    data = write_clip(tmp_path / "0.mp4", frames=81, size=(30, 52)).parent
    asked = reeltrain.Recipe.load(None, [f"model.name={wan}", f"data.path={data}", *keys])
    [request] = (found := read_data(*resolve(asked))).validation
    assert (request.example.shape.frames, found.recipe.sampling.frames) == (frames, 81)


@pytest.mark.parametrize(("at_start", "on_resume", "frames"), [(10**6, 1, 13), (1, 10**6, 9)])
def test_a_run_keeps_the_length_of_its_first_preview(at_start, on_resume, frames, wan, tmp_path, monkeypatch):
    data = write_clip(tmp_path / "data/0.mp4", frames=13, size=(16, 16), fps=4).parent
    for steps, long_from in enumerate((at_start, on_resume), start=1):
        monkeypatch.setattr(previews, "_LONG_TOKENS", long_from)
        keys = ["data.frames=13", "data.fps=4", "data.resolution=16", "validation.steps=1", f"train.steps={steps}"]
        asked = [f"model.name={wan}", f"data.path={data}", f"out={tmp_path / 'run'}", *keys]
        run = reeltrain.train(reeltrain.Recipe.load(None, asked))
    assert [len(frames_in(file)) for file in sorted((run / "samples").glob("*.mp4"))] == [frames] * 3


def test_a_large_video_is_written_by_several_threads_and_always_alike(tmp_path):
    frames = np.tile(pattern(12, 60, 104, 0), (1, 8, 8, 1))
    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", frames, 16)
    content = (tmp_path / "a.mp4").read_bytes()
    assert b" threads=8 " in content  # x264 notes its settings in the stream
    assert content == (tmp_path / "b.mp4").read_bytes()
    assert np.abs(frames_in(tmp_path / "a.mp4").astype(int) - frames).mean() < 4


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    small = {
        "transformer": {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "text_dim": 16},
        "vae": {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
        "text_encoder": {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_heads": 2},
    }
    start_up.main(["--commands", "train", "--blocks", "2", "--clip", "1", "16", "16"], small)
    rows = dict(line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert float(rows["train: all"]) > float(rows["train: Imports"]) > 0
