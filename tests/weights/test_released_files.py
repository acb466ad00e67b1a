"""The released files at their full size, made of zeros that take no disk, from lists of their tensors."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch

from benchmarks.planned import write_configs
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import build_denoiser
from reeltrain.families.registry import open_family
from tests.support.files import released_shapes, save_sparse
from tests.support.models import word_tokenizer
from tests.support.runs import SHARED, shared

LISTED = sorted(file.stem for file in (SHARED / "released/tensors").glob("*.json"))
COMPANIONS = {
    "Wan2.1-T2V-14B.umt5": "text_encoders/a.safetensors",
    "Wan2.1-T2V-14B.vae": "vae/b.safetensors",
    "Wan2.2-TI2V-5B.vae": "vae/c.safetensors",
    "Wan2.1-I2V-14B-480P.clip": "clip_vision/d.safetensors",
}
WANS = [name for name in LISTED if "Wan" in name and name not in COMPANIONS]
PIPELINES = {
    "HunyuanVideo-1.5": ("hunyuan-video-1.5", "HunyuanVideo-1.5-Diffusers-480p_t2v"),
    "LTX-2-": ("ltx-2", "LTX-2.0-Diffusers"),
    "LTX-2.3": ("ltx-2", "LTX-2.3-Diffusers"),
    "MiniMax-H3": ("minimax-h3", None),
}


def values(shapes):
    return sum(map(math.prod, shapes.values()))


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, file in COMPANIONS.items():
        save_sparse(folder / file, released_shapes(name))
    word_tokenizer().save_pretrained(folder / "text_encoders")
    return folder


def plan(command, listed, **model):
    """A trace takes half a minute and reads nothing of the file, so only PLAN_EVERY_FILE=1 asks for all of them."""
    if listed == "Wan2.1-T2V-14B.transformer" or os.environ.get("PLAN_EVERY_FILE"):
        code, output, errors = command(
            "plan", "--device", "H100", "--json", *(f"model.{k}={v}" for k, v in model.items())
        )
        assert code == 0, errors
        assert json.loads(output)["fits"]
    return open_family(ModelConfig(**{key: str(value) for key, value in model.items()}))


def loaded_values(family):
    """Loading refuses a tensor that is missing, misshapen or left over."""
    return values(build_denoiser(family, torch.bfloat16).initial_weights(0).shapes)


@pytest.mark.parametrize("name", WANS)
@pytest.mark.slow
def test_wan_plans_from_a_comfyui_folder(name, comfyui, command):
    shapes = released_shapes(name)
    file = save_sparse(comfyui / f"diffusion_models/{name}{'_HIGH' * ('A14B' in name)}.safetensors", shapes)
    if "Camera" in name:
        code, _, errors = command("plan", "--model", file)
        assert (code, "Fun camera control" in errors) == (1, True), errors
        return
    family = plan(command, name, name=file)
    assert loaded_values(family) == values(shapes)
    assert family.source.config.vae.endswith("c.safetensors" if "TI2V" in name else "b.safetensors")
    assert (family.expert == "high") == ("A14B" in name)


def test_plan_refuses_a_file_with_a_tensor_that_would_go_unused(comfyui, command):
    shapes = released_shapes("Wan2.1-T2V-1.3B.transformer") | {"blocks.0.audio.weight": [4]}
    code, _, errors = command("plan", "--model", save_sparse(comfyui / "unet/more.safetensors", shapes))
    assert (code, "1 unused (blocks.0.audio.weight)" in errors) == (1, True), errors


@pytest.mark.parametrize("name", COMPANIONS)
def test_wans_encoders_take_every_tensor(name, comfyui):
    model = "Wan2.2-TI2V-5B.transformer" if "TI2V" in name else "Wan2.1-Fun-1.3B-InP.transformer"
    file = save_sparse(comfyui / f"unet/{model}.safetensors", released_shapes(model))
    family = open_family(ModelConfig(name=str(file)))
    part = name.rpartition(".")[2]
    encoder = {"umt5": family.text_encoder, "vae": family.autoencoder, "clip": family.image_encoder}[part]
    assert encoder.location.path == comfyui / COMPANIONS[name]
    with torch.device("meta"):
        expected = {name: tuple(weight.shape) for name, weight in encoder.build().named_parameters()}
    assert {key.removeprefix("vision_model."): shape for key, shape in encoder.location.weights().shapes.items()} == {
        key.removeprefix("vision_model."): shape for key, shape in expected.items()
    }
    unused = (1280 * 1024 + 1) * (part == "clip")  # what compares images with text, which Wan does not do
    assert values(expected) + unused == values(released_shapes(name))


@pytest.mark.parametrize("name", [name for name in LISTED if "Wan" not in name])
def test_the_other_families_plan(name, command, tmp_path):
    model, configs = next(known for start, known in PIPELINES.items() if name.startswith(start))
    folder = write_configs(tmp_path / "model", model)
    if configs:
        shutil.copytree(
            shared(f"released/configs/{configs}"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    shapes = released_shapes(name)
    family = plan(command, name, name=folder, transformer=save_sparse(tmp_path / f"{name}.safetensors", shapes))
    computed = {name: shape for name, shape in shapes.items() if name.endswith("inv_freq")}
    assert loaded_values(family) in (values(shapes), values(shapes) - values(computed))


LOAD = """
import resource, sys, torch
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.registry import open_family
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[2]),) * 2)
model = load_denoiser(open_family(ModelConfig(name=sys.argv[1], quantize="int8")), torch.bfloat16, torch.device("cpu"))
print(sum(tensor.nbytes for tensor in model.state_dict().values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not count mapped files")
@pytest.mark.slow
def test_a_file_loads_quantised_in_less_memory_than_it_has(comfyui):
    shapes = released_shapes("Wan2.1-T2V-1.3B.transformer")
    file = save_sparse(comfyui / "unet/fp32.safetensors", shapes, "F32")
    cap = file.stat().st_size * 6 // 10
    result = subprocess.run([sys.executable, "-c", LOAD, file, str(cap)], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) == pytest.approx(values(shapes), rel=0.1)
