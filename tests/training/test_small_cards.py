"""The ways of saving memory and work, each against the plain path."""

import copy
import json
import platform
import sys

import peft
import pytest
import torch
from hypothesis import given, strategies
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import Denoiser
from reeltrain.families.registry import open_family
from reeltrain.model import offloading
from reeltrain.model.adapters.config import LoraConfig
from reeltrain.model.adapters.kinds import add_adapters
from reeltrain.model.blocks import BlockRunner, set_recomputation, wrap_blocks
from reeltrain.model.offloading import frozen_weights
from reeltrain.model.quantised import QuantisedLinear, quantise_loaded
from reeltrain.planning import choice
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, metrics, stored, train

CPU = torch.device("cpu")
BASE = ["train.batch_size=2", "optimizer.lr=1e-2", "ema.decay=0.5", "lora.rank=4", "train.steps=3"]
SAMPLED = ["validation.prompts=a", "validation.steps=2", "validation.every=2"]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_wan(
        tmp_path_factory.mktemp("deep"), transformer={"num_layers": 5, "attention_head_dim": 32, "ffn_dim": 128}
    )


@pytest.fixture(scope="module")
def plain(deep, clips, tmp_path_factory):
    return train(deep, clips, tmp_path_factory.mktemp("plain"), *BASE)


@pytest.fixture
def before_each_block():
    hooks = []

    def register(action):
        def hook(module, inputs):
            if isinstance(module, BlockRunner):
                action(module)

        hooks.append(nn.modules.module.register_module_forward_pre_hook(hook))

    yield register
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(
    "keys",
    [
        "train.recompute=keep_attention",
        "train.recompute=all train.recompute_blocks=2",
        "train.recompute=offload",
        "train.swap_blocks=3",
        "train.swap_blocks=5 train.recompute=offload train.recompute_blocks=5",
        "ema.on_host=true",
        "train.memory_gib=1",
        "cache.latents=false model.offload_encoders=true",
    ],
)
def test_the_run_is_the_same_bit_for_bit(deep, clips, plain, keys, tmp_path):
    assert_same_run(train(deep, clips, tmp_path, *BASE, *SAMPLED, *keys.split()), plain)


def test_swapped_blocks_really_leave(deep, clips, tmp_path, before_each_block):
    seen, resident = [], []

    def count(block):
        seen.extend([block] * (block not in seen))
        resident.append(sum(any(w.untyped_storage().nbytes() for w in frozen_weights(each)) for each in seen))

    before_each_block(count)
    train(deep, clips, tmp_path, *BASE, "train.swap_blocks=5")
    assert (len(seen), max(resident)) == (5, 2)


def test_an_offloaded_block_needs_nothing_of_its_input_on_the_device():
    network = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    x = torch.randn(3, 4)
    expected = torch.autograd.grad(network(x).sum(), network.parameters())
    wrap_blocks(network, list(network), compiled=False)
    set_recomputation(list(network), "offload", 1)
    loss = network(x).sum()
    x.data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, network.parameters()), expected)


def test_a_trial_that_runs_out_of_memory_leads_to_leaner_settings(
    deep, clips, plain, tmp_path, before_each_block, caplog
):
    first = []

    def fail_unless_recomputed(block):
        first.extend([block] * (not first))
        if block is first[0] and block.recompute != "all":
            raise torch.OutOfMemoryError

    before_each_block(fail_unless_recomputed)
    run = train(deep, clips, tmp_path, *BASE, "train.memory_gib=1")
    assert caplog.text.count("ran out of memory") >= 3, "with smaller passes, and with attention kept, too"
    assert metrics(run, "loss") == pytest.approx(metrics(plain, "loss"), rel=1e-4)


