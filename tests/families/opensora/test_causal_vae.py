import re

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.encoders.causal_vae import in_pieces
from reeltrain.encoders.registry import open_autoencoder
from reeltrain.encoders.vae import VaeOptions
from reeltrain.model.weights.location import Location
from tests.families.opensora.small import CPU, VAE, WEIGHTS, save_vae


def loaded(folder, dtype=torch.float32):
    vae = open_autoencoder(Location(folder), VaeOptions(dtype))
    vae.load(CPU)
    return vae


@pytest.mark.parametrize("shape", [(1, 8, 8), (9, 24, 40), (13, 56, 64), (21, 32, 88)])
def test_pieces_of_a_local_function_join_exactly(shape):
    def encode(clip):
        return functional.avg_pool3d(clip[:, :, ::4], (1, 8, 8))

    def decode(cells):
        return functional.interpolate(cells, scale_factor=(4, 8, 8))[:, :, 3:]

    clip = torch.randn(1, 3, *shape)
    cells = encode(clip)
    torch.testing.assert_close(in_pieces(encode, clip, frames=9, side=32, overlap=8), cells)
    torch.testing.assert_close(in_pieces(decode, cells, frames=3, side=4, overlap=2), decode(cells))


def test_neighbouring_tiles_fade_linearly():
    def first_value(tile):
        return tile[..., :1].expand_as(tile).clone()

    joined = in_pieces(first_value, torch.arange(12.0).view(1, 1, 1, 1, 12), frames=2, side=8, overlap=4)
    assert joined.flatten().tolist() == [0, 0, 0, 0, 0, 1, 2, 3, 4, 4, 4, 4]


@pytest.mark.parametrize("axis", [2, 3])
def test_outside_the_overlap_a_tile_equals_its_untiled_crop(axis, tmp_path):
    whole, tiled = loaded(save_vae(tmp_path)), loaded(tmp_path)
    tiled.tiling = True
    pixels, latents = torch.rand(3, 1, 8, 320).transpose(axis, 3), torch.randn(4, 1, 1, 40).transpose(axis, 3)
    first = whole.posterior(pixels.narrow(axis, 0, 256))["mean"]
    torch.testing.assert_close(tiled.posterior(pixels)["mean"].narrow(axis, 0, 28), first.narrow(axis, 0, 28))
    last = whole.decode(latents.narrow(axis, 28, 12))
    torch.testing.assert_close(tiled.decode(latents).narrow(axis, 256, 64), last.narrow(axis, 32, 64))


def test_chunks_of_a_long_clip_share_one_frame(tmp_path):
    whole, tiled = loaded(save_vae(tmp_path)), loaded(tmp_path)
    tiled.tiling = True
    pixels, latents = torch.rand(3, 41, 16, 16), torch.randn(4, 18, 2, 2)
    first, last = (whole.posterior(chunk)["mean"] for chunk in (pixels[:, :33], pixels[:, 32:]))
    torch.testing.assert_close(tiled.posterior(pixels)["mean"], torch.cat([first, last[:, 1:]], dim=1))
    first, last = (whole.decode(chunk) for chunk in (latents[:, :16], latents[:, 15:]))
    torch.testing.assert_close(tiled.decode(latents), torch.cat([first, last[:, 1:]], dim=1))


@pytest.mark.parametrize("kind", ["ema", "generator", "plain"])
def test_a_ckpt_outranks_safetensors_and_survives_saving(kind, tmp_path):
    other = load_file(save_vae(tmp_path / "source") / WEIGHTS)
    wanted = {name: tensor + 1 for name, tensor in other.items()}
    content = {
        "ema": {"ema_state_dict": {f"module.{n}": t for n, t in wanted.items()}, "state_dict": {"gen_model": other}},
        "generator": {"ema_state_dict": {}, "state_dict": {"gen_model": wanted, "dics_model": other}},
        "plain": {"state_dict": wanted | {"loss.logvar": torch.zeros(())}},
    }
    torch.save(content[kind], tmp_path / "source" / "last.ckpt")
    loaded(tmp_path / "source").save(tmp_path / "saved")
    for folder in ("source", "saved/vae"):
        torch.testing.assert_close(dict(loaded(tmp_path / folder).weights()), wanted, rtol=0, atol=0)


def test_bf16_stays_close_to_fp32(tmp_path):
    vaes = [loaded(save_vae(tmp_path), dtype) for dtype in (torch.float32, torch.bfloat16)]
    pixels, latents = torch.randn(3, 5, 32, 32), torch.randn(4, 2, 4, 4)
    for exact, rounded in ([vae.posterior(pixels)["mean"] for vae in vaes], [vae.decode(latents) for vae in vaes]):
        assert 0 < (exact - rounded).abs().mean() < 0.1 * exact.std()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoder_attention": "AttnBlock3D"}, "encoder_attention names the layer 'AttnBlock3D'"),
        ({"encoder_temporal_downsample": ["", "TimeDownsample2x", "", ""]}, "'TimeDownsample2x'"),
        ({"decoder_spatial_upsample": [""] * 4}, "does not undo"),
        ({"hidden_size_mult": [1, 1]}, "one entry for each"),
        ({"attn_resolutions": [32]}, "attn_resolutions"),
    ],
)
def test_an_unsupported_layout_is_named(change, message, tmp_path):
    write_json(tmp_path / "config.json", VAE | change)
    with pytest.raises(ReeltrainError, match=re.escape(message)):
        loaded(tmp_path)


def test_a_wider_overlap_starts_the_fade_earlier(tmp_path):
    usual = loaded(save_vae(tmp_path))
    wide = open_autoencoder(usual.location, VaeOptions(tile_overlap=0.25))
    wide.load(usual.device)
    usual.tiling = wide.tiling = True
    pixels = torch.rand(3, 1, 8, 320)
    differs = (usual.posterior(pixels)["mean"] != wide.posterior(pixels)["mean"]).any(0)[0, 0]
    assert differs.tolist().index(True) == 25


def test_tiles_with_no_overlap_are_converted_apart(tmp_path):
    whole = loaded(save_vae(tmp_path))
    tiled = open_autoencoder(whole.location, VaeOptions(tile_overlap=0.0))
    tiled.load(whole.device)
    whole.tiling, tiled.tiling = False, True
    pixels = torch.rand(3, 1, 8, 320)
    latents = tiled.posterior(pixels)["mean"]
    assert torch.equal(latents, torch.cat([whole.posterior(tile)["mean"] for tile in pixels.split(256, -1)], -1))
    with torch.no_grad():
        apart = [whole.decode_batch(tile[None]) for tile in latents.split(32, -1)]
        assert torch.equal(tiled.decode_batch(latents[None]), torch.cat(apart, -1))
