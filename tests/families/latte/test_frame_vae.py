import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file

from reeltrain.encoders.registry import open_autoencoder
from reeltrain.encoders.vae import VaeOptions
from reeltrain.model.weights.location import Location
from tests.families.latte.models import save_vae


def loaded(folder, **options):
    vae = open_autoencoder(Location(folder), VaeOptions(**options))
    vae.load(torch.device("cpu"))
    return vae


@pytest.mark.parametrize(
    ("frames_per_pass", "tiling", "shift"), [(16, False, None), (2, False, 0.3), (2, True, None)], ids=str
)
@torch.no_grad()
def test_equals_the_stock_vae_on_each_frame(frames_per_pass, tiling, shift, tmp_path):
    ours = loaded(save_vae(tmp_path, shift_factor=shift, scaling_factor=0.4), frames_per_pass=frames_per_pass)
    stock = AutoencoderKL.from_pretrained(tmp_path)
    ours.tiling = stock.use_tiling = tiling
    pixels = torch.rand(3, 3, 32, 48) * 2 - 1
    expected, found = stock.encode(pixels.transpose(0, 1)).latent_dist, ours.posterior(pixels)
    assert found["mean"].shape == (ours.channels, 3, 32 // ours.stride.height, 48 // ours.stride.width)
    torch.testing.assert_close(found["mean"].transpose(0, 1), (expected.mean - (shift or 0)) * 0.4)
    torch.testing.assert_close(found["std"].transpose(0, 1), expected.std * 0.4)
    decoded = stock.decode(expected.mean).sample.clamp(-1, 1)
    torch.testing.assert_close(ours.decode(found["mean"]).transpose(0, 1), decoded, atol=1e-4, rtol=0)


def test_reads_the_attention_names_of_old_files(vae, tmp_path):
    file = save_vae(tmp_path) / "diffusion_pytorch_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        weights = {name.replace(new, old): weight for name, weight in weights.items()}
    save_file(weights, file)
    torch.testing.assert_close(loaded(tmp_path).module.state_dict(), loaded(vae).module.state_dict())
