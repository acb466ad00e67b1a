"""Models by hub id, from a stand-in on the loopback address."""

import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack
from fractions import Fraction
from uuid import uuid4

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.data.media.write import write_video
from reeltrain.families.config import ModelConfig
from reeltrain.families.registry import open_family
from tests.families.latte.models import save_checkpoint
from tests.families.opensora import small
from tests.families.wan import originals
from tests.families.wan.originals import CLIP_FILE, original_clip, original_transformer, save, stored
from tests.support.hub import Traffic, serving
from tests.support.models import save_wan
from tests.support.runs import QUICK, metrics, train

WEIGHTS = (".safetensors", ".pth", ".pt", ".ckpt")
SHORT = [*QUICK, "train.steps=2", "data.frames=5"]


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Serves a folder to this process, and returns its hub id and the traffic."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with ExitStack() as servers:

        def start(folder, repo=None, **options):
            repo, traffic = repo or f"someone/{uuid4().hex}", Traffic(**options)
            address = servers.enter_context(serving(repo, folder, traffic))
            monkeypatch.setattr(constants, "ENDPOINT", address)
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            return repo, traffic

        yield start


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Image to video, with a CLIP that has the released one's heads and activation."""
    from transformers import CLIPVisionConfig, CLIPVisionModel

    sizes = {"in_channels": 36, "image_dim": 32, "added_kv_proj_dim": 24}
    folder = save_wan(tmp_path_factory.mktemp("i2v"), transformer=sizes)
    config = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 16}
    clip = CLIPVisionModel(CLIPVisionConfig(image_size=16, patch_size=8, hidden_act="gelu", **config))
    for weight in clip.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    clip.save_pretrained(folder / "image_encoder")
    return folder


@pytest.fixture(scope="module")
def release(pipeline, tmp_path_factory):
    """In the original's layout, unsharded."""
    folder = originals.save_release(tmp_path_factory.mktemp("release"), pipeline, model_type="i2v")
    for file in folder.glob("diffusion_pytorch_model*"):
        file.unlink()
    save(folder / "diffusion_pytorch_model.safetensors", original_transformer(pipeline / "transformer"))
    save(folder / CLIP_FILE, original_clip(pipeline / "image_encoder"))
    return folder


def downloaded(tmp_path):
    return sorted(file.name for file in (tmp_path / "hub").rglob("*") if file.suffix in WEIGHTS)


def figures(command, model, *keys):
    code, out, errors = command("plan", "--model", model, "--device", "4090", "--json", "data.frames=5", *keys)
    assert code == 0, errors
    return json.loads(out) | {"model": None, "recipe": None, "download_size": None}


def sampled(model, tmp_path, *keys):
    image = tmp_path / "first.png"
    write_video(image, np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8), 1)
    model = reeltrain.load(model, overrides=["train.precision=fp32", "sampling.shift=3", *keys])
    return model.sample("a cat", image=image, steps=2, frames=5, height=16, width=16).frames.astype(int)


def test_plan_and_check_download_no_weights(release, clips, publish, command, tmp_path):
    repo, traffic = publish(release)
    assert command("check", clips, "--model", repo)[0] == 0
    assert figures(command, repo) == figures(command, release)
    assert downloaded(tmp_path) == []
    assert 0 < traffic.sent[CLIP_FILE] < (release / CLIP_FILE).stat().st_size / 5


def test_plan_says_how_much_a_run_will_download(wan, clips, publish, command, tmp_path):
    def planned():
        return json.loads(command("plan", "--model", repo, "--json", "data.frames=5")[1])["download_size"]

    repo, _ = publish(wan)
    size = planned()
    assert downloaded(tmp_path) == []
    train(repo, clips, tmp_path / "run", "train.steps=1", "data.frames=5")
    assert size == sum(file.stat().st_size for file in (tmp_path / "hub").rglob("*.safetensors")) > 0
    assert planned() == 0


