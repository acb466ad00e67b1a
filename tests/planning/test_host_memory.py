"""Host memory as a part of fitting."""

import json
import sys
from dataclasses import replace

import pytest

from reeltrain.cli.plan import _lines
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import size_text
from reeltrain.parallel import devices
from reeltrain.planning.choice import GIB, fallbacks, usable
from reeltrain.planning.remedies import on_same_devices, remedies
from tests.planning.test_plan import plan_of
from tests.support.configs import write_wan_configs
from tests.support.runs import train

BLOCKS = 10
INPUT = 21 * 30 * 52 * 5120 * 2
"""A block's input at 81 x 480 x 832, in bf16."""


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """A quarter of Wan 14B, with a text encoder of one layer."""
    folder = write_wan_configs(tmp_path_factory.mktemp("configs"), "14B")
    for part, layers in (("transformer", BLOCKS), ("text_encoder", 1)):
        file = folder / part / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"num_layers": layers}))
    return folder


@pytest.fixture(scope="module")
def swapping(configs):
    """With whole blocks, whose activations leave little room for anything else."""
    keys = ["train.memory_gib=16", "train.slice_tokens=0", "train.compile=false"]
    return plan_of(f"model.name={configs}", *keys, card="4090")


def test_offloaded_inputs_take_their_own_size(swapping):
    assert (swapping.fits, swapping.memory_plan.recompute) == (True, "offload")
    assert swapping.host()["offloaded inputs"] == (BLOCKS - 1) * INPUT


def test_a_small_host_does_not_fit_and_quantisation_is_a_remedy(swapping):
    plan = swapping.with_changes("train.host_memory_gib=9")
    assert plan.fits_device
    assert not plan.fits
    found = on_same_devices(plan)
    assert any("model.quantize=int8" in remedy.changes for remedy in found)
    assert all(sum(remedy.plan.host().values()) <= usable(9 * GIB) for remedy in found)


def test_every_rank_of_a_machine_counts(swapping):
    assert [swapping.on(count).with_changes("train.host_memory_gib=32").fits for count in (2, 4)] == [True, False]
    assert swapping.on(64).with_changes().host_peak == swapping.on(8).with_changes().host_peak


def test_settings_that_spare_the_host_are_chosen_where_it_is_short(swapping):
    recomputed = swapping.estimator.training(swapping.memory_plan._replace(recompute="all", swap_blocks=0))
    tight = swapping.with_changes(f"train.memory_gib={(sum(recomputed.values()) - GIB / 4) / usable(GIB)}")
    roomy, short = (tight.with_changes(f"train.host_memory_gib={size}") for size in (64, 5))
    assert (roomy.fits, short.fits) == (True, True)
    assert roomy.host_peak > usable(5 * GIB)
    assert roomy.seconds_per_step < short.seconds_per_step


def test_fallbacks_swap_more_for_as_long_as_the_host_has_room(swapping):
    def counts(plan):
        return [option.swap_blocks for option in fallbacks(plan.estimator, plan.memory_plan, plan.room, "cuda")]

    chosen = swapping.memory_plan.swap_blocks
    assert chosen < counts(swapping)[0]
    assert counts(swapping) == sorted(set(counts(swapping)) | {BLOCKS})
    one_more = replace(swapping, memory_plan=swapping.memory_plan._replace(swap_blocks=chosen + 1)).needed_in_training
    assert counts(swapping.with_changes(f"train.host_memory_gib={one_more / usable(GIB) + 0.01}")) == [chosen + 1]


def test_remedies_combine(swapping):
    least = swapping.with_changes("train.memory_gib=1").peak
    plan = swapping.with_changes(f"train.memory_gib={(least - 0.29 * GIB) / usable(GIB)}")
    assert not plan.fits
    assert {"optimizer.name=adamw_8bit", "lora.rank=16"} in [set(remedy.changes) for remedy in remedies(plan)]


def test_windows_is_not_told_to_shard_or_offload_the_optimizer(swapping, monkeypatch):
    def keys():
        return {change.partition("=")[0] for remedy in remedies(plan) for change in remedy.changes}

    plan = swapping.with_changes("train.swap_blocks=0", "train.recompute=offload")
    assert {"parallel.offload_optimizer", "parallel.shard"} <= keys()
    monkeypatch.setattr(sys, "platform", "win32")
    assert {key.partition(".")[0] for key in keys()} <= {"train", "model", "optimizer", "lora"}


def test_the_command_takes_the_hosts_memory(wan, command):
    arguments = ["plan", "--model", wan, "--device", "4090", "data.frames=1", "data.resolution=32", "lora.rank=4"]
    small, large = (json.loads(command(*arguments, "--json", "--host-memory", size)[1]) for size in (2, 4))
    assert (small["fits"], large["fits"], large["available_host_memory"]) == (False, True, 4 * GIB)
    assert sum(small["host_memory"].values()) == small["peak_host_memory"] > small["usable_host_memory"]
    assert "It does not fit in RAM" in command(*arguments, "--host-memory", 2)[1]
    assert "at least 3 GiB of RAM" in command(*arguments)[1]
    assert "--host-memory cannot be 0" in command(*arguments, "--host-memory", 0)[2]


@pytest.mark.parametrize(
    ("listing", "folder", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon 5\nshmem 2\nfile 99"),
        (
            "4:memory:/docker/abc\n3:cpu,cpuacct:/\n0::/",
            "memory",
            "memory.limit_in_bytes",
            "total_rss 5\ntotal_shmem 2",
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limit_counts(listing, folder, limit, stat, tmp_path, monkeypatch):
    contain(monkeypatch, tmp_path, listing, folder, {limit: GIB, "memory.stat": stat})
    assert (devices.host_memory(), devices.free_host_memory()) == (GIB, GIB - 7)


def contain(monkeypatch, root, listing, folder, files):
    (root / folder).mkdir(parents=True)
    for name, content in files.items():
        (root / folder / name).write_text(f"{content}\n")
    (root / "own").write_text(listing)
    monkeypatch.setattr(devices, "_CGROUPS", root)
    monkeypatch.setattr(devices, "_OWN_CGROUP", root / "own")


def test_a_run_is_refused_before_it_asks_for_any_weights(configs, clips, tmp_path, monkeypatch):
    contain(monkeypatch, tmp_path, "0::/job", "job", {"memory.max": 6 * GIB})
    keys = ["model.config.num_layers=4", "lora.rank=4", "lora.targets=ffn"]
    with pytest.raises(ReeltrainError, match=r"(?s)of RAM.* of the 6.0 GiB here.*model.quantize=int8"):
        train(configs, clips, tmp_path / "run", *keys)
    with pytest.raises(ReeltrainError, match="holds no weights"):
        train(configs, clips, tmp_path / "run", *keys, "train.host_memory_gib=16")


@pytest.mark.parametrize("device", [[], ["--device", "4090", "--count", "2"]], ids=["this CPU", "two cards"])
def test_there_is_one_figure_for_the_ram(device, wan, command):
    arguments = ["plan", "--model", wan, *device, "data.frames=9", "data.resolution=256", "data.workers=0"]
    figures = json.loads(command(*arguments, "--host-memory", 64, "--json")[1])
    peak = figures["peak_host_memory"]
    assert sum(figures["host_memory"].values()) * figures["ranks_on_host"] == peak
    totals = [line for line in _lines(figures) if line.startswith(("RAM", *(() if device else ("VRAM", "It fits"))))]
    assert [size_text(peak) in line for line in totals] == [True, True]
    if not device:
        assert peak >= figures["peak_memory"] + figures["host_memory"]["Python and libraries"]
