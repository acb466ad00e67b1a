"""Cuts, fades, dissolves, flashes and bars, on reels whose truth is known."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from reeltrain.prepare.manifest import read_rows
from tests.prepare.reels import NO_SHOT, SHARED_SHOTS, barred, bars_left, crossing, decode, judge, scene, splice, write
from tests.support.runs import shared

SIZE = 192, 108
BARS = (0, 0), (0, 14), (24, 0), (64, 0)


def ranges(rows):
    return [(int(row["start_frame"]), int(row["end_frame"])) for row in rows]


def crop_of(row):
    return tuple(int(row[f"crop_{name}"] or 0) for name in ("left", "top", "width", "height"))


@pytest.mark.parametrize("footage", ["real", "drawn"])
def test_the_joins_of_a_reel_are_found_and_no_kept_shot_has_a_cut_or_a_bar(footage, dataset):
    if footage == "real":
        takes = [decode(shared("clips") / name, start, end, SIZE) for name, start, end in SHARED_SHOTS]
    else:
        takes = [scene(seed, 150, SIZE, speed=0.5) for seed in range(20, 28)]
    reel = splice(takes, seed=2026, count=41 if footage == "real" else 21, bars=BARS)
    write(dataset.raw / "reel.mp4", reel.frames)
    dataset.prepare("--seconds", 60, "--min-seconds", 0.6)
    rows = [row for row in read_rows(dataset.path) if row.left_out not in NO_SHOT]
    missed, false = judge(reel, [(row.start_frame, row.end_frame) for row in rows])
    assert {kind for kind, *_ in reel.joins} >= {"cut", "dissolve", "fade"}
    assert len(missed) <= 0.05 * len(reel.joins), missed
    assert len(false) <= 0.05 * len(reel.joins), false
    kept = [row for row in rows if not row.left_out]
    assert len(kept) > 0.6 * len(reel.shots)
    for row in kept:
        assert not [join for join in reel.joins if row.start_frame < join[1] and join[2] < row.end_frame], row
        assert all(-4 <= left <= 0 for left in bars_left(reel, row)), row


def test_a_real_edit_is_cut_where_its_editor_cut_it(dataset):
    dataset.raw = shared("clips") / "bikes.mp4"
    rows = dataset.prepare()
    assert ranges(rows) == [(0, 30), (30, 76), (76, 137), (137, 187), (187, 242), (242, 250)]
    assert [row["left_out"] for row in rows] == [""] * 5 + ["too short"]


def test_flashes_a_whip_pan_a_light_switch_and_repeated_frames_are_no_cuts(dataset):
    flashed = scene(1, 60)
    flashed[10], flashed[25:28], flashed[40, :45] = 255, flashed[25:28] // 2 + 127, flashed[40, :45] // 2 + 127
    wide = scene(2, 1, (1200, 90))[0]
    whip = [wide[:, left : left + 160] for left in np.cumsum([1] * 20 + [3, 8, 16, 26, 30, 26, 16, 8, 3] + [1] * 20)]
    switched = scene(3, 40)
    switched[20:] //= 2
    for name, frames in {
        "flash": flashed,
        "whip": whip,
        "light": switched,
        "threes": scene(4, 16, speed=3).repeat(3, 0),
    }.items():
        write(dataset.raw / f"{name}.mp4", frames)
    assert ranges(dataset.prepare()) == [(0, 60), (0, 40), (0, 48), (0, 49)]


def test_a_flash_that_hides_a_cut_and_an_insert_of_two_frames_are_cuts(dataset):
    white, long = np.full((2, 90, 160, 3), 255, np.uint8), scene(2, 62) // 2
    write(dataset.raw / "a.mp4", np.concatenate([scene(1, 30), white, long[:30], scene(3, 2), long[32:]]))
    assert [each for each in ranges(dataset.prepare()) if each[1] - each[0] > 2] == [(0, 30), (32, 62), (64, 94)]


def test_a_phone_video_that_is_turned_and_drops_frames_is_cut_by_time_and_cropped_upright(dataset, tmp_path):
    numbers = np.cumsum(np.random.default_rng(0).choice([1, 1, 1, 2, 4], 100))
    upright = np.concatenate([scene(1, 200, (90, 160), 1.5)[numbers[:70]], scene(2, 200, (90, 160), 1.5)[numbers[70:]]])
    upright[:, :20], upright[:, -30:] = 0, 0
    write(dataset.raw / "phone.mp4", np.rot90(upright, -1, (1, 2)), 30, times=numbers / 30, rotation=90)
    rows = dataset.prepare("--seconds", 2, "--trigger", "x")
    split = int(np.searchsorted(numbers, numbers[0] + 60))
    assert ranges(rows)[0] == (0, split)
    assert [start for start, _ in ranges(rows) if start > split][-1] == 70
    assert {crop_of(row) for row in rows if not row["left_out"]} == {(0, 20, 90, 110)}
    item = dataset.check("--preview", tmp_path / "preview")["items"][0]
    assert (item["width"], item["height"], item["frames"]) == (90, 110, split)
    shown = np.asarray(Image.open(tmp_path / "preview/phone.mp4.png")).astype(int)
    assert np.abs(shown - upright[0, 20:130]).mean() < 10


def test_bars_go_though_they_are_grey_or_hold_subtitles_and_a_dark_scene_keeps_its_sides(dataset):
    titled = barred(scene(1, 30, (320, 180)), down=30)
    for frame in titled:
        picture = Image.fromarray(frame)
        ImageDraw.Draw(picture).text((110, 160), "What was that noise?", "white")
        frame[:] = picture
    rows, columns = np.mgrid[-1:1:90j, -1:1:160j]
    spotlit = scene(3, 30) * (1 - 1.6 * np.hypot(rows, columns)).clip(0)[..., None]
    write(dataset.raw / "grey.mp4", barred(scene(2, 30), across=20).clip(16))
    write(dataset.raw / "spotlit.mp4", spotlit.astype(np.uint8))
    write(dataset.raw / "titled.mp4", titled)
    assert list(map(crop_of, dataset.prepare())) == [(20, 0, 120, 90), (0, 0, 0, 0), (0, 30, 320, 120)]


def test_a_long_shot_is_split_to_fill_the_models_window(dataset, wan):
    write(dataset.raw / "long.mp4", scene(1, 300, (64, 48)))
    assert ranges(dataset.prepare("--model", wan, "--trigger", "x")) == [(0, 127), (127, 254), (254, 300)]
    assert [item["bucket"]["frames"] for item in dataset.check("--model", wan)["items"]] == [81, 81, 29]


def test_things_that_cross_a_plain_floor_are_no_transitions(dataset):
    for seed in (73, 74, 81):
        write(dataset.raw / f"{seed}.mp4", crossing(seed, size=(128, 72)), crf=18)
    on_white = np.full((60, 72, 128, 3), 255, np.uint8)
    for number, frame in enumerate(on_white[20:], start=1):
        frame[10:60, max(2 * number - 40, 0) : 2 * number] = 128
    write(dataset.raw / "white.mp4", on_white)
    assert ranges(dataset.prepare()) == [(0, 110)] * 3 + [(0, 20), (20, 60)]


@pytest.mark.parametrize("shares", [[0.5], [0.2], [0.35, 0.7], np.linspace(0, 1, 14)[1:-1]], ids=len)
def test_blended_frames_are_in_a_row_of_their_own_that_is_left_out(dataset, shares):
    old, new = scene(1, 45, speed=0.3), scene(2, 45, speed=0.3)
    mixes = [((1 - share) * old[30 + at] + share * new[at]).astype(np.uint8) for at, share in enumerate(shares)]
    write(dataset.raw / "a.mp4", frames := [*old[:30], *mixes, *new[len(shares) :]])
    rows = dataset.prepare()
    assert [row["left_out"] for row in rows] == ["", "blend" if len(shares) < 3 else "dissolve", ""]
    assert [frame for start, end in ranges(rows) for frame in range(start, end)] == list(range(len(frames)))
    assert len(shares) > 2 or ranges(rows)[1] == (30, 30 + len(shares))


@pytest.mark.parametrize("top", [146, 153])
def test_a_bar_goes_with_two_lines_of_subtitles_even_if_they_touch_the_picture(dataset, top):
    titled = barred(scene(1, 30, (320, 180)), down=30)
    for frame in titled:
        picture, text = (
            Image.fromarray(frame),
            "We should leave before the rain starts,\nor the road will be closed again.",
        )
        ImageDraw.Draw(picture).text((160, top), text, "white", anchor="ma", spacing=0, font_size=12, stroke_width=0.3)
        frame[:] = picture
    write(dataset.raw / "titled.mp4", titled)
    assert list(map(crop_of, dataset.prepare())) == [(0, 30, 320, 120)]


def test_the_dark_half_of_a_very_dark_shot_is_no_bar(dataset):
    first, second = scene(1, 40) // 9, scene(2, 40) // 6
    first[:, :, 95:] //= 8
    second[10:16, :, 95:] = 0
    write(dataset.raw / "dark.mp4", np.concatenate([first, second]))
    assert {crop_of(row) for row in dataset.prepare()} == {(0, 0, 0, 0)}


@pytest.mark.parametrize("name", ["crossing.mp4", "subtitles.mp4", "blended.mp4", "dark.mp4"])
def test_shared_inputs_give_their_right_results(dataset, name):
    right, dataset.raw = json.loads((shared("inputs") / "expected.json").read_text())[name], shared("inputs") / name
    kept = [row for row in dataset.prepare() if not row["left_out"]]
    assert kept
    if right["kind"] == "crop":
        assert {crop_of(row) if row["crop_width"] else (0, 0, 320, 180) for row in kept} == {tuple(right["crop"])}
    elif right["kind"] == "one shot":
        assert ranges(kept) == [(0, right["frames"])]
    else:
        assert not [at for at in right["blended_frames"] for start, end in ranges(kept) if start <= at < end]
