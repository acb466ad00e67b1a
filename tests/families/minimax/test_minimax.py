"""MiniMax-H3 against diffusers' modular pipeline."""

import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_minimax_h3_lora_to_diffusers
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from PIL import Image
from safetensors.torch import load_file, save_file

import reeltrain
from reeltrain.conditioning.loss_mask import MaskPool
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.rng import Slot
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.registry import open_family
from reeltrain.methods.method import DiffusionMethod
from reeltrain.recipe.resolve import resolve
from reeltrain.results.export.model import write_lora, write_pipeline
from reeltrain.results.trained import TrainedModel
from reeltrain.training.setup import load_data
from tests.families.minimax.models import NETWORK, save_minimax
from tests.support.batches import assert_sound_is_recovered, training_batch
from tests.support.clips import write_clip
from tests.support.runs import metrics, settings, train
from tests.support.sounds import write_sounding_clips

ASKED = {"prompt": "a red cat", "height": 32, "width": 64}
FRAMES = 124  # the shortest that the stock pipeline makes


@pytest.fixture(scope="module")
def h3(tmp_path_factory):
    return save_minimax(tmp_path_factory.mktemp("h3"))


@pytest.fixture(scope="module")
def sounding(tmp_path_factory):
    return write_sounding_clips(tmp_path_factory.mktemp("sounding"), 22)


@pytest.fixture(scope="module")
def run(h3, sounding, tmp_path_factory):
    keys = ["optimizer.lr=0.05", "lora.rank=2", "train.steps=2", "lora.targets=all", "data.frames=22"]
    return train(h3, sounding, tmp_path_factory.mktemp("run") / "run", *keys)


@pytest.fixture(scope="module")
def data(h3, sounding, tmp_path_factory):
    keys = ["data.frames=22", "conditioning.first_frame.last=0.5", "conditioning.text.dropout=0"]
    return load_data(
        *resolve(reeltrain.Recipe.load(None, settings(h3, sounding, tmp_path_factory.mktemp("out"), *keys)))
    )


def stock_pipeline(folder):
    """Qwen3-VL's own processor needs torchvision, for videos. The pipeline uses two small parts of it."""
    stock = diffusers.MiniMaxH3ModularPipeline()
    qwen = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder")
    classes = {"vae": "AutoencoderKLMiniMaxH3", "audio_vae": "AutoencoderKLMiniMaxH3Audio"}
    classes |= {
        "transformer": "MiniMaxH3Transformer3DModel",
        "scheduler": "MiniMaxH3Scheduler",
        "audio_scheduler": "MiniMaxH3Scheduler",
    }
    parts = {name: getattr(diffusers, kind).from_pretrained(folder / name) for name, kind in classes.items()}
    stock.register_components(
        text_encoder=qwen, tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "tokenizer"), **parts
    )
    stock.processor = SimpleNamespace(
        image_processor=transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor"),
        create_mm_token_type_ids=lambda rows: (np.array(rows) == qwen.config.image_token_id).astype(int).tolist(),
    )
    stock.set_progress_bar_config(disable=True)
    return stock


def assert_same(source, stock, more=None, **images):
    generator = torch.Generator().manual_seed(2)
    noise = {"latents": torch.randn(1, 4, 37, 4, 8, generator=generator)}
    noise["audio_latents"] = torch.randn(2, 207, 4, generator=generator).mT
    pictures = {name: Image.open(file) for name, file in images.items()}
    # Its steps count the clean end too.
    options = {"num_frames": FRAMES, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(0)}
    expected = stock(**ASKED, **noise, **pictures, **options, output_type="np", output=["videos", "audio"])
    video = reeltrain.load(source, overrides=["train.precision=fp32"]).sample(
        **ASKED, **images, **more or {}, seed=2, steps=2, frames=FRAMES
    )
    assert np.abs(video.frames - expected["videos"][0] * 255).max() < 0.52
    assert np.abs(video.sound.samples - expected["audio"][0].numpy()).max() < 1e-3 * expected["audio"].std()
    return video.frames.astype(int)


@pytest.mark.parametrize("given", [["image"], ["last_image"], ["image", "last_image"]], ids="+".join)
def test_given_frames_equal_the_stock_pipelines(h3, given, tmp_path):
    images = {name: write_clip(tmp_path / f"{name}.png", None, size=(32, 64), seed=len(name)) for name in given}
    assert_same(h3, stock_pipeline(h3), **images)


