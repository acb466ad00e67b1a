"""The names in every kind and format of export, against the released models' tensors and their tools' layers."""

import json
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.denoiser import build_denoiser
from reeltrain.model.adapters.config import LoraConfig
from reeltrain.model.names import is_adapter
from reeltrain.model.weights.reading import Weights
from reeltrain.recipe.resolve import resolve
from reeltrain.results.export.fused import refuse_oversized_files
from reeltrain.results.export.model import export_model
from reeltrain.results.trained import TrainedModel
from tests.families.hunyuan.models import save_hunyuan
from tests.families.minimax.models import save_minimax
from tests.support.models import save_wan_i2v
from tests.support.runs import shared

SAVERS = {
    "HunyuanVideo-1.5": lambda folder: save_hunyuan(folder, "i2v"),
    "MiniMax-H3": save_minimax,
    "Wan2.1-FLF2V-14B-720P": lambda folder: save_wan_i2v(folder, "both-ends"),
}
COMFYUI_HUNYUAN = {  # what comfy/supported_models.py does to the names in a file
    r"(t_embedder|_in)\.mlp\.0": r"\1.in_layer",
    r"(t_embedder|_in)\.mlp\.2": r"\1.out_layer",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    r"_mod\.linear": "_mod.lin",
    r"_attn_(qkv|proj)": r"_attn.\1",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
}
ENDING = r"\.(lora_\w+(\.default)?\.weight|lora_magnitude_vector|alpha|dora_scale|lokr_w\w+|diff)$"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: SAVERS[name](tmp_path_factory.mktemp("model")))


def released_names(name, *, as_comfyuis_file=False):
    names = json.loads(shared(f"released/tensors/{name}.transformer.json").read_text())["shapes"]
    return {re.sub(r"_attn_[qkv]\.", "_attn_qkv.", name) if as_comfyuis_file else name for name in names}


def layers_read_by(tool, name, folder):
    names = released_names(name, as_comfyuis_file=tool == "comfyui")
    for old, new in COMFYUI_HUNYUAN.items() if tool == "comfyui" and "Hunyuan" in name else ():
        names = {re.sub(old, new, name) for name in names}
    if tool == "diffusers":
        names = load_file(folder / "transformer/diffusion_pytorch_model.safetensors")
    layers = [name.removesuffix(".weight") for name in names]
    prefix = {"diffusers": "transformer.", "comfyui": "diffusion_model.", "kohya": "lora_unet_", "diffsynth": ""}[tool]
    return {prefix + (layer.replace(".", "_") if tool == "kohya" else layer) for layer in layers}


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
@pytest.mark.parametrize("name", SAVERS)
def test_each_tool_reads_every_key_of_its_format(name, kind, folders, tmp_path):
    keys = [f"model.name={folders(name)}", f"lora.kind={kind}", "lora.rank=1", "lora.targets=all"]
    recipe, family = resolve(reeltrain.Recipe.load(None, keys))
    weights = build_denoiser(family, torch.float32, recipe.lora, trains=["all"]).initial_weights(0)
    adapters = Weights.of({key: 0.2 * torch.randn(shape) for key, shape in weights.shapes.items() if is_adapter(key)})
    model = TrainedModel(recipe, family, adapters, 0)
    for tool in ("comfyui", "kohya", "diffsynth", "diffusers"):
        layers, file = layers_read_by(tool, name, folders(name)), tmp_path / f"{tool}.safetensors"
        if (tool, kind) in (("diffsynth", "dora"), ("diffsynth", "lokr"), ("diffusers", "lokr")):
            with pytest.raises(ReeltrainError, match=f"{tool} reads no"):
                export_model(model, file, tool, "fp32", 1.0)
            continue
        export_model(model, file, tool, "fp32", 1.0)
        written = {re.sub(ENDING, "", key) for key in load_file(file)}
        assert len(written) > 10
        assert not written - layers, tool
        if name == "MiniMax-H3" and tool == "kohya":  # where the halves of the gated layer change places too
            read_back = TrainedModel.open(folders(name), lora=file)
            torch.testing.assert_close(dict(read_back.merged()[1]), dict(model.merged()[1]))


@pytest.mark.parametrize("name", SAVERS)
def test_an_original_checkpoint_has_the_released_tensors(name, folders, tmp_path):
    expected, file = released_names(name, as_comfyuis_file=True), tmp_path / "model.safetensors"
    export_model(TrainedModel.open(folders(name)), file, "original", "bf16", 1.0)
    written, released = ({re.sub(r"blocks\.\d+", "N", key) for key in keys} for keys in (load_file(file), expected))
    assert written == released


def test_a_lokr_whose_fused_files_would_fill_the_disk_is_refused(folders):
    """Twelve blocks of the released width, on the meta device."""
    sizes = {"hidden_size": 5376, "num_attention_heads": 56, "attention_head_dim": 128, "num_layers": 12}
    model = {"name": str(folders("MiniMax-H3")), "config": sizes}
    family, lora = resolve(reeltrain.Recipe.from_dict({"model": model}))[1], LoraConfig(kind="lokr", rank=32)
    with pytest.raises(ReeltrainError, match=r"would take 5\.\d GiB.*lora.factor"):
        refuse_oversized_files(build_denoiser(family, torch.float32, lora, trains=["all"]), lora)
    lora = lora.model_copy(update={"factor": 4})
    refuse_oversized_files(build_denoiser(family, torch.float32, lora, trains=["all"]), lora)
