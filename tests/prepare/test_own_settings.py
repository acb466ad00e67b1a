"""A dataset owns its settings, its trigger word and its folders, and training takes them from it."""

import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

from reeltrain.data.config import DatasetConfig
from reeltrain.data.media.source import Source
from reeltrain.data.media.write import Sound, write_video
from reeltrain.data.paired import PairedFiles
from reeltrain.data.prepared import with_other_trigger
from reeltrain.data.records import Record, Unusable
from reeltrain.recipe.changes import upgraded
from reeltrain.recipe.resolve import resolve_without_model
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import stage_recipes
from tests.prepare.reels import decode, scene, write
from tests.support.runs import QUICK


def clip(dataset, name, seed=1):
    return write(dataset.raw / name, scene(seed, 30, (64, 48)))


def captions(dataset, *settings):
    return [item["caption"] for item in dataset.check(*settings)["items"]]


def test_the_trigger_word_reaches_edited_captions_and_the_loras_header(dataset, wan, command, tmp_path):
    clip(dataset, "a.mp4"), clip(dataset, "b.mp4", 2)
    first, second = dataset.prepare("--trigger", "ohwx")
    dataset.save([first | {"caption": "a cat"}, second | {"caption": "ohwx sits"}])
    words = ["train", "--model", wan, "--data", dataset.path, "--out", tmp_path / "run", *QUICK, "data.resolution=32"]
    assert command(*words, "train.steps=1")[0] == 0
    items = map(json.loads, (tmp_path / "run/items.jsonl").read_text().splitlines())
    assert [item["captions"] for item in items] == [["ohwx, a cat"], ["ohwx sits"]]
    dataset.prepare("--trigger", "sks")
    code, _, errors = command(*words, "train.steps=2")  # the run keeps the word that it started with
    assert code == 0, errors
    with safe_open(tmp_path / "run/loras/step-2.safetensors", "pt") as lora:
        assert lora.metadata()["reeltrain.trigger"] == "ohwx"


def test_a_new_word_takes_the_place_of_the_old_but_not_in_a_stored_run(dataset, server):
    for seed, name in enumerate("abc"):
        clip(dataset, f"{name}.mp4", seed)
    (dataset.raw / "c.txt").write_text("a dog")
    server.answer = lambda number, request: "A cat."
    rows = dataset.prepare("--trigger", "ohwx", *server.flags)
    dataset.save([rows[0] | {"caption": "my ohwx"}, *rows[1:]])
    expected = ["my sks", "sks, A cat.", "sks, a dog"]
    assert captions(dataset, "data.trigger=sks") == expected
    stored = [f"data.{key}={json.dumps(value)}" for key, value in upgraded({})["data"].items()]
    assert captions(dataset, "data.trigger=sks", *stored)[1] == "sks, ohwx, A cat."
    assert [row["caption"] for row in dataset.prepare("--trigger", "sks")] == captions(dataset) == expected


def test_a_stage_on_other_footage_does_not_take_the_datasets_word(dataset, wan, tmp_path):
    clip(dataset, "a.mp4").with_suffix(".txt").write_text("a cat")
    dataset.prepare("--trigger", "ohwx")
    stages = [{"steps": 1}, {"steps": 1, "data": {"path": str(dataset.raw)}}]

    def triggers(**data):
        recipe = Recipe.from_dict({"data": {"path": dataset.path, **data}, "stages": stages})
        return [stage.data.trigger for stage in stage_recipes(resolve_without_model(recipe))]

    assert (triggers(), triggers(trigger="sks")) == (["ohwx", ""], ["sks", "sks"])
    words = ["--model", wan, "--data", dataset.path, "--out", tmp_path / "run", *QUICK, f"stages={json.dumps(stages)}"]
    code, _, errors = dataset.command("train", *words, "data.resolution=32", "train.steps=2")
    assert code == 0, errors
    with safe_open(tmp_path / "run/loras/step-2.safetensors", "pt") as lora:
        assert lora.metadata()["reeltrain.trigger"] == "ohwx"
    clip(dataset, "b.mp4", 2)
    assert "captioner is none" in dataset.command("prepare", dataset.raw, "--out", dataset.path)[1]


@pytest.mark.parametrize(
    ("caption", "new", "expected"),
    [("ohwx, sks walks", "sks", "sks walks"), ("ohwx man", "ohwx man", "ohwx man"), ("ohwx, ohwxia", "", "ohwxia")],
)
def test_a_word_is_never_doubled(caption, new, expected):
    assert with_other_trigger(caption, "ohwx", new) == expected


def test_a_plain_rerun_takes_the_datasets_captioner_but_no_strangers_address(dataset, server, monkeypatch, tmp_path):
    def rerun():
        return dataset.command("prepare", dataset.raw, "--out", dataset.path)

    monkeypatch.setenv("REELTRAIN_CACHE", str(tmp_path / "mine"))
    clip(dataset, "a.mp4")
    dataset.prepare()
    assert (rerun()[0], dataset.rows[0]["caption"]) == (0, "")
    dataset.prepare(*server.flags, "--captioner-frames", 3)
    clip(dataset, "b.mp4", 2)
    assert rerun()[0] == 0
    assert [str(request).count("data:image") for request in server.requests] == [3, 3]
    monkeypatch.setenv("REELTRAIN_CACHE", str(tmp_path / "theirs"))
    clip(dataset, "c.mp4", 3)
    assert "you have not named" in rerun()[2]
    assert len(server.requests) == 2


