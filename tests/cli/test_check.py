import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.clips import write_clip
from tests.support.runs import metrics, shared, train


def test_awkward_media_is_what_a_player_shows(command, tmp_path):
    expected = json.loads((shared("media") / "expected.json").read_text(encoding="utf-8"))
    code, out, _ = command("check", shared("media/files"), "--json", "--preview", tmp_path)
    report = json.loads(out)
    assert code == 0
    assert {os.path.basename(skip["path"]) for skip in report["skipped"]} >= {
        name for name in expected if expected[name] == "skipped"
    }
    items = {os.path.basename(item["path"]): item for item in report["items"]}
    assert items.keys() == {name for name in expected if expected[name] != "skipped"}
    for name, item in items.items():
        for key in ("width", "height", "frames", "caption"):
            assert item[key] == expected[name][key], name
        frame = np.asarray(Image.open(tmp_path / f"{name}.png").convert("RGB")).astype(int)
        quadrants = [frame[len(frame) * row // 4, frame.shape[1] * column // 4] for row in (1, 3) for column in (1, 3)]
        assert np.abs(np.array(quadrants) - expected[name]["quadrants"]).max() <= 5, name


def test_awkward_media_trains_and_a_clip_of_the_buckets_length_keeps_it(command, wan, tmp_path):
    keys = ["data.frames=49", "data.window=first"]
    report = json.loads(command("check", shared("media/files"), "--json", "--model", wan, *keys)[1])
    buckets = {os.path.basename(item["path"]): item["bucket"] for item in report["items"]}
    assert buckets["exactly-49.mp4"] == {"frames": 49, "height": 64, "width": 96}
    run = train(wan, shared("media/files"), tmp_path, *keys, f"train.batch_size={len(buckets)}", "train.steps=1")
    tokens = sum((b["frames"] + 3) // 4 * b["height"] * b["width"] // 256 for b in buckets.values())
    assert metrics(run, "tokens") == [tokens]
    assert "truncated.mp4" in (run / "skipped.jsonl").read_text()


def test_the_table_tells_what_happens_to_each_file_and_needs_no_weights(command, wan, tmp_path):
    model = shutil.copytree(wan, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_clip(tmp_path / "data/fast.mp4", "[red]a :cat: \x1b[2J", frames=24, fps=24)
    write_clip(tmp_path / "data/bare.mp4", None)
    (tmp_path / "data/broken.mp4").write_bytes(b"not a video")
    code, out, _ = command("check", tmp_path / "data", "--model", model)
    assert code == 0
    for text in (
        "24 frames at 24 fps become 16 at 16 fps",
        "13 x 32 x 32",
        "Skipped bare.mp4: it has no caption",
        "Skipped broken.mp4",
        r"[red]a :cat: \x1b[2J",
    ):
        assert text in out


def test_it_fails_when_nothing_is_usable_but_still_prints_json(command, tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    code, out, err = command("check", tmp_path, "--json")
    assert code == 1
    assert json.loads(out)["items"] == []
    assert "broken.mp4" in err


def test_previews_stay_in_their_folder_and_keep_equal_names_apart(command, tmp_path):
    write_clip(tmp_path / "data/a/same.png", seed=1)
    write_clip(tmp_path / "data/b/same.png", seed=2)
    (tmp_path / "data/a/list.csv").write_text("path,text\nsame.png,../../x\n../b/same.png,/etc/y\n")
    assert (
        command("check", tmp_path / "data/a/list.csv", "--preview", tmp_path / "out", "data.resolution=[16,24]")[0] == 0
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["same.png.png", "same.png~2.png"]
    assert Image.open(tmp_path / "out/same.png.png").size == (24, 16)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out"]


@pytest.mark.parametrize("key", ["data.resolution=20000", "data.resolution=832x480"])
def test_an_absurd_or_ambiguous_size_is_refused(command, clips, key):
    code, _, err = command("check", clips, key)
    assert code == 1
    assert "data.resolution cannot be" in err


def test_trusting_a_manifest_that_is_not_there_gets_a_note(clips, command):
    assert "data.trust_manifest has no effect" in command("check", clips, "data.trust_manifest=true")[1]


def test_a_mistyped_layout_or_column_role_is_refused_with_the_right_ones(clips, command):
    for setting, right in (("data.layout=class", "'classes'"), ("data.columns.captoin=x", "'caption'")):
        code, _, err = command("check", clips, setting)
        assert code == 1
        assert right in err
