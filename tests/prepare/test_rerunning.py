"""Second runs: the user's edits, new and changed footage, faults, and several ranks."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from reeltrain.data.media.source import Box
from reeltrain.prepare.manifest import Row, read_rows, write_rows
from tests.prepare.reels import scene, write
from tests.support.jobs import finish
from tests.support.runs import cli, start


def column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture
def opened():
    """The paths that this process opens, by Python's audit events."""
    paths, is_on = [], [True]
    sys.addaudithook(lambda event, arguments: event == "open" and is_on and paths.append(str(arguments[0])))
    yield paths
    is_on.clear()


def test_a_file_is_hashed_and_decoded_once_and_then_left_alone_by_prepare_and_check(dataset, reel, opened):
    before = reel.stat()
    dataset.prepare()
    assert opened.count(str(reel)) == 2
    manifest = (dataset.path / "metadata.csv").read_bytes()
    dataset.prepare()
    assert (dataset.path / "metadata.csv").read_bytes() == manifest
    write(dataset.raw / "new.mp4", scene(9, 30))
    assert column(dataset.prepare("--seconds", 1), "end_frame") == ["25", "30", "40", "65", "70", "25", "30"]
    assert len(dataset.check()["items"]) == 3
    assert opened.count(str(reel)) == 2
    assert (reel.stat().st_mtime_ns, sorted(os.listdir(dataset.raw))) == (before.st_mtime_ns, ["new.mp4", "reel.mp4"])


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-16", "\t"), ("cp1252", ";")])
def test_edits_outlive_new_settings_a_rename_and_another_captioner(dataset, reel, server, encoding, delimiter):
    write(dataset.raw / "second.mp4", np.concatenate([scene(8, 30), scene(9, 30)]))
    rows = dataset.prepare(*server.flags)
    assert column(rows, "caption_by") == ["model-labelled (served)", "", *["model-labelled (served)"] * 3]
    rows[0] |= {"caption": 'a café; "très" chic, no?', "my note": "best"}
    rows[1]["left_out"] = ""
    rows[2] |= {"start_frame": "43", "crop_left": "8", "crop_width": "100"}
    del rows[3]
    dataset.save(rows, encoding, delimiter)
    reel.rename(dataset.raw / "renamed.mp4")
    for flags in (("--seconds", 1), ("--seconds", 5, "--recaption", "--instruction", "style")):
        after = dataset.prepare(*server.flags, *flags)
    assert [(row["path"][7:], row["start_frame"], row["end_frame"], row["left_out"]) for row in after] == [
        ("renamed.mp4", "0", "30", ""),
        ("renamed.mp4", "30", "40", ""),
        ("renamed.mp4", "43", "70", ""),
        ("second.mp4", "30", "60", ""),
    ]
    assert (after[0]["caption"], after[0]["caption_by"], after[0]["my note"]) == (rows[0]["caption"], "user", "best")
    assert after[1]["caption"]
    assert after[2]["crop_width"] == "100"
    assert after[2]["caption"] not in ("", rows[2]["caption"])


def test_rows_follow_footage_that_changes_or_goes_and_another_folder_is_added(dataset, reel, tmp_path):
    write(other := dataset.raw / "other.mp4", scene(8, 30))
    dataset.prepare()
    write(reel, scene(9, 40))
    other.unlink()
    assert [(row["end_frame"], row["crop_top"]) for row in dataset.prepare()] == [("40", "")]
    dataset.raw = tmp_path / "more"
    write(dataset.raw / "copy.mp4", scene(9, 40), crf=30)
    assert column(dataset.prepare(), "left_out") == ["", "duplicate of reel.mp4 from frame 0"]


def test_a_dataset_inside_the_footage_is_not_taken_for_footage(dataset, reel):
    dataset.path = dataset.raw / "dataset"
    first = dataset.prepare("--clips", dataset.raw / "clips")
    assert dataset.prepare("--clips", dataset.raw / "clips") == first
    assert "Skipping" not in dataset.err


def test_a_damaged_file_is_named_and_costs_only_itself_until_it_is_mended(dataset, reel, reel_bytes):
    (dataset.raw / "cut-short.mp4").write_bytes(reel_bytes[:3000])
    (dataset.raw / "empty.jpg").write_bytes(b"")
    rows = dataset.prepare()
    assert "cut-short.mp4: The file is cut short" in dataset.err
    assert "empty.jpg: The file is empty" in dataset.err
    assert [reason[:10] for reason in column(rows, "left_out")] == ["unreadable"] * 2 + ["", "too short", ""]
    write(dataset.raw / "cut-short.mp4", scene(9, 30))
    assert column(dataset.prepare(), "left_out")[0] == ""


