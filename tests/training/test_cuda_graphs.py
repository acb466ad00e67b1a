"""Replayed micro-batches. On a CPU their operators are recorded and replayed, with the limits of a CUDA graph."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.wan import network
from reeltrain.model import rotary
from reeltrain.model.compat import watching_operators
from reeltrain.model.replay import Capturer, NotReplayable
from reeltrain.training import graphs, trainer
from tests.families.case import every_case
from tests.planning.test_plan import plan_of
from tests.support.clips import write_clip
from tests.support.configs import write_wan_configs
from tests.support.jobs import finish
from tests.support.runs import metrics, settings, train
from tests.training.test_compiling import MODELS, SHOTS, STILLS, assert_close_runs, write_unequal

ON = "train.cuda_graphs=true"
BRIEF = ["train.steps=4", "train.batch_size=2", "train.micro_batch_tokens=1", "lora.rank=2", "optimizer.lr=1e-3"]
FAMILIES = [case.name for case in every_case() if not case.brief or os.environ.get("EVERY_CHECK")]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three clips of one shape, with captions of two lengths."""
    folder = tmp_path_factory.mktemp("data")
    for number in range(3):
        write_clip(folder / f"{number}.mp4", None, 9, (32, 32), seed=number)
    (folder / "clips.csv").write_text("path,caption,label\n0.mp4,a cat,0\n1.mp4,a dog,1\n2.mp4,the red dog moving,1\n")
    return folder / "clips.csv"


@pytest.fixture(scope="module")
def plain(wan, data, tmp_path_factory):
    return train(wan, data, tmp_path_factory.mktemp("plain"), *BRIEF)


@pytest.fixture
def calls(monkeypatch):
    """Counts the captures, the checks and the replays, of which each check has one."""
    counts = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([name]) or real(*given))

    count(graphs, "_replayed")
    count(graphs.GraphedPasses, "_capture")
    count(graphs.GraphedPasses, "_checked")
    return counts


def assert_replayed(calls, caplog):
    assert "without CUDA graphs" not in caplog.text
    assert calls["_replayed"] > calls["_checked"] >= 2


def test_captions_of_any_length_share_a_graph_that_outlasts_validation(wan, data, plain, tmp_path, calls, monkeypatch):
    monkeypatch.setattr(rotary, "_CACHED_GRIDS", 1)  # the preview's tables take the place of the clips'
    preview = ["validation.prompts=[a cat]", "validation.every=2", "validation.steps=1", "sampling.frames=5"]
    run = train(wan, data, tmp_path, *BRIEF, *preview, "ema.decay=0.5", ON)
    assert calls == {"_capture": 1, "_checked": 2, "_replayed": 7}
    assert_close_runs(run, plain)


def test_a_replayed_step_launches_two_dozen_operators(wan, data, tmp_path, monkeypatch):
    launched, step = [], trainer.train_step

    def counted(phases, batch, passes, *rest):
        if batch.step < 4:
            return step(phases, batch, passes, *rest)
        [graph] = passes["default"]._graphs.values()
        graph.replay = partial(launched.append, "the graph")
        with watching_operators(lambda operator, *_: operator.is_view or launched.append(str(operator))):
            return step(phases, batch, passes, *rest)

    monkeypatch.setattr(trainer, "train_step", counted)
    train(wan, data, tmp_path, *BRIEF, "train.batch_size=1", "ema.decay=0.5", ON)
    assert "the graph" in launched
    assert len([name for name in launched if "profiler" not in name]) <= 25, launched


def test_a_step_that_cannot_be_captured_runs_plainly(wan, data, plain, tmp_path, calls, caplog, monkeypatch):
    gated = network._gated
    monkeypatch.setattr(network, "_gated", lambda x, *rest: gated(x, *rest) if x.isfinite().all() else x)
    assert_close_runs(train(wan, data, tmp_path, *BRIEF, ON), plain)
    assert caplog.text.count("makes the host wait for a value") == 1
    assert calls == {"_capture": 1}


def test_a_graph_that_is_right_on_its_own_batch_only_is_caught(wan, data, plain, tmp_path, calls, caplog, monkeypatch):
    forward = network.WanNetwork.forward

    def through_python(self, noisy, timestep, batch):  # on a CPU, `tolist` calls no operator
        return forward(self, noisy, torch.full_like(timestep, timestep.tolist()[0]), batch)

    monkeypatch.setattr(network.WanNetwork, "forward", through_python)
    assert_close_runs(train(wan, data, tmp_path, *BRIEF, ON), plain)
    assert "a replay differs from the plain pass" in caplog.text
    assert calls == {"_capture": 1, "_checked": 2, "_replayed": 2}


