"""Blocks that run in slices, against whole ones."""

import json

import av
import numpy as np
import pytest
import torch

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.model.slicing import Stash, stashing
from reeltrain.training.contract import write_waves
from tests.families.ltx2.models import TEXT_LENGTH, save_ltx2
from tests.planning.test_plan import plan_of
from tests.support.clips import write_clip
from tests.support.memory import tensor_memory
from tests.support.models import save_wan, save_wan_i2v
from tests.support.runs import metrics, settings, stored, train
from tests.training.test_compiling import MODELS, SHOTS, STILLS, UNEQUAL, steps_at_each_compilation, write_unequal

COMMON = [*UNEQUAL, "train.steps=2", "data.frames=17", "optimizer.lr=1e-3"]
SLICED = ["train.recompute=offload_attention", "train.slice_tokens=9"]


def assert_same_gradients(found, expected):
    for key in ("loss", "grad_norm"):
        assert metrics(found, key) == pytest.approx(metrics(expected, key), rel=1e-5), key
    ours, plain = (
        {name: tensor for name, tensor in stored(run, "optimizer").items() if name.endswith("exp_avg")}
        for run in (found, expected)
    )
    largest = max(tensor.abs().max() for tensor in plain.values())
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-5 * largest)


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """Eight, which make two groups."""
    return save_wan(tmp_path_factory.mktemp("heads"), transformer={"num_attention_heads": 8, "num_layers": 3})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_unequal(tmp_path_factory.mktemp("data"), [])


@pytest.fixture(scope="module")
def whole(heads, data, tmp_path_factory):
    return train(heads, data, tmp_path_factory.mktemp("whole"), *COMMON)


@pytest.mark.parametrize("way", ["keep_attention", "all", "offload_attention", "offload"])
def test_each_way_gives_the_gradients_of_whole_blocks(way, heads, data, whole, tmp_path):
    keys = [f"train.recompute={way}", "train.slice_tokens=9", "train.swap_blocks=3"]
    assert_same_gradients(train(heads, data, tmp_path, *COMMON, *keys), whole)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("ti2v", [*SHOTS, "lora.rank=0"]),
        ("ti2v", [*SHOTS, "lora.targets=ffn"]),
        ("clip", ["lora.kind=dora"]),
        ("opensora", [*STILLS, "lora.rank=0"]),
    ],
    ids=str,
)
def test_what_differs_by_token_is_cut_with_the_tokens(model, keys, tmp_path):
    named = MODELS[model](tmp_path) if model in MODELS else [f"model.name={save_wan_i2v(tmp_path / 'model', model)}"]
    data, keys = write_unequal(tmp_path / "data", keys, size=(32, 64)), [*named, *COMMON, *keys]
    runs = [train("", data, tmp_path / name, *keys, *more) for name, more in (("sliced", SLICED), ("whole", []))]
    assert_same_gradients(*runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("hunyuan-video-1.5", ["lora.rank=0"]),
        ("minimax-h3", ["lora.rank=0"]),
        ("ltx-2.3", ["lora.rank=0", "validation.prompts=[a cat]", "validation.steps=1", "sampling.stg_blocks=[1]"]),
        ("ltx-2.0", ["train.swap_blocks=2"]),
    ],
    ids=["hunyuan", "h3", "ltx-2.3", "ltx-2.0"],
)
def test_blocks_of_several_streams_run_in_slices(model, keys, tmp_path):
    named = MODELS[model](tmp_path) if model in MODELS else ltx_2_0(tmp_path)
    for number, frames in enumerate([9, 9, 5]):
        write_waves(clip := tmp_path / f"data/{number}.mp4", (frames, 32, 32), number, tones=number != 1)
        clip.with_suffix(".txt").write_text("a cat" + " moving" * number)
    keys = [*named, *UNEQUAL, "train.steps=1", *keys]
    runs = [
        train("", tmp_path / "data", tmp_path / name, *keys, *more)
        for name, more in (("sliced", [*SLICED, "train.slice_tokens=5"]), ("whole", []))
    ]
    assert_same_gradients(*runs)
    if "validation.steps=1" in keys:  # its guidance skips a self-attention, and keeps the streams apart
        videos = [frames_of(next(run.glob("samples/step-00000001-*"))) for run in runs]
        assert np.abs(videos[0] - videos[1]).mean() < 0.5


