import json
import re
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.planning.choice import GIB
from reeltrain.planning.gpus import card_named, find_target
from reeltrain.planning.plan import make_plan
from reeltrain.planning.remedies import remedies
from reeltrain.recipe.resolve import resolve
from tests.support.clips import write_clip
from tests.support.configs import write_wan_configs
from tests.support.memory import tensor_memory
from tests.support.models import save_wan, wan_transformer
from tests.support.runs import metrics, settings

SCRATCH = ["data.frames=8", "data.resolution=96", "model.config.num_layers=4", "model.text_length=4", "train.steps=2"]


def plan_of(*overrides, card=None):
    recipe, family = resolve(reeltrain.Recipe.load(None, overrides))
    return make_plan(recipe, family, find_target(recipe, card, None))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Wan 1.3B at its default size, on a card of 24 GB."""
    return plan_of(f"model.name={write_wan_configs(tmp_path_factory.mktemp('configs'), '1.3B')}", card="4090")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("data") / "0.mp4", "a b c", frames=8, size=(96, 96), fps=8).parent


@pytest.mark.parametrize(
    "keys",
    [
        ["train.batch_size=2", "train.recompute=none"],
        ["train.batch_size=2", "train.recompute=all", "train.micro_batch_tokens=1"],
        ["train.batch_size=1", "train.recompute=keep_attention"],
    ],
    ids=str,
)
def test_the_peak_is_within_a_tenth_of_a_real_runs(keys, data, tmp_path):
    keys = settings("tiny", data, tmp_path, *SCRATCH, *keys)
    expected = sum(plan_of(*keys).stages()["training"].values())
    with tensor_memory() as measured:
        reeltrain.train(reeltrain.Recipe.load(None, keys))
    assert expected == pytest.approx(measured.peak, rel=0.1)


def test_flops_equal_those_of_the_stock_network(wan):
    plan = plan_of(f"model.name={wan}", "lora.rank=0", "data.frames=9", "data.resolution=[64,96]")
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        output = wan_transformer()(torch.empty(1, 16, 3, 8, 12), torch.empty(1), torch.empty(1, 512, 16))
        output.sample.sum().backward()
    # Cross-attention's heads are 16 wide here, and not 12, to carry the weight of the caption's padding.
    widening = 2 * 3 * 4 * (72 * 2 * (16 - 12)) * 512  # blocks, passes, products, the queries' extra values, keys
    assert plan.flops_per_step == pytest.approx(counter.get_total_flops() + widening, rel=0.01)


def test_the_default_wan_lora_fits_24_gb_without_swapping(large):
    assert large.fits
    assert (large.memory_plan.recompute, large.memory_plan.swap_blocks) == ("keep_attention", 0)
    assert remedies(large) == []


def test_less_memory_means_leaner_settings_that_still_fit(large):
    plans = [large.with_changes(f"train.memory_gib={size}") for size in (200, 60, 14, 6)]
    ways = [(plan.memory_plan.recompute, bool(plan.memory_plan.slice_tokens)) for plan in plans]
    assert ways == [("none", False), ("keep_attention", False), ("keep_attention", False), ("offload_attention", True)]
    plans.append(whole := large.with_changes("train.memory_gib=6", "train.slice_tokens=0"))
    assert (whole.memory_plan.recompute, bool(whole.memory_plan.swap_blocks)) == ("offload", True)
    assert all(sum(plan.stages()["training"].values()) < plan.recipe.train.memory_gib * GIB for plan in plans)


def test_wans_vae_tiles_only_on_a_card_that_needs_it(large):
    twelve, six = (large.with_changes(f"train.memory_gib={size}") for size in (11.2, 6))
    assert (large.tiles, twelve.tiles, six.tiles) == (False, False, True)
    assert large.encoding.size / GIB == pytest.approx(5.6, abs=0.2)
    assert not large.with_changes("cache.latents=false").tiles


@pytest.mark.parametrize("memory", [7.1, 11.2])
def test_a_card_that_is_smaller_than_the_text_encoder_will_do(large, memory):
    plan = large.with_changes(f"train.memory_gib={memory}")
    assert plan.fits
    assert plan.host()["encoder, while it loads"] / GIB == pytest.approx(10.6, abs=0.1)


def test_blocks_are_swapped_to_make_room_for_validation(wan):
    keys = ["model.config.num_layers=6", "data.frames=5", "data.resolution=64", "train.cuda_graphs=false"]
    plan = plan_of(f"model.name={wan}", *keys, card="4090")
    stages = {stage: sum(parts.values()) for stage, parts in plan.stages().items()}
    assert stages["validation"] == plan.peak > stages["training"]
    tighter = plan.with_changes(f"train.memory_gib={(plan.peak - 1000) / 0.9 / GIB}")
    assert tighter.fits
    assert tighter.memory_plan.swap_blocks


def test_every_remedy_fits_and_the_cheapest_is_first(large):
    plan = large.with_changes("train.recompute=none", "train.memory_gib=11")
    found = remedies(plan)
    assert not plan.fits
    assert found[0].changes == ("train.recompute=auto",)
    assert all(remedy.plan.fits for remedy in found)


def test_a_run_takes_the_plans_settings_and_keeps_its_results(data, tmp_path, caplog):
    caplog.set_level("INFO", "reeltrain")
    keys = [*SCRATCH, "train.batch_size=2"]
    roomy = reeltrain.train(reeltrain.Recipe.load(None, settings("tiny", data, tmp_path / "roomy", *keys)))
    assert str(plan_of(*settings("tiny", data, tmp_path / "roomy", *keys)).memory_plan) in caplog.text
    keys = settings("tiny", data, tmp_path / "tight", *keys, "train.memory_gib=0.05")
    memory_plan = plan_of(*keys).memory_plan
    tight = reeltrain.train(reeltrain.Recipe.load(None, keys))
    assert memory_plan.recompute_blocks
    assert str(memory_plan) in caplog.text
    assert metrics(tight, "grad_norm") == pytest.approx(metrics(roomy, "grad_norm"), rel=1e-4)


def test_the_command_prints_text_or_json(wan, clips, command):
    arguments = ["plan", "--model", wan, "--data", clips, "--device", "h100", "--count", 2, "train.epochs=3"]
    assert "It fits" in command(*arguments)[1]
    figures = json.loads(command(*arguments, "--json")[1])
    assert (figures["steps"], figures["count"], figures["largest"]["width"]) == (15, 2, 48)


def test_the_figures_agree_with_the_verdict(wan, command):
    arguments = ["plan", "--model", wan, "--device", "4090", "data.frames=1", "data.resolution=128", "lora.rank=4"]
    arguments.append("train.cuda_graphs=false")  # they would give way
    peak = json.loads(command(*arguments, "--json")[1])["peak_memory"]
    text = command(*arguments, f"train.memory_gib={1.05 * peak / GIB}", "model.vae_tiling=false")[1]
    needed, limit = map(float, re.search(r"It does not fit: the peak is (\S+) MiB of (\S+) MiB", text).groups())
    assert needed > limit


def test_both_experts_take_twice_as_long(tmp_path, command):
    arguments = ["plan", "--model", save_wan(tmp_path, two_experts=True), "--device", "t4", "data.frames=1"]
    one, both = (json.loads(command(*arguments, f"model.expert={name}", "--json")[1]) for name in ("low", "both"))
    assert both["total_seconds"] == pytest.approx(2 * one["steps"] * one["seconds_per_step"])
    assert "steps for each of the two experts take" in command(*arguments, "model.expert=both")[1]


@pytest.mark.parametrize(
    ("asked", "name", "memory"),
    [
        ("4060ti", "RTX 4060 Ti 16GB", 16),
        ("4060 Ti 8GB", "RTX 4060 Ti 8GB", 8),
        ("5070 Ti", "RTX 5070 Ti", 16),
        ("NVIDIA GeForce RTX 5070", "RTX 5070", 12),
        ("rtx4070tisuper", "RTX 4070 Ti Super", 16),
        ("3060", "RTX 3060", 12),
        ("a100", "A100 80GB", 80),
        ("A100-SXM4-40GB", "A100 40GB", 40),
        ("NVIDIA H100 80GB HBM3", "H100", 80),
        ("a10g", "A10G", 22),
        ("l40s", "L40S", 45),
        ("16GB", "16 GB card", 16),
        ("48 gib", "48 GB card", 48),
        ("Radeon 7900 XT 20G", "20 GB card", 20),
    ],
)
def test_a_card_is_known_by_its_name_or_its_memory(asked, name, memory):
    found, card = card_named(asked)
    assert (found.partition(" as fast")[0], card.memory_gib) == (name, pytest.approx(memory, rel=0.05))


def test_an_unknown_card_is_refused():
    with pytest.raises(ReeltrainError, match="RTX 4090"):
        plan_of("model.name=tiny", card="4091")


@pytest.mark.parametrize("key", ["validation.prompts=[{prompt: a, frames: 33, height: 256}]", "sampling.height=1024"])
def test_a_preview_that_is_larger_than_the_clips_counts(wan, key):
    plan = plan_of(f"model.name={wan}", "data.frames=1", "data.resolution=32", card="4090")
    own, larger = (sum(each.stages()["validation"].values()) for each in (plan, plan.with_changes(key)))
    assert larger > own + 3 * 4 * 1024 * 32  # the decoded video alone


def test_room_is_made_for_a_large_preview(large):
    keys = ["train.memory_gib=14", "validation.prompts=[{prompt: a, frames: 201, height: 720, width: 1280}]"]
    usual, roomier = large.with_changes(keys[0]), large.with_changes(*keys)
    assert roomier.fits
    assert not replace(roomier, memory_plan=usual.memory_plan).fits
