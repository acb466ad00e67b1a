"""Which shots and photos are left out, and what `check` says of footage that was not prepared."""

import json

import av
import numpy as np
from PIL import Image, ImageFilter

from tests.prepare.reels import barred, decode, resized, scene, write
from tests.support.runs import shared


def reasons(rows):
    return {row["path"].removeprefix("../raw/"): row["left_out"] for row in rows}


def blurred(frame):
    return np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(3)))


def test_black_frozen_blurred_and_short_shots_are_left_out_and_can_be_restored(dataset):
    shallow = scene(6, 30)
    shallow[:, :, 50:] = [blurred(frame)[:, 50:] for frame in shallow]
    parts = [scene(1, 30), 0 * scene(1, 30), scene(2, 1).repeat(30, 0), list(map(blurred, scene(3, 30))), scene(4, 9)]
    write(dataset.raw / "reel.mp4", np.concatenate([*parts, scene(5, 30) // 5, shallow]))
    rows = dataset.prepare("--trigger", "ohwx")
    assert [row["left_out"] for row in rows] == ["", "black", "frozen", "blurred", "too short", "", ""]
    assert float(rows[2]["motion"]) < 1 < float(rows[0]["motion"])
    assert float(rows[0]["blur"]) < 3 < 5 < float(rows[3]["blur"])
    report = dataset.check()
    assert [item["start_frame"] for item in report["items"]] == [0, 129, 159]
    assert len(report["skipped"]) == 4
    assert "frames 60 to 90 are left out: frozen" in report["skipped"][1]["reason"]
    rows[2]["left_out"], rows[0]["left_out"] = "", "the wrong cat"
    dataset.save(rows)
    dataset.prepare("--max-blur", 20)
    assert [item["start_frame"] for item in dataset.check()["items"]] == [60, 90, 129, 159]


def test_copies_are_duplicates_and_other_takes_of_the_same_scene_are_not(dataset):
    clip, still = scene(1, 60), scene(2, 1)
    write(dataset.raw / "original.mp4", clip)
    write(dataset.raw / "small.mp4", resized(clip, 96, 54), crf=32)
    write(dataset.raw / "trimmed-barred-graded.mp4", barred((clip[7:50] * 0.85 + 15).astype(np.uint8), down=10))
    write(dataset.raw / "other-rate.mp4", clip[(np.arange(56) * 25 / 30).astype(int)], fps=30)
    for name, step in (("take-1", 2), ("take-2", -2)):
        take = still.repeat(30, 0)
        for number, frame in enumerate(take):
            frame[40:60, 70 + step * number : 80 + step * number] = 255
        write(dataset.raw / f"{name}.mp4", take)
    photo = Image.fromarray(scene(3, 1, (320, 240))[0])
    photo.save(dataset.raw / "photo.png")
    photo.crop((6, 5, 314, 235)).resize((200, 150)).save(dataset.raw / "photo-small.jpg", quality=50)
    photo.paste((250, 250, 250), (100, 60, 170, 200))
    photo.save(dataset.raw / "photo-with-someone.png")
    copy = "duplicate of original.mp4 from frame 0"
    assert {name: reason for name, reason in reasons(dataset.prepare()).items() if reason} == {
        "small.mp4": copy,
        "trimmed-barred-graded.mp4": copy,
        "other-rate.mp4": copy,
        "photo-small.jpg": "duplicate of photo.png",
    }


def test_no_window_of_a_talking_head_is_a_duplicate_or_frozen(dataset):
    write(dataset.raw / "talk.mp4", decode(shared("clips") / "carphone.mp4", size=(176, 144)))
    assert [row["left_out"] for row in dataset.prepare("--seconds", 1.2)] == [""] * 4


def test_the_shots_of_one_file_stay_on_one_side_of_the_split(dataset):
    for name in range(3):
        write(dataset.raw / f"{name}.mp4", np.concatenate([scene(2 * name + shot, 26, (64, 48)) for shot in (0, 1)]))
    dataset.prepare()
    items = dataset.check("data.held_out=0.3")["items"]
    assert len(items) == 6
    assert sorted(split for _, split in {(item["path"], item["split"]) for item in items}) == [
        "held_out",
        "train",
        "train",
    ]


def test_check_warns_of_raw_footage_and_not_of_what_prepare_makes_of_it(dataset, reel, command, tmp_path):
    write(dataset.raw / "long.mp4", long := scene(7, 200, (96, 54)))
    write(dataset.raw / "smaller.mp4", resized(long[:70], 64, 36))
    code, out, _ = command("check", dataset.raw, "data.window=first", "--json", "--preview", tmp_path / "preview")
    assert code == 0
    assert [item["warnings"] for item in json.loads(out)["items"]] == [
        {"unused": "60% of it goes unused"},
        {"cuts": "cuts or fades at frames 30, 40", "bars": "black bars fill 27% of the frame"},
        {"duplicate": "a near-duplicate of long.mp4"},
    ]
    assert command("check", dataset.raw, "data.window=first")[1].count("reeltrain prepare") == 4
    assert "cuts" not in json.loads(command("check", reel, "--json", "data.frames=30")[1])["items"][0]["warnings"]
    window = decode(tmp_path / "preview/reel.mp4.window.mp4", size=(160, 90)).astype(int)
    assert np.abs(window - decode(reel, size=(160, 90))).mean() < 4
    sheet = np.asarray(Image.open(tmp_path / "preview/reel.mp4.window.jpg"))
    assert np.abs(sheet[-90:, -160:] - window[-1]).mean() < 6
    dataset.prepare()
    report = dataset.check("data.window=first")
    assert [item["warnings"] for item in report["items"]] == [{}] * 4
    assert "prepare" not in " ".join(note for note in report["notes"] if note.startswith("Warning"))


def test_real_clips_hold_the_kept_frames_and_follow_the_manifest(dataset, reel, tmp_path):
    Image.fromarray(scene(9, 1)[0]).save(dataset.raw / "photo.png")
    rows = dataset.prepare("--clips", clips := tmp_path / "clips", "--trigger", "ohwx")
    first, last = sorted(clips.glob("*.mp4"))
    with av.open(str(last)) as container:
        assert container.streams.video[0].average_rate == 25
    assert np.abs(decode(last, size=(160, 66)).astype(int) - decode(reel, 40, size=(160, 90))[:, 12:78]).mean() < 4
    assert [file.read_text() for file in clips.glob("*.txt")] == ["ohwx"] * 3
    (photo,) = clips.glob("*.png")
    photo.with_suffix(".txt").write_text("my own words")
    rows[0]["caption"], rows[1]["left_out"], rows[3]["caption"] = "a photo", "dull", "a cat"
    dataset.save(rows)
    written = last.stat().st_mtime_ns
    dataset.prepare("--clips", clips)
    assert sorted(file.read_text() for file in clips.glob("*.txt")) == ["my own words", "ohwx, a cat"]
    assert (first.exists(), last.stat().st_mtime_ns) == (False, written)


def test_footage_that_is_far_too_slow_is_left_out(dataset):
    write(dataset.raw / "cartoon.mp4", scene(1, 24, (64, 48)), fps=12)
    write(dataset.raw / "slow.mp4", scene(2, 8, (64, 48)), fps=2)
    assert reasons(dataset.prepare()) == {"cartoon.mp4": "", "slow.mp4": "too slow: 2 fps"}
    assert reasons(dataset.prepare("--min-fps", 2))["slow.mp4"] == ""
