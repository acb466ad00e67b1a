"""Trims, splits, joins and crops: what training reads of them, what `prepare` keeps, and their undo."""

import io
import os
import random
import re
import shutil
from itertools import count

import av
import numpy as np
import pytest

from reeltrain import Recipe
from reeltrain.core.files import digest_of
from reeltrain.prepare import editor
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.stages import read_stages
from tests.prepare.reels import scene, write
from tests.support.runs import shared
from tests.ui.clip_work import (
    BEEP,
    SHOTS,
    cells,
    column,
    copy_of,
    frames_of,
    keys_in,
    links_in,
    numbers_of,
    ranges,
    save_sheet,
    sheet,
)
from tests.ui.serving import Client


class Page(Client):
    def __init__(self, root, command):
        super().__init__(root)
        self.dataset, self._command = root / "set", command

    def screen(self, **query):
        return self.get("/dataset", path="set", **query)

    def fetch(self, link):
        return self._client.get(link).data

    def ask(self, how, place=None, /, **fields):
        if place is None:
            return self.post(f"/dataset/{how}", path="set", **fields)
        return self.post(f"/clip/{how}", path="set", key=keys_in(self.screen())[place], **fields)

    def do(self, how, place=None, /, **fields):
        assert not {"error", "ask"} & (reply := self.ask(how, place, **fields)).keys(), reply

    def caption(self, place, text):
        self.do("caption", place, caption=text, base=digest_of(column(self.dataset, "caption")[place]))

    def prepare(self, *flags):
        assert self._command("prepare", self.root / "raw", "--out", self.dataset, *flags)[0] == 0


@pytest.fixture
def ui(prepared, tmp_path, command):
    copy_of(prepared, tmp_path)
    return Page(tmp_path, command)


def cut_up(ui):
    ui.do("trim", 0, start=3, end=36)
    ui.do("split", 0, at=16)
    ui.do("crop", 1, left=40, top=10, width=96, height=64)
    ui.caption(1, "its second half")
    ui.do("join", 2)
    ui.do("trim", 2, start=45)
    return [(3, 16), (16, 36), (45, 90)]


@pytest.mark.slow
def test_training_reads_the_frames_that_the_page_shows(ui, wan):
    expected, source = cut_up(ui), frames_of((ui.root / "raw/reel.mp4").read_bytes())
    data = {"path": str(ui.dataset), "fps": 25, "frames": 45, "resolution": None}
    dataset = read_stages(*resolve(Recipe.from_dict({"model": {"name": str(wan)}, "data": data})))[-1].dataset
    assert [item.captions for item in dataset.items] == [("a pan",), ("its second half",), ("a pan",)]
    whole, part = np.s_[:, :, :], np.s_[:, 10:74, 40:136]
    shown = [frames_of(ui.fetch(link)) for link in links_in(ui.screen(), "src")]
    for item, (start, end), crop, card in zip(dataset.items, expected, (whole, part, whole), shown, strict=True):
        assert numbers_of(card, source[crop]) == list(range(start, end))
        clip = dataset.clip_sampler.clip(item, 0)
        assert (clip.scaled, item.end) == (card.shape[1:3], end)
        (top, left), frames = clip.corner, clip.read(item)
        region = source[crop][:, top : top + frames.shape[1], left : left + frames.shape[2]]
        assert numbers_of(frames, region) == list(range(start, start + (end - start - 1) // 4 * 4 + 1))
        shifts = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1)]
        shifted = np.stack([np.roll(region[start], shift, (0, 1)) for shift in shifts])
        assert shifts[numbers_of(frames[:1], shifted)[0]] == (0, 0)


def test_preparing_again_keeps_the_edits_and_they_can_still_be_undone(ui):
    expected = cut_up(ui)
    assert ranges(ui.dataset) == expected
    assert column(ui.dataset, "seconds") == ["0.52", "0.8", "1.8"]
    assert column(ui.dataset, "left_out") == ["", "", ""]
    before = cells(ui.dataset)
    ui.prepare()
    assert cells(ui.dataset) == before
    (ui.root / "raw/reel.mp4").rename(ui.root / "raw/renamed.mp4")
    (ui.root / "raw/reel.txt").rename(ui.root / "raw/renamed.txt")
    write(ui.root / "raw/z.mp4", scene(9, 30))
    ui.prepare("--seconds", 1.4)
    assert cells(ui.dataset)[:3] == [row | {"path": "../raw/renamed.mp4"} for row in before]
    assert ranges(ui.dataset)[3:] == [(0, 30)]
    for _ in range(6):
        ui.do("undo")
    assert ranges(ui.dataset) == [*SHOTS, (0, 30)]
    assert column(ui.dataset, "left_out") == ["", "too short", "", ""]
    ui.prepare()  # which is free to cut them again
    assert ranges(ui.dataset) == [(0, 35), (35, 40), (40, 50), (50, 85), (85, 90), (0, 30)]


