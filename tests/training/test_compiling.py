"""Compiled runs: every graph is made before step 1, and none holds a mask."""

import json

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from reeltrain.training import auto, trainer
from tests.families.test_contract import CASES
from tests.support.clips import write_clip
from tests.support.lowering import lower_for_cuda, recording_graphs
from tests.support.models import save_wan_i2v
from tests.support.runs import logged_steps, metrics, train

MODELS = {case.name: case.save for case in CASES} | {"pixels": lambda folder: ["model.name=tiny", "model.vae=pixels"]}
MODELS["opensora"] = lambda folder, save=MODELS["opensora"]: [*save(folder), "data.fps=16"]  # keeps lengths apart
STILLS = ["conditioning.stills.source=clip", "conditioning.stills.count=2"]
SHOTS = ["conditioning.shots=true"]
UNEQUAL = ["train.batch_size=3", "train.micro_batch_tokens=10000", "lora.rank=2"]


@pytest.fixture(autouse=True)
def _no_kernels_are_built(monkeypatch):
    """These tests give torch.compile backends of their own, so the probe for a compiler would only count as a graph."""
    monkeypatch.setattr(auto, "_can_compile", lambda device: True)


def write_unequal(folder, keys, frames=(17, 13, 17), size=(32, 32)):
    """Clips of unequal lengths, with captions of three lengths, and shots if the keys ask for them."""
    rows = []
    for number, (length, caption) in enumerate(zip(frames, ["a cat", "the red dog moving up", ""], strict=True)):
        write_clip(folder / f"{number}.mp4", None, length, size, seed=number)
        rows.append({"path": f"{number}.mp4", "caption": caption or "dog", "label": str(number % 2)})
    if SHOTS[0] in keys:
        shots = [{"end_frame": 5, "caption": "a cat"}, {"start_frame": 5, "caption": "the blue square moving left"}]
        rows[0] = {"path": "0.mp4", "shots": shots}
    (folder / "clips.json").write_text(json.dumps(rows))
    return folder / "clips.json"


def assert_close_runs(found, expected):
    for key in ("loss", "grad_norm"):
        assert metrics(found, key) == pytest.approx(metrics(expected, key), rel=1e-4), key


def steps_at_each_compilation(model, data, out, *keys):
    """The run, and for each graph the number of steps that had begun when it was made."""
    begun, made, step = [], [], trainer.train_step

    def backend(graph, inputs):
        made.append(len(begun))
        return graph.forward

    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance(force_backend=backend):
        patch.setattr(trainer, "train_step", lambda *given, **named: begun.append(1) or step(*given, **named))
        return train(model, data, out, *keys, "train.compile=true"), made


def test_any_captions_and_buckets_share_one_graph(wan, tmp_path):
    for number, words in enumerate([1, 20, 40, 300]):
        write_clip(tmp_path / f"data/{number}.mp4", "cat " * words, 9 if number else 5, (32, 32 + 16 * (number // 3)))
    keys = ["train.steps=10", "conditioning.text.dropout=0.3"]
    compiled, made = steps_at_each_compilation(wan, tmp_path / "data", tmp_path / "compiled", *keys)
    assert made == [0]
    assert_close_runs(compiled, train(wan, tmp_path / "data", tmp_path / "eager", *keys))


@pytest.mark.slow
def test_an_empty_caption_and_a_lone_clip_need_no_graph_later(tmp_path):
    keys = [*MODELS["opensora"](tmp_path), *UNEQUAL, "data.frames=17", "conditioning.text.dropout=0.5"]
    _, made = steps_at_each_compilation("", write_unequal(tmp_path / "data", keys), tmp_path / "run", *keys)
    assert made == [0, 0]


@pytest.mark.slow
def test_inputs_that_come_and_go_are_compiled_before_step_1(tmp_path):
    model = save_wan_i2v(tmp_path / "ti2v", "ti2v")
    keys = [*SHOTS, "conditioning.first_frame.dropout=0.5", "train.steps=12", "data.frames=17", "lora.targets=ffn"]
    data = write_unequal(tmp_path / "data", keys, size=(32, 64))
    _, made = steps_at_each_compilation(model, data, tmp_path / "run", *keys)
    assert made == [0] * 4  # with and without shots, with and without a first frame


def test_a_block_that_cannot_be_compiled_runs_eagerly_with_a_warning(wan, clips, tmp_path, caplog):
    def backend(graph, inputs):
        raise ValueError("type fp8e4nv not supported in this architecture")

    keys = ["lora.targets=ffn", "train.recompute=all"]
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        run = train(wan, clips, tmp_path / "run", *keys, "train.compile=true")
    assert caplog.text.count("WanBlock runs eagerly, since torch.compile cannot compile it whole (type fp8e4nv") == 1
    assert logged_steps(run) == 4
    assert_close_runs(run, train(wan, clips, tmp_path / "eager", *keys))


@pytest.mark.slow
def test_on_cuda_no_buffer_grows_with_the_square_of_the_tokens(wan, tmp_path):
    for number, frames in enumerate([17, 13]):  # 320 and 256 tokens, in a model whose widest layer is under 100
        write_clip(tmp_path / f"data/{number}.mp4", "a cat" + " moving" * number, frames, (128, 128))
    keys = [*UNEQUAL, "train.batch_size=2", "train.micro_batch_tokens=640", "data.frames=17"]
    keys += ["train.steps=1", "train.precision=bf16", "train.recompute=all", "train.recompute_blocks=2"]
    with recording_graphs() as graphs, pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "compile_ahead", lambda *_: None, raising=False)  # only this step's graphs are wanted
        train(wan, tmp_path / "data", tmp_path / "run", *keys, "lora.targets=to_q", "train.compile=true")
    assert graphs
    for kernels, largest in (lower_for_cuda(*graph) for graph in graphs):
        assert largest < 256**2
        assert kernels
        assert all("flash" in kernel for kernel in kernels)


def test_that_check_sees_a_mask_being_expanded():
    x = torch.randn(2, 2, 256, 8, dtype=torch.bfloat16, requires_grad=True)
    bias = torch.randn(2, 1, 1, 256)

    def masked(*parts):
        return functional.scaled_dot_product_attention(*parts, attn_mask=bias.type_as(x))

    with recording_graphs() as graphs:
        torch.compile(lambda x: checkpoint(masked, x, x, x, use_reentrant=False))(x).sum().backward()
    assert max(lower_for_cuda(*graph).largest for graph in graphs) == 2 * 2 * 256**2
