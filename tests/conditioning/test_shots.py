import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reeltrain
from reeltrain.data.clips import share_out
from reeltrain.families.denoiser import load_denoiser
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, metrics, train

ON = ["conditioning.shots=true", "data.frames=13"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shots")
    write_clip(folder / "long.mp4", None, frames=20)
    write_clip(folder / "short.mp4", None, frames=5, seed=1)
    ranges = [{"start_frame": 0, "end_frame": 5, "caption": "a cat"}, {"start_frame": 10, "caption": "the red dog"}]
    files = [{"path": "short.mp4", "caption": "a dog"}, {"path": "long.mp4", "caption": "up"}]
    rows = [{"path": "long.mp4", "shots": ranges}, {"shots": files}, {"path": "short.mp4", "caption": "a cat"}]
    (folder / "shots.json").write_text(json.dumps(rows))
    (folder / "alone.json").write_text(json.dumps([{"path": "long.mp4", **shot} for shot in ranges]))
    return folder


@given(
    st.integers(1, 6).flatmap(
        lambda n: st.tuples(st.integers(n, 40), st.lists(st.integers(1, 30), min_size=n, max_size=n))
    )
)
def test_shares_fill_the_clip_and_leave_no_shot_out(case):
    total, wanted = case
    shares = share_out(total, wanted)
    assert sum(shares) == min(total, sum(wanted))
    assert all(1 <= share <= most for share, most in zip(shares, wanted, strict=True))


def test_each_shot_is_encoded_as_if_it_were_alone(wan, prepared, folder):
    joined = training_batch(prepared(wan, folder / "shots.json", *ON, "data.window=first"))
    alone = prepared(wan, folder / "alone.json", "data.frames=5", "data.window=first")
    assert torch.equal(joined.latents, torch.cat([training_batch(alone, item).latents for item in (0, 1)], dim=2))
    assert joined.inputs["frame_offsets"][0, :, 0].tolist() == [0, 0, 8, 8]
    assert joined.continuous.flatten().tolist() == [True, False, True]


def test_a_shot_reads_only_its_own_caption(wan, prepared, folder):
    """With one block, a caption has no way to the other shot through self-attention."""
    keys = [
        "model.from_scratch=false",
        "model.partial=true",
        "model.config.num_layers=1",
        "conditioning.text.dropout=0",
    ]
    run = prepared(wan, folder / "shots.json", *ON, *keys)
    denoiser, batch = load_denoiser(run.family, torch.float32, torch.device("cpu")), training_batch(run)
    other = batch.with_inputs(text=batch.inputs["text"] + (batch.inputs["text_shot"] == 1)[..., None])
    before, after = (denoiser(batch.latents, torch.tensor([0.5]), each) for each in (batch, other))
    assert (before != after).any(1).flatten(2).any(2)[0].tolist() == [False, False, True, True]


def test_a_single_shot_is_exactly_the_plain_model(wan, clips, tmp_path):
    plain, shots = train(wan, clips, tmp_path / "plain"), train(wan, clips, tmp_path / "shots", ON[0])
    assert_same_run(plain, shots)
    expected = reeltrain.load(plain).sample("a cat", steps=2).frames
    assert np.array_equal(reeltrain.load(shots).sample(shots=["a cat"], steps=2).frames, expected)


def test_trains_the_same_however_batched_and_samples(wan, folder, tmp_path, command):
    keys = [*ON, "train.batch_size=3", "objective.motion_weight=0.3"]
    run = train(wan, folder / "shots.json", tmp_path / "run", *keys, "validation.prompts=null", "validation.steps=1")
    single = train(wan, folder / "shots.json", tmp_path / "single", *keys, "train.micro_batch_tokens=1")
    assert metrics(single, "grad_norm") == pytest.approx(metrics(run, "grad_norm"), rel=1e-4)
    video = reeltrain.load(run).sample(
        shots=[{"prompt": "a cat", "frames": 9}, {"prompt": "a dog", "frames": 5}], steps=1
    )
    assert len(video.frames) == 14
    assert (
        command("sample", run, "--shot", "a cat", "--shot", "a dog", "--steps", 1, "--out", tmp_path / "a.mp4")[0] == 0
    )
