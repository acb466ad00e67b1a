"""Joint training on images and videos."""

import pytest
import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.denoiser import load_denoiser
from tests.families.latte.cases import CASES as LATTE
from tests.families.opensora.cases import CASES as OPEN_SORA
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, train

ON = ["conditioning.stills.count=2", "conditioning.stills.dropout=0"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stills")
    for seed, name in enumerate(["cat/0.mp4", "dog/1.mp4", "cat/2.png", "dog/3.png", "dog/4.png"]):
        write_clip(folder / name, None, seed=seed)
    return folder


@pytest.fixture(
    scope="module",
    params=[case for case in LATTE + OPEN_SORA if not any(word in case.name for word in ("uncond", "udit"))],
    ids=lambda case: case.name,
)
def model(request, tmp_path_factory):
    return request.param.save(tmp_path_factory.mktemp("model"))


def test_the_pool_is_taken_in_turn(model, prepared, data):
    run = prepared("", data, *model, *ON)
    stills = [still for turn in range(3) for still in run.dataset.example(run.dataset.items[0], 0, turn).stills]
    assert len(run.dataset.items) == 2
    assert sorted(still.label for still in stills) == ["cat"] * 2 + ["dog"] * 4


def test_stills_and_the_clip_do_not_see_each_other(model, prepared, data):
    run = prepared("", data, *model, *ON)
    denoiser, batch = load_denoiser(run.family, torch.float32, torch.device("cpu")), training_batch(run)

    def frames_changed_by(frame):
        noisy = batch.latents.clone()
        noisy[:, :, frame] += torch.randn_like(noisy[:, :, frame])
        before, after = (denoiser(each, torch.tensor([0.5]), batch) for each in (batch.latents, noisy))
        return ((before - after).abs().amax((0, 1, 3, 4)) > 1e-6).tolist()

    frames = batch.latents.shape[2] - 2
    assert frames_changed_by(0) == [True] * frames + [False, False]
    assert frames_changed_by(-1) == [False] * frames + [False, True]


@pytest.mark.parametrize("source", ["pool", "clip"])
def test_trains_and_resumes(model, data, source, tmp_path):
    keys = [*model, *ON, f"conditioning.stills.source={source}", "train.batch_size=2"]
    run = train("", data, tmp_path / "run", *keys, "validation.prompts=null", "validation.steps=1")
    train("", data, tmp_path / "resumed", *keys, "train.steps=2")
    assert_same_run(run, train("", data, tmp_path / "resumed", *keys))


def test_an_empty_pool_is_refused(model, tmp_path):
    write_clip(tmp_path / "data/cat/0.mp4", None)
    write_clip(tmp_path / "data/dog/0.mp4", None)
    with pytest.raises(ReeltrainError, match=r"pool of images.*source=clip"):
        train("", tmp_path / "data", tmp_path / "run", *model, *ON)
