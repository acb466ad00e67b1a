"""LTX-2 against diffusers' pipelines."""

import json

import av
import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ltx2_transformer_to_diffusers
from diffusers.pipelines.ltx2 import LTX2ReferenceCondition
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import audio_utils

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from reeltrain.recipe.resolve import resolve
from reeltrain.results.trained import TrainedModel
from reeltrain.training.setup import load_data
from tests.families.ltx2.models import SHORT, TEXT_LENGTH
from tests.support.batches import assert_sound_is_recovered, assert_target_recovers_the_clip, training_batch
from tests.support.clips import write_clip
from tests.support.runs import metrics, settings, stored, train

STRONG = [SHORT, "optimizer.lr=0.05", "lora.rank=2", "train.steps=2"]
ASKED = {"prompt": " a red cat ", "negative_prompt": "a dog", "height": 32, "width": 64}


@pytest.fixture(scope="module")
def run(ltx, sounding, tmp_path_factory):
    keys = ["lora.targets=all", "validation.prompts=[a cat]", "validation.steps=2"]
    return train(ltx("2.3"), sounding, tmp_path_factory.mktemp("run") / "run", *STRONG, *keys)


def stock_pipeline(folder, kind="LTX2Pipeline"):
    stock = getattr(diffusers, kind).from_pretrained(folder)
    stock.set_progress_bar_config(disable=True)
    return stock


def assert_same(source, stock, ours=(), theirs=(), keys=(), fps=24, lora=None):
    options = {"num_frames": 9, "num_inference_steps": 3, "max_sequence_length": TEXT_LENGTH, "frame_rate": fps}
    frames, sound = stock(
        **ASKED | options | dict(theirs),
        generator=torch.Generator().manual_seed(2),
        output_type="np",
        return_dict=False,
    )
    model = reeltrain.load(source, lora=lora, overrides=["train.precision=fp32", SHORT, *keys])
    video = model.sample(**ASKED | {"steps": 3} | dict(ours), seed=2, frames=9, fps=fps)
    assert np.abs(video.frames - frames[0] * 255).max() < 0.52
    assert np.abs(video.sound.samples - sound[0].numpy()).max() < 1e-3 * sound.std()
    return video.frames.astype(int)


@pytest.mark.parametrize("version", ["2.0", "2.5"])
def test_text_to_video_equals_the_stock_pipeline_at_any_rate(ltx, version):
    stock = stock_pipeline(ltx(version))
    assert np.abs(assert_same(ltx(version), stock) - assert_same(ltx(version), stock, fps=12)).max() > 2


def test_spatio_temporal_guidance_equals_the_stock_pipelines(ltx):
    stock, keys = stock_pipeline(ltx("2.3")), ["sampling.stg=1", "sampling.stg_blocks=[1]"]
    guided = assert_same(ltx("2.3"), stock, theirs={"spatio_temporal_guidance_blocks": [1]}, keys=keys)
    assert np.abs(guided - assert_same(ltx("2.3"), stock)).max() > 2
    with pytest.raises(ReeltrainError, match=r"sampling\.stg has no effect"):
        reeltrain.load(ltx("2.0"), overrides=keys)


@pytest.mark.parametrize("version", ["2.0", "2.5"])
def test_image_to_video_equals_the_stock_pipeline(ltx, version, tmp_path):
    image, stock = (
        write_clip(tmp_path / "a.png", None, size=(32, 64)),
        stock_pipeline(ltx(version), "LTX2ImageToVideoPipeline"),
    )
    assert_same(ltx(version), stock, {"image": image}, {"image": Image.open(image)})


@pytest.mark.parametrize("downscale", [1, 2])
def test_an_in_context_lora_equals_the_stock_pipeline(ltx, sounding, tmp_path, downscale):
    for name in "01":
        write_clip(tmp_path / f"edges/{name}.mp4", None, fps=24, seed=5)
    keys = [
        f"conditioning.control_video.downscale={downscale}",
        f"data.control_folder={tmp_path / 'edges'}",
        "train.batch_size=2",
    ]
    run, stock = (
        train(ltx("2.3"), sounding, tmp_path / "run", *STRONG, *keys),
        stock_pipeline(ltx("2.3"), "LTX2InContextPipeline"),
    )
    stock.load_lora_weights(run / "loras/step-2.safetensors")
    source = Source(str(control := write_clip(tmp_path / "control.mp4", None, size=(32, 64), fps=24)))
    frames = [Image.fromarray(frame) for frame in read.read_frames(source, read.probe(source), range(9), (32, 64))]
    if downscale > 1:  # that pipeline would resize in another way
        frames = torch.nn.functional.avg_pool2d(torch.tensor(np.stack(frames)).permute(0, 3, 1, 2) / 255, downscale)
    # That pipeline draws its noise in another order, and counts the control video's tokens in its rescaling.
    generator, vae, sound = torch.Generator().manual_seed(2), stock.vae, stock.audio_vae
    noise = torch.randn(1, 4, 3, 4, 8, generator=generator) * vae.latents_std.view(-1, 1, 1, 1) + vae.latents_mean.view(
        -1, 1, 1, 1
    )
    hiss = torch.randn(1, 2, 9, 4, generator=generator) * sound.latents_std.view(2, 1, 4) + sound.latents_mean.view(
        2, 1, 4
    )
    theirs = {"reference_conditions": LTX2ReferenceCondition(frames), "latents": noise, "audio_latents": hiss}
    theirs |= {"noise_scale": 0, "guidance_rescale": 0, "audio_guidance_rescale": 0}
    theirs |= {"reference_downscale_factor": downscale}
    source, lora = (run, None) if downscale == 1 else (ltx("2.3"), run / "loras/step-2.safetensors")
    assert_same(source, stock, {"control": control}, theirs, ["sampling.guidance_rescale=0"], lora=lora)


