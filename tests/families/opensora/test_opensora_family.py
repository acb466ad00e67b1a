import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.resolve import resolve
from tests.families.opensora.cases import save_checkpoint
from tests.families.opensora.small import TRANSFORMER, WEIGHTS, family_of, save_transformer
from tests.support.runs import metrics, train

RECIPES = sorted((Path(__file__).parents[3] / "recipes").glob("opensora-*.yaml"))


def assert_loads(family, folder):
    torch.testing.assert_close(dict(family.pretrained_weights()), load_file(folder / WEIGHTS), rtol=0, atol=0)


def test_a_checkpoint_gives_its_ema_unless_the_raw_folder_is_named(tmp_path):
    raw, ema = save_transformer(tmp_path / "model", 0), save_transformer(tmp_path / "model_ema", 1)
    assert_loads(family_of(tmp_path), ema)
    assert_loads(family_of(raw), raw)
    assert_loads(family_of(raw / WEIGHTS), raw)
    swapped = family_of("opensora-l", transformer=str(tmp_path))
    assert_loads(swapped, ema)
    assert swapped.network_config == family_of(ema).network_config


def test_a_bare_file_takes_the_architecture_of_the_named_model(tmp_path):
    file = shutil.copy(save_transformer(tmp_path / "model") / WEIGHTS, tmp_path / "mine.safetensors")
    family = family_of("opensora-s", transformer=str(file), config=TRANSFORMER | {"patch_size": 2})
    assert {name: tuple(weight.shape) for name, weight in family.build().state_dict().items()} == dict(
        family.pretrained_weights().shapes
    )


def test_defaults_come_from_the_original_and_the_config(tmp_path):
    recipe = resolve(reeltrain.Recipe.load(None, save_checkpoint(tmp_path))).recipe
    assert (recipe.data.frames, recipe.data.resolution) == (9, (32, 32))
    assert (recipe.objective.kind, recipe.objective.prediction, recipe.objective.offset_noise) == (
        "ddpm",
        "noise",
        0.02,
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attention_head_dim": 128}, "multiple of 6"),
        ({"cross_attention_dim": 1920}, "cross_attention_dim must be 1536"),
        ({"downsampler": "k33_s222"}, "model.config.downsampler=k33_s222"),
        ({"patch_size_t": 2}, "model.config.patch_size_t=2"),
        ({"num_layers": "many"}, "model.config.num_layers=many"),
        ({"out_channels": 5}, "out_channels must be 3"),
        ({"attention_mode": "flash"}, "not a setting"),
    ],
)
def test_a_setting_that_cannot_work_is_named(config, message):
    with pytest.raises(ReeltrainError, match=message):
        family_of("opensora-s", config=config)


def test_a_built_in_size_trains_on_pixels_with_a_downsampler(clips, tmp_path):
    config = [f"model.config.{key}={value}" for key, value in (TRANSFORMER | {"downsampler": "k333_s222"}).items()]
    run = train("opensora-s", clips, tmp_path, "model.vae=pixels", "model.text_encoder=words", *config)
    video = reeltrain.load(run / "final").sample(prompt="a cat", steps=2, frames=4, height=32, width=32)
    assert video.frames.shape == (4, 32, 32, 3)


@pytest.mark.parametrize("file", RECIPES, ids=lambda file: file.stem)
def test_the_published_recipe_trains_a_small_model(file, clips, tmp_path):
    small = [*save_checkpoint(tmp_path), f"data.path={clips}", "data.frames=5", "data.resolution=[32,32]"]
    short = [f"out={tmp_path / 'run'}", "train.steps=2", "train.batch_size=2", "validation.prompts=[]"]
    losses = metrics(reeltrain.train(reeltrain.Recipe.load(file, small + short)), "loss")
    assert len(losses) == 2
    assert all(map(math.isfinite, losses))
