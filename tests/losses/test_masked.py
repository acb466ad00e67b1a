"""Masked loss, against the weighted mean of stock diffusers' errors."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from PIL import Image

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.data.media.write import write_video
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.wiring import build_objective
from reeltrain.training.contract import Contract
from reeltrain.training.setup import load_data
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.jobs import finish
from tests.support.runs import assert_same_run, metrics, settings, train


def write_mask(path, size=(32, 32), columns=12):
    """White on the left."""
    mask = np.zeros(size, np.uint8)
    mask[:, :columns] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask).save(path)


def data_of(model, path, *keys):
    return load_data(*resolve(reeltrain.Recipe.load(None, settings(model, path, "unused", *keys))))


@pytest.mark.parametrize(("way", "outside"), [("beside", 0), ("folder", 0.25), ("column", 0)])
def test_the_loss_is_the_weighted_mean(wan, way, outside, tmp_path):
    folder, keys = tmp_path / "clips", [f"data.mask_outside={outside}", "train.steps=1"]
    write_clip(folder / "a.mp4", None if way == "column" else "a cat")
    write_mask(folder / ("a-masklabel.png" if way == "beside" else "masks/a.png"))
    if way == "folder":
        keys += [f"data.mask_folder={folder / 'masks'}"]
    if way == "column":
        (folder / "metadata.csv").write_text("path,caption,mask\na.mp4,a cat,masks/a.png\n")
    run, data = train(wan, folder, tmp_path / "run", *keys), data_of(wan, folder, *keys)
    assert (len(data.dataset.items), data.dataset.skipped) == (1, [])

    batch, slot = training_batch(data), data.order.visits(1)[0].slot
    time, noise, *_ = build_objective(data.recipe.objective).draw(batch.latents.shape, slot)
    text = torch.nn.functional.pad(batch.inputs["text"], (0, 0, 0, 512 - batch.inputs["text"].shape[1]))
    stock = WanTransformer3DModel.from_pretrained(wan / "transformer")
    errors = (
        stock(torch.lerp(batch.latents, noise, time), 1000 * time, text).sample - (noise - batch.latents)
    ).square()
    weights = (outside + (1 - outside) * torch.tensor([1, 0.5, 0, 0])).expand_as(errors)
    assert metrics(run, "loss") == pytest.approx([((errors * weights).sum() / weights.sum()).item()], rel=1e-4)


@pytest.mark.parametrize(("size", "frames", "fps"), [((32, 64), 24, 16), ((64, 128), 24, 25), ((32, 64), 48, 32)])
def test_a_mask_video_is_cut_like_its_clip(size, frames, fps, tmp_path):
    """The clip is its own mask, at another size or rate: a white bar that moves."""

    def bar(size, frames):
        columns = np.arange(size[1]) / size[1] * 64 - 48 / frames * np.arange(frames)[:, None]
        return np.broadcast_to((255 * ((columns >= 0) & (columns < 16)))[:, None, :, None], (frames, *size, 3)).astype(
            np.uint8
        )

    write_video(tmp_path / "clips/a.mp4", bar((32, 64), 24), 16)
    write_video(tmp_path / "masks/a.mp4", bar(size, frames), fps)
    keys = [f"data.mask_folder={tmp_path / 'masks'}", "data.trigger=a", "data.window=random", "data.crop=random"]
    data = data_of(
        "tiny",
        tmp_path / "clips",
        "model.vae=pixels",
        *keys,
        "data.flip=true",
        "data.resolution=[32, 32]",
        "data.frames=6",
    )
    batches = [training_batch(data, variant=variant) for variant in range(4)]
    for batch in batches:
        assert (batch.weight - (batch.latents.mean(1, keepdim=True) + 1) / 2).abs().mean() < 0.01
    assert len({round(batch.weight[..., :16].mean().item(), 2) for batch in batches}) > 2


def test_a_causal_vaes_cells_average_their_own_frames(wan, tmp_path):
    write_clip(tmp_path / "clips/a.mp4")
    lit = np.array([0, 1, 0, 0, 0, 1, 1, 1, 0], np.uint8)
    write_video(tmp_path / "masks/a.mp4", np.broadcast_to(255 * lit[:, None, None, None], (9, 32, 32, 3)).copy(), 16)
    batch = training_batch(data_of(wan, tmp_path / "clips", f"data.mask_folder={tmp_path / 'masks'}"))
    assert batch.weight[0, 0, :, 0, 0].tolist() == pytest.approx([0, 0.25, 0.75], abs=0.01)


def test_masks_that_do_not_fit_are_named_and_a_clip_without_one_is_learned_whole(tmp_path, command):
    for seed, name in enumerate(["wide", "short", "twice", "none", "good"]):
        write_clip(tmp_path / f"clips/{name}.mp4", seed=seed)
    write_mask(tmp_path / "masks/wide.png", (32, 64))
    write_clip(tmp_path / "masks/short.mp4", None, frames=3)
    for name in ("twice.png", "twice.jpg", "good.mp4.png"):
        write_mask(tmp_path / "masks" / name)
    report = json.loads(command("check", tmp_path / "clips", f"data.mask_folder={tmp_path / 'masks'}", "--json")[1])
    reasons = " ".join(skip["reason"] for skip in report["skipped"])
    assert all(words in reasons for words in ("of the same aspect", "has 3 frames, and ends before", "several masks"))
    assert [bool(item["paired"]) for item in report["items"]] == [True, False]
    assert "1 of 2 items" in report["notes"][0]


@pytest.mark.slow
def test_it_keeps_the_contract_and_a_changed_mask_is_changed_data(wan, tmp_path):
    write_mask(tmp_path / "masks/0.png")
    write_mask(tmp_path / "masks/3.png", columns=0)
    keys = [f"model.name={wan}", "lora.rank=2", f"data.mask_folder={tmp_path / 'masks'}"]
    contract = Contract(keys, tmp_path, partial(finish, 2))
    for check in ("resume", "packing", "meta_device", "plan", "ranks"):
        getattr(contract, f"check_{check}")()
    write_mask(tmp_path / "masks/0.png", columns=20)
    with pytest.raises(ReeltrainError, match=r"1 edited.*0\.mp4"):
        contract.run("unbroken", "train.steps=5")


def test_an_outside_of_one_is_the_run_without_masks(wan, clips, tmp_path, caplog):
    write_mask(tmp_path / "masks/0.png")
    ignoring = train(wan, clips, tmp_path / "a", f"data.mask_folder={tmp_path / 'masks'}", "data.mask_outside=1")
    assert_same_run(ignoring, train(wan, clips, tmp_path / "b"))
    assert "are not used: data.mask_outside is 1" in caplog.text
