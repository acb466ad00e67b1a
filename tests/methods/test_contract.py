"""Every post-training method keeps a run's promises: resume, packing, ranks, `plan` and export."""

import csv
import os
from functools import cache, partial

import pytest
import torch

from reeltrain.model import blocks
from reeltrain.training import auto
from reeltrain.training.contract import CHECKS, Contract, write_waves
from tests.families.case import every_case
from tests.support.jobs import finish
from tests.support.runs import metrics, train

CASES = {case.name: case for case in every_case()}
METHODS = {
    "dmd": ["method.critic_updates=2", "method.critic_lr_ratio=1"],
    "dpo": ["method.beta=2"],
    "nft": ["method.reward=motion", "method.group_size=2", "method.steps=2", "method.noise_levels=1"],
}


def write_pairs(folder, *, heard):
    with open(folder / "pairs.csv", "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "rejected", "caption", "label"])
        for number, frames in enumerate([9, 9, 5]):
            for seed, name in enumerate(names := [f"good-{number}.mp4", f"bad-{number}.mp4"], 2 * number):
                write_waves(folder / name, (frames, 32, 32), seed, tones=heard and number > 0)
            rows.writerow([*names, "a cat" + " moving" * number, number % 2])
    return folder / "pairs.csv"


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    saved = cache(lambda name: CASES[name].save(tmp_path_factory.mktemp("model")))

    @cache
    def make(name, kind, rank):
        folder = tmp_path_factory.mktemp(kind)
        settings = [*saved(name), f"lora.rank={rank}", f"method.kind={kind}", *METHODS[kind]]
        if kind == "dpo":
            settings.append(f"data.path={write_pairs(folder, heard=True)}")
        return Contract(settings, folder, partial(finish, 2))

    return make


@pytest.mark.parametrize("kind", METHODS)
@pytest.mark.parametrize("check", [pytest.param(c, marks=[pytest.mark.slow] * (c != "resume")) for c in CHECKS])
def test_a_lora_on_wan(contract, kind, check):
    getattr(contract("wan", kind, 4), f"check_{check}")()


@pytest.mark.slow
@pytest.mark.parametrize("kind", METHODS)
@pytest.mark.parametrize("check", ["resume", "plan", "ranks"])
def test_all_weights_of_wan(contract, kind, check):
    getattr(contract("wan", kind, 0), f"check_{check}")()


@pytest.mark.slow
@pytest.mark.parametrize("kind", METHODS)
@pytest.mark.parametrize("name", CASES if os.environ.get("EVERY_CHECK") else ["wan-vace", "ltx-2.3"])
def test_other_families(contract, name, kind):
    own = contract(name, kind, 4)
    own.check_packing()
    own.check_plan()


SMALL_CARD = ["train.recompute=offload_attention", "train.slice_tokens=8", "train.swap_blocks=2"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", METHODS)
def test_slices_swapping_and_compiling_change_nothing_on_a_quantised_base(kind, wan, tmp_path, monkeypatch, caplog):
    """A block that was recomputed with another adapter than its forward pass had would change the gradient."""
    monkeypatch.setattr(auto, "_can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    torch.compiler.reset()
    keys = [f"method.kind={kind}", *METHODS[kind], "lora.rank=2", "lora.targets=[to_k, to_v]", "model.quantize=int8"]
    keys += ["data.frames=5", "data.resolution=32", "train.steps=3", "optimizer.lr=1e-2"]
    pairs = write_pairs(tmp_path, heard=False)
    plain = train(wan, pairs, tmp_path / "plain", *keys, "train.recompute=none")
    small = train(wan, pairs, tmp_path / "small", *keys, *SMALL_CARD, f"train.compile={kind == 'dmd'}")
    for key in ("loss", "grad_norm"):
        assert metrics(small, key) == pytest.approx(metrics(plain, key), rel=2e-3), key
    assert not [record.getMessage() for record in caplog.records if record.name == blocks.logger.name]