def test_diffusers_loads_the_lora_in_both_formats_and_the_merged_model(h3, run, command, tmp_path):
    base = assert_same(h3, stock_pipeline(h3))
    for file in (run / "final/pytorch_lora_weights.safetensors", run / "loras/step-2.safetensors"):
        (stock := stock_pipeline(h3)).load_lora_weights(file)
        assert np.abs(assert_same(run, stock) - base).max() > 2
    assert "diffusion_model.blocks.0.attn.qkv_proj.lora_A.weight" in load_file(file)
    assert command("export", run, "--format", "model", "--precision", "fp32", "--out", tmp_path / "merged")[0] == 0
    assert_same(run, stock_pipeline(tmp_path / "merged"))
    merged = diffusers.ModularPipeline.from_pretrained(tmp_path / "merged")
    merged.load_components(["transformer", "audio_scheduler"])
    assert (merged.audio_scheduler.shift, merged.transformer.config.num_layers) == (3, 2)


def test_the_targets_are_what_the_stock_schedulers_expect(data):
    schedulers = diffusers.MiniMaxH3Scheduler(12.0), diffusers.MiniMaxH3Scheduler(3.0)
    assert_sound_is_recovered(data, *schedulers, sign=-1)


def test_the_default_loss_is_zero_for_a_guided_output_and_keeps_the_frames_in_its_second_pass(data, monkeypatch):
    objective = data.loader(1, None).objective
    method = DiffusionMethod(
        None, load_denoiser(data.family, torch.float32, torch.device("cpu")), objective, data.losses
    )
    for number in range(4):
        batch, passes = training_batch(data, step=number), []
        draw = objective.draw(batch.latents.shape, Slot(0, number, 0, 1))
        velocities = draw.noise - batch.latents, batch.audio.targets["noise"] - batch.audio.latents

        def guided(network, noisy, time, batch, passes=passes, velocities=velocities):
            passes.append(batch.inputs)
            bare = noisy.sin(), batch.audio.inputs["noisy"].cos()
            return bare if passes[1:] else tuple(u + 3.5 * (v - u) for u, v in zip(bare, velocities, strict=True))

        monkeypatch.setattr(data.family, "predict", guided)
        assert max(method(batch, draw, *method.phases(1)).values()) < 1e-10
        assert passes[0]["keyframes"].equal(passes[1]["keyframes"])
        assert passes[0]["text"].shape[1] == passes[1]["text"].shape[1] + 2, "three words, against one blank"


def test_it_trains_on_an_fp8_base_as_on_the_exact_one(h3, sounding, tmp_path):
    exact, rounded = (
        metrics(train(h3, sounding, tmp_path / kind, "train.steps=1", f"model.quantize={kind}"), "loss")
        for kind in ("null", "fp8")
    )
    assert rounded == pytest.approx(exact, rel=0.03)


def merged(source, **options):
    return {
        name.removeprefix("transformer."): w for name, w in TrainedModel.open(source, **options).merged()[1].items()
    }


def test_a_single_file_is_the_one_that_diffusers_maps(h3, tmp_path, command):
    file = tmp_path / "h3.safetensors"
    assert command("export", h3, "--format", "original", "--precision", "fp32", "--out", file)[0] == 0
    torch.testing.assert_close(
        convert_minimax_h3_transformer_checkpoint_to_diffusers(load_file(file), NETWORK), merged(h3)
    )
    torch.testing.assert_close(merged(h3, overrides={"model": {"transformer": str(file)}}), merged(h3))
    network = diffusers.MiniMaxH3Transformer3DModel(**NETWORK)
    torch.testing.assert_close(load_file(file)["rope.inv_freq"], network.rope.inv_freq)


def test_a_pruned_file_predicts_as_the_whole_model_and_trains(h3, data, sounding, tmp_path, command):
    """The small model's time embedding has 8 channels already, so its pruned form is a table of them."""
    file = tmp_path / "pruned.safetensors"
    assert command("export", h3, "--format", "original", "--precision", "fp32", "--out", file)[0] == 0
    network = diffusers.MiniMaxH3Transformer3DModel.from_pretrained(h3 / "transformer").requires_grad_(False)
    table = torch.nn.functional.silu(network.time_embedder(network.time_proj(torch.linspace(0, 1, 1025))))
    save_file({k: v for k, v in load_file(file).items() if "time_embedder" not in k} | {"adaln_t_table": table}, file)

    batch, time = training_batch(data), torch.tensor([0.4567])
    batch = replace(batch, audio=batch.audio.with_inputs(noisy=batch.audio.latents, time=time / 2))
    pruned, whole = (
        load_denoiser(family, torch.float32, torch.device("cpu"))(batch.latents, time, batch)
        for family in (open_family(ModelConfig(name=str(h3), transformer=str(file))), data.family)
    )
    torch.testing.assert_close(pruned, whole, atol=1e-5, rtol=0)
    keys = [f"model.transformer={file}", "lora.rank=0", "train.steps=1", "data.frames=22", "train.precision=bf16"]
    run = train(h3, sounding, tmp_path / "run", *keys)
    torch.testing.assert_close(merged(run / "final"), merged(run))
    assert merged(run)["time_embedder.table"].equal(table)
    assert not (run / "final/modular_model_index.json").exists()
    keys = [keys[0], "model.quantize=int8", "lora.targets=all", "train.steps=1", "data.frames=22"]
    adapted = load_file(train(h3, sounding, tmp_path / "lora", *keys) / "loras/step-1.safetensors")
    assert adapted
    assert not any("adaln" in key for key in adapted)


