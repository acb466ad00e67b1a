import math

import pytest
import torch

import reeltrain
from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from tests.families.latte.models import denoiser_of, family_of, save_checkpoint
from tests.support.runs import train

SMALL = {"hidden_size": 64, "num_heads": 2, "depth": 2, "input_size": 8, "num_frames": 4}


@pytest.mark.parametrize(("scale", "millions"), [("s", 32.6), ("b", 129.8), ("l", 457.1), ("xl", 674.0)])
def test_built_in_sizes_have_the_originals_parameter_counts(scale, millions, vae):
    with torch.device("meta"):
        network = family_of(f"latte-{scale}/2", vae=vae, config={"num_classes": 0}).build()
    assert round(sum(tensor.numel() for tensor in network.state_dict().values()) / 1e6, 1) == millions


def test_a_new_network_starts_as_the_original_does():
    weights = denoiser_of("latte-s/4", vae="pixels", config=SMALL).transformer.state_dict()
    assert weights["y_embedder.embedding_table.weight"].shape == (1001, 64)
    for name, weight in weights.items():
        if name.endswith("bias") or "adaLN" in name or "final_layer" in name:
            assert not weight.any(), name
        elif name.startswith(("t_embedder", "y_embedder")):
            assert weight.std() == pytest.approx(0.02, rel=0.1), name
        elif name.endswith("weight"):
            assert weight.abs().max() == pytest.approx(math.sqrt(6 / sum(weight.flatten(1).shape)), rel=0.01), name


def test_a_file_tells_its_architecture_and_a_known_width_its_heads(vae, tmp_path):
    settings = {"hidden_size": 384, "patch_size": 4, "mlp_ratio": 0.5, "num_classes": 5, "learn_sigma": False}
    file = save_checkpoint(tmp_path / "latte.pt", **settings)
    expected = settings | {"num_heads": 6, "depth": 2, "num_frames": 9, "input_size": 8}
    for family in (family_of(file, vae=vae), family_of("latte-xl/2", transformer=file, vae=vae)):
        assert family.network_config.items() >= expected.items()
        assert (family.geometry.max_frames, family.geometry.fixed_size, family.classes) == (9, (32, 32), 5)
        assert not family.defaults()["objective"]["learned_variance"]


def test_a_warm_start_computes_position_tables_that_no_longer_fit(vae, tmp_path):
    file, config = save_checkpoint(tmp_path / "latte.pt"), {"num_heads": 2, "input_size": 12, "num_frames": 12}
    warm, new = (denoiser_of(file, vae=vae, config=config, **{key: True}) for key in ("partial", "from_scratch"))
    assert torch.equal(warm.transformer.pos_embed, new.transformer.pos_embed)
    assert torch.equal(warm.transformer.temp_embed, new.transformer.temp_embed)
    assert warm.transformer.final_layer.linear.weight.any()


def test_stills_and_their_clip_do_not_see_each_other(vae, tmp_path):
    denoiser = denoiser_of(save_checkpoint(tmp_path / "latte.pt"), vae=vae, config={"num_heads": 2})
    noisy, time, inputs = torch.randn(2, 4, 5, 8, 8), torch.tensor([0.2, 0.7]), {"label": torch.tensor([0, 3])}
    joint = denoiser(noisy, time, Batch(noisy, inputs, stills=2))
    torch.testing.assert_close(joint[:, :, :3], denoiser(noisy[:, :, :3], time, Batch(noisy, inputs)))
    torch.testing.assert_close(
        joint[:, :, 3:], denoiser(noisy[:, :, 2:], time, Batch(noisy, inputs, stills=2))[:, :, 1:]
    )


def test_an_unconditional_model_trains_on_pixels_and_reloads(class_folders, tmp_path):
    config = SMALL | {"input_size": 16, "num_classes": 0, "learn_sigma": False}
    overrides = [f"model.config.{key}={value}" for key, value in config.items()]
    run = train("latte-s/4", class_folders, tmp_path, "model.vae=pixels", "train.batch_size=2", *overrides)
    first, second = (reeltrain.load(source).sample(steps=2).frames for source in (run, run / "final"))
    assert first.shape == (4, 16, 16, 3)
    assert abs(first.astype(int) - second).max() <= 1


@pytest.mark.parametrize(
    ("key", "value"),
    [("depth", 3), ("num_heads", 5), ("input_size", 9), ("num_classes", -1), ("learn_sigma", "maybe"), ("extras", 2)],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(ReeltrainError, match=f"model.config.{key}"):
        family_of("latte-s/2", vae="pixels", config={key: value})


def test_what_a_checkpoint_cannot_use_is_refused(vae, tmp_path):
    file = save_checkpoint(tmp_path / "latte.pt")
    with pytest.raises(ReeltrainError, match=r"Set model\.config\.num_heads"):
        family_of(file, vae=vae)
    with pytest.raises(ReeltrainError, match=r"model\.vae gives 3 channels"):
        family_of(file, vae="pixels", config={"num_heads": 2})
    with pytest.raises(ReeltrainError, match=r"model\.text_encoder"):
        family_of(file, vae=vae, text_encoder="words")
    weights = torch.load(file, weights_only=True)["ema"]
    torch.save({name: weight for name, weight in weights.items() if "final_layer" not in name}, tmp_path / "cut.pt")
    with pytest.raises(ReeltrainError, match=r"cut\.pt is not a whole Latte checkpoint"):
        family_of(tmp_path / "cut.pt", vae=vae)