def test_diffusers_loads_the_lora_in_both_formats_and_the_merged_model(ltx, run, command, tmp_path):
    base = assert_same(ltx("2.3"), stock_pipeline(ltx("2.3")))
    for file in (run / "final", run / "loras/step-2.safetensors"):
        (stock := stock_pipeline(ltx("2.3"))).load_lora_weights(file)
        assert np.abs(assert_same(run, stock) - base).max() > 2
    assert command("export", run, "--format", "model", "--precision", "fp32", "--out", tmp_path / "merged")[0] == 0
    assert_same(run, stock_pipeline(tmp_path / "merged"))


def test_both_losses_are_logged_and_samples_have_sound(run):
    assert all(row["loss"] == pytest.approx(row["loss/diffusion"] + row["loss/audio"]) for row in metrics(run))
    assert min(metrics(run, "loss/audio")) > 0.1
    with av.open(next((run / "samples").glob("*.mp4"))) as sample:
        assert max(np.abs(frame.to_ndarray()).max() for frame in sample.decode(audio=0)) > 0.01
    assert '"sound": true' in (run / "report.html").read_text().replace('":t', '": t')


@pytest.mark.parametrize("is_muted", [False, True])
def test_a_lora_without_sound_leaves_the_audio_layers_alone(ltx, clips, sounding, run, is_muted, tmp_path):
    keys = [*STRONG, "lora.targets=[to_q, linear]", f"data.audio={not is_muted}"]
    silent = train(ltx("2.3"), sounding if is_muted else clips, tmp_path, *keys)
    assert set(metrics(silent, "loss/audio")) == {0}
    assert [name for name in stored(silent) if "audio" in name or "av_cross" in name] == []
    assert any("audio_attn1.to_q" in name for name in stored(run))


def test_check_counts_what_has_no_sound(ltx, sounding, clips, command):
    more = f"data.more=[{{path: {clips}}}]"
    report = json.loads(command("check", sounding, "--model", ltx("2.0"), "--json", more, SHORT)[1])
    assert [item["sound"] for item in report["items"]] == [True] * 2 + [False] * 5
    assert "5 of 7 items have no sound, and train the picture alone (stills: 1; silent videos: 4)" in report["notes"][0]


def test_the_targets_are_what_the_stock_scheduler_expects(ltx, sounding, tmp_path):
    data = load_data(*resolve(reeltrain.Recipe.load(None, settings(ltx("2.0"), sounding, tmp_path, SHORT))))
    assert_target_recovers_the_clip(data, diffusers.FlowMatchEulerDiscreteScheduler(shift=3))
    assert_sound_is_recovered(data, *[diffusers.FlowMatchEulerDiscreteScheduler(shift=3) for _ in range(2)])

    stock, wave = stock_pipeline(ltx("2.0")), data.dataset.example(data.dataset.items[0], 0).sound.load(16_000)
    bank = audio_utils.mel_filter_bank(513, 16, 0, 8000, 16_000, "slaney", "slaney")
    options = {"hop_length": 160, "mel_filters": bank, "mel_floor": 1e-5, "log_mel": "log"}
    mel = [
        audio_utils.spectrogram(side[: 9 * 640].numpy(), audio_utils.window_function(1024), 1024, **options).T
        for side in wave
    ]
    vae = stock.audio_vae
    packed = stock._pack_audio_latents(vae.encode(torch.tensor(np.stack(mel))[None]).latent_dist.mean)[:, :9]
    expected = stock._normalize_audio_latents(packed, vae.latents_mean, vae.latents_std)
    torch.testing.assert_close(
        training_batch(data).audio.latents.transpose(1, 2).flatten(2), expected, atol=2e-3, rtol=0
    )


def test_a_single_file_with_every_part_loads_as_diffusers_maps_it(ltx, tmp_path, command):
    folder, file = ltx("2.0"), tmp_path / "ltx-2.safetensors"
    assert command("export", folder, "--format", "original", "--precision", "fp32", "--out", file)[0] == 0
    own, tensors = load_file(folder / "transformer/diffusion_pytorch_model.safetensors"), load_file(file)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("text_embedding_projection")}
    torch.testing.assert_close(convert_ltx2_transformer_to_diffusers(dict(tensors)), own)
    others = ["vae.decoder.conv_in.bias", "model.diffusion_model.video_embeddings_connector.learnable_registers"]
    save_file(tensors | {name: torch.ones(2) for name in others}, file)
    model = TrainedModel.open(folder, overrides={"model": {"transformer": str(file)}})
    torch.testing.assert_close(dict(model.family.pretrained_weights()), own)