def test_masks_go_with_the_clip_of_their_own_subfolder(dataset, tmp_path):
    for seed, name in enumerate(("a.mp4", "day2/a.mp4", "day2/b.mp4")):
        clip(dataset, name, seed)
    (tmp_path / "masks/day2").mkdir(parents=True)
    for name in ("a.png", "day2/b.png"):
        Image.new("L", (64, 48), 255).save(tmp_path / "masks" / name)
    rows = dataset.prepare("--trigger", "x")

    def lacking():
        notes = dataset.check(f"data.mask_folder={tmp_path / 'masks'}")["notes"]
        return next(note for note in notes if "have no mask" in note)

    assert lacking().startswith("1 of 3")
    assert lacking().endswith("a.mp4.")
    dataset.save(rows[1:])
    assert lacking().startswith("1 of 2")


def test_a_control_video_that_two_clips_could_claim_is_refused(tmp_path):
    (tmp_path / "depth").mkdir()
    (tmp_path / "depth/a.mp4").touch()
    clips = [str(tmp_path / day / "a.mp4") for day in ("day1", "day2")]
    files = PairedFiles(DatasetConfig(path=tmp_path, control_folder=tmp_path / "depth"), ["control"], clips)
    with pytest.raises(Unusable, match="subfolder"):
        files.of(Record(Source(clips[0])))


def test_files_that_share_a_shot_fall_on_one_side_of_the_split(dataset):
    shots = [scene(seed, 26, (64, 48)) for seed in range(5)]
    for name, own in {"a": (0, 1), "b": (1, 2), "c": (3,), "d": (4,)}.items():
        write(dataset.raw / f"{name}.mp4", np.concatenate([shots[at] for at in own]))
    dataset.prepare("--trigger", "x")

    def sides(*settings):
        items = dataset.check("data.held_out=0.5", *settings)["items"]
        return len({item["split"] for item in items if item["path"][-5] in "ab"})

    assert {sides(f"data.seed={seed}") for seed in range(5)} == {1}
    assert any(sides(f"data.seed={seed}", "data.use_prepared=false") == 2 for seed in range(5))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out sets", "holds the dataset"),
        ("--out runs", "holds the run"),
        ("--out runs/cat", "is a run"),
        ("--out sets/cat/inner", "lies inside the dataset"),
        ("--out raw/day1", "holds footage"),
        ("--out new --clips raw/day1", "holds footage"),
    ],
)
def test_a_folder_that_holds_other_work_is_refused_untouched(command, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    for name in ("sets/cat/.prepare/state.json", "runs/cat/reeltrain-run.json", "raw/day1/a.mp4"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    before = set(tmp_path.rglob("*"))
    code, _, errors = command("prepare", "raw", *flags.split(), "--captioner", "none")
    assert (code, set(tmp_path.rglob("*"))) == (1, before)
    assert message in errors


def stems(folder):
    return sorted(file.name[0] for file in folder.glob("*.mp4"))


@pytest.mark.parametrize("version", [1, 2])
def test_exporting_spares_another_datasets_clips_and_last_copies(dataset, tmp_path, version):
    clip(dataset, "a.mp4"), clip(dataset, "b.mp4", 2), clip(dataset, "c.mp4", 3)
    rows = dataset.prepare("--clips", clips := tmp_path / "clips")
    if version == 1:
        listed = {"version": 1, "captions": {file.name: "" for file in clips.glob("*.mp4")}}
        (clips / ".reeltrain-clips.json").write_text(json.dumps(listed))
    other = type(dataset)(dataset.command, tmp_path / "more", tmp_path / "other")
    clip(other, "d.mp4", 4)
    other.prepare("--clips", clips)
    assert stems(clips) == list("abcd")
    (dataset.raw / "a.mp4").unlink()
    dataset.save([rows[0], rows[1] | {"left_out": "dull"}, rows[2]])
    dataset.prepare("--clips", clips)
    assert stems(clips) == list("acd")
    (clips / ".reeltrain-clips.json").write_text('{"version": 1}')
    dataset.prepare("--clips", clips, code=1)
    assert "is damaged: it has no 'captions'" in dataset.err


def test_an_exported_clip_has_its_own_sound_and_a_crop_outside_the_frame_is_refused(dataset, tmp_path):
    seconds = np.arange(48_000 * 12 // 5) / 48_000
    tones = np.sin(2 * np.pi * np.where(seconds < 1.2, 440, 880) * seconds).astype(np.float32) / 2
    frames = np.concatenate([scene(seed, 30, (64, 48)) for seed in (1, 2)])
    write_video(dataset.raw / "a.mp4", frames, 25, Sound(np.stack([tones, tones]), 48_000))
    rows = dataset.prepare("--clips", clips := tmp_path / "clips")
    for file, pitch in zip(sorted(clips.glob("*.mp4")), (440, 880), strict=True):
        with av.open(str(file)) as container:
            samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        assert len(samples) / 48_000 == pytest.approx(len(decode(file)) / 25, abs=0.05)
        assert np.abs(np.fft.rfft(samples)).argmax() * 48_000 / len(samples) == pytest.approx(pitch, abs=2)
    shutil.rmtree(clips)
    dataset.save([rows[0] | {"crop_left": "40", "crop_width": "32", "crop_height": "32"}, rows[1]])
    dataset.prepare("--clips", clips)
    assert "The crop reaches outside" in dataset.err
    assert len(stems(clips)) == 1
