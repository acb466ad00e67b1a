"""A row belongs to its footage, and an edit to its cell."""

import csv
import itertools
import json
import random
import shutil

import pytest

from reeltrain.prepare.editor import Change, changing
from reeltrain.prepare.history import revising
from reeltrain.prepare.manifest import read_rows
from tests.prepare.reels import resized, scene, write

LENGTHS = 30, 55, 30, 40, 30, 52


@pytest.fixture(scope="session")
def takes(tmp_path_factory):
    """The bytes of six unrelated videos, each of one shot."""
    folder = tmp_path_factory.mktemp("takes")
    return [
        write(folder / f"{n}.mp4", scene(30 + n, length, (64, 48))).read_bytes() for n, length in enumerate(LENGTHS)
    ]


@pytest.fixture
def add(dataset, takes):
    def add(name, take):
        (dataset.raw / name).parent.mkdir(exist_ok=True)
        (dataset.raw / name).write_bytes(takes[take])

    return add


def table(rows, *names):
    return [(row["path"].removeprefix("../raw/"), *(row.get(name, "") for name in names)) for row in rows]


@pytest.mark.parametrize("has_ids", [True, False])
def test_renumbered_files_keep_their_own_captions_and_other_footage_gets_new_rows(dataset, add, has_ids):
    add("1.mp4", 0), add("2.mp4", 2)
    rows = [row | {"caption": f"was {row['path'][-5]}"} for row in dataset.prepare()]
    dataset.save([{name: cell for name, cell in row.items() if has_ids or name != "row_id"} for row in rows])
    add("3.mp4", 2), add("2.mp4", 0), add("1.mp4", 3)
    assert "holds other footage" in " ".join(dataset.check()["notes"])
    assert sorted(table(dataset.prepare(), "end_frame", "caption")) == [
        ("1.mp4", "40", ""),
        ("2.mp4", "30", "was 1"),
        ("3.mp4", "30", "was 2"),
    ]


def test_a_bulk_edit_of_captions_freezes_nothing_else(dataset, add, takes):
    add("gone.mp4", 0), add("long.mp4", 1), add("told.mp4", 2)
    (dataset.raw / "broken.mp4").write_bytes(takes[3][:500])
    dataset.save([row | ({"note": "x"} if "told" in row["path"] else {"caption": "mine"}) for row in dataset.prepare()])
    add("broken.mp4", 3)
    (dataset.raw / "gone.mp4").unlink()
    (dataset.raw / "told.txt").write_text("a new caption")
    assert table(dataset.prepare("--seconds", 1.2, "--min-seconds", 0), "end_frame", "left_out", "caption", "note") == [
        ("broken.mp4", "30", "", "", ""),
        ("broken.mp4", "40", "", "", ""),
        ("long.mp4", "30", "", "mine", ""),
        ("long.mp4", "55", "", "mine", ""),
        ("told.mp4", "30", "", "a new caption", "x"),
    ]
    assert "gone.mp4 is gone" in dataset.err
    add("back.mp4", 0)
    assert ("back.mp4", "mine") in table(dataset.prepare(), "caption")


def type_caption(editor, row, caption):
    (new := row.copy()).edit({"caption": caption})
    editor.apply(Change("Edited a caption", {row.number: new}))


def test_a_spreadsheet_that_was_open_meanwhile_loses_nothing_and_a_deletion_still_counts(dataset, add):
    add("a.mp4", 1), add("b.mp4", 2)
    sheet = dataset.prepare()
    add("new.mp4", 0)
    dataset.prepare("--seconds", 1.2)
    with changing(dataset.path) as editor:
        type_caption(editor, editor.rows[2], "typed on the page")
    dataset.save([sheet[0] | {"caption": "typed in the sheet"}, sheet[1]])
    rows = dataset.prepare()
    assert "left open" in dataset.err
    assert sorted(table(rows, "end_frame", "caption")) == [
        ("a.mp4", "30", "typed in the sheet"),
        ("a.mp4", "55", "typed in the sheet"),
        ("b.mp4", "30", "typed on the page"),
        ("new.mp4", "30", ""),
    ]
    dataset.save([row for row in rows if "new" not in row["path"]])
    assert len(dataset.prepare()) == 3


