import multiprocessing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed

from reeltrain.core.batch import Batch, collate
from reeltrain.core.geometry import Shape
from reeltrain.families.denoiser import Denoiser
from reeltrain.model.blocks import set_recomputation, wrap_blocks
from tests.families.opensora.small import (
    SCALES,
    WEIGHTS,
    family_of,
    load,
    random_text,
    save_text_encoder,
    save_transformer,
    save_vae,
)

TIME = torch.tensor([0.25, 0.75])


def with_stills(frames=2, stills=2):
    inputs = random_text(2, 5) | random_text(2, stills, 3, prefix="still_")
    return Batch(torch.randn(2, 3, frames + stills, 8, 12), inputs, stills=stills)


def test_equals_stock_allegro(tmp_path):
    from diffusers import AllegroTransformer3DModel
    from diffusers.models.embeddings import get_3d_rotary_pos_embed_allegro

    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24}
    stock = AllegroTransformer3DModel(in_channels=3, out_channels=3, caption_channels=64, **sizes).eval()
    stock.load_state_dict(load_file(save_transformer(tmp_path) / WEIGHTS))
    noisy, inputs = torch.randn(2, 3, 3, 8, 10), random_text(2, 5)
    inputs["text_mask"][1, 3:] = False
    *tables, frames, rows, columns = get_3d_rotary_pos_embed_allegro(12, ((0, 0), (4, 5)), (4, 5), 3, SCALES.values())
    indices = torch.cartesian_prod(frames, rows, columns).long().T[:, None]
    expected = stock(
        noisy, inputs["text"], TIME * 1000, None, inputs["text_mask"], image_rotary_emb=(tables, tuple(indices))
    ).sample
    torch.testing.assert_close(load(tmp_path)(noisy, TIME, Batch(noisy, inputs)), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("config", [{}, {"use_rope": False}, {"downsampler": "k133_s122"}], ids=str)
def test_padding_is_allowed_exactly_where_a_padded_sample_equals_itself_alone(config, tmp_path):
    denoiser = load(save_transformer(tmp_path, **config))
    small = Batch(torch.randn(1, 3, 2, 4, 8), random_text(1, 3))
    both = collate([small, Batch(torch.randn(1, 3, 3, 8, 12), random_text(1, 6))])
    padded, alone = denoiser(both.latents, TIME, both)[:1, :, :2, :4, :8], denoiser(small.latents, TIME[:1], small)
    assert torch.allclose(padded, alone, atol=1e-5) == denoiser.family.geometry.masks_padding


def test_a_joint_still_is_a_sample_of_its_own(tmp_path):
    denoiser, batch = load(save_transformer(tmp_path)), with_stills()
    still = Batch(batch.latents[:, :, 3:], {n: batch.inputs[f"still_{n}"][:, 1] for n in ("text", "text_mask")})
    joint = denoiser(batch.latents, TIME, batch)
    torch.testing.assert_close(joint[:, :, 3:], denoiser(still.latents, TIME, still))


@pytest.mark.parametrize(
    "config",
    [
        {"use_rope": False, "norm_elementwise_affine": True},
        {"downsampler": "k33_s22"},
        {"downsampler": "k333_s122", "out_channels": 6},
    ],
    ids=str,
)
def test_every_variant_reaches_every_weight_without_reading_a_value(config, tmp_path):
    family = family_of(save_transformer(tmp_path, **config))
    denoiser = Denoiser(family, torch.float32).to("meta")
    wrap_blocks(denoiser.transformer, denoiser.blocks, compiled=False)
    set_recomputation(denoiser.blocks, "all", len(denoiser.blocks))
    batch = with_stills(frames=1)
    batch = replace(batch, real=batch.latents[:, :1] > 0).map(lambda tensor: tensor.to("meta"))
    output = denoiser(batch.latents, TIME.to("meta"), batch)
    output.sum().backward()
    assert output.shape == (2, family.output_channels, 3, 8, 12)
    assert all(weight.grad is not None for weight in denoiser.parameters())


def test_downsamplers_limit_the_legal_shapes(tmp_path):
    flat, deep = (family_of(save_transformer(tmp_path / name, downsampler=name)) for name in ("k33_s22", "k333_s222"))
    assert flat.geometry.legal_frames(9) == 1
    assert [deep.geometry.legal_frames(frames) for frames in (1, 9)] == [2, 8]
    assert deep.geometry.legal_size(30, 18) == (28, 16)
    assert deep.geometry.tokens(Shape(8, 28, 16)) == 8 * 14 * 8
    assert ("stills" in flat.conditions, "stills" in deep.conditions) == (True, False)
    assert not flat.splits_tokens


def test_rope_l_has_the_published_size(tmp_path):
    encoders = {"vae": str(save_vae(tmp_path / "vae")), "text_encoder": str(save_text_encoder(tmp_path / "t5", 4096))}
    family = family_of("opensora-l", **encoders)
    with torch.device("meta"):
        network = family.build()
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e9, 2) == 2.77


def compare_split(rank, folders, store):
    distributed.init_process_group("gloo", store=distributed.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    batch = with_stills(frames=3)
    batch = replace(batch, latents=batch.latents[..., :6, :6], real=torch.rand(2, 1, 5, 6, 6) < 0.3)  # 27 tokens
    for folder in folders:
        denoiser, results = load(folder).requires_grad_(True), []
        for group in (None, distributed.group.WORLD):
            output = denoiser(batch.latents, TIME, replace(batch, sequence_group=group))
            gradients = torch.autograd.grad(output.square().mean(), list(denoiser.parameters()))
            gradient = torch.cat([part.flatten() for part in gradients])
            distributed.all_reduce(gradient)
            results.append((output, gradient))
        torch.testing.assert_close(*results)
    distributed.destroy_process_group()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="forking spares the imports")
def test_the_sequence_split_changes_neither_output_nor_gradients(tmp_path):
    folders = [save_transformer(tmp_path / str(rope), use_rope=rope, num_attention_heads=3) for rope in (True, False)]
    torch.multiprocessing.start_processes(compare_split, (folders, str(tmp_path / "store")), 2, start_method="fork")
