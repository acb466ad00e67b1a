"""The recipes that come with reeltrain."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import reeltrain
from reeltrain.recipe.shipped import drop_placeholders

ROOT = Path(__file__).parents[2]
NAMES = sorted(file.stem for file in ROOT.glob("recipes/*.yaml"))


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_wheel_has_them_and_finds_them(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    code = "from reeltrain.recipe.shipped import shipped_recipes; print(*shipped_recipes().values(), sep='\\n')"
    found = subprocess.run([sys.executable, "-c", code], cwd=site, capture_output=True, text=True, check=True).stdout
    assert {Path(line) for line in found.splitlines()} == {site / f"reeltrain/recipes/{name}.yaml" for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_each_is_found_by_name_and_has_only_placeholders_for_data(name):
    recipe = reeltrain.Recipe.load(name)
    assert (
        recipe == reeltrain.Recipe.load(f"recipes/{name}.yaml") == reeltrain.Recipe.load(ROOT / f"recipes/{name}.yaml")
    )
    drop_placeholders(recipe.data)
    assert [part.path for part in recipe.data.datasets] == [None]
    assert "path/to" not in recipe.to_yaml()


def test_a_users_own_file_comes_first_and_a_wrong_name_lists_them():
    Path("ltx-2.yaml").write_text("train: {steps: 7}")
    assert reeltrain.Recipe.load("ltx-2.yaml").train.steps == 7
    for wrong in ("ltx2", "mine/ltx-2.yaml"):
        with pytest.raises(reeltrain.ReeltrainError, match=r"is not a file.*wan-1.3b-lora"):
            reeltrain.Recipe.load(wrong)


def test_plan_needs_no_data_but_does_not_overlook_a_wrong_path(wan, command):
    keys = ["wan-1.3b-lora", f"model.name={wan}", "data.resolution=32", "data.frames=5"]
    code, out, errors = command("plan", *keys, "--json")
    assert code == 0, errors
    assert json.loads(out)["steps"] == 2000
    assert "clips does not exist" in command("plan", *keys, "data.path=clips")[2]