@pytest.mark.parametrize("name", ["a.mp4", "better.mp4"])
@pytest.mark.parametrize("how", ["deleted", "left out", "captioned"])
def test_a_better_copy_does_not_undo_what_was_decided(dataset, add, name, how):
    clip = scene(1, 30, (128, 96))
    write(dataset.raw / "a.mp4", resized(clip, 64, 48))
    add("other.mp4", 0)
    first, other = dataset.prepare()
    edited = {"deleted": [], "left out": [first | {"left_out": "dull"}], "captioned": [first | {"caption": "mine"}]}
    dataset.save([*edited[how], other])
    write(dataset.raw / name, clip)
    for _ in range(2):
        kept = [row["caption"] for row in dataset.prepare() if not row["left_out"] and "other" not in row["path"]]
        assert kept == ["mine"] * (how == "captioned")


def test_edits_go_to_the_identical_copy_of_a_file_that_is_deleted(dataset, add):
    add("a.mp4", 1)
    dataset.save([dataset.prepare()[0] | {"caption": "mine", "end_frame": "50"}])
    add("sub/copy.mp4", 1)
    dataset.save([row for row in dataset.prepare() if not row["left_out"]])
    (dataset.raw / "a.mp4").unlink()
    assert table(dataset.prepare(), "end_frame", "left_out", "caption") == [("sub/copy.mp4", "50", "", "mine")]


@pytest.mark.parametrize("caption", ["=1+1", "+5", "- a list", "@cat sits", "'=quoted", "'tis a cat"])
def test_a_caption_like_a_formula_stays_text_and_reads_back_unchanged(dataset, add, caption):
    add("a.mp4", 0)
    (dataset.raw / "a.txt").write_text(caption)
    rows = dataset.prepare()
    assert rows[0]["caption"][0] not in "=+-@"
    dataset.save([rows[0] | {"caption": " " + rows[0]["caption"]}])
    dataset.prepare()
    assert [(row.caption, row.caption_by) for row in read_rows(dataset.path)] == [(caption, "file")]
    assert dataset.check()["items"][0]["caption"] == caption


def test_a_spreadsheets_error_is_no_caption_and_a_row_in_one_cell_is_explained(dataset, add):
    add("a.mp4", 0), add("b.mp4", 2)
    (dataset.raw / "a.txt").write_text("a cat, sitting")
    rows = dataset.prepare()
    dataset.save([rows[0] | {"caption": "#NAME?"}, rows[1] | {"caption": "a dog"}])
    report = dataset.check()
    assert "#NAME?" not in [item["caption"] for item in report["items"]]
    assert "#NAME? is a spreadsheet's error" in " ".join(report["notes"])
    assert dataset.prepare()[0]["caption"] == "a cat, sitting"
    lines = (file := dataset.path / "metadata.csv").read_text("utf-8-sig").splitlines()
    with open(file, "w", newline="") as stream:  # as Excel saves it where lists are separated by semicolons
        csv.writer(stream, delimiter=";").writerows([line] for line in lines)
    assert "one quoted cell" in dataset.check()["skipped"][0]["reason"]
    dataset.prepare(code=1)
    assert "line 2: the whole row is one quoted cell" in dataset.err


def test_a_row_that_names_no_file_stays_and_is_named(dataset, add):
    add("a.mp4", 0)
    dataset.save([*dataset.prepare(), {"path": "Total", "end_frame": "30"}])
    assert dataset.prepare()[1]["path"] == "Total"
    assert "a row for Total, which does not exist" in dataset.err


@pytest.mark.parametrize("text", ['{"colour": 1}', '{"seconds": "long"}', "[]"])
def test_damaged_settings_are_named(dataset, add, text):
    add("a.mp4", 0)
    (dataset.path / ".prepare").mkdir(parents=True)
    (dataset.path / ".prepare/state.json").write_text(json.dumps({"version": 1, "settings": json.loads(text)}))
    code, _, errors = dataset.command("prepare", dataset.raw, "--out", dataset.path)
    assert code == 1
    assert "state.json is damaged" in errors


