"""The products of layers with LoRAs, alone and on a shared input, against their formula."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from reeltrain.model.adapters.config import LoraConfig
from reeltrain.model.adapters.kinds import add_adapters, set_strength
from reeltrain.model.compat import convert_tensors, watching_operators
from reeltrain.model.products import project
from reeltrain.model.quantised import EightBitLinear, QuantisedLinear, placing

aten, CPU = torch.ops.aten, torch.device("cpu")
BASES = {
    "plain": (None, None, 1e-5),
    "stored in int8": (QuantisedLinear, "int8", 1e-5),
    "int8": (EightBitLinear, "int8", 0.03),
    "fp8": (EightBitLinear, "fp8", 0.07),
}


def adapted(kind=None, format_name=None, layers=("0", "1", "2")):
    """Three layers on an input of 32 channels, whose LoRAs act at half of alpha / rank = 3."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(32, 16), nn.Linear(32, 48, bias=False), nn.Linear(32, 16)])
    add_adapters(model, layers, LoraConfig(rank=2, alpha=6))
    for layer in (model[int(name)] for name in layers):
        for part in (layer.lora_A["default"], layer.lora_B["default"]):
            part.weight = nn.Parameter(torch.randn(part.weight.shape) / 4)
        if kind:
            weight, layer.base_layer = layer.base_layer.weight, kind(layer.base_layer, format_name)
            convert_tensors(layer.base_layer, placing(CPU))
            layer.base_layer.fill(weight)
    set_strength(model, 0.5)
    return model


def formula(layer, x):
    if isinstance(layer, nn.Linear):
        return layer(x)
    base, update = layer.base_layer, layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    weight = base.weight if isinstance(base, nn.Linear) else base.dequantised(torch.float32)
    return functional.linear(x, weight + 1.5 * update, base.bias)


def assert_follows_the_formula(model, run, tokens, limit):
    x = torch.randn(2, tokens, 32, requires_grad=True)
    weights = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    gradients = [torch.randn(2, tokens, layer.out_features) for layer in model]
    found, expected = (
        [*outputs, *torch.autograd.grad(outputs, weights, gradients)]
        for outputs in (run(x), [formula(layer, x) for layer in model])
    )
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() < limit * exact.norm()


@pytest.mark.parametrize("tokens", [3, 100])  # with many, the input's gradient goes through merged weights
@pytest.mark.parametrize("base", BASES)
def test_outputs_and_gradients_follow_the_formula(base, tokens):
    *kind, limit = BASES[base]
    model = adapted(*kind)
    before = {name: weight.float().clone() for name, weight in model.named_parameters()}
    assert_follows_the_formula(model, lambda x: list(project(x, *model)), tokens, limit)
    assert_follows_the_formula(model, lambda x: [layer(x) for layer in model], tokens, limit)
    assert all(torch.equal(weight.float(), before[name]) for name, weight in model.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("base", BASES)
def test_compiled_too_and_in_one_graph(base):
    *kind, limit = BASES[base]
    model = adapted(*kind)
    torch.compiler.reset()
    run = torch.compile(lambda x: list(project(x, *model)), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_follows_the_formula(model, run, 100, limit)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_follows_the_formula(model, run, 3, limit)


def test_layers_that_cannot_be_joined_run_alone():
    some = adapted(layers=["0", "2"])
    assert_follows_the_formula(some, lambda x: list(project(x, *some)), 3, 1e-5)
    model = adapted()
    model[1].base_layer.weight.requires_grad_()
    assert_follows_the_formula(model, lambda x: list(project(x, *model)), 3, 1e-5)
    hooked = adapted()
    hooked[1].register_forward_hook(lambda _, inputs, output: 0 * output)
    assert [bool(output.any()) for output in project(torch.randn(3, 32), *hooked)] == [True, False, True]


def test_an_update_too_small_for_the_weights_format_still_reaches_the_output():
    [layer, *_] = adapted()
    layer.base_layer.to(torch.bfloat16).weight.fill_(1).T[1::2].neg_()
    layer.base_layer.bias.zero_()
    layer.lora_B["default"].weight.data *= 1e-4
    x = torch.ones(500, 32)  # which the base maps to zero
    update = 1.5 * x @ layer.lora_A["default"].weight.T @ layer.lora_B["default"].weight.T
    assert (layer(x) - update).norm() < 0.02 * update.norm()


def test_the_input_is_read_once_by_the_loras_and_recomputation_stops_before_an_unneeded_product():
    model, x, calls = adapted(), torch.randn(3, 32, requires_grad=True), []

    def block(x):
        parts = project(x, *model)
        return next(parts).sin().sum() + next(parts).sin().sum() + next(parts).sum()

    with watching_operators(lambda operator, given, *_: calls.append((operator, given))):
        loss = checkpoint(block, x, use_reentrant=False)
        assert [given[1].shape for call, given in calls if call is aten.mm.default and given[0].shape == x.shape] == [
            (32, 6)
        ]
        calls.clear()
        loss.backward()
    assert [given[2].shape for call, given in calls if call is aten.addmm_.default and given[1].shape == x.shape] == [
        (32, 16),
        (32, 48),
    ]