def test_references_take_their_own_transformer_and_equal_the_stock_pipeline(h3, sounding, tmp_path):
    from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference

    with pytest.raises(ReeltrainError, match="transformer_ref"):
        reeltrain.load(h3, overrides=["conditioning.references=true"])
    folder = shutil.copytree(h3, tmp_path / "h3")
    (untrained := diffusers.MiniMaxH3Transformer3DModel(**NETWORK)).save_pretrained(folder / "transformer_ref")
    pictures = [write_clip(tmp_path / f"views/0/{seed}.png", None, size=(32, 64), seed=seed) for seed in (1, 2)]
    keys = [f"conditioning.references.folder={tmp_path / 'views'}", "conditioning.references.required=false"]
    run = train(folder, sounding, tmp_path / "run", *keys, "data.frames=22", "train.steps=2", "optimizer.lr=0.05")
    stock, model = stock_pipeline(folder), TrainedModel.open(run)
    write_pipeline(model, tmp_path / "merged")
    network = diffusers.MiniMaxH3Transformer3DModel.from_pretrained(tmp_path / "merged/transformer_ref")
    assert network.proj_in.weight.equal(untrained.proj_in.weight)
    stock.register_components(transformer_ref=network)
    stock.register_to_config(reference_image_short_edge=32)
    references = [MiniMaxH3ImageReference(image=Image.open(picture)) for picture in pictures]
    assert_same(run, partial(stock, references=references), {"references": [pictures]})
    assert TrainedModel.open(tmp_path / "merged").family.location.path.name == "transformer_ref"


def test_stills_take_a_shift_of_one(data):
    objective, slots = data.loader(1, None).objective, [Slot(0, step, 0, 1) for step in range(5)]
    for slot in slots:
        still, clip = (objective.draw((1, 4, frames, 4, 4), slot).time.item() for frames in (1, 7))
        assert (still, clip) == pytest.approx((slot.uniform("time"), 12 * still / (1 + 11 * still)))


def test_diffsynths_lora_has_its_heads_by_turns(h3, tmp_path):
    """diffusers reads such files only at the released size of a head."""
    network = diffusers.MiniMaxH3Transformer3DModel(**NETWORK | {"attention_head_dim": 128})
    network.save_pretrained(tmp_path / "transformer")
    parts = {"A": torch.randn(2, 16), "B": torch.randn(3 * 256, 2)}
    tensors = {f"blocks.1.attn.qkv_proj.lora_{part}.default.weight": tensor for part, tensor in parts.items()}
    save_file(tensors, file := tmp_path / "lora.safetensors")
    found = merged(h3, lora=file, overrides={"model": {"transformer": str(tmp_path / "transformer")}})
    theirs, name = _convert_non_diffusers_minimax_h3_lora_to_diffusers(tensors), "transformer_blocks.1.attn.to_k"
    change = theirs[f"transformer.{name}.lora_B.weight"] @ theirs[f"transformer.{name}.lora_A.weight"]
    torch.testing.assert_close(found[f"{name}.weight"], network.get_parameter(f"{name}.weight") + change)
    model = TrainedModel.open(h3, lora=file, overrides={"model": {"transformer": str(tmp_path / "transformer")}})
    write_lora(model, written := tmp_path / "written.safetensors", "diffsynth")
    down, up = (load_file(written)[key] for key in tensors)
    torch.testing.assert_close(up @ down, parts["B"] @ parts["A"])


def test_lengths_and_masks_follow_the_vaes_chunks(h3, data):
    geometry, vae = data.family.geometry, diffusers.AutoencoderKLMiniMaxH3.from_pretrained(h3 / "vae")
    assert [geometry.legal_frames(frames) for frames in (1, 4, 5, 21, 22, 130)] == [1, 1, 5, 5, 22, 124]
    for frames in (1, 5, 39):
        count = vae.encode(torch.zeros(1, 3, frames, 16, 16)).latent_dist.mean.shape[2]
        assert geometry.latent_shape(reeltrain.Shape(frames, 16, 16)).frames == count
    mask = -torch.ones(3, 22, 8, 8)
    mask[:, [4, 17]] = 1
    inside = MaskPool(geometry.stride, cycle=geometry.cycle).encode(mask)["inside"]
    assert inside.flatten().tolist() == [0, 0.25, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("key", ["data.fps=16", "sampling.fps=30", "cache.latents=false", "lora.text_encoder=true"])
def test_what_cannot_work_is_refused(h3, key):
    with pytest.raises(ReeltrainError, match=key.partition("=")[0]):
        resolve(reeltrain.Recipe.load(None, [f"model.name={h3}", "conditioning.first_frame=true", key]))
