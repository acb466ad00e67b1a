"""Where LTX-2 follows Lightricks' code: LTX-2.5's model and inputs, noise levels, and what their LoRAs hold."""

import json
import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.core.rng import Slot
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.wiring import build_objective
from reeltrain.results.trained import TrainedModel
from reeltrain.training.setup import load_data
from tests.families.ltx.files import tensors_of
from tests.families.ltx2.models import SHORT
from tests.families.ltx2.test_ltx2 import ASKED, assert_same, stock_pipeline
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.loras import header_of, random, write
from tests.support.runs import metrics, settings, stored, train

WEIGHTS = "diffusion_pytorch_model.safetensors"
FEW = {**ASKED, "steps": 1, "frames": 5}
SMALL = [SHORT, "lora.rank=2", "lora.targets=to_out"]


@pytest.fixture(scope="module")
def both(ltx, tmp_path_factory):
    """As Lightricks/LTX-2.5-Diffusers: the distilled model and its scheduler, and the full one beside them."""
    folder = shutil.copytree(ltx("2.5"), tmp_path_factory.mktemp("both") / "LTX-2.5-Diffusers")
    full, weights = (
        shutil.copytree(folder / "transformer", folder / "transformer_full"),
        tensors_of(folder / "transformer"),
    )
    weights |= {"proj_out.weight": -weights["proj_out.weight"], "keyframes_abs_pos_embedding": random(1, 24)}
    save_file(weights, full / WEIGHTS)
    changes = {
        "scheduler/scheduler_config.json": {"use_dynamic_shifting": False, "shift_terminal": None},
        "tokenizer/tokenizer_config.json": {"bos_token": "9"},
    }
    for name, keys in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))
    return folder


def test_ltx_2_5_is_its_full_model_with_bos_and_a_marked_first_frame(both):
    stock = stock_pipeline(both)
    stock.transformer = type(stock.transformer).from_pretrained(both / "transformer_full")
    stock.scheduler = type(stock.scheduler).from_config(
        stock.scheduler.config, use_dynamic_shifting=True, shift_terminal=0.1
    )

    def mark(layer, inputs, tokens):
        return torch.cat([tokens[:, :32] + stock.transformer.keyframes_abs_pos_embedding, tokens[:, 32:]], dim=1)

    stock.transformer.proj_in.register_forward_hook(mark)
    assert_same(both, stock, theirs={"prompt": "9 a red cat", "negative_prompt": "9 a dog"})


def test_ltx_2_5s_distilled_model_has_its_own_schedule(both):
    from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

    keys = [f"model.transformer={both / 'transformer'}", "model.conventions=1"]
    theirs = {
        "sigmas": DISTILLED_SIGMA_VALUES,
        "num_inference_steps": 8,
        "guidance_rescale": 0,
        "audio_guidance_rescale": 0,
    }
    theirs |= {
        f"{stream}{key}_scale": float(key != "stg")
        for stream in ("", "audio_")
        for key in ("guidance", "modality", "stg")
    }
    assert_same(both, stock_pipeline(both), {"steps": None, "negative_prompt": None}, theirs, keys)


def test_a_run_from_before_keeps_the_model_and_inputs_that_it_started_with(both, sounding, tmp_path, command):
    keys = [*SMALL, "optimizer.lr=0.05", "model.conventions=1", "objective.independent_audio_time=false"]
    whole = train(both, sounding, tmp_path / "whole", *keys, "train.steps=2")
    run = train(both, sounding, tmp_path / "run", *keys, "train.steps=1")
    new = {"model": ("conventions", "connectors", "vocoder"), "objective": ("independent_audio_time",)}
    index = json.loads((file := run / "checkpoints/step-00000001/index.json").read_text())
    for section, names in new.items():
        index["recipe"][section] = {key: value for key, value in index["recipe"][section].items() if key not in names}
    index["run"]["given"] = [key for key in index["run"]["given"] if not key.endswith(("conventions", "audio_time"))]
    del index["xxh3_128"]
    file.write_text(json.dumps(index | {"xxh3_128": digest_of(index)}))
    code, _, errors = command("train", *settings(both, sounding, run, *keys[:-2], "train.steps=2"))
    assert (code, "Resuming from step 1" in errors, "distilled" in errors) == (0, True, True)
    assert metrics(run, "loss") == metrics(whole, "loss")
    assert TrainedModel.open(run / "final").family.location.path.name == "transformer"


def test_the_sound_has_a_noise_level_of_its_own(ltx, sounding, tmp_path):
    data = load_data(*resolve(reeltrain.Recipe.load(None, settings(ltx("2.0"), sounding, tmp_path, SHORT))))
    objective, batch = build_objective(data.recipe.objective), training_batch(data)
    draws = [objective.draw_for(batch, Slot(0, step, 0, 1)) for step in range(200)]
    times = np.array([[draw.time.item(), draw.audio_time.item()] for draw in draws]).T
    assert abs(np.corrcoef(times)[0, 1]) < 0.15
    assert times[1].mean() == pytest.approx(times[0].mean(), abs=0.05)
    keys = [*SMALL, "train.steps=1"]
    runs = [
        train(ltx("2.0"), sounding, tmp_path / on, *keys, f"objective.independent_audio_time={on}")
        for on in ("true", "false")
    ]
    assert metrics(runs[0], "loss/audio") != pytest.approx(metrics(runs[1], "loss/audio"), rel=1e-4)