@pytest.mark.skipif(os.name == "nt", reason="it needs a limit on the size of files")
def test_a_disk_with_no_room_for_one_file_costs_only_that_one(dataset, reel):
    import resource

    write(dataset.raw / "small.mp4", scene(9, 26))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))  # noqa: E731
    ended = cli("prepare", dataset.raw, "--out", dataset.path, "--captioner", "none", preexec_fn=limit)
    assert ended.returncode == 1
    assert "reel.mp4: Its results cannot be stored" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert column(dataset.rows, "path") == ["../raw/small.mp4"]
    assert len(dataset.prepare()) == 4


def test_a_kill_costs_only_the_caption_in_hand_and_a_second_process_is_refused(dataset, reel, server):

    release = threading.Event()
    server.answer = lambda number, request: "First." if number == 1 else release.wait(60) and "Later."
    with start("prepare", dataset.raw, "--out", dataset.path, *server.flags) as process:
        try:
            while not list(dataset.path.glob(".prepare/captions/[!.]*")) or len(server.requests) < 2:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            dataset.prepare(code=1)
            assert "Another process" in dataset.err
        finally:
            process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    release.set()
    assert sorted(column(dataset.prepare(*server.flags), "caption")) == ["", "First.", "Later."]
    assert len(server.requests) == 3


def test_ranks_share_the_work_and_give_the_same_manifest(dataset, reel, server, tmp_path):
    for seed in range(3):
        Image.fromarray(scene(10 + seed, 1)[0]).save(dataset.raw / f"photo-{'abc'[seed]}.png")
    server.answer = lambda number, request: f"{len(str(request))} bytes."
    finish(
        2, [dataset.raw, "--out", tmp_path / "shared", *server.flags, "--clips", tmp_path / "clips"], command="prepare"
    )
    assert len(server.requests) == len(list(tmp_path.glob("clips/*.txt"))) == 5
    dataset.prepare(*server.flags)
    assert (tmp_path / "shared/metadata.csv").read_bytes() == (dataset.path / "metadata.csv").read_bytes()


def test_a_manifest_with_a_mistake_or_of_another_tool_is_refused_and_kept(dataset, reel):
    dataset.prepare()
    file = dataset.path / "metadata.csv"
    for text, message in (
        (file.read_text("utf-8").replace(",40,70,", ",4o,70,"), "line 4"),
        ("path,text\na.mp4,a\n", "line 2"),
    ):
        file.write_text(text, "utf-8")
        dataset.prepare(code=1)
        assert message in dataset.err
        assert file.read_text("utf-8") == text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seconds nan", "--seconds cannot be nan"),
        ("--seconds 2 --model tiny", "Keep one"),
        ("--captioner none --recaption", "need a --captioner"),
        ("--captioner-model x", "is an address"),
        ("--instruction charater", "Did you mean character?"),
        ("--clips raw", "holds the footage"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_anything_is_written(dataset, flags, message, monkeypatch):
    monkeypatch.chdir(dataset.raw.parent)
    code, _, err = dataset.command("prepare", "raw", "--out", "dataset", *flags.split())
    assert (code, dataset.path.exists()) == (1, False)
    assert message in err


def test_it_starts_without_torch(dataset):
    imports = "import sys, reeltrain.cli.app, reeltrain.prepare.run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", imports], check=False).returncode == 0


TEXT = st.text(st.sampled_from("ab ,;\"\n猫=+@'#\\|\t"), max_size=12).map(str.strip)
ROWS = st.builds(
    Row,
    st.just("../a, b.mp4"),
    st.integers(0, 10**6),
    st.none(),
    TEXT,
    TEXT,
    TEXT,
    st.none() | st.just(Box(0, 2, 3, 4)),
)


@settings(max_examples=30)
@given(st.lists(ROWS, min_size=1, max_size=3))
def test_rows_are_read_as_they_were_written(tmp_path_factory, rows):
    write_rows(folder := tmp_path_factory.mktemp("rows"), rows, "0")
    assert read_rows(folder) == rows


def test_training_on_a_prepared_dataset_warns_only_of_what_is_wrong(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "raw/good.mp4", scene(1, 40, (64, 48)))
    write(tmp_path / "raw/dark.mp4", np.zeros((40, 48, 64, 3), np.uint8))
    gone = write(tmp_path / "raw/gone.mp4", scene(2, 40, (64, 48)))
    assert command("prepare", "raw", "--out", "dataset", "--captioner", "none", "--trigger", "ohwx")[0] == 0
    gone.unlink()
    settings = ["train.steps=1", "data.frames=4", "data.resolution=16", "model.vae=pixels", "validation.steps=1"]
    settings += ["validation.prompts=[ohwx in a meadow, ohwx on a bus]"]
    code, _, printed = command("train", "--model", "tiny", "--data", "dataset", "--out", "run", *settings)
    assert code == 0
    assert "1 skipped, 1 left out by the manifest" in printed
    assert "gone.mp4" in printed
    assert [word for word in ("dark.mp4", "comma", "data.layout") if word in printed] == []
    assert "dark.mp4" in command("check", "dataset")[1]
