"""DoRA and LoKr, against peft, diffusers and ComfyUI's formulas."""

import copy
from functools import partial

import peft
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file
from torch import nn
from transformers import UMT5EncoderModel

from reeltrain import ReeltrainError
from reeltrain.families.wan.loading import to_original
from reeltrain.model.adapters.config import LoraConfig
from reeltrain.model.adapters.kinds import (
    adapter_layers,
    add_adapters,
    duplicate_adapter,
    learned_update,
    set_strength,
    switch_adapter,
)
from reeltrain.model.names import named_weights
from reeltrain.results.export.model import transformer_weights
from reeltrain.results.trained import TrainedModel
from reeltrain.training.contract import CHECKS, Contract
from tests.support.jobs import finish
from tests.support.runs import metrics, stored, train

LAYERS = {
    "lora": (LoraConfig(rank=2, alpha=5), peft.LoraConfig, {"lora_alpha": 5}),
    "dora": (LoraConfig(kind="dora", rank=2, alpha=5), peft.LoraConfig, {"lora_alpha": 5, "use_dora": True}),
    "lokr": (LoraConfig(kind="lokr", rank=2, alpha=5), peft.LoKrConfig, {"alpha": 5}),
    "whole lokr": (
        LoraConfig(kind="lokr", rank=9, alpha=5, factor=3),
        peft.LoKrConfig,
        {"decompose_factor": 3, "alpha": 5},
    ),
}
OPTIONS = ["lora.rank=2", "lora.alpha=5", "optimizer.lr=0.03", "train.steps=2"]


@pytest.fixture(params=LAYERS)
def layers(request):
    """Ours and peft's with the same random weights, and the layer that both adapt."""
    config, kind, settings = LAYERS[request.param]
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(24, 42))
    ours = copy.deepcopy(base)
    theirs = peft.inject_adapter_in_model(kind(r=config.rank, target_modules=["0"], **settings), copy.deepcopy(base))
    add_adapters(ours, ["0"], config)
    for weight in theirs.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.5)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=True)
    return config, ours, theirs, base


def test_outputs_and_gradients_are_pefts(layers):
    _, *models, _ = layers
    x, results = torch.randn(2, 5, 24, requires_grad=True), []
    for model in models:
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad} | {"x": x}
        output = model(x)
        gradients = torch.autograd.grad(output.sin().sum(), list(trained.values()))
        results.append(dict(zip(trained, gradients, strict=True)) | {"output": output})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strength", [1, 0.3, 0, -1.5])
@torch.no_grad()
def test_a_strength_moves_the_weight_that_share_of_the_way_to_pefts_merge(layers, strength):
    config, ours, theirs, base = layers
    theirs[0].merge()
    x, expected = torch.randn(5, 24), torch.lerp(base[0].weight, theirs[0].base_layer.weight, strength)
    update = learned_update(named_weights(ours), "0", config).scaled(strength, lambda: base[0].weight)
    torch.testing.assert_close(update.merged(base[0].weight), expected)
    set_strength(ours, strength)
    torch.testing.assert_close(ours(x), x @ expected.T + base[0].bias, rtol=1e-4, atol=1e-4)


def test_a_layer_runs_the_adapter_that_is_named_or_none(layers):
    _, ours, _, base = layers
    x, adapted = torch.randn(5, 24), adapter_layers(ours)
    first = ours(x)
    assert not torch.allclose(first, base(x))
    duplicate_adapter(adapted, "critic")
    switch_adapter(adapted, "critic")
    assert torch.equal(ours(x), first)
    for name, weight in ours.named_parameters():
        weight.data *= 2 if "critic" in name else 1
    assert not torch.allclose(ours(x), first)
    switch_adapter(adapted, None)
    assert torch.equal(ours(x), base(x))
    switch_adapter(adapted, "default")
    assert torch.equal(ours(x), first)


