import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import distributed

import reeltrain
from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import build_denoiser
from reeltrain.families.registry import open_family
from reeltrain.model.adapters.config import LoraConfig
from reeltrain.model.names import trained_weights
from reeltrain.recipe.resolve import resolve
from tests.families.easyanimate.models import save_v5, save_v51
from tests.support.runs import metrics, settings, stored, train

CPU = torch.device("cpu")
RECIPES = Path(__file__).parents[3] / "recipes"


def resolved(model, *overrides):
    return resolve(reeltrain.Recipe.load(None, settings(model, "data", "out", *overrides)))


def edited(model, folder, file, **changes):
    shutil.copytree(model, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def thread_group(store, rank, size):
    """A real Gloo group whose ranks are threads, which start far sooner than processes."""
    group = distributed.ProcessGroup(store, rank, size)
    backend = distributed.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
    group._register_backend(CPU, distributed.ProcessGroup.BackendType.GLOO, backend)
    return group


@pytest.mark.parametrize(("version", "save"), [("v5.1", save_v51), ("v5", save_v5)])
def test_the_published_recipe_trains(version, save, clips, tmp_path):
    small = ["data.resolution=32", "data.image_resolution=32", "train.steps=2", "lora.rank=4"]
    overrides = settings(save(tmp_path / "model", in_channels=9), clips, tmp_path / "run", *small)
    run = reeltrain.train(reeltrain.Recipe.load(RECIPES / f"easyanimate-{version}-lora.yaml", overrides))
    assert [math.isfinite(loss) for loss in metrics(run, "loss")] == [True, True]


@pytest.mark.parametrize(("model", "parts"), [("v5", ("encoder.layer", "t5.encoder")), ("v51", ("layers",))])
def test_every_text_encoder_adapter_learns(model, parts, request, clips, tmp_path):
    options = ["lora.rank=2", "lora.text_encoder=true", "train.steps=1", "conditioning.text.dropout=0"]
    run = train(request.getfixturevalue(model), clips, tmp_path, *options)
    ups = {name: up for name, up in stored(run).items() if name.startswith("text_encoder.") and "lora_B" in name}
    assert all(any(name.startswith(f"text_encoder.{part}") for name in ups) for part in parts)
    assert [name for name, up in ups.items() if not up.any()] == []
    assert reeltrain.load(run / "final").sample("a cat", steps=1, frames=1, height=16, width=16).frames.any()


def test_adapters_on_idle_layers_load_and_get_a_gradient(v51, tmp_path):
    stem = "lora_unet__transformer_blocks_1_attn2_to_q"
    file = tmp_path / "lora.safetensors"
    save_file({f"{stem}.lora_down.weight": torch.ones(2, 32), f"{stem}.lora_up.weight": torch.ones(32, 2)}, file)
    family, lora = open_family(ModelConfig(name=str(v51))), LoraConfig(rank=2, init_from=file)
    denoiser = build_denoiser(family, torch.float32, lora, trains=["all"])
    denoiser.materialise(denoiser.initial_weights(0), CPU)
    noisy = torch.randn(1, 4, 1, 2, 2)
    denoiser(noisy, torch.rand(1), Batch(noisy, {"text": torch.randn(1, 3, 16)})).sum().backward()
    assert "transformer.transformer_blocks.1.attn1.add_q_proj.lora_B.weight" in trained_weights(denoiser)
    assert all(weight.grad is not None for weight in trained_weights(denoiser).values())


def test_a_split_sequence_gives_the_same_output_and_gradients(v51):
    """Three ranks, which divide neither the heads, the text nor the video."""
    denoiser = build_denoiser(open_family(ModelConfig(name=str(v51))), torch.float32, trains=["all"])
    denoiser.materialise(denoiser.initial_weights(0), CPU)
    noisy, time, store = torch.randn(2, 4, 2, 4, 4), torch.rand(2), distributed.HashStore()
    batch = Batch(noisy, {"text": torch.randn(2, 4, 16)})

    def run(rank):
        group = None if rank is None else thread_group(store, rank, 3)
        output = denoiser(noisy, time, replace(batch, sequence_group=group))
        gradients = torch.autograd.grad(output.square().mean(), list(trained_weights(denoiser).values()))
        return output, torch.cat([gradient.flatten() for gradient in gradients])

    with ThreadPoolExecutor(3) as ranks:
        outputs, gradients = zip(*ranks.map(run, range(3)), strict=True)
    torch.testing.assert_close((outputs[2], sum(gradients) / 3), run(None))


def test_a_built_in_size_trains_on_pixels_whatever_the_packing(clips, tmp_path):
    small = ["model.config.patch_size=4", "model.config.num_layers=2", "data.frames=2", "data.resolution=16"]
    small += ["train.steps=3", "train.batch_size=4"]
    packed = train("easyanimate-tiny", clips, tmp_path / "packed", *small)
    single = train("easyanimate-tiny", clips, tmp_path / "single", *small, "train.micro_batch_tokens=1")
    assert metrics(single, "grad_norm") == pytest.approx(metrics(packed, "grad_norm"), rel=1e-4)
    assert reeltrain.load(packed / "final").sample("a cat", steps=1).frames.shape == (2, 16, 16, 3)


def test_the_objective_follows_the_scheduler(v51, v5, tmp_path):
    flow, ddpm = resolved(v51).recipe.objective, resolved(v5).recipe.objective
    assert (flow.kind, flow.shift, flow.outlier_cut) == ("flow", 3, 50)
    assert (ddpm.kind, ddpm.prediction, ddpm.beta_schedule) == ("ddpm", "velocity", "scaled_linear")
    assert (ddpm.beta_range, ddpm.zero_terminal_snr, ddpm.outlier_cut) == ((0.00085, 0.012), True, 50)
    recipe, family = resolved(edited(v51, tmp_path / "m", "scheduler/scheduler_config.json", use_dynamic_shifting=True))
    assert (recipe.objective.shift, family.scheduler_config()["shift"]) == (1, math.e)


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        ("v51", "model.text_encoder_2=words", "has one text encoder"),
        ("v5", "model.text_encoder_2=words", "takes two text encoders"),
        ("v51", "model.text_encoder=words", "model.text_encoder gives 64 channels"),
        ("v51", "model.vae=pixels", "model.vae gives 3 channels"),
        ("v51", "model.config.in_channels=8", "control model"),
        ("v51", "model.config.attention_head_dim=24", "attention_head_dim"),
        ("v51", "model.config.patch_size=[1,2,2]", "one positive integer"),
        ("v51", "model.config.dropout=0.1", "no effect"),
    ],
)
def test_mistakes_are_named(model, override, message, request):
    with pytest.raises(ReeltrainError, match=message):
        resolved(request.getfixturevalue(model), override)


def test_sliding_windows_are_refused(v51, tmp_path):
    with pytest.raises(ReeltrainError, match="swa_layers"):
        resolved(edited(v51, tmp_path / "model", "transformer/config.json", swa_layers=[1]))
