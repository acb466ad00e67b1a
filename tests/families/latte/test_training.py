"""The presets and the shipped recipes."""

import math
from pathlib import Path

import pytest

import reeltrain
from reeltrain.model.adapters.config import LoraConfig
from tests.families.latte.models import denoiser_of, save_checkpoint
from tests.support.runs import metrics, stored, train

RECIPES = Path(__file__).resolve().parents[3] / "recipes"


def trained_blocks(run):
    return {".".join(name.split(".")[1:3]) for name in stored(run)}


@pytest.mark.parametrize("mode", [["lora.rank=0", "train.weights=temporal"], ["lora.targets=temporal"]], ids=str)
def test_the_temporal_preset_trains_only_temporal_blocks(mode, vae, class_folders, latte_1, clips, tmp_path):
    file, own = save_checkpoint(tmp_path / "latte.pt", depth=12), [f"model.vae={vae}", "model.config.num_heads=2"]
    run = train(file, class_folders, tmp_path / "classes", "train.steps=1", *own, *mode)
    assert trained_blocks(run) == {f"blocks.{index}" for index in (1, 3, 5, 7, 9, 11)}
    run = train(latte_1, clips, tmp_path / "text", "train.steps=1", *mode)
    assert trained_blocks(run) == {"temporal_transformer_blocks.0", "temporal_transformer_blocks.1"}


def test_a_lora_adapts_the_attention_and_feed_forward_of_every_block(vae, latte_1, tmp_path):
    denoiser = denoiser_of(save_checkpoint(tmp_path / "latte.pt"), vae=vae, config={"num_heads": 2})
    assert denoiser.requires_grad_().lora_layers(LoraConfig()) == [
        f"transformer.blocks.{index}.{layer}"
        for index in range(2)
        for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    ]
    denoiser = denoiser_of(latte_1).requires_grad_()
    assert denoiser.lora_layers(LoraConfig()) == [name for name in denoiser.layers if "_blocks." in name]


def assert_recipe_trains(name, data, out, *overrides):
    brief = ["train.steps=2", "train.batch_size=2", "validation.steps=2", f"data.path={data}", f"out={out}"]
    run = reeltrain.train(reeltrain.Recipe.load(RECIPES / name, [*brief, *overrides]))
    assert [math.isfinite(loss) for loss in metrics(run, "loss")] == [True, True]
    assert (run / "final").is_dir()


def test_the_ucf101_recipe_trains(vae, class_folders, tmp_path):
    small = [f"model.config.{setting}" for setting in ("depth=2", "hidden_size=32", "input_size=8")]
    assert_recipe_trains("latte-ucf101.yaml", class_folders, tmp_path, f"model.vae={vae}", *small)


def test_the_latte_1_recipe_trains(latte_1, clips, tmp_path):
    assert_recipe_trains("latte-1-lora.yaml", clips, tmp_path, f"model.name={latte_1}", "data.resolution=32")
