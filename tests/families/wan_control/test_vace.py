"""Wan VACE against diffusers' pipeline."""

import json

import numpy as np
import pytest
import torch
from diffusers import WanVACEPipeline
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from PIL import Image
from safetensors.torch import load_file

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.denoiser import load_denoiser
from reeltrain.recipe.resolve import resolve
from reeltrain.training.setup import load_data
from tests.families.wan.originals import save, stored
from tests.families.wan_control.models import save_vace
from tests.support.batches import assert_target_recovers_the_clip, training_batch
from tests.support.models import with_shift
from tests.support.runs import settings, train

SIZE = {"height": 32, "width": 32}


@pytest.fixture(scope="module")
def vace(tmp_path_factory):
    return save_vace(tmp_path_factory.mktemp("vace"), 4)


@pytest.fixture(scope="module")
def base(vace):
    return reeltrain.load(vace, overrides=["train.precision=fp32"]), stock_pipeline(vace)


@pytest.fixture(scope="module")
def manifest(given, tmp_path_factory):
    """In DiffSynth's columns."""
    path = {name: str(file) for name, (file, _) in given.items()}
    whole = {"vace_video": path["control"], "vace_video_mask": path["mask"]}
    rows = [whole | {"vace_reference_image": [path["one"]]}, {"vace_video_mask": path["mask"]}, {}]
    file = tmp_path_factory.mktemp("data") / "clips.json"
    file.write_text(json.dumps([{"video": path["video"], "prompt": f"a cat {n}"} | row for n, row in enumerate(rows)]))
    return file


def stock_pipeline(folder):
    pipeline = with_shift(WanVACEPipeline.from_pretrained(folder), 16.0)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def conditions(given, task):
    """Our keywords, and the pipeline's."""
    path, frames = ({name: both[part] for name, both in given.items()} for part in (0, 1))
    video, control, mask = (frames[name] / np.float32(255) for name in ("video", "control", "mask"))
    ends, between = np.full_like(video, 0.5), np.ones_like(mask)
    ends[0], ends[-1], between[[0, -1]] = frames["first"][0] / 255, frames["last"][0] / 255, 0
    one, two = (Image.fromarray(frames[name][0]) for name in ("one", "two"))
    ours, theirs = {
        "text": ((), {}),
        "control": (["control"], {"video": control}),
        "masked control": (["control", "mask"], {"video": control, "mask": mask}),
        "inpainting": (["video", "mask"], {"video": np.where(mask, 0.5, video), "mask": mask}),
        "everything": (["video", "control", "mask"], {"video": np.where(mask, control, video), "mask": mask}),
        "both ends": ((), {"video": ends, "mask": between}),
    }[task]
    ours, theirs = (
        {name: path[name] for name in ours},
        {k: v[None] for k, v in theirs.items()},
    )
    if task == "both ends":
        ours = {"image": path["first"], "last_image": path["last"]}
    if task == "everything":
        ours["references"], theirs["reference_images"] = [path["one"], path["two"]], [one, two]
    return ours, theirs


def assert_same_video(model, stock, ours, theirs):
    options = {"num_frames": 9, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(2), **SIZE}
    expected = stock("a red cat", "blurry", **theirs, **options).frames[0]
    frames = model.sample("a red cat", negative_prompt="blurry", seed=2, steps=3, frames=9, **ours, **SIZE).frames
    assert np.abs(frames - expected * 255).max() < 0.55
    return frames.astype(int)


def test_each_task_gives_the_stock_pipelines_video(base, given):
    tasks = ["text", "control", "masked control", "inpainting", "everything", "both ends"]
    videos = [assert_same_video(*base, *conditions(given, task)) for task in tasks]
    assert len({video.tobytes() for video in videos}) == len(tasks)


