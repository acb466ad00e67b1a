"""Plug-ins that a recipe names by `class`, and who may cause their import."""

import json
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import reeltrain
from tests.docs.pages import blocks
from tests.support.clips import write_clip
from tests.support.runs import QUICK, metrics, stored, train

HERE = Path(__file__).parent
BRIGHT = "losses.bright.class=tests.plugins.unpackaged:Bright"
MARK = "\nopen(__name__ + '.imported', 'w').close()\n"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes `mine.py` into a fresh working directory. Importing it leaves a file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    yield lambda code, folder=tmp_path: (folder / "mine.py").write_text(code + MARK)
    sys.modules.pop("mine", None)


def forget():
    """As if this were a new process."""
    del sys.modules["mine"]
    Path("mine.imported").unlink()


KINDS = {
    "loss": (lambda: blocks("plug-ins.md", "python")[0], "tiny", "losses.colour.class=mine:ColourProbe"),
    "family": (lambda: (HERE / "released_family.py").read_text(), "mixer-small", "model.class=mine:Mixer"),
    "objective": (lambda: (HERE / "parts.py").read_text(), "tiny", "objective.class=mine:Straight"),
    "conditioning": (lambda: (HERE / "unpackaged.py").read_text(), "tiny", "conditioning.b.class=mine:Brightness"),
    "method": (lambda: (HERE / "unpackaged.py").read_text(), "tiny", "method.class=mine:Opposed"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_what_the_user_names_is_imported(kind, module, clips, command):
    code, model, key = KINDS[kind]
    module(code())
    start = ["train", "--model", model, "--data", clips, "--out", "run", *QUICK, "train.batch_size=2", "train.steps=1"]
    assert command(*start, key, *["objective.options.scale=1"] * (kind == "objective"))[0] == 0
    forget()

    needed_to_sample = kind not in ("loss", "method")
    sample = ["--prompt", "a cat", "--steps", "1"]
    unnamed = [(["train", "run", "train.steps=2"], True), (["train", "--out", "run"], True), (["plan", "run"], True)]
    unnamed += [(["sample", source, *sample], needed_to_sample) for source in ("run", "run/final")]
    for arguments, is_refused in unnamed:
        code, _, errors = command(*arguments)
        assert (code, f"add {key} to the command" in errors) == (is_refused, is_refused), (arguments, errors)
        assert not Path("mine.imported").exists()

    if needed_to_sample:
        assert command("sample", "run/final", *sample, key)[0] == 0
        forget()
    assert command("train", "run", "train.steps=2", key)[0] == 0
    forget()
    assert command("train", "run/recipe.yaml", "train.steps=3")[0] == 0
    assert metrics(Path("run"), "step") == [1, 2, 3]


def test_a_module_is_found_beside_its_recipe(module, clips, tmp_path):
    (folder := tmp_path / "experiment").mkdir()
    module(blocks("plug-ins.md", "python")[0], folder)
    keys = {"model": {"name": "tiny"}, "data": {"path": str(clips)}, "out": "run", "validation": {"prompts": []}}
    keys |= {"train": {"steps": 1, "batch_size": 1}, "losses": {"colour": {"class": "mine:ColourProbe", "weight": 2}}}
    (folder / "recipe.yaml").write_text(json.dumps(keys))
    assert metrics(reeltrain.train(folder / "recipe.yaml"), "loss/colour")[0] > 0


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("losses.a.class=absent:Bright", "losses.a.class: absent:Bright cannot be imported: ModuleNotFoundError"),
        ("losses.a.class=mine:Brigth", "has no Brigth. Did you mean Bright?"),
        ("losses.a.class=mine:Brightness", "not a subclass of reeltrain.Loss"),
        ("losses.a.class=mine.py", "Write it as module:Class"),
        ("losses.a.class=mine:Bright losses.a.wieght=2", "Did you mean losses.a.weight?"),
        ("losses.a.weight=2", "give losses.a.class=module:Class"),
        ("objective.class=mine:Bright objective.kind=ddpm", "objective.class replaces it"),
        ("method.rival_updates=2", "method.rival_updates is not a recipe key"),
        ("losses.diffusion.weight=0", "nothing would be learned"),
    ],
)
def test_mistakes_are_named(key, message, module, clips, command):
    module((HERE / "unpackaged.py").read_text())
    code, _, errors = command("train", "--model", "tiny", "--data", clips, "--out", "run", *key.split())
    assert (code, message in errors) == (1, True), errors


def write_manifest(file, values):
    rows = [{"path": f"{n}.mp4", "caption": "a cat", "brightness": value} for n, value in enumerate(values)]
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".jsonl":
        file.write_text("\n".join(map(json.dumps, rows)))
    else:
        file.write_text("\n".join(",".join(map(str, line)) for line in [rows[0], *(row.values() for row in rows)]))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_plug_in_reads_the_manifests_other_columns(suffix, tmp_path):
    for number in range(2):
        write_clip(tmp_path / f"{number}.mp4", None, seed=number)
    write_manifest(manifest := tmp_path / f"list{suffix}", [0.25, 3.0])
    keys = [BRIGHT, "train.batch_size=2", "train.steps=1"]
    assert metrics(train("tiny", manifest, tmp_path / "run", *keys), "loss/bright") == [1.625]
    write_manifest(manifest, [0.25, 5.0])
    with pytest.raises(reeltrain.ReeltrainError, match="other columns"):
        train("tiny", manifest, tmp_path / "run", *keys, "train.steps=2")


def test_the_diffusion_loss_has_a_weight(wan, clips, tmp_path):
    keys = [BRIGHT, "optimizer.weight_decay=0", "optimizer.clip_norm=null", "train.steps=1"]
    full, half, none = (
        train(wan, clips, tmp_path / w, *keys, f"losses.diffusion.weight={w}") for w in ("1", ".5", "0")
    )
    for key in ("loss", "grad_norm"):
        assert metrics(half, key) == pytest.approx([metrics(full, key)[0] / 2])
        assert metrics(none, key) == [0]
    assert not any(weight.any() for name, weight in stored(none).items() if "lora_B" in name)
