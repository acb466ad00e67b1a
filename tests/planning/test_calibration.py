"""`plan` against what 67463fb took on an H100 with torch 2.11, in bf16, with random weights at the released sizes."""

import json
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
import torch

import reeltrain
from benchmarks.planned import write_configs
from reeltrain.planning.choice import GIB
from reeltrain.planning.gpus import find_target
from reeltrain.planning.memory import MemoryPlan
from reeltrain.planning.plan import Data, largest_allowed, plan_step
from reeltrain.planning.remedies import product_format_note, sampled_gradient_note
from reeltrain.planning.tracing import meta_method
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.trees import merge

TIME, TIME_OF_GUESSED_SETTINGS, RAM = 0.1, 0.2, 0.1
VRAM_BELOW, VRAM_ABOVE = 0.03, 0.12
KEEP = "keep_attention"


class Row(NamedTuple):
    model: str
    keys: str
    compiled: bool
    settings: tuple
    """The mode, and how many blocks are checkpointed, swapped and recompute attention, with the slices' size."""
    seconds: float | None
    vram: float | None = None
    ram: float | None = None
    changes: str = ""
    tolerance: float = TIME
    attention: float = 1
    """How much slower its attention kernel was than cuDNN's."""


STILL, SIX, EIGHT = "data.frames=1 data.resolution=[480,832]", "model.config.num_layers=6", "model.config.num_layers=8"
HUNYUAN, H3 = f"{EIGHT} data.frames=61 data.resolution=[480,832]", f"{SIX} data.frames=124 data.resolution=[480,832]"
AT_720P = f"{SIX} model.quantize=fp8 data.resolution=[720,1280] data.max_pixels=921600"
WHOLE, GUESSED = ("none", 0, 0, 0, 0), {"tolerance": TIME_OF_GUESSED_SETTINGS}
QUICK = {
    # That run's graphs broke at every norm: it kept what compiled blocks keep, and its kernels were hardly fused.
    "1.3B at its defaults, VRAM": Row("wan-1.3B", "", True, (KEEP, 11, 0, 0, 0), None, 56.0),
    "1.3B at its defaults, time": Row("wan-1.3B", "", False, (KEEP, 11, 0, 0, 0), 2.07),
    "1.3B in 22 GiB, eager": Row("wan-1.3B", "", False, (KEEP, 27, 0, 0, 0), 2.25, 18.4),
    "1.3B in 22 GiB, compiled": Row("wan-1.3B", "", True, (KEEP, 27, 0, 0, 0), 2.04, 17.0),
}
SLOW = {
    "1.3B in 7 GiB": Row("wan-1.3B", "", False, (KEEP, 30, 28, 12, 4095), 4.22, 6.1),
    "1.3B, all weights": Row("wan-1.3B", "lora.rank=0", True, (KEEP, 28, 0, 0, 0), 2.09, 28.1),
    "a still, eager": Row("wan-1.3B", STILL, False, WHOLE, 0.186),
    "a still, compiled": Row("wan-1.3B", STILL, True, WHOLE, 0.142),
    "14B in 22.5 GiB": Row("wan-14B", "", False, ("offload_attention", 40, 21, 0, 4095), 12.4, 19.7, 41),
    "14B in 11 GiB": Row("wan-14B", "", False, ("offload", 40, 22, 0, 4095), 15.6, 9.5, 19.4, "model.quantize=nf4"),
    "6 blocks of 14B": Row("wan-14B", SIX, True, (KEEP, 5, 0, 0, 0), 1.54, 16.0),
    "6 blocks of 14B, fp8": Row("wan-14B", SIX, True, (KEEP, 5, 0, 0, 0), 1.38, 16.2, changes="train.matmul=fp8"),
    # The memory settings of the rest were not recorded.
    "6 blocks at 720p": Row("wan-14B", AT_720P, False, ("offload_attention", 6, 5, 0, 9450), None, 9.2, 12.8),
    "8 blocks of 1.3B": Row("wan-1.3B", EIGHT, True, (KEEP, 7, 0, 0, 0), 0.552),
    "8 blocks, fp8": Row("wan-1.3B", EIGHT, True, (KEEP, 7, 0, 0, 0), 0.543, changes="train.matmul=fp8"),
    "8 blocks, int8": Row("wan-1.3B", EIGHT, True, (KEEP, 7, 0, 0, 0), 0.675, changes="train.matmul=int8"),
    "LTX-2, eager": Row("ltx-2", EIGHT, False, WHOLE, 0.253, **GUESSED),
    "LTX-2, compiled": Row("ltx-2", EIGHT, True, WHOLE, 0.177, **GUESSED),
    "Hunyuan, eager": Row("hunyuan-video-1.5", HUNYUAN, False, WHOLE, 0.432, **GUESSED),
    "Hunyuan, compiled": Row("hunyuan-video-1.5", HUNYUAN, True, WHOLE, 0.391, **GUESSED),
    "H3, eager on a slower kernel": Row("minimax-h3", H3, False, WHOLE, 1.127, attention=1.7, **GUESSED),
    "H3, compiled": Row("minimax-h3", H3, True, WHOLE, 0.806, **GUESSED),
}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    @cache
    def folder(model):
        return write_configs(tmp_path_factory.mktemp("configs"), model)

    @cache
    def plan(model, keys):
        asked = [f"model.name={folder(model)}", "validation.prompts=[]", "train.cuda_graphs=false", *keys.split()]
        recipe, family = resolve(reeltrain.Recipe.load(None, asked))
        data = Data(Counter([largest_allowed(recipe.data, family.geometry)]), None)
        method = meta_method(recipe, family, torch.bfloat16)
        return plan_step(recipe, family, find_target(recipe, "H100", 1), data, method)

    return plan


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "row",
    [pytest.param(row, id=name, marks=[pytest.mark.slow] * (name in SLOW)) for name, row in (QUICK | SLOW).items()],
)
def test_a_measured_run_is_predicted(row, traced):
    plan, (mode, checkpointed, swapped, with_attention, size) = traced(row.model, row.keys), row.settings
    settings = MemoryPlan(mode, checkpointed, swapped, plan.estimator.trace.flops.tokens, size, with_attention)
    recipe = reeltrain.Recipe.from_dict(merge(plan.recipe.to_dict(), *map(parse_override, row.changes.split())))
    plan = replace(plan, memory_plan=settings, estimator=replace(plan.estimator, recipe=recipe, compiled=row.compiled))
    if row.seconds:
        time = plan.step_time
        slower = (row.attention - 1) * (time.attention_forward + time.attention_backward)
        assert time.total + slower == pytest.approx(row.seconds, rel=row.tolerance)
    if row.vram:
        assert 1 - VRAM_BELOW <= sum(plan.estimator.training(settings).values()) / GIB / row.vram <= 1 + VRAM_ABOVE
    if row.ram:
        assert sum(plan.host_in_training().values()) / GIB == pytest.approx(row.ram, rel=RAM)