@pytest.mark.parametrize("suffix", ["safetensors", "pth"])
def test_only_the_header_of_a_large_file_is_read(suffix, wan, publish, tmp_path):
    tensors = original_transformer(wan / "transformer") | {"patch_embedding.bias": torch.zeros(2_000_000)}
    repo, traffic = publish(save(tmp_path / f"files/wan.{suffix}", tensors).parent)
    keys = {"vae": str(wan), "text_encoder": str(wan), "config": {"num_attention_heads": 2}}
    family = open_family(ModelConfig(name=f"{repo}/wan.{suffix}", **keys))
    assert family.network_config == open_family(ModelConfig(name=str(wan))).network_config
    assert 0 < traffic.sent[f"wan.{suffix}"] < 30_000
    assert torch.equal(family.pretrained_weights()["proj_out.weight"], tensors["head.head.weight"])


def test_a_latte_checkpoint_is_planned_for_by_its_header(publish, command, tmp_path):
    (tmp_path / "files").mkdir()
    save_checkpoint(tmp_path / "files/latte.pt", in_channels=3)
    repo, _ = publish(tmp_path / "files")
    keys = ["model.vae=pixels", "model.config.num_heads=2"]
    assert figures(command, f"{repo}/latte.pt", *keys) == figures(command, tmp_path / "files/latte.pt", *keys)
    assert downloaded(tmp_path) == []


@pytest.mark.parametrize("cause", ["old format", "no ranges"])
def test_a_pickle_is_downloaded_where_its_header_cannot_be_had(cause, wan, publish, tmp_path):
    (tmp_path / "files").mkdir()
    tensors = stored(wan / "transformer")
    torch.save(tensors, tmp_path / "files/wan.pth", _use_new_zipfile_serialization=cause != "old format")
    save(tmp_path / "files/wan.safetensors", tensors)
    repo, _ = publish(tmp_path / "files", ranges=cause != "no ranges")
    for name in ("wan.pth", "wan.safetensors"):
        assert open_family(ModelConfig(name=str(wan), transformer=f"{repo}/{name}")).network_config["ffn_dim"] == 40
    assert downloaded(tmp_path) == ["wan.pth"]


def test_bad_files_are_named(wan, publish, tmp_path):
    folder = save(tmp_path / "files/objects.pth", {"weight": torch.ones(1), "note": Fraction(1, 2)}).parent
    (folder / "cut.pth").write_bytes((folder / "objects.pth").read_bytes()[:300])
    (folder / "page.safetensors").write_text("<html>Not found</html>")
    (folder / "list.safetensors").write_bytes((2).to_bytes(8, "little") + b"[]")
    with zipfile.ZipFile(folder / "other.pth", "w") as archive:
        archive.writestr("notes/readme.txt", "no weights")
    repo, _ = publish(folder)
    messages = {"objects.pth": "could run code", "absent.pth": "is missing", "other.pth": "plain tensors"}
    for name in ("cut.pth", "page.safetensors", "list.safetensors", *messages):
        with pytest.raises(ReeltrainError, match=messages.get(name, "header is damaged")) as refusal:
            open_family(ModelConfig(name=str(wan), transformer=f"{repo}/{name}"))
        assert f"{repo}/{name}" in str(refusal.value)
    assert downloaded(tmp_path) == []


@pytest.mark.parametrize("file", ["vae/config.json", "vae/diffusion_pytorch_model.safetensors"])
def test_a_dropped_download_ends_in_one_line_and_the_command_goes_on(
    file, wan, clips, publish, command, tmp_path, monkeypatch, caplog
):
    repo, traffic = publish(wan, dropping=file)
    arguments = ["train", "--model", repo, "--data", clips, "--out", tmp_path / "run", *SHORT]
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda seconds: None)  # between the client's own attempts
        code, _, errors = command(*arguments)
    assert code == 1
    assert errors.splitlines()[-1].startswith("Error: ")
    assert repo in errors.splitlines()[-1]
    assert not [record for record in caplog.records if record.name.startswith("huggingface_hub.file_download")]

    traffic.dropping = None
    assert command(*arguments)[0] == 0
    assert metrics(tmp_path / "run", "step") == [1, 2]
    transformer = "transformer/diffusion_pytorch_model.safetensors"
    assert traffic.sent[transformer] == (wan / transformer).stat().st_size


def test_a_dropped_header_is_not_taken_for_a_damaged_one(release, publish):
    repo, _ = publish(release, dropping="VAE.pth")
    with pytest.raises(ReeltrainError, match=r"Cannot download .*Wan2.1_VAE.pth.*same command"):
        open_family(ModelConfig(name=repo))