def test_a_lora_and_the_merged_model_load_in_diffusers_at_any_strength(vace, base, manifest, given, tmp_path, command):
    run = train(vace, manifest, tmp_path / "run", "optimizer.lr=0.05", "lora.rank=4", "train.steps=2")
    (ours, theirs), stock = conditions(given, "control"), stock_pipeline(vace)
    stock.load_lora_weights(run / "final")
    model = reeltrain.load(run, overrides=["conditioning.control_video.strength=0.5"])
    theirs["conditioning_scale"] = 0.5
    adapted = assert_same_video(model, stock, ours, theirs)
    stock.disable_lora()
    with pytest.raises(AssertionError):
        assert_same_video(model, stock, ours, theirs)
    assert command("export", run, "--format", "model", "--out", tmp_path / "merged")[0] == 0
    assert (assert_same_video(model, stock_pipeline(tmp_path / "merged"), ours, theirs) == adapted).all()
    keys = load_file(run / "loras/step-2.safetensors")
    assert "diffusion_model.vace_blocks.1.self_attn.q.lora_B.weight" in keys
    assert all(key.startswith("diffusion_model.vace_blocks.") for key in keys)


def test_training_gives_the_network_what_the_pipeline_would(vace, base, manifest, given, tmp_path):
    data, stock = load_data(*resolve(reeltrain.Recipe.load(None, settings(vace, manifest, tmp_path)))), base[1]
    denoiser, time = load_denoiser(data.family, torch.float32, torch.device("cpu")), torch.tensor([0.7])
    assert data.geometry.tokens(data.largest) == (3 + 1) * 2 * 2
    for item, task in enumerate(["everything", "inpainting", "text"]):
        theirs, batch = conditions(given, task)[1], training_batch(data, item)
        views = theirs.get("reference_images", [])[:1]
        video, mask, pictures = stock.preprocess_conditions(
            theirs.get("video"), theirs.get("mask"), views or None, 1, 32, 32, 9, torch.float32
        )
        control = torch.cat(
            [stock.prepare_video_latents(video, mask, pictures), stock.prepare_masks(mask, pictures)], 1
        )
        text = stock.encode_prompt(f"a cat {item}", do_classifier_free_guidance=False, max_sequence_length=512)[0]
        in_order = batch.latents.roll(len(views), 2)
        expected = stock.transformer(in_order, 1000 * time, text, control_hidden_states=control).sample
        torch.testing.assert_close(denoiser(batch.latents, time, batch).roll(len(views), 2), expected)
        torch.testing.assert_close(in_order[:, :, : len(views)], control[:, :16, : len(views)])
        assert batch.weight is None
        assert batch.scored is None
    assert_target_recovers_the_clip(data, stock.scheduler)


def test_a_single_file_has_the_names_that_diffusers_maps(vace, base, given, tmp_path, command):
    assert (
        command("export", vace, "--format", "original", "--precision", "fp32", "--out", tmp_path / "a.safetensors")[0]
        == 0
    )
    original = load_file(tmp_path / "a.safetensors")
    assert {"vace_blocks.0.before_proj.weight", "vace_blocks.1.after_proj.bias"} <= original.keys()
    torch.testing.assert_close(convert_wan_transformer_to_diffusers(dict(original)), stored(vace / "transformer"))
    file = save(tmp_path / "comfy.safetensors", {f"model.diffusion_model.{k}": v for k, v in original.items()})
    parts = [f"model.{role}={vace}" for role in ("vae", "text_encoder")]
    model = reeltrain.load(file, overrides=[*parts, "model.config.num_attention_heads=2", "train.precision=fp32"])
    assert_same_video(model, base[1], *conditions(given, "control"))


def test_a_fresh_side_branch_leaves_a_text_to_video_model_as_it_was(wan, given, tmp_path):
    keys = [f"model.{role}={wan}" for role in ("transformer", "vae", "text_encoder")] + ["model.partial=true"]
    options = {"prompt": "a cat", "steps": 2, "frames": 5, "guidance": 5, **SIZE}
    plain = reeltrain.load(wan, overrides=["train.precision=fp32", "sampling.shift=16"]).sample(**options)
    grown = reeltrain.load(save_vace(tmp_path, 2, [0]), overrides=["train.precision=fp32", *keys])
    assert (grown.sample(**options, control=given["control"][0]).frames == plain.frames).all()


def test_what_it_cannot_do_is_refused(vace, base, given):
    for key, message in [("sampling.reference_guidance=2", "both passes"), ("conditioning.shots=true", "cannot take")]:
        with pytest.raises(ReeltrainError, match=message):
            reeltrain.load(vace, overrides=[key])
    for name in ("video", "mask"):
        with pytest.raises(ReeltrainError, match="go together"):
            base[0].sample("a cat", **{name: given[name][0]})