@pytest.fixture(scope="module", params=["dora", "lokr"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def run(kind, wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp(kind), f"lora.kind={kind}", *OPTIONS)


@pytest.fixture(scope="module")
def contract(kind, wan, tmp_path_factory):
    settings = [f"model.name={wan}", f"lora.kind={kind}", "lora.rank=2", "lora.alpha=5"]
    return Contract(settings, tmp_path_factory.mktemp("contract"), partial(finish, 2))


def merged(source, strength=1.0, **options):
    return dict(transformer_weights(TrainedModel.open(source, **options), strength))


def text_states(source, **options):
    denoiser = TrainedModel.open(source, **options).load(torch.device("cpu"), torch.float32)
    return denoiser.text_encoder(torch.arange(9)[None]).last_hidden_state


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.slow
def test_contract(contract, check):
    getattr(contract, f"check_{check}")()


def test_it_starts_as_the_base_model(wan, clips, run, tmp_path):
    plain = train(wan, clips, tmp_path, "train.steps=1")
    assert metrics(run, "loss")[0] == pytest.approx(metrics(plain, "loss")[0], rel=1e-5)


def test_diffusers_loads_the_dora_and_is_not_offered_the_lokr(kind, command, wan, run, tmp_path):
    code, _, errors = command("export", run, "--format", "diffusers", "--out", tmp_path / "a.safetensors")
    if kind == "lokr":
        assert code == 1
        assert "--format comfyui" in errors
        return
    stock = WanPipeline.from_pretrained(wan)
    stock.load_lora_weights(tmp_path / "a.safetensors")
    stock.fuse_lora()
    stock.unload_lora_weights()
    torch.testing.assert_close(dict(stock.transformer.state_dict()), merged(run))


@pytest.mark.parametrize("strength", [1.0, 0.4])
def test_comfyuis_formulas_give_the_trained_weights(kind, command, wan, run, tmp_path, strength):
    file = tmp_path / "a.safetensors"
    assert command("export", run, "--format", "comfyui", "--lora-strength", strength, "--out", file)[0] == 0
    tensors, base, trained = load_file(file), merged(wan), merged(run)
    changed = [name for name in base if not torch.equal(base[name], trained[name])]
    assert len(changed) == 20
    for name in changed:
        stem = f"diffusion_model.{to_original(name)}".removesuffix("weight")
        part = {key.removeprefix(stem): tensor for key, tensor in tensors.items() if key.startswith(stem)}
        if kind == "dora":
            turned = base[name] + part["lora_B.weight"] @ part["lora_A.weight"]
            found = turned * part["dora_scale"] / base[name].norm(dim=1, keepdim=True)
        else:
            found = base[name] + torch.kron(part["lokr_w1"], part["lokr_w2_a"] @ part["lokr_w2_b"])
        torch.testing.assert_close(found, torch.lerp(base[name], trained[name], strength))


@pytest.mark.parametrize("file", ["final/pytorch_lora_weights.safetensors", "loras/step-2.safetensors"])
def test_training_continues_from_its_files(wan, clips, run, tmp_path, file):
    again = train(wan, clips, tmp_path, f"lora.init_from={run / file}", "optimizer.lr=1e-12", "train.steps=1")
    assert stored(again).keys() == stored(run).keys()
    torch.testing.assert_close(merged(again), merged(run))


def test_another_kind_cannot_continue_it(wan, clips, run, tmp_path):
    with pytest.raises(ReeltrainError, match=r"lora\.kind=lora cannot continue"):
        train(wan, clips, tmp_path, f"lora.init_from={run / 'loras/step-2.safetensors'}", "lora.kind=lora")


def test_it_adapts_the_text_encoder(kind, wan, clips, tmp_path):
    run = train(wan, clips, tmp_path, f"lora.kind={kind}", *OPTIONS, "lora.text_encoder=true")
    assert any(name.startswith("text_encoder.") for name in stored(run))
    trained, stock = text_states(run), UMT5EncoderModel.from_pretrained(wan / "text_encoder")
    assert (trained - stock(torch.arange(9)[None]).last_hidden_state).abs().max() > 0.01
    torch.testing.assert_close(text_states(run / "final"), trained, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(text_states(wan, lora=run / "loras/step-2.safetensors"), trained, rtol=1e-4, atol=1e-4)


def test_it_trains_on_a_quantised_and_swapped_base(kind, wan, clips, run, tmp_path):
    options = [f"lora.kind={kind}", *OPTIONS, "model.quantize=int8"]
    resident = train(wan, clips, tmp_path / "resident", *options)
    swapped = train(wan, clips, tmp_path / "swapped", *options, "train.swap_blocks=2")
    torch.testing.assert_close(stored(swapped), stored(resident), rtol=0, atol=0)
    assert metrics(resident, "loss") == pytest.approx(metrics(run, "loss"), rel=0.01)
    assert metrics(resident, "grad_norm") == pytest.approx(metrics(run, "grad_norm"), rel=0.05)
    assert metrics(resident, "loss") != metrics(run, "loss")
