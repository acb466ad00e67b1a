"""Plug-ins, installed as packages."""

import ast
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.training.contract import CHECKS, Contract
from tests.docs.pages import blocks
from tests.support.clips import write_clip
from tests.support.jobs import finish
from tests.support.plugins import installed
from tests.support.runs import metrics, stored, train

HERE = Path(__file__).parent
PROBE = ["losses.colour.block=-1", "lora.rank=2"]


@pytest.fixture
def parts(tmp_path_factory):
    groups = {"objectives": {"straight": "Straight"}, "conditionings": {"control": "Control"}}
    groups |= {"families": {"copier": "Copier"}, "losses": {"scalar": "Scalar", "unseeded": "Unseeded"}}
    with installed(tmp_path_factory.mktemp("site"), "parts", (HERE / "parts.py").read_text(), **groups):
        yield


def probe_in(folder):
    return installed(folder, "probe", blocks("plug-ins.md", "python")[0], losses={"colour": "ColourProbe"})


@pytest.fixture
def probe(tmp_path_factory):
    with probe_in(tmp_path_factory.mktemp("site")):
        yield


def test_the_released_example_family_works_unchanged(clips, tmp_path, command):
    code = (HERE / "released_family.py").read_text()
    assert ast.dump(ast.parse(blocks("adding-a-family.md", "python")[1]))[13:] in ast.dump(ast.parse(code))
    with installed(tmp_path, "mixer", code, families={"mixer": "Mixer"}):
        run = train(
            "mixer-small", clips, tmp_path / "full", "train.steps=40", "optimizer.lr=3e-3", "train.batch_size=5"
        )
        assert metrics(run, "loss")[-1] < metrics(run, "loss")[0] / 2
        lora = train(run / "final", clips, tmp_path / "lora", "model.quantize=int8", "train.recompute=all")
        assert reeltrain.load(lora).sample("a cat", steps=2).frames.shape == (9, 16, 16, 3)
        assert json.loads(command("plan", "--model", "mixer-small", "--json")[1])["fits"]


@pytest.mark.parametrize("code", [*blocks("plug-ins.md", "python"), *blocks("adding-a-family.md", "python")], ids=len)
def test_the_examples_use_only_public_names(code):
    assert set(re.findall(r"reeltrain\.(\w+)", code)) <= set(reeltrain.__all__)
    assert "from reeltrain" not in code


@pytest.mark.usefixtures("probe")
@pytest.mark.parametrize("model", ["wan", "tiny"])
@pytest.mark.slow
def test_the_example_loss_keeps_the_contract(wan, model, tmp_path):
    if model == "tiny":
        reeltrain.check_contract(["model.name=tiny", "losses.colour=true"], ["resume", "export", "plan"])
        return
    contract = Contract([f"model.name={wan}", *PROBE, "ema.decay=0.5"], tmp_path, partial(finish, 2))
    for check in CHECKS:
        getattr(contract, f"check_{check}")()


@pytest.mark.usefixtures("parts")
def test_the_contract_catches_a_loss_that_draws_its_own_numbers():
    with pytest.raises(AssertionError, match="other losses than the unbroken"):
        reeltrain.check_contract(["model.name=tiny", "losses.unseeded=true"], ["resume"])


def test_a_losss_weights_are_keyed_trained_stored_and_never_exported(wan, clips, tmp_path):
    still = ["train.steps=1", "optimizer.lr=1e-30", *PROBE]
    with probe_in(tmp_path):
        heads = []
        for number, seed in enumerate((0, 0, 1)):
            torch.manual_seed(number)
            run = train(wan, clips, tmp_path / str(number), *still, f"train.seed={seed}")
            heads.append(stored(run)["losses.colour.head.weight"])
        run = train(wan, clips, tmp_path / "run", *PROBE, "optimizer.lr=1e-2")
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[0], heads[2])
    assert not torch.equal(heads[0], stored(run)["losses.colour.head.weight"])
    for row in metrics(run):
        assert row["loss/colour"] > 0
        assert row["loss"] == pytest.approx(row["loss/diffusion"] + row["loss/colour"])
    assert "Loss: colour" in (run / "report.html").read_text()
    for file in (run / "final/pytorch_lora_weights.safetensors", run / "loras/step-4.safetensors"):
        assert all(".lora_" in name for name in load_file(file))
    assert reeltrain.load(run).sample("a cat", steps=1).frames.any(), "the plug-in is gone by now"
    assert "losses.colour.head.weight" not in stored(
        train(wan, clips, tmp_path / "on", "lora.rank=2", f"train.start_from={run}")
    )


@pytest.mark.usefixtures("probe")
def test_a_plug_ins_keys_are_strict_stored_and_fixed_unless_they_say_so(wan, clips, tmp_path):
    for keys, message in [
        ("losses.colour.blok=1", r"losses.colour.blok is not a recipe key. Did you mean losses.colour.block\?"),
        ("losses.colour.block=x", "losses.colour.block cannot be 'x'"),
        ("losses.colour.block=2", "losses.colour reads block 2, but the model's are 0 to 1"),
        ("losses.color=true", "losses.color is not a recipe key.*If a plug-in adds it, install that"),
    ]:
        with pytest.raises(ReeltrainError, match=message):
            train(wan, clips, tmp_path, keys)
    run = train(wan, clips, tmp_path, "losses.colour=true", "train.steps=1")
    assert reeltrain.Recipe.load(run / "recipe.yaml").losses.colour == {"block": "0", "weight": "0.5"}
    for keys in ("losses.colour.block=1", "losses.colour=false"):
        with pytest.raises(ReeltrainError, match=r"would corrupt it:\n  losses\.colour"):
            train(wan, clips, run, keys)
    train(wan, clips, run, "losses.colour.weight=0", "train.steps=2")
    assert [value > 0 for value in metrics(run, "loss/colour")] == [True, False]