def ltx_2_0(folder):
    return [f"model.name={save_ltx2(folder / 'ltx')}", f"model.text_length={TEXT_LENGTH}", "data.fps=16"]


def frames_of(path):
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(int)


def test_attention_is_computed_once_for_each_group_of_heads(heads, tmp_path):
    write_clip(tmp_path / "data/0.mp4", "a cat", size=(48, 48))
    run = train(heads, tmp_path / "data", tmp_path / "run", *SLICED, "train.profile_steps=1", "train.batch_size=1")
    events = json.loads((run / "logs/profile-rank-0.json").read_text())["traceEvents"]
    shapes = [event["args"]["Input Dims"] for event in events if event["name"].endswith("flash_attention_for_cpu")]
    assert [query[1] for query, key, *_ in shapes if query[2] == key[2]] == [4] * 2 * 3


@pytest.mark.slow
def test_compiled_slices_need_no_graph_after_step_1(heads, data, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("reeltrain.training.auto._can_compile", lambda device: True)
    keys = [*COMMON, *SLICED, "train.micro_batch_tokens=1", "train.slice_tokens=7"]
    run, made = steps_at_each_compilation(heads, data, tmp_path, *keys)
    assert made == [0] * 3  # before attention with and without gradients, and after it
    assert_same_gradients(run, whole)


def test_a_stash_stands_in_for_every_view_of_a_tensor():
    weight, x = torch.randn(3, requires_grad=True), torch.randn(5, 4, 3)[1:]
    copy = x.clone()
    with stashing() as replace:
        loss = (x[1:, 2] * weight).sum() + (x.transpose(0, 1)[3] * weight).sum()
        replace(x, Stash(lambda: copy))
    x.data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], copy[1:, 2].sum(0) + copy[:, 3].sum(0))


@pytest.mark.parametrize("way", ["keep_attention", "all"])
@pytest.mark.slow
def test_slices_take_less_memory_and_plan_knows_how_much(way, tmp_path):
    network = {"num_attention_heads": 8, "attention_head_dim": 16, "ffn_dim": 640, "num_layers": 3}
    clips = write_clip(tmp_path / "data/0.mp4", "a cat", frames=17, size=(192, 192)).parent
    keys = [f"train.recompute={way}", "train.steps=2", "train.batch_size=1", "data.frames=17", "data.workers=0"]
    keys += ["model.text_length=8", "lora.rank=8"]  # `plan` counts every caption as the longest
    keys = settings(save_wan(tmp_path / "model", transformer=network), clips, tmp_path / "run", *keys)
    unsliced, sliced = (plan_of(*keys, f"train.slice_tokens={size}").stages()["training"] for size in (0, 90))
    with tensor_memory() as measured:
        reeltrain.train(reeltrain.Recipe.load(None, [*keys, "train.slice_tokens=90"]))
    assert sum(sliced.values()) == pytest.approx(measured.peak, rel=0.05)
    assert sliced["activations"] < 0.55 * unsliced["activations"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.name=easyanimate-tiny", "model.vae=pixels", "model.text_encoder=words"], "blocks run only whole"),
        (["train.attention=math"], "every attention matrix"),
        (["train.recompute=none"], "no effect"),
    ],
)
def test_slices_are_refused_where_they_cannot_work(keys, message, wan, clips, tmp_path):
    with pytest.raises(ReeltrainError, match=f"train.slice_tokens .*{message}"):
        train(wan, clips, tmp_path, "train.slice_tokens=8", "lora.rank=0", *keys)
