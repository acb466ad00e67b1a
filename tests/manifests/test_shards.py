"""WebDataset shards with JSON beside each caption, and how skips are told."""

import io
import json
import tarfile

import pytest

from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.records import Skip
from reeltrain.data.skips import skip_lines


def members(count, row=None):
    for number in range(count):
        yield f"{number}.mp4", "x" * 2000
        yield f"{number}.txt", f"clip {number}"
        yield f"{number}.json", json.dumps(row or {"caption": "raw", "label": "cat", "score": number})


def write_tar(file, entries):
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, text in entries:
            info = tarfile.TarInfo(name)
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
    return file


@pytest.mark.parametrize("packed", [True, False], ids=["tar", "folder"])
def test_json_beside_a_caption_gives_columns(packed, tmp_path):
    if packed:
        write_tar(tmp_path / "0.tar", members(2))
    for name, text in () if packed else members(2):
        (tmp_path / name).write_text(text)
    listing = read_dataset(tmp_path, other_columns=True)
    assert listing.skipped == []
    assert [(record.captions, record.label, str(record.columns["score"])) for record in listing.records] == [
        (("clip 0",), "cat", "0"),
        (("clip 1",), "cat", "1"),
    ]
    chosen = read_dataset(tmp_path, columns={"caption": "caption"})
    assert (chosen.records[0].captions, chosen.notes) == (("raw",), [])
    assert read_dataset(tmp_path, reader_version=1).records[0].label is None


def test_bad_json_costs_only_its_columns_and_a_bad_cell_its_clip(tmp_path):
    entries = dict(members(3, {"start_frame": 4})) | {"0.json": "{", "1.json": '{"start_frame": "soon"}'}
    listing = read_dataset(write_tar(tmp_path / "a.tar", entries.items()))
    assert [(record.source.member, record.start_frame) for record in listing.records] == [("0.mp4", 0), ("2.mp4", 4)]
    assert [skip.path.rpartition("/")[2] for skip in listing.skipped] == ["0.json", "1.mp4"]


@pytest.mark.parametrize("size", [4608, 4700, 6000], ids=["between members", "in a header", "in a clip"])
def test_a_shard_that_is_cut_short_is_named(size, tmp_path):
    whole = write_tar(tmp_path / "0.tar", members(3))
    (tmp_path / "1.tar").write_bytes(whole.read_bytes()[:size])
    [note] = read_dataset(tmp_path).notes
    assert str(tmp_path / "1.tar") in note
    assert "cut short" in note


def test_skips_are_grouped_by_cause_with_the_largest_first():
    skips = [Skip("b.tar", "The archive is cut short.")]
    skips += [Skip(f"{n}.mp4", f"its mask /masks/{'x' * n}.png has {n} frames.") for n in range(30)]
    assert list(skip_lines(skips, 20, 5)) == [
        "30 files for one cause, such as 0.mp4: its mask /masks/.png has 0 frames.",
        "b.tar: The archive is cut short.",
    ]
