"""What release 0.1.0 stored in `v1-0.1.0/` besides runs.

- `prepared/` has footage, and its dataset from `prepare`. The manifest was then edited: a caption changed, a row
  deleted, one left out, one restored, one trimmed and cropped, and a column added. `expected.json` has the rows after
  that release ran `prepare` again, and the losses of a run on them.
- `videos/` has two seeds of each row of `prompts.csv`, from the run `wan-image`.
"""

import csv
import json
import shutil
from types import SimpleNamespace

import pytest

from reeltrain.core.example import Example
from reeltrain.core.geometry import Shape
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.recipe.changes import upgraded
from reeltrain.recipe.schema import Recipe
from reeltrain.sampling.bulk import scored_sample
from reeltrain.sampling.requests import Request
from tests.support.runs import metrics


@pytest.fixture
def stored(releases):
    return releases / "v1-0.1.0"


@pytest.fixture
def prepared(stored, tmp_path):
    return shutil.copytree(stored / "prepared", tmp_path / "prepared")


@pytest.fixture
def expected(stored):
    return json.loads((stored / "prepared/expected.json").read_text())


def prepare(command, folder):
    code, _, errors = command("prepare", folder / "raw", "--out", folder / "dataset", "--captioner", "none")
    assert code == 0, errors
    with open(folder / "dataset/metadata.csv", encoding="utf-8-sig", newline="") as file:
        return decisions(csv.DictReader(file))


def decisions(rows):
    """Without the measures, which a later analysis may take otherwise, and the ids, which that release lacks."""
    return [
        {key: cell for key, cell in row.items() if key not in ("motion", "brightness", "blur", "row_id")}
        for row in rows
    ]


@pytest.mark.parametrize("again", [False, True], ids=["as edited", "prepared again"])
def test_a_prepared_dataset_keeps_its_edits_and_trains_as_it_did(stored, prepared, expected, again, tmp_path, command):
    if again:
        assert prepare(command, prepared) == decisions(expected["rows"])
    places = ["--model", stored / "models/wan", "--data", prepared / "dataset", "--out", tmp_path / "run"]
    code, _, errors = command("train", *places, *expected["given"])
    assert code == 0, errors
    assert metrics(tmp_path / "run", "loss") == pytest.approx(expected["losses"], rel=1e-4)


def test_a_prepared_dataset_takes_more_footage_with_the_trigger_word_that_it_remembers(prepared, expected, command):
    shutil.move(prepared / "later.mp4", prepared / "raw")
    rows = prepare(command, prepared)
    [added] = [row for row in rows if row["path"] == "../raw/later.mp4"]
    assert (added["start_frame"], added["end_frame"], added["left_out"], added["caption"]) == ("0", "20", "", "cat")
    assert [row for row in rows if row is not added] == decisions(expected["rows"])


def test_its_edits_outlive_swapped_names_and_a_spreadsheet_left_open(prepared, expected, command):
    manifest, raw = prepared / "dataset/metadata.csv", prepared / "raw"
    opened = manifest.read_text("utf-8")
    for old, new in (("plain", "spare"), ("frozen", "plain"), ("spare", "frozen")):
        (raw / f"{old}.mp4").rename(raw / f"{new}.mp4")
    shutil.move(prepared / "later.mp4", raw)
    assert command("prepare", raw, "--out", prepared / "dataset")[0] == 0  # with no captioner, as before
    manifest.write_text(opened.replace("dull", "very dull"), "utf-8")
    *rows, added = prepare(command, prepared)
    right = decisions(expected["rows"])
    right[1]["left_out"], right[3]["path"], right[4]["path"] = "very dull", right[4]["path"], right[3]["path"]
    assert (rows, added["path"]) == (right, "../raw/later.mp4")
    assert json.loads((prepared / "dataset/.prepare/state.json").read_text())["version"] == 2


def test_a_model_labelled_caption_of_a_trimmed_row_is_still_the_models(prepared, command):
    manifest, captions = prepared / "dataset/metadata.csv", prepared / "dataset/.prepare/captions"
    captions.mkdir()
    (captions / "0.json").write_text(json.dumps({"caption": "a cat", "model": "served"}))
    manifest.write_text(manifest.read_text("utf-8").replace(",0,18,,cat,", ",2,18,,a cat,"), "utf-8")
    assert prepare(command, prepared)[-1]["caption_by"] == "model-labelled (served)"


def test_a_stored_run_keeps_captions_that_a_spreadsheet_left(tmp_path):
    def captions(columns="", **keys):
        rows = f"path,caption,caption_by{columns}\na.mp4,#NAME?,user\nb.mp4,'- a cat,user\n"
        (tmp_path / "metadata.csv").write_text(rows)
        return [record.captions for record in read_dataset(tmp_path / "metadata.csv", **keys).records]

    old = upgraded({})["data"]["reader_version"]
    assert captions(reader_version=old) == [("#NAME?",), ("'- a cat",)]
    assert captions(",row_id", reader_version=old)[1] == ("- a cat",)
    assert captions() == [(), ("- a cat",)]


def test_a_scored_video_with_a_control_keeps_its_id():
    def identity(**control):
        recipe = Recipe.from_dict({"conditioning": {"text": {}, "control_video": control}})
        branch = SimpleNamespace(example=Example(Shape(5, 16, 16)))
        return scored_sample(0, Request(recipe, [branch], 1, 2, "a cat")).row["id"]

    assert identity() == "084375361ac8350f29a567eb21748181" != identity(downscale=2)  # as that release computes it


@pytest.fixture
def videos(stored, tmp_path):
    return shutil.copytree(stored / "videos", tmp_path / "videos")


def sample(command, stored, out, *options):
    options = ["--prompts", stored / "prompts.csv", "--out", out, *options, "train.precision=fp32"]
    return command("sample", stored / "wan-image", *options, f"model.name={stored / 'models/wan-i2v'}")


def files(folder):
    return {file.name: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.glob("*.mp4")}


def ids(folder):
    rows = map(json.loads, (folder / "metadata.jsonl").read_text(encoding="utf-8").splitlines())
    return {row["file_name"]: row["id"] for row in rows}


def test_a_folder_of_samples_is_found_complete(stored, videos, command):
    before = files(videos)
    code, _, errors = sample(command, stored, videos, "--steps", 2, "--seeds", 2)
    assert code == 0, errors
    assert "0 videos to make, and 4 made already" in errors
    assert files(videos) == before
    assert ids(videos) == ids(stored / "videos")


def test_a_folder_of_samples_gets_only_what_is_missing_or_added(stored, videos, command):
    (videos / "00000-a-cat-seed1.mp4").unlink()
    before = files(videos)
    code, _, errors = sample(command, stored, videos, "--steps", 2, "--seeds", 3)
    assert code == 0, errors
    made = {"00000-a-cat-seed1.mp4", "00000-a-cat-seed2.mp4", "00001-a-blue-dog-seed9.mp4"}
    assert files(videos).keys() == ids(videos).keys() == before.keys() | made
    assert files(videos).items() > before.items()
    assert ids(videos).items() > ids(stored / "videos").items()


def test_a_folder_of_samples_refuses_other_settings(stored, videos, command):
    before = files(videos)
    code, _, errors = sample(command, stored, videos, "--steps", 3, "--seeds", 2)
    assert code != 0
    assert "--out" in errors
    assert files(videos) == before