def test_the_kernels_of_a_step_are_predicted_by_group(traced):
    plan = replace(traced("wan-1.3B", ""), memory_plan=MemoryPlan(KEEP, 27, 0, 32760))
    assert plan.step_time[:3] == pytest.approx((0.346, 0.992, 0.408), rel=TIME)
    assert 0.8 * 0.481 < plan.step_time.elementwise < 0.481  # that commit had a kernel to add each LoRA's gradient


@pytest.mark.slow
def test_a_replayed_still_takes_the_time_of_its_kernels(traced):
    plan = traced("wan-1.3B", STILL).with_changes("train.cuda_graphs=true", "train.compile=true")
    assert plan.seconds_per_step == pytest.approx(0.043, rel=TIME)


@pytest.mark.slow
def test_8_bit_products_are_recommended_only_where_they_paid(traced):
    def note(model, keys, *changes, card="H100"):
        plan = traced(model, keys)
        plan = replace(plan, target=find_target(plan.recipe, card, 1))
        return product_format_note(plan.with_changes("train.compile=true", *changes))

    assert "With train.matmul=fp8" in note("wan-14B", SIX)
    assert note("wan-14B", SIX, "train.matmul=fp8") is None
    assert note("wan-14B", SIX, card="A100") is None  # which has no fp8
    assert note("wan-14B", SIX, "train.compile=false") is None
    assert note("wan-1.3B", EIGHT) is None
    assert "train.matmul=int8 gains no time" in note("wan-1.3B", EIGHT, "train.matmul=int8")


def test_a_long_run_is_planned_as_compiled(wan, command):
    def compiled(*keys):
        arguments = ["plan", "--model", wan, "--device", "t4", "data.frames=1", "data.resolution=32", "--json"]
        return json.loads(command(*arguments, "validation.prompts=[]", *keys)[1])["compiled"]

    assert [compiled(), compiled("train.compile=true"), compiled(f"train.steps={10**9}", "train.batch_size=64")] == [
        False,
        True,
        True,
    ]


def test_plan_says_what_a_sampled_gradient_would_gain_on_long_clips(traced):
    plan = traced("wan-1.3B", "").with_changes("train.compile=true")
    sampled = plan.with_changes("train.attention_gradient=sampled")
    assert 0.55 < sampled.step_time.attention_backward / plan.step_time.attention_backward < 0.7
    assert sampled.step_time.products == pytest.approx(plan.step_time.products, rel=0.05)
    assert re.search(r"sampled, a step takes (1|2)\d% less time", sampled_gradient_note(plan))