def test_a_step_that_runs_out_of_memory_begins_again_without_graphs(wan, data, plain, tmp_path, caplog, monkeypatch):
    replayed, held = graphs._replayed, []

    def tight(graph, micro):
        held.append(graph.uses)
        losses = replayed(graph, micro)
        if len(held) == 3:  # the second micro-batch of step 2
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses

    monkeypatch.setattr(graphs, "_replayed", tight)
    assert_close_runs(train(wan, data, tmp_path, *BRIEF, ON), plain)
    assert "Going on without CUDA graphs, with the same results: CUDA out of memory." in caplog.text
    assert held == [0, 1, 3]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x[x > 0], "wait for a value"),
        (lambda x: x.sum().item(), "wait for a value"),
        (lambda x: x + torch.tensor([1.0, 2.0]), "between the host and the device"),
        (torch.randn_like, "random numbers"),
    ],
)
def test_what_no_graph_can_repeat_is_refused(action, message):
    with pytest.raises(NotReplayable, match=message):
        Capturer(CPU, []).capture(lambda: action(torch.ones(2)))


def test_a_record_keeps_no_cached_tensor_alive():
    cache = [torch.ones(2)]
    replay = Capturer(CPU, []).capture(lambda: cache[0] + 1)
    replay()
    cache.clear()
    with pytest.raises(NotReplayable, match="freed"):
        replay()


def test_an_autograd_graph_that_lives_on_is_refused():
    weight = torch.ones(2, requires_grad=True)
    earlier = weight * 2
    with pytest.raises(NotReplayable, match="earlier pass"):
        Capturer(CPU, [weight]).capture(lambda: None)
    del earlier
    Capturer(CPU, [weight]).capture(lambda: None)


def test_graphs_are_refused_where_they_cannot_work(wan, data, tmp_path):
    with pytest.raises(ReeltrainError, match=r"train\.cuda_graphs=true cannot work, since lora\.text_encoder"):
        train(wan, data, tmp_path, *BRIEF, ON, "lora.text_encoder=true")


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_each_family_replays_and_masks_what_is_padded(model, data, tmp_path, caplog):
    caplog.set_level("INFO", graphs.logger.name)
    keys = [*MODELS[model](tmp_path), *BRIEF, "train.steps=1", "train.batch_size=6"]
    keys += ["train.batch_size=12"] * (model == "minimax-h3")  # each caption's length and each set of frames is a shape
    run = train("", data, tmp_path / "run", *keys, ON)
    assert "agrees with the plain pass" in caplog.text
    assert "without CUDA graphs" not in caplog.text
    assert_close_runs(run, train("", data, tmp_path / "plain", *keys))


FEATURES = {
    "preserved, fp16": ["data.trigger=cat", "losses.preservation.class_word=red", "train.precision=fp16"],
    "sliced nf4": ["train.recompute=keep_attention", "train.slice_tokens=5", "model.quantize=nf4", "lora.targets=ffn"],
    "full, packed, ddpm": ["lora.rank=0", "train.micro_batch_tokens=1000", "objective.kind=ddpm", "train.steps=5"],
    "guided": ["losses.guidance.scale=2", "train.matmul=int8", "train.recompute=all", "lora.kind=lokr"],
}


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_replays(feature, wan, data, tmp_path, calls, caplog):
    """The run's own checks compare it with the plain pass."""
    run = train(wan, data, tmp_path, *BRIEF, *FEATURES[feature], "conditioning.text.dropout=0.3", ON)
    assert_replayed(calls, caplog)
    assert not any(metrics(run, "skipped"))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "more"), [("wan", SHOTS), ("opensora", STILLS)], ids=["shots", "stills"])
def test_several_shapes_and_captions_of_each_kind(model, more, tmp_path, calls, caplog):
    keys = [*MODELS[model](tmp_path), *BRIEF, *more, "data.frames=17", "train.batch_size=3"]
    data = write_unequal(tmp_path / "data", keys)
    run = train("", data, tmp_path / "run", *keys, ON)
    assert_replayed(calls, caplog)
    assert calls["_capture"] > 1
    assert_close_runs(run, train("", data, tmp_path / "plain", *keys))


@pytest.mark.slow
def test_replicas_replay_without_ddp(wan, data, plain, tmp_path):
    finish(2, settings(wan, data, tmp_path, *BRIEF, ON))
    assert all("agrees with the plain pass" in (tmp_path / f"logs/rank-{n}.log").read_text() for n in range(2))
    assert_close_runs(tmp_path, plain)


@pytest.mark.slow
def test_auto_replays_what_waits_for_the_host_if_there_is_room(tmp_path):
    plan = plan_of(f"model.name={write_wan_configs(tmp_path, '1.3B')}", "data.frames=1", card="H100")
    tokens = plan.estimator.trace.flops.tokens
    assert plan.graph_tokens == tokens
    training = plan.stages()["training"]
    assert training["CUDA graphs"] > training["activations"]
    assert replace(plan, target=replace(plan.target, flops=lambda dtype: 25e12)).graph_tokens == 0  # an RTX 3060
    for change in ("train.memory_gib=8", "train.steps=20", "train.swap_blocks=4", "train.cuda_graphs=false"):
        changed = plan.with_changes(change)
        assert (changed.graph_tokens, changed.fits) == (0, True), change
        assert "CUDA graphs" not in changed.stages()["training"]