def test_a_trial_goes_on_to_swap_more_and_more_blocks(deep, clips, plain, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(choice, "has_own_memory", lambda kind: True)
    blocks = []

    def fail_in_a_pass_unless_all_are_swapped(module, inputs):
        if isinstance(module, Denoiser):
            blocks[:] = module.blocks
        elif isinstance(module, BlockRunner) and module is blocks[2]:
            resident = sum(any(w.untyped_storage().nbytes() for w in frozen_weights(each)) for each in blocks)
            if resident > 2:
                raise torch.OutOfMemoryError

    with nn.modules.module.register_module_forward_pre_hook(fail_in_a_pass_unless_all_are_swapped):
        run = train(deep, clips, tmp_path, *BASE, "train.memory_gib=1")
    assert "4 blocks swapped" in caplog.text
    assert RunFolder(run).newest().index["run"]["settings"]["chosen"]["memory"]["strategy"]["swap_blocks"] == 5
    assert metrics(run, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"), rel=1e-4)


@given(
    strategies.lists(strategies.integers(1, 7), max_size=4),
    strategies.randoms(use_true_random=True),
    strategies.integers(1, 2),
)
def test_a_host_copy_gives_back_the_values_and_the_layout(shape, random, step):
    tensor = (
        torch.randn(*shape, 6).bfloat16()[..., ::step].permute(random.sample(range(len(shape) + 1), len(shape) + 1))
    )
    restored = offloading.HostCopy(tensor, pinned=False).restored()
    assert torch.equal(restored, tensor)
    assert step > 1 or restored.stride() == tensor.stride()


def test_pinned_memory_is_asked_for_in_sizes_that_are_not_rounded_up():
    tensor = torch.empty(4095, 5120, dtype=torch.bfloat16)
    sizes = [piece.nbytes for piece in offloading.HostCopy(tensor, pinned=False).pieces]
    assert sum(1 << (size - 1).bit_length() for size in sizes) == tensor.nbytes


@pytest.mark.parametrize(
    ("system", "own", "expected"),
    [
        ("linux", "", ["expandable_segments:True"]),
        ("linux", "max_split_size_mb:512", ["max_split_size_mb:512,expandable_segments:True"]),
        ("linux", "expandable_segments:False", []),
        ("win32", "", []),
    ],
)
def test_segments_are_made_expandable_unless_the_user_says_otherwise(system, own, expected, monkeypatch):
    given, configure = [], offloading.configure_allocator
    monkeypatch.setattr(offloading, "configure_allocator", lambda text: (given.append(text), configure(text)))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)  # there may be no card to try it on
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "release", lambda: "6.8")
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", own)
    offloading.use_expandable_segments(torch.device("cuda"))
    configure("")
    assert given == expected


@pytest.mark.parametrize(("format_name", "error", "size"), [("int8", 0.01, 1), ("fp8", 0.03, 1), ("nf4", 0.1, 0.57)])
def test_a_quantised_layer_is_small_and_close(format_name, error, size):
    torch.manual_seed(0)
    exact, x = nn.Sequential(nn.Linear(256, 130)).requires_grad_(False), torch.randn(2, 5, 256, requires_grad=True)
    quantised, results = quantise_loaded(copy.deepcopy(exact), format_name), []
    for layer in (exact, quantised):
        results.append((output := layer(x), *torch.autograd.grad(output.square().sum(), x)))
    for expected, found in zip(*results, strict=True):
        assert 0 < (found - expected).norm() / expected.norm() < 1.5 * error
    assert sum(weight.nbytes for weight in quantised.parameters()) / (256 * 130) == pytest.approx(size, abs=0.04)


@pytest.mark.parametrize("format_name", ["int8", "fp8", "nf4"])
def test_a_lora_on_a_quantised_base_learns_the_same_thing(deep, clips, plain, format_name, tmp_path):
    keys = [*BASE, f"model.quantize={format_name}"]
    run = train(deep, clips, tmp_path / "run", *keys)
    assert metrics(run, "loss") != metrics(plain, "loss")
    assert metrics(run, "loss") == pytest.approx(metrics(plain, "loss"), rel=0.03)
    ours, expected = (
        torch.cat([t.flatten() for n, t in stored(each, "optimizer").items() if n.endswith("B.weight/exp_avg")])
        for each in (run, plain)
    )
    assert torch.cosine_similarity(ours, expected, dim=0) > 0.9
    train(deep, clips, tmp_path / "swapped", *keys, "train.steps=1")
    assert_same_run(run, train(deep, clips, tmp_path / "swapped", *keys, *SAMPLED, "train.swap_blocks=4"))
    assert reeltrain.load(run / "final").sample("a", steps=1, frames=1).frames.std() > 0


def test_both_experts_can_be_swapped(clips, tmp_path):
    model = save_wan(tmp_path / "model", two_experts=True)
    keys = [*BASE, "train.steps=1", "validation.prompts=a", "validation.steps=6", "sampling.frames=1"]
    runs = [train(model, clips, tmp_path / str(count), *keys, f"train.swap_blocks={count}") for count in (0, 2)]
    assert len({(run / "samples/step-00000001-0.png").read_bytes() for run in runs}) == 1