@pytest.mark.parametrize("seed", range(3))
def test_any_changes_are_undone_and_redone_in_turn_by_a_new_server(ui, seed):
    draw, states = random.Random(seed), [cells(ui.dataset)]
    while len(states) < 16:
        place = draw.randrange(len(states[-1]))
        (start, end), keys = ranges(ui.dataset)[place], keys_in(ui.screen())
        how, fields = draw.choice(
            [
                ("trim", {"start": start + 1, "end": end - 1}),
                ("split", {"at": (start + end) // 2}),
                ("split", {"at": start + 2}),
                ("join", {}),
                ("crop", {"left": draw.randrange(50), "width": 64, "height": 48}),
                ("caption", {"caption": f'=a "cat",\n{draw.random()}'}),
                ("bulk", {"how": draw.choice(["drop", "restore"]), "keys": " ".join(keys[place:])}),
                ("bulk", {"how": "before", "new": "ohwx,"}),
            ]
        )
        ui.ask(how, None if how == "bulk" else place, confirmed="yes", **fields)
        if draw.random() < 0.2 and cells(ui.dataset) != states[-1]:
            ui.do("undo")
        states += [cells(ui.dataset)] * (cells(ui.dataset) != states[-1])
    for way, expected in (("undo", states[-2::-1]), ("redo", states[1:]), ("undo", states[-2::-1])):
        for state in expected:
            if draw.random() < 0.5:
                editor._slot.cache_clear()  # as after a restart
            ui.do(way)
            assert cells(ui.dataset) == state
        assert f"nothing to {way}" in ui.ask(way)["error"]
    ui.prepare()
    assert cells(ui.dataset) == states[0]


def test_undo_spares_what_a_spreadsheet_has_changed_since(ui):
    ui.do("split", 0, at=20)
    ui.do("bulk", how="set", new="the page's", confirmed="yes")
    rows = sheet(ui.dataset)
    rows[1] |= {"caption": "the sheet's", "end_frame": "38"}
    rows[2] |= {"note": "mine"}
    save_sheet(ui.dataset, rows)
    assert re.match(r"Undo it for the other 3\?.* 1 clip ", ui.ask("undo")["ask"])
    ui.do("undo", confirmed="yes")
    assert column(ui.dataset, "caption") == ["a pan", "the sheet's", "a pan", "a pan"]
    assert column(ui.dataset, "note") == ["", "", "mine", ""]
    assert ui.ask("undo")["ask"].startswith("Skip this step?")
    ui.do("undo", confirmed="yes")
    assert ranges(ui.dataset) == [(0, 20), (20, 38), *SHOTS[1:]]


def test_undoing_a_split_spares_a_part_that_a_spreadsheet_has_captioned(ui):
    ui.do("split", 0, at=20)
    rows = sheet(ui.dataset)
    rows[1]["caption"] = "the sheet's"
    save_sheet(ui.dataset, rows)
    assert ui.ask("undo")["ask"].startswith("Skip this step?")


def test_a_spreadsheet_that_was_left_open_loses_no_change_of_the_page(ui):
    rows = sheet(ui.dataset)
    ui.do("split", 0, at=20)
    rows[2]["caption"] = "the sheet's"
    save_sheet(ui.dataset, rows)
    files = {file: file.read_bytes() for file in ui.dataset.rglob("*") if file.is_file()}
    assert "saved from an older copy" in ui.screen()
    assert files == {file: file.read_bytes() for file in files}
    ui.do("merge")
    assert "older copy" not in ui.screen()
    captions = dict(zip(ranges(ui.dataset), column(ui.dataset, "caption"), strict=True))
    assert captions == dict.fromkeys([(0, 20), (20, 40), (40, 50)], "a pan") | {(50, 90): "the sheet's"}


def test_a_change_that_cannot_be_written_leaves_no_trace(ui, monkeypatch):
    def locked(*paths):
        raise PermissionError(13, "Another program has it open")  # as Excel does on Windows

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", locked)
        assert "metadata.csv: Another program" in ui.ask("split", 0, at=20)["error"]
    ui.caption(0, "later")
    assert ranges(ui.dataset) == SHOTS
    ui.do("undo")
    assert "nothing to undo" in ui.ask("undo")["error"]


def test_a_dataset_with_no_history_can_be_changed(ui):
    (ui.dataset / ".prepare/history.jsonl").unlink()
    before = cells(ui.dataset)
    ui.do("join", 0)
    assert ranges(ui.dataset) == [(0, 50), (50, 90)]
    ui.do("undo")
    assert cells(ui.dataset) == before


def test_changes_that_make_no_sense_are_refused(ui):
    before, [first, *_] = (ui.dataset / "metadata.csv").read_bytes(), keys_in(ui.screen())
    for how, place, fields, reason in [
        ("trim", 0, {"start": 40}, "must start before it ends"),
        ("trim", 2, {"end": 91}, "reel.mp4 ends at 0:03.600"),
        ("trim", 0, {"start": -1}, "whole number"),
        ("split", 1, {"at": 40}, "into the clip"),
        ("split", 1, {"at": 50}, "into the clip"),
        ("join", 2, {}, "last clip of reel.mp4"),
        ("crop", 0, {"left": 100, "width": 61, "height": 90}, "inside the frame of 160"),
        ("crop", 0, {"width": 0, "height": 90}, "inside the frame"),
        ("caption", 0, {"caption": "#N/A", "confirmed": "yes"}, "spreadsheet's error"),
        ("bulk", None, {"how": "drop", "keys": f"{first} 99-gone"}, "no longer in the manifest"),
    ]:
        assert reason in ui.ask(how, place, **fields)["error"]
    assert (ui.dataset / "metadata.csv").read_bytes() == before
    assert "no longer in the manifest" in ui.screen(clip="99-gone")


def test_the_large_clip_has_a_margin_and_its_sound_in_step(ui):
    [link] = [link for link in links_in(ui.screen(clip=keys_in(ui.screen())[2]), "src") if "/large" in link]
    video, source = ui.fetch(link), frames_of((ui.root / "raw/reel.mp4").read_bytes())
    assert numbers_of(frames_of(video), source) == list(range(25, 90))
    with av.open(io.BytesIO(video)) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert 1 + np.flatnonzero(np.abs(samples) > 0.2)[[0, -1]] / 48_000 == pytest.approx(BEEP, abs=0.01)


def test_a_preview_that_nobody_waits_for_is_given_up(ui):
    link, asked = links_in(ui.screen(), "src")[0], count()
    assert (
        ui._client.get(link, environ_base={"waitress.client_disconnected": lambda: next(asked) > 5}).status_code == 408
    )
    assert (next(asked), list(ui.root.glob(".reeltrain-ui/previews/*"))) == (7, [])
    assert len(frames_of(ui.fetch(link))) == 40


def test_clips_whose_file_is_gone_say_so_and_take_captions(ui):
    (ui.root / "raw/reel.mp4").unlink()
    assert len(re.findall('class="error">[^<]*reel.mp4', ui.screen())) == len(SHOTS)
    assert not links_in(ui.screen(), "src")
    ui.caption(0, "still mine")


def test_a_phone_video_is_shown_and_cropped_upright(ui):
    shutil.copy(shared("media/files/phone-portrait.mp4"), ui.root / "raw" / (name := "IMG #1 50% & 猫's.MOV"))
    ui.prepare()
    place = column(ui.dataset, "path").index(f"../raw/{name}")
    ui.do("crop", place, left=0, top=48, width=32, height=48)
    screen = ui.screen(clip=keys_in(ui.screen())[place])
    whole = frames_of(ui.fetch(next(link for link in links_in(screen, "src") if "/large" in link)))
    assert whole.shape[1:3] == (96, 64)
    assert np.abs(frames_of(ui.fetch(links_in(ui.screen(), "src")[place])) - whole[:, 48:, :32]).mean() < 5


def test_a_variable_frame_rate_keeps_its_times(ui):
    times = np.cumsum([0] + [0.02] * 30 + [0.08] * 19)
    write(ui.root / "raw/phone.mp4", scene(7, 50), times=times)
    ui.prepare()
    place = column(ui.dataset, "path").index("../raw/phone.mp4")
    ui.do("trim", place, start=10, end=40)
    assert "0:00.20 to 0:01.40" in ui.screen()
    screen = ui.screen(clip=keys_in(ui.screen())[place])
    assert "No sound" in screen
    with av.open(io.BytesIO(ui.fetch(next(link for link in links_in(screen, "src") if "/large" in link)))) as video:
        assert [frame.time for frame in video.decode(video=0)] == pytest.approx(times, abs=0.002)