def test_a_dropped_vae_checkpoint_is_not_passed_over(publish, tmp_path, monkeypatch):
    folder = small.save_vae(tmp_path / "files/vae")
    torch.save(stored(folder), folder / "checkpoint.ckpt")
    repo, _ = publish(folder.parent, dropping=".ckpt")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with pytest.raises(ReeltrainError, match=r"Cannot download .*checkpoint\.ckpt"):
        open_family(ModelConfig(name="tiny", vae=f"{repo}/vae")).autoencoder.files()


def test_an_unsharded_original_model_samples_like_its_diffusers_folder(pipeline, release, publish, tmp_path):
    repo, _ = publish(release)
    assert np.abs(sampled(repo, tmp_path) - sampled(pipeline, tmp_path)).max() <= 1
    assert CLIP_FILE in downloaded(tmp_path)


@pytest.mark.parametrize("layout", ["original", "comfyui"])
def test_a_clip_file_gives_the_tokens_of_transformers(layout, pipeline, tmp_path):
    from transformers import CLIPVisionModel

    own = stored(pipeline / "image_encoder")
    comfyui = {"vision_model." + name.removeprefix("vision_model."): tensor for name, tensor in own.items()}
    tensors = original_clip(pipeline / "image_encoder") if layout == "original" else comfyui
    file = save(tmp_path / ("clip.pth" if layout == "original" else "clip.safetensors"), tensors)
    ours, stock = (
        open_family(ModelConfig(name=str(pipeline), **keys)).image_encoder
        for keys in ({"image_encoder": str(file)}, {})
    )
    picture = torch.rand(3, 1, 24, 40, generator=torch.Generator().manual_seed(0)) * 2 - 1
    for encoder in (ours, stock):
        encoder.load(torch.device("cpu"))
    torch.testing.assert_close(ours.encode(picture), stock.encode(picture))
    ours.save(tmp_path / "saved")
    saved = CLIPVisionModel.from_pretrained(tmp_path / "saved/image_encoder")
    torch.testing.assert_close(saved.state_dict(), stock.module.state_dict())


def test_a_file_that_is_no_clip_is_refused(pipeline, release):
    family = open_family(ModelConfig(name=str(pipeline), image_encoder=str(release / "Wan2.1_VAE.pth")))
    with pytest.raises(ReeltrainError, match="holds no image encoder"):
        family.image_encoder.settings()


@pytest.mark.parametrize("clip", ["the release's", "diffusers'"])
def test_a_run_resumes_with_the_clip_that_it_started_with(clip, pipeline, release, clips, publish, tmp_path):
    """Earlier versions always took diffusers' copy, and stored null."""
    publish(pipeline, "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers")
    first = shutil.copytree(release, tmp_path / "first")
    if clip == "diffusers'":
        (first / CLIP_FILE).unlink()
    train(first, clips, tmp_path / "run", *SHORT, "train.steps=1")
    shutil.rmtree(first)
    assert metrics(train(release, clips, tmp_path / "run", *SHORT), "step") == [1, 2]
    assert bool(downloaded(tmp_path)) == (clip == "diffusers'")


ON_A_CPU_WITH_BF16 = """
import ctypes
look_up = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: (lambda: True) if name == "has_avx512bf16_cpu" else look_up(self, name)
from reeltrain.cli.app import main
try:
    main()
finally:
    from bitsandbytes.functional import has_avx512bf16
    print(has_avx512bf16())
"""


def test_bitsandbytes_is_silent_and_asks_the_hub_for_nothing(wan, clips, tmp_path):
    """It does both only on a CPU with AVX-512 BF16, so its library is made to report one."""
    pytest.importorskip("kernels")
    keys = ["--model", wan, "--data", clips, "--out", tmp_path / "run", *SHORT, "optimizer.name=adamw_8bit"]
    traffic = Traffic()
    with serving("someone/model", tmp_path, traffic) as address:
        result = subprocess.run(
            [sys.executable, "-c", ON_A_CPU_WITH_BF16, "train", *map(str, keys)],
            env=os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert (result.returncode, result.stdout.split()[-1]) == (0, "True"), result.stderr
    assert "kernels" not in result.stderr
    assert traffic.paths == []
