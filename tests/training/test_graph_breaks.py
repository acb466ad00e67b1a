"""Every built-in block compiles as one graph, and a run says so when a block does not.

`make test-floors` runs this file on the oldest torch too. Dynamo traces as usual here, but no kernels are generated.
"""

import json
import logging
import os
import re
import sys
from itertools import product

import pytest
import torch
from torch import distributed
from torch._dynamo.utils import counters
from torch.nn import functional

from reeltrain.families.wan import network
from reeltrain.model import blocks
from reeltrain.model.attention import attention
from reeltrain.model.products import Factors, multiply
from reeltrain.model.quantised import EightBitLinear, QuantisedLinear
from reeltrain.parallel.sequence import TokenSplit
from reeltrain.training import auto
from tests.support.clips import write_clip
from tests.support.runs import metrics, train
from tests.training.test_compiling import MODELS, assert_close_runs, write_unequal

pytestmark = pytest.mark.slow

ADAPTERS = ["lora.rank=0", "lora.kind=lora", "lora.kind=dora", "lora.kind=lokr"]
MODES = [f"train.recompute={mode}" for mode in ("keep_attention", "all", "none", "offload")]
# Adapters and checkpointing are the same code in all families, so the models take turns. EVERY_CHECK runs the product.
PRETRAINED = [model for model in MODELS if model != "pixels"]
RUNS = [(model, ADAPTERS[n % 2], MODES[n // 2 % 4]) for n, model in enumerate(PRETRAINED)]
ON_WAN = [
    ("lora.kind=dora", "train.recompute=keep_attention", "model.quantize=fp8"),
    ("lora.kind=lokr", "train.recompute=offload_attention", "train.slice_tokens=8"),
    ("train.recompute=all", "train.matmul=int8"),
]
if os.environ.get("EVERY_CHECK"):
    RUNS = list(product(PRETRAINED, ADAPTERS, MODES))
    ON_WAN += [("model.quantize=nf4",), ("model.quantize=int8",), ("train.matmul=fp8",)]
RUNS += [("pixels", "lora.rank=0"), *(("wan", *keys, "lora.targets=to_q") for keys in ON_WAN)]
# Symbolic sizes make tracing several times slower. `make test-floors` asks for them, and test_compiling.py has them.
DYNAMIC = bool(os.environ.get("DYNAMIC_SHAPES") or os.environ.get("EVERY_CHECK"))
BRIEF = ["train.steps=1", "lora.rank=2", "train.batch_size=2", "train.micro_batch_tokens=10000"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two clips of one shape. Their captions differ in length only where one graph can serve both."""
    folder = tmp_path_factory.mktemp("data")
    for number in range(2):
        write_clip(folder / f"{number}.mp4", None, 9, (32, 32), seed=number)
    other = "the red dog moving up" if DYNAMIC else "a cat"
    (folder / "clips.csv").write_text(f"path,caption,label\n0.mp4,a cat,0\n1.mp4,{other},1\n")
    return folder / "clips.csv"


@pytest.fixture
def graphs(monkeypatch, caplog):
    """The graphs that Dynamo makes during the test."""
    made = []
    monkeypatch.setattr(auto, "_can_compile", lambda device: True)
    caplog.set_level(logging.INFO, "reeltrain")
    torch.compiler.reset()
    counters.clear()

    def compile_(function, real=torch.compile, **options):  # `set_stance(force_backend=...)` would drop `fullgraph`
        options["dynamic"] &= DYNAMIC
        return real(function, backend=lambda graph, _: made.append(graph) or graph, **options)

    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(blocks, "checkpoint_mode", lambda number, mode, *_: mode)  # one mode, so one graph
    return made


def complaints(caplog):
    return [record.getMessage() for record in caplog.records if record.name == blocks.logger.name]


@pytest.mark.parametrize("run", RUNS, ids=" ".join)
def test_built_in_blocks_compile_whole_and_without_masks(run, data, graphs, tmp_path, caplog):
    model, *keys = run
    keys = [*MODELS[model](tmp_path), *BRIEF, *keys, "train.precision=bf16"]
    keys = [re.sub(r"(first_frame\.dropout)=.*", r"\1=0", key) for key in keys]  # which saves a second graph
    compiled, eager = (train("", data, tmp_path / on, *keys, f"train.compile={on}") for on in ("true", "false"))
    for key in ("loss", "grad_norm"):
        assert metrics(compiled, key) == pytest.approx(metrics(eager, key), rel=0.02), key
    assert not counters["graph_break"]
    assert not [line for line in complaints(caplog) if DYNAMIC or "recompiled" not in line]
    assert graphs
    nodes = [node for graph in graphs for part in graph.modules() for node in part.graph.nodes]
    calls = [node for node in nodes if node.target is functional.scaled_dot_product_attention]
    assert calls
    assert all(len(call.args) <= 3 and call.kwargs.get("attn_mask") is None for call in calls)
    assert "The rest run eagerly" not in caplog.text


FORMATS = ["model.quantize=nf4", "model.quantize=int8", "model.quantize=fp8", "train.matmul=int8", "train.matmul=fp8"]
SLICEABLE = ["wan", "wan-fun-control", "opensora", "kandinsky-5", "hunyuan-video-1.5", "ltx-2.3", "minimax-h3"]
SMALL_CARDS = list(product(PRETRAINED, FORMATS)) if os.environ.get("EVERY_CHECK") else [("minimax-h3", FORMATS[0])]


@pytest.mark.parametrize(("model", "quantised"), SMALL_CARDS)
def test_a_small_cards_run_compiles_whole_before_step_1(model, quantised, graphs, tmp_path, caplog, monkeypatch):
    """Slices or offloading, swapped blocks and a quantised base, on clips and captions of three lengths.

    A family's sizes and a format's are independent, so other pairs than Wan's and nf4's are traced at one size.
    """
    is_dynamic = model == "wan" or quantised == FORMATS[0] or bool(os.environ.get("DYNAMIC_SHAPES"))
    monkeypatch.setattr(sys.modules[__name__], "DYNAMIC", is_dynamic)
    keys = [*MODELS[model](tmp_path), quantised, "lora.rank=2", "train.precision=bf16", "train.swap_blocks=2"]
    keys += ["train.steps=1", "train.batch_size=6", "train.micro_batch_tokens=1", "data.frames=17"]
    sliced = ["train.recompute=offload_attention", "train.slice_tokens=16"]
    keys += sliced if model in SLICEABLE else ["train.recompute=offload"]
    data = write_unequal(tmp_path / "data", keys, frames=(17, 13, 9), size=(32, 64))
    if not is_dynamic:
        data.write_text(json.dumps(json.loads(data.read_text())[2:]))
        keys += ["train.batch_size=1", "train.slice_tokens=1000" if model in SLICEABLE else "train.slice_tokens=0"]
        keys = [re.sub(r"(first_frame\.dropout)=.*", r"\1=0", key) for key in keys]
    run = train("", data, tmp_path / "run", *keys, "train.compile=true")
    assert graphs
    assert not counters["graph_break"]
    assert not [line for line in complaints(caplog) if DYNAMIC or "recompiled" not in line]
    assert metrics(run, "skipped") == [False]


def assert_same_gradient_when_compiled(function):
    x = torch.randn(1, 32, 4, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    found, expected = (torch.autograd.grad(run(x).square().sum(), x)[0] for run in (compiled, function))
    assert expected.any()
    torch.testing.assert_close(found, expected)


def test_a_compiled_sequence_split_passes_gradients_on(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        split = TokenSplit(distributed.group.WORLD, 32)
        assert_same_gradient_when_compiled(lambda x: attention(x, 2 * x, 3 * x, split=split))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("kind", [QuantisedLinear, EightBitLinear])
@pytest.mark.parametrize("format_name", ["int8", "fp8"])
def test_a_compiled_quantised_layer_passes_gradients_on(kind, format_name):
    plain = torch.nn.Linear(16, 16).requires_grad_(False)
    layer = kind(plain, format_name).to_empty(device="cpu")
    layer.bias = None
    layer.fill(plain.weight)
    assert_same_gradient_when_compiled(lambda x: layer(x))


def test_a_block_with_a_graph_break_is_named_and_trains_as_an_eager_one(
    wan, data, graphs, tmp_path, caplog, monkeypatch
):
    gated = network._gated
    monkeypatch.setattr(network, "_gated", lambda x, *rest: gated(x, *rest) if x.isfinite().all() else x)
    keys = [*BRIEF, "train.steps=2", "train.recompute=all"]
    run = train(wan, data, tmp_path / "run", *keys, "train.compile=true")
    [complaint] = complaints(caplog)
    assert "WanBlock runs eagerly" in complaint
    assert "Data-dependent branching, at test_graph_breaks.py:" in complaint
    assert "Blocks compiled whole: 0 of 2. The rest run eagerly." in (run / "logs/rank-0.log").read_text()
    assert_close_runs(run, train(wan, data, tmp_path / "eager", *keys))


def test_a_block_that_needs_too_many_graphs_runs_eagerly(graphs, caplog):
    class Specialised(torch.nn.Module):
        def forward(self, x, name):
            return x + len(name)

    model = torch.nn.Sequential(Specialised())
    blocks.wrap_blocks(model, list(model), compiled=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [model[0](torch.zeros(()), "a" * count).item() for count in range(4)] == [0, 1, 2, 3]
    assert (len(graphs), len(complaints(caplog)), model[0].is_compiled) == (2, 1, False)


def test_a_run_says_when_the_compiler_is_switched_off(wan, data, graphs, tmp_path, caplog):
    with torch._dynamo.config.patch(disable=True):
        train(wan, data, tmp_path, *BRIEF, "train.compile=true")
    assert "Running eagerly, since TORCHDYNAMO_DISABLE" in caplog.text
    assert "compiled whole" not in caplog.text


@pytest.mark.parametrize("count", [1, 2, 3])
def test_loras_on_one_input_compile_without_a_gradient(count):
    bases = [torch.nn.Linear(4, 4).requires_grad_(False) for _ in range(count)]
    x, layers = torch.randn(1, 3, 4), [Factors(base, torch.randn(2, 4), torch.randn(4, 2)) for base in bases]
    with torch.no_grad():
        found = torch.compile(lambda: list(multiply(x, layers)), backend="eager", fullgraph=True)()
    torch.testing.assert_close(found, [base(x) + x @ down.T @ up.T for base, down, up in layers])