def test_an_int8_text_encoder_is_close_and_has_its_own_cache(wan):
    exact, narrow = (
        open_family(ModelConfig(name=str(wan), text_encoder_precision=name)).text_encoder for name in ("fp32", "int8")
    )
    exact.load(CPU)
    assert any(isinstance(layer, QuantisedLinear) for layer in narrow.load(CPU).modules())
    torch.testing.assert_close(narrow.encode("a red cat"), exact.encode("a red cat"), atol=0.1, rtol=0)
    assert narrow.settings() != exact.settings()


@pytest.mark.parametrize("bias", [True, False])
def test_the_lora_layer_equals_pefts(bias):
    torch.manual_seed(0)
    ours, x = nn.Sequential(nn.Linear(6, 5, bias)), torch.randn(2, 3, 6, requires_grad=True)
    settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["0"], init_lora_weights=False)
    stock = peft.inject_adapter_in_model(settings, copy.deepcopy(ours))
    add_adapters(ours, ["0"], LoraConfig(rank=2, alpha=3))
    ours.load_state_dict(stock.state_dict(), assign=True)
    found, expected = (
        (
            output := model(x),
            *torch.autograd.grad(output.square().sum(), [x, *(w for w in model.parameters() if w.requires_grad)]),
        )
        for model in (ours, stock)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_compiled_blocks_are_not_compiled_again_for_every_bucket(wan, tmp_path):
    for number in range(8):
        write_clip(tmp_path / f"data/{number}.mp4", "a " * 5 * number + "cat", size=(32, 32 + 16 * number))
    keys = ["train.steps=8", "train.recompute=keep_attention", "train.recompute_blocks=2", "lora.targets=ffn"]
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counter):
        compiled = train(wan, tmp_path / "data", tmp_path / "compiled", *keys, "train.compile=true")
    eager = train(wan, tmp_path / "data", tmp_path / "eager", *keys)
    assert 2 <= counter.frame_count <= 6
    assert metrics(compiled, "grad_norm") == pytest.approx(metrics(eager, "grad_norm"), rel=1e-4)


def test_the_profile_shows_the_chosen_attention_kernel(wan, clips, tmp_path):
    kernels = {"auto": "flash_attention", "math": "attention_math"}
    for name, kernel in kernels.items():
        run = train(wan, clips, tmp_path / name, f"train.attention={name}", "train.profile_steps=1")
        events = {event["name"] for event in json.loads((run / "logs/profile-rank-0.json").read_text())["traceEvents"]}
        assert [each for each in kernels.values() if any(each in event for event in events)] == [kernel]


def test_self_attention_is_kept_and_attention_to_text_is_recomputed(wan, tmp_path):
    write_clip(tmp_path / "data/0.mp4", "a cat")
    keys = ["train.recompute=keep_attention", "train.recompute_blocks=2", "train.profile_steps=1"]
    run = train(wan, tmp_path / "data", tmp_path / "run", *keys)
    events = json.loads((run / "logs/profile-rank-0.json").read_text())["traceEvents"]
    shapes = [event["args"]["Input Dims"] for event in events if event["name"].endswith("flash_attention_for_cpu")]
    to_itself = sum(query[2] == key[2] for query, key, *_ in shapes)
    assert 0 < to_itself < len(shapes) - to_itself


def test_speed_and_memory_are_logged(plain):
    for row in metrics(plain):
        assert row["tokens_per_second"] == pytest.approx(row["tokens"] / row["step_seconds"])
        assert row["mfu"] > 0
        assert row["peak_memory"] > 1 << 20


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("lora.rank=0 model.quantize=int8", "for frozen weights"),
        ("lora.rank=0 train.swap_blocks=1", "for frozen weights"),
        ("train.swap_blocks=3", "has 2 blocks"),
        ("model.quantize=fp8 parallel.offload_optimizer=true", "cannot be combined"),
        ("model.offload_encoders=true", "cache.latents=false"),
        ("train.attention=cudnn train.device=cpu", "CUDA"),
    ],
)
def test_settings_that_cannot_work_are_refused(wan, clips, keys, message, tmp_path):
    with pytest.raises(ReeltrainError, match=message):
        train(wan, clips, tmp_path, *keys.split())


def test_a_compiled_quantised_layer_keeps_no_dequantised_weight():
    layer, kept = quantise_loaded(nn.Sequential(nn.Linear(64, 48)).requires_grad_(False), "int8"), []
    compiled = torch.compile(layer, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        compiled(torch.randn(3, 64, requires_grad=True)).sum().backward()
    assert not [tensor for tensor in kept if tensor.numel() == 64 * 48 and tensor.is_floating_point()]