@pytest.mark.usefixtures("parts")
def test_a_recipe_names_a_plug_ins_objective(wan, clips, tmp_path):
    built_in = train(wan, clips, tmp_path / "built-in", "objective.shift=1", "train.steps=1")
    keys = ["objective.kind=straight", "train.steps=1"]
    own = train(wan, clips, tmp_path / "own", *keys, "objective.options.scale=3")
    assert metrics(own, "loss") == pytest.approx([3 * metrics(built_in, "loss")[0]], rel=1e-5)
    videos = [reeltrain.load(run / "final").sample("a cat", steps=2).frames.astype(int) for run in (built_in, own)]
    assert abs(videos[0] - videos[1]).max() <= 1
    with pytest.raises(ReeltrainError, match=r"objective.options.scale is not set"):
        train(wan, clips, tmp_path / "x", *keys)
    with pytest.raises(ReeltrainError, match=r"objective.shift has no effect with objective.kind=straight"):
        train(wan, clips, tmp_path / "x", *keys, "objective.options.scale=1", "objective.shift=2")


@pytest.mark.usefixtures("parts")
def test_a_control_video_is_cut_like_its_clip(tmp_path, command):
    """The network gives the control back, and the control is a copy of the clip: any other cut would leave an error."""
    for folder in ("clips", "controls"):
        write_clip(tmp_path / folder / "a.mp4", None, frames=30, size=(32, 64))
    keys = ["conditioning.control=true", f"data.control_folder={tmp_path / 'controls'}", "data.resolution=[16, 16]"]
    keys += ["data.window=random", "data.crop=random", "data.flip=true", "data.stride=2", "train.recompute=offload"]
    run = train("copier", tmp_path / "clips", tmp_path / "run", *keys, "train.recompute_blocks=1")
    assert metrics(run, "loss") == [0] * 4
    out, control = tmp_path / "out.png", write_clip(tmp_path / "control.png", None, size=(16, 16))
    assert command("sample", run, "--control", control, "--frames", 1, "--steps", 2, "--out", out)[0] == 0
    assert np.abs(np.asarray(Image.open(out), int) - np.asarray(Image.open(control))).max() <= 1
    _, without = reeltrain.load(run).sample_many([{"control": control}, {}], frames=1, steps=2)
    assert set(without.frames.ravel()) == {191}
    dropped = train("copier", tmp_path / "clips", tmp_path / "dropped", *keys, "conditioning.control.dropout=1")
    assert min(metrics(dropped, "loss")) > 0.1


@pytest.mark.usefixtures("parts")
def test_a_familys_options_reach_it_and_its_export(wan, clips, tmp_path):
    run = train("copier", clips, tmp_path / "run", "model.options.gain=-1", "train.steps=1")
    assert set(reeltrain.load(run / "final").sample(steps=2).frames.ravel()) == {64}
    with pytest.raises(ReeltrainError, match=r"Did you mean model.options.gain\?"):
        train("copier", clips, tmp_path / "x", "model.options.gian=1")
    with pytest.raises(ReeltrainError, match="options has no effect"):
        train(wan, clips, tmp_path / "x", "model.options.gain=1")


@pytest.mark.usefixtures("parts")
def test_a_forward_pass_that_cannot_be_traced_gets_a_rough_estimate(clips, tmp_path, caplog, command):
    keys = ["model.options.peeks=true", "train.memory_gib=1"]
    assert len(metrics(train("copier", clips, tmp_path, *keys))) == 4
    assert "rough estimates" in caplog.text
    plan = json.loads(command("plan", "--model", "copier", "--data", clips, *keys, "--json")[1])
    assert "cannot be traced" in plan["notes"][0]
    assert plan["device_memory"]["training"]["activations"] > 0


@pytest.mark.usefixtures("parts")
def test_a_loss_of_the_wrong_shape_is_named(clips, tmp_path):
    with pytest.raises(ReeltrainError, match=r"losses.scalar gave the shape \[\]"):
        train("tiny", clips, tmp_path, "losses.scalar=true")


def test_a_broken_plug_in_breaks_only_itself(wan, clips, tmp_path, caplog):
    from tests.families.ltx.models import save_ltx

    groups = {group: {"bad": "Bad"} for group in ("families", "losses", "conditionings", "objectives")}
    with (
        installed(tmp_path, "broken", "import absent_library", **groups),
        installed(tmp_path, "nosy", (HERE / "parts.py").read_text(), families={"nosy": "Nosy"}),
    ):
        assert metrics(train(save_ltx(tmp_path / "ltx"), clips, tmp_path / "run", "train.steps=1"))
        assert "bad (broken:Bad, of broken) cannot be imported" in caplog.text
        assert "Nosy failed on" in caplog.text
        for key in ("losses.bad=true", "conditioning.bad=true", "objective.kind=bad"):
            with pytest.raises(ReeltrainError, match="No module named 'absent_library'"):
                train(wan, clips, tmp_path / "x", key)
