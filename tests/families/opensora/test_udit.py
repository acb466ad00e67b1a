import pytest
import torch

from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from tests.families.opensora.small import family_of, load, random_text, save_udit


def test_a_size():
    family = family_of("udit-s")
    with torch.device("meta"):
        widths = [block.attn1.to_q.in_features for block in family.blocks(family.build())]
    assert widths == [384] * 2 + [768] * 5 + [1536] * 8 + [768] * 5 + [384] * 2


@pytest.mark.parametrize("shape", [(2, 2, 2), (1, 6, 10)])
def test_it_runs_where_the_original_crashes(tmp_path, shape):
    """With no mask, absolute positions at another length, and a side too short to be reflected."""
    denoiser, noisy = load(save_udit(tmp_path, use_rope=False)), torch.randn(1, 3, *shape)
    batch, time = Batch(noisy, random_text(1, 3)), torch.tensor([0.5])
    all_real = Batch(noisy, batch.inputs, real=torch.ones(1, 1, *shape, dtype=torch.bool))
    assert denoiser(noisy, time, batch).shape == noisy.shape
    torch.testing.assert_close(denoiser(noisy, time, batch), denoiser(noisy, time, all_real))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.config.patch_size_t=2", "patch_size_t=2 does not work"),
        ("model.config.num_layers=2", "no effect on UDiT"),
        ("conditioning.stills=true", "udit-s cannot take it"),
        ("parallel.sequence=2", "cannot split"),
    ],
)
def test_refusals(key, message):
    with pytest.raises(ReeltrainError, match=message):
        resolve(Recipe.load(None, ["model.name=udit-s", "model.vae=pixels", "model.text_encoder=words", key]))