class User:
    """Changes footage and cells at random, and knows for each frame of each take what it has been given."""

    def __init__(self, dataset, takes, seed):
        self.dataset, self.takes, self.draw = dataset, takes, random.Random(seed)
        self.files, self.sheets, self.count = {}, [], itertools.count()
        self.named = {}
        """The take that each of the manifest's paths meant when it was written."""
        self.given = [[{} for _ in range(length)] for length in LENGTHS]

    def place(self, files):
        shutil.rmtree(self.dataset.raw)
        self.dataset.raw.mkdir()
        for name, take in files.items():
            (self.dataset.raw / name).write_bytes(self.takes[take])
        self.files = files

    def add_or_replace(self):
        if unused := sorted(set(range(len(LENGTHS))) - set(self.files.values())):
            self.place(self.files | {f"{self.draw.randrange(5)}.mp4": self.draw.choice(unused)})

    def rename(self):
        names = self.draw.sample(range(5), len(self.files))
        self.place({f"{name}.mp4": take for name, take in zip(names, self.files.values(), strict=True)})

    def delete(self):
        if len(self.files) > 1:
            self.place(dict(self.draw.sample(sorted(self.files.items()), len(self.files) - 1)))

    def note(self, take, start, end, **cells):
        for frame in self.given[take][start:end]:
            frame |= cells

    def edit_in(self, rows, named):
        if not rows:
            return
        row, text = self.draw.choice(rows), f"text {next(self.count)}"
        frames = named[row["path"][7:]], int(row["start_frame"]), int(row["end_frame"])
        column = self.draw.choice(["caption", "caption", "note", "left_out", "deleted", "trimmed"])
        if column == "deleted" and len(rows) > 1:
            rows.remove(row)
            self.note(*frames, deleted=True)
        elif column == "trimmed" and frames[2] - frames[1] > 5 and named is self.named:
            row["end_frame"] = str(frames[2] - 2)
            self.note(frames[0], frames[2] - 2, frames[2], deleted=True)
        elif column in ("caption", "note", "left_out"):
            row[column] = text
            self.note(*frames, **{column: text})
        self.dataset.save(rows)

    def edit(self):
        self.edit_in(self.dataset.rows, self.named)

    def edit_on_the_page(self):
        with changing(self.dataset.path) as editor:
            for row in self.draw.sample(editor.rows, min(len(editor.rows), 1)):
                type_caption(editor, row, caption := f"page {next(self.count)}")
                self.note(self.named[row.path[7:]], *row.frames, caption=caption)

    def open_sheet(self):
        self.prepare()
        self.sheets.append((self.dataset.rows, dict(self.named)))

    def save_sheet(self):
        if self.sheets:
            with revising(self.dataset.path):  # what is overwritten before any command has read it cannot be known
                pass
            self.edit_in(*self.sheets.pop(self.draw.randrange(len(self.sheets))))
            self.draw.choice([self.prepare, self.edit_on_the_page])()

    def prepare(self):
        flags = ["--seconds", self.draw.choice([0.8, 1.2, 5])] * (self.draw.random() < 0.4)
        self.dataset.command("prepare", self.dataset.raw, "--out", self.dataset.path, "--captioner", "none", *flags)
        self.named, found = (
            dict(self.files),
            {take: [{"deleted": True}] * LENGTHS[take] for take in self.files.values()},
        )
        for row in self.dataset.rows:
            cells = {
                name: row[name] for name in ("caption", "note", "left_out") if row.get(name, "")[:4] in ("text", "page")
            }
            own = found[self.files[row["path"][7:]]]
            for frame in range(int(row["start_frame"]), int(row["end_frame"])):
                assert own[frame] == {"deleted": True}, "two rows share a frame"
                own[frame] = cells
        for take, frames in found.items():
            assert frames == [{"deleted": True} if "deleted" in cells else cells for cells in self.given[take]]


@pytest.mark.parametrize("seed", range(4))
def test_no_edit_is_ever_lost_or_moved_to_other_footage(dataset, takes, seed):
    user = User(dataset, takes, seed)
    user.place({"0.mp4": 0, "1.mp4": 1, "2.mp4": 2})
    user.prepare()
    footage = [user.add_or_replace, user.add_or_replace, user.rename, user.delete]
    cells = [user.edit, user.edit, user.edit_on_the_page, user.open_sheet, user.save_sheet]
    for _ in range(40):
        user.draw.choice([*footage, *cells, user.prepare])()
    for some in (range(3), range(3, 6)):
        user.place({f"{take}.mp4": take for take in some})
        user.prepare()
    assert sum(bool(cells) for take in user.given for cells in take) > 30