def test_a_lora_adapts_the_text_projection_as_in_diffusers(like_released, tmp_path, command):
    sizes = {
        "diffusion_model.transformer_blocks.0.attn1.to_q": (24, 24),
        "text_embedding_projection.aggregate_embed": (16, 48),
    }
    tensors = {f"{stem}.lora_A.weight": random(2, size[1]) for stem, size in sizes.items()}
    tensors |= {f"{stem}.lora_B.weight": random(size[0], 2, seed=1) for stem, size in sizes.items()}
    file, folder = write(tmp_path / "lora.safetensors", tensors), like_released("2.0")
    (stock := stock_pipeline(folder)).load_lora_weights(file, adapter_name="lora")
    stock.set_adapters("lora", 0.5)
    assert_same(folder, stock, {"lora_strength": 0.5}, lora=file)
    assert_same(folder, stock, keys=[f"model.loras={file}:0.5"])
    export = partial(
        command, "export", folder, "--lora", file, "--lora-strength", "0.5", "--precision", "fp32", "--out"
    )
    merged = tmp_path / "merged.safetensors"
    assert export(merged, "--format", "original")[0] == 0
    assert_same(folder, stock, keys=[f"model.transformer={merged}"])
    assert "also adapts the text connectors" in export(tmp_path / "a.safetensors", "--format", "kohya")[2]


def test_a_smaller_control_video_trains_and_its_lora_says_so(ltx, sounding, tmp_path):
    for name in "01":
        write_clip(tmp_path / f"edges/{name}.mp4", None, size=(16, 16), fps=24, seed=5)
    keys = [SHORT, "lora.rank=2", "train.steps=1", f"data.control_folder={tmp_path / 'edges'}"]
    run = train(ltx("2.3"), sounding, tmp_path / "run", *keys, "conditioning.control_video.downscale=2")
    file = run / "loras/step-1.safetensors"
    layers = {name.split(".")[3] for name in stored(run)}
    assert (layers, header_of(file)["reference_downscale_factor"]) == (
        {"attn1", "attn2", "ff"},
        "2",
    )
    keys = settings(
        ltx("2.3"), sounding, tmp_path / "more", *keys, "conditioning.control_video=true", f"lora.init_from={file}"
    )
    batch = training_batch(load_data(*resolve(reeltrain.Recipe.load(None, keys))))
    assert (batch.latents.shape[3:], batch.inputs["context_latents"].shape[3:]) == ((4, 4), (2, 2))


def test_a_slower_control_video_ends_with_the_clip(ltx, tmp_path):
    tensors = {
        f"diffusion_model.patchify_proj.lora_{part}.weight": random(*size)
        for part, size in (("A", (2, 4)), ("B", (24, 2)))
    }
    file = write(
        tmp_path / "a.safetensors", tensors, {"reference_temporal_scale_factor": "2", "reference_downscale_factor": "2"}
    )
    seen, control = {}, write_clip(tmp_path / "control.mp4", None, size=(32, 64), fps=24)

    def record(module, arguments, keywords, output):
        seen.update(keywords if "video_coords" in keywords else {})

    with torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True):
        reeltrain.load(ltx("2.0"), lora=file, overrides=[SHORT]).sample(**FEW | {"frames": 9}, fps=24, control=control)
    seconds, rows, columns = seen["video_coords"][0, :, 3 * 32 :]
    torch.testing.assert_close(seconds[::8] * 24, torch.tensor([[0.0, 1], [1, 9]]))
    assert (rows.max(), columns.max(), columns[0, 1]) == (32, 64, 16)
    write(file, load_file(file), {"reference_downscale_factor": "half"})
    with pytest.raises(ReeltrainError, match="reference_downscale_factor='half'"):
        reeltrain.load(ltx("2.0"), lora=file, overrides=[SHORT]).sample(**FEW, control=control)


def test_an_older_diffusers_is_asked_to_be_upgraded(ltx, monkeypatch):
    class Older(diffusers.LTX2VideoTransformer3DModel):
        def __init__(self, in_channels=128, out_channels=128, caption_channels=3840): ...

    monkeypatch.setattr(diffusers, "LTX2VideoTransformer3DModel", Older)
    with pytest.raises(ReeltrainError, match="pip install --upgrade diffusers"):
        TrainedModel.open(ltx("2.3"))


def test_a_stage_of_stills_says_nothing_false_about_sound(ltx, sounding, command, tmp_path):
    stages = "stages=[{steps: 1, data: {frames: 1}}, {steps: 1, data: {frames: 9}}]"
    code, output, errors = command("check", sounding, "--model", ltx("2.0"), "--json", stages, SHORT)
    assert code == 0, errors
    notes = " ".join(json.loads(output)["notes"])
    assert "(stills: 2)" in notes
    assert "audio layers" not in notes
