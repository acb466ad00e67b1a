"""EasyAnimate V1 to V4 as users meet them, on small random models in the released layouts."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import reeltrain
from reeltrain.conditioning.loss_mask import MaskPool
from reeltrain.core.batch import Batch
from reeltrain.core.encoder import to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example, Known, Pixels
from reeltrain.core.geometry import Shape
from reeltrain.core.rng import Slot
from reeltrain.families.denoiser import load_denoiser
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.wiring import sample_builder
from reeltrain.results.export.model import export_model
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.requests import RequestMaker
from tests.families.older_easyanimate.models import WEIGHTS, save_pixart, save_v1, save_v4
from tests.support.runs import train

CPU = torch.device("cpu")
close = partial(torch.testing.assert_close, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    savers = {1: save_v1, 2: partial(save_pixart, version=2), 3: partial(save_pixart, version=3), 4: save_v4}
    return {version: save(folder / f"v{version}") for version, save in savers.items()}


def opened(model, *keys):
    return resolve(reeltrain.Recipe.load(None, [f"model.name={model}", *keys]))


def fetch(request):
    request.encoder.load(CPU)
    return request.encoder.encode(request.load())


def example_of(frames, **fields):
    pixels = torch.rand(3, frames, 16, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return Example(Shape(frames, 16, 16), ("a cat",), clip=Pixels("clip", pixels.clone), **fields), pixels


@pytest.mark.parametrize(
    ("version", "legal"), [(2, [1, 1, 9, 9, 9, 18]), (3, [1, 8, 9, 8, 17, 16]), (4, [1, 8, 8, 8, 16, 16])]
)
def test_a_legal_length_comes_back_from_the_vae(models, version, legal):
    family = opened(models[version]).family
    geometry, vae = family.geometry, family.autoencoder
    assert [geometry.legal_frames(frames) for frames in (5, 8, 9, 12, 17, 18)] == legal
    vae.load(CPU)
    for frames in set(legal):
        latents, cells = vae.posterior(torch.zeros(3, frames, 8, 8))["mean"], geometry.latent_shape(Shape(frames, 8, 8))
        assert latents.shape[1:] == cells == MaskPool(vae.stride).encode(torch.ones(3, frames, 8, 8))["inside"].shape
        assert vae.decode(latents).shape[1] == frames == geometry.pixel_frames(cells.frames)


def test_with_another_vae_its_lengths_count(models, wan):
    geometry = opened(models[2], "model.from_scratch=true", f"model.vae={wan}").family.geometry
    assert (geometry.legal_frames(12), geometry.pixel_frames(3)) == (9, 9)


def test_seams_are_smoothed_by_a_shifted_pass(models):
    vae = opened(models[2]).family.autoencoder
    network, latents = vae.load(CPU), torch.randn(1, 4, 6, 1, 1)
    expected = network.decode(latents / 0.18215).clamp(-1, 1)
    expected[:, :, 4:13] = (expected[:, :, 4:13] + network.decode(network.encode(expected[:, :, 4:13])[:, :4])) / 2
    close(vae.decode(latents[0]), expected[0].clamp(-1, 1))


def test_v3_tiles_unless_it_is_told_not_to(models):
    pixels, means = torch.randn(3, 1, 8, 400), {}
    for tiling in ("auto", "true", "false"):
        vae = opened(models[3], f"model.vae_tiling={tiling}").family.autoencoder.with_tiling(tiling == "true")
        vae.load(CPU)
        means[tiling] = vae.posterior(pixels)["mean"]
    assert torch.equal(means["auto"], means["true"])
    assert not torch.allclose(means["auto"], means["false"])


def test_fresh_motion_modules_leave_stock_pixart_on_each_frame(models):
    from diffusers import PixArtTransformer2DModel

    with pytest.raises(ReeltrainError, match=r"easyanimate_v1_mm\.safetensors as model\.transformer"):
        load_denoiser(opened(models[1]).family, torch.float32, CPU)
    recipe, family = opened(models[1], "model.partial=true")
    assert recipe.objective.learned_variance
    assert family.geometry.legal_size(50, 70) == (32, 64)
    noisy, text = torch.randn(1, 4, 2, 8, 8), torch.randn(1, 3, 16)
    batch = Batch(noisy, {"text": text, "text_mask": torch.ones(1, 3, dtype=torch.bool)})
    found = load_denoiser(family, torch.float32, CPU)(noisy, torch.tensor([0.3]), batch)
    stock = PixArtTransformer2DModel.from_pretrained(models[1] / "transformer")
    close(found[0].transpose(0, 1), stock(noisy[0].transpose(0, 1), text.expand(2, -1, -1), torch.full((2,), 300))[0])


@pytest.mark.parametrize("version", [3, 4])
def test_what_an_image_gives_the_network(models, version):
    from transformers import CLIPImageProcessorPil, CLIPVisionModelWithProjection

    recipe, family = opened(models[version])
    example, pixels = example_of(8, known=Known(first=True))
    builder, vae = sample_builder(recipe, family), family.autoencoder
    wanted, negative = (
        builder.build(one.example, fetch, None).inputs
        for one in RequestMaker(recipe, family).of_example(example, 0, 1, "").branches
    )
    hidden = (torch.arange(8) > 0)[:, None, None].expand(pixels.shape)
    parts = [vae.posterior(part)["mean"] for part in (hidden.float(), pixels.masked_fill(hidden, -1))]
    close(wanted["inpaint_latents"][0], torch.cat(parts))
    close(negative["inpaint_latents"], wanted["inpaint_latents"])

    folder, first = models[version] / "image_encoder", Image.fromarray(to_bytes(pixels)[0].numpy())
    seen = CLIPImageProcessorPil.from_pretrained(folder)(first, return_tensors="pt")
    output = CLIPVisionModelWithProjection.from_pretrained(folder)(**seen)
    close(wanted["clip_tokens"], output.image_embeds[None] if version == 3 else output.last_hidden_state[:, 1:])
    assert "clip_tokens" not in negative

    denoiser, noisy = load_denoiser(family, torch.float32, CPU), torch.randn(1, 4, 2, 2, 2)
    blind = {name: value for name, value in wanted.items() if not name.startswith("clip")}
    for time, is_seen in ((0.39, True), (0.41, False)):
        with_it, without = (denoiser(noisy, torch.tensor([time]), Batch(noisy, own)) for own in (wanted, blind))
        assert torch.equal(with_it, without) != is_seen


def test_training_draws_the_frame_and_drops_it(models):
    recipe, family = opened(models[3], "conditioning.clip_image.dropout=0.25")
    condition, (example, _) = sample_builder(recipe, family).conditionings[-1], example_of(8)
    keys = [condition.encode(replace(example, variant=variant))["frame"].key for variant in range(400)]
    assert len(set(keys)) == 8
    assert keys.count("clip frame 0") == pytest.approx(200, abs=30)
    batch, encoded = Batch(torch.zeros(1)), {"frame": {"tokens": torch.zeros(1, 6)}}
    drawn = [condition.apply(batch, example, encoded, Slot(0, n, 0, 1).generator("clip")) for n in range(400)]
    assert sum(not one.inputs["clip_below"] for one in drawn) == pytest.approx(100, abs=25)


def test_v4_reads_padded_text_with_its_special_tokens(models):
    from transformers import AutoTokenizer, BertModel, MT5EncoderModel

    recipe, family = opened(models[4])
    assert (recipe.objective.prediction, recipe.objective.beta_range) == ("velocity", (0.00085, 0.03))
    example = Example(Shape(1, 32, 48), ("a cat",), known=Known())
    inputs = sample_builder(recipe, family).build(example, fetch, None).inputs
    assert inputs["image_sizes"].tolist() == [[1024, 1024, 32, 48, 0, 0]]
    for suffix, kind, length in (("", BertModel, 5), ("_2", MT5EncoderModel, 7)):
        tokenizer = AutoTokenizer.from_pretrained(models[4] / f"tokenizer{suffix}")
        tokens = tokenizer("a cat", padding="max_length", max_length=length, return_tensors="pt")
        encoder = kind.from_pretrained(models[4] / f"text_encoder{suffix}")
        close(inputs[f"text{suffix}"], encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state)
        assert inputs[f"text{suffix}_kept"].tolist() == [[True] * 3 + [False] * (length - 3)]


@pytest.mark.parametrize("version", [3, 4])
def test_exports_have_the_originals_names_and_give_the_trained_model(models, version, clips, tmp_path):
    keys = ["lora.rank=2", "lora.targets=all", "train.steps=2", "optimizer.lr=0.05", "cache.variants=1"]
    run = train(models[version], clips, tmp_path / "run", *keys, "sampling.steps=3", "data.resolution=16")
    export_model(TrainedModel.open(run), file := tmp_path / "lora.safetensors", "easyanimate", "fp32", 1.0)
    stored, lora = load_file(models[version] / "transformer" / WEIGHTS), load_file(file)
    matrices = [name.removesuffix(".weight") for name, w in stored.items() if name.endswith(".weight") and w.ndim == 2]
    left_out = ("style_embedder", "clip_projection.attn", "long_connect_fc")  # two blocks reach no long skip
    layers = {"lora_unet__" + name.replace(".", "_") for name in matrices if not any(part in name for part in left_out)}
    assert set(lora) == {
        f"{layer}.{part}" for layer in layers for part in ("alpha", "lora_down.weight", "lora_up.weight")
    }
    assert all(lora[f"{layer}.lora_up.weight"].any() for layer in layers if "pooler" in layer or "temporal" in layer)

    export_model(TrainedModel.open(run), tmp_path / "merged", "model", "fp32", 1.0)
    Image.new("RGB", (16, 16), "red").save(image := tmp_path / "red.png")
    exact = ["train.precision=fp32"]
    sources = [(run, None), (tmp_path / "merged", None), (run, f"{file}:-1")]
    trained, merged, undone = (
        reeltrain.load(source, lora=added, overrides=exact).sample("a cat", image=image, frames=8).frames.astype(int)
        for source, added in sources
    )
    base = reeltrain.load(run, overrides=exact).sample("a cat", image=image, frames=8, lora_strength=0).frames
    assert np.abs(trained - merged).max() <= 1 < np.abs(trained - base).max()
    assert np.abs(undone - base).max() <= 1


@pytest.mark.parametrize(
    ("version", "key", "message"),
    [
        (2, "model.config.basic_block_type=kvcompression_motionmodule", "basic_block_type=kvcompression"),
        (2, "model.config.motion_module_kwargs.num_attention_heads=5", "the motion heads"),
        (2, "model.config.motion_module_kwargs.heads=4", r"motion_module_kwargs\.heads=4"),
        (2, "model.config.sample_size=128", "1024-pixel"),
        (2, "conditioning.clip_image=true", "EasyAnimate V4; EasyAnimate V3"),
        (3, "model.image_encoder={4}/text_encoder", "not a folder with a CLIP"),
        (4, "model.text_length=100", "always reads 5 tokens"),
        (4, "model.text_encoder_2={4}/text_encoder", "text_encoder_2 gives 12 channels"),
        (4, "parallel.sequence=2", "cannot split"),
    ],
)
def test_mistakes_are_named(models, version, key, message):
    with pytest.raises(ReeltrainError, match=message):
        opened(models[version], key.format(None, *models.values()))
