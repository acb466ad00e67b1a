import json
import os
from pathlib import Path

import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.manifests.rows import MAX_CAPTION_FILE_BYTES

SAMPLES = Path(__file__).parents[3] / "shared" / "media"


def test_caption_files_find_their_clips(tree):
    tree.touch("take.1.mp4", "take.2.mp4", "x/y/UP.MP4", "both.mp4", "both.png", "bare.mov", "e.mp4", "e.txt")
    tree.write("take.1.txt", " one\r\n\r\n  more\t\r\n")
    tree.write("take.2.caption", "two")
    tree.write("x/y/up.TXT", "up")
    tree.write("both.txt", "either")
    tree.write("both.mp4.txt", "video")
    listing = tree.read()
    assert tree.captions(listing) == [
        ("bare.mov",),
        ("both.mp4", "video"),
        ("both.png", "either"),
        ("e.mp4",),
        ("take.1.mp4", "one more"),
        ("take.2.mp4", "two"),
        ("x/y/UP.MP4", "up"),
    ]
    assert listing.skipped == []
    assert tree.captions(tree.read("take.2.mp4")) == [("take.2.mp4", "two")]


def test_every_other_file_is_reported_except_litter_and_our_own_folders(tree):
    tree.touch("a.mp4", "gone.txt", "song.mp3", "b.mp4", "c.mp4", "README.md", "Thumbs.db", "._a.mp4", "__MACOSX/a.mp4")
    tree.touch("cache/CACHEDIR.TAG", "cache/x.mp4", "run/reeltrain-run.json", "run/samples/y.mp4")
    tree.write("b.txt", "Ă©, é".encode("cp1250"))
    tree.write("c.txt", "x" * (MAX_CAPTION_FILE_BYTES + 1))
    listing = tree.read()
    assert tree.captions(listing) == [("a.mp4",)]
    skips = tree.skips(listing)
    assert set(skips) == {"b.mp4", "c.mp4", "gone.txt", "song.mp3"}
    assert "data.encoding" in skips["b.mp4"]
    assert "limit" in skips["c.mp4"]
    assert tree.captions(tree.read(encoding="cp1250"))[1] == ("b.mp4", "Ă©, é")


@pytest.mark.skipif(os.name == "nt", reason="Making links needs a privilege on Windows.")
def test_links_are_followed_once(tree, tmp_path):
    tree.touch("real/a.mp4", "../elsewhere/b.mp4")
    for name, target in {"real/up": "..", "alias": "real", "far": "../elsewhere", "self.mp4": "self.mp4"}.items():
        (tree.root / name).symlink_to(target)
    listing = tree.read()
    assert tree.captions(listing) == [("far/b.mp4",), ("real/a.mp4",)]
    assert set(tree.skips(listing)) == {"real/up", "alias", "self.mp4"}


def test_class_folders_only_without_captions(tree):
    tree.touch("Bowling/b.avi", "Archery/a.avi")
    assert tree.labels(tree.read()) == [("Archery/a.avi", "Archery"), ("Bowling/b.avi", "Bowling")]
    assert tree.read(layout="files").records[0].label is None
    tree.write("Archery/a.txt", "an archer")
    assert tree.read().records[0].label is None
    assert tree.read(layout="classes").records[0].label == "Archery"


def test_splits_are_not_classes(tree):
    tree.touch("train/a.mp4", "test/b.mp4")
    assert tree.labels(tree.read()) == [("test/b.mp4", None), ("train/a.mp4", None)]


def test_frame_folders_with_a_caption_beside_or_inside(tree):
    for index in range(3):
        tree.touch(f"day1/c3/c3_frames_{index:08}.jpg", f"clip.9/{index:07}.png", f"walk/{index}.png")
    tree.write("clip.9.txt", "beside")
    tree.write("walk/caption.txt", "inside")
    listing = tree.read()
    assert tree.captions(listing) == [("clip.9", "beside"), ("day1/c3",), ("walk", "inside")]
    assert listing.skipped == []
    assert tree.captions(tree.read("clip.9")) == [("clip.9", "beside")]
    assert len(tree.read(layout="files").records) == 9


@pytest.mark.parametrize(
    "names",
    [
        ["IMG_0001.jpg", "IMG_0002.jpg", "IMG_0003.jpg"],
        ["1.jpg", "2.jpg", "3.jpg"],
        ["cat.jpg", "dog.jpg", "eel.jpg"],
        ["00139.jpg", "00285.jpg", "00632.jpg"],
        ["00001.jpg", "00002.jpg", "00003.jpg", "00002.txt"],
    ],
)
def test_stills_are_not_taken_for_frames(tree, names):
    tree.touch(*(f"set/{name}" for name in names))
    assert [row[0] for row in tree.captions(tree.read())] == [f"set/{name}" for name in names[:3]]
    assert [row[0] for row in tree.captions(tree.read(layout="frames"))] == ["set"]


def test_tar_shards(tree):
    members = {"./b.video.mp4": b"", "./b.txt": b"caf\xe9", "a.jpg": b"", "a.json": b'{"caption": "one"}'}
    tree.tar("s.tar", members | {"a.cls": b"7\n", "lost.txt": b"x", "._a.jpg": b""})
    tree.write("broken.tar", b"not an archive" * 100)
    listing = tree.read()
    assert tree.captions(listing) == [("s.tar/a.jpg", "one"), ("s.tar/b.video.mp4", "café")]
    assert (listing.records[0].source.member, listing.records[0].label) == ("a.jpg", "7")
    assert set(tree.skips(listing)) == {"broken.tar", "s.tar/lost.txt"}
    assert tree.read("s.tar").records == listing.records


def test_hugging_face_splits(tree):
    tree.touch("train/a.mp4", "train/v/b.mp4", "train/extra.mp4", "train/face.png", "test/a.mp4", "README.md")
    tree.write("train/metadata.csv", "file_name,text,reference_image\na.mp4,one,face.png\nv/b.mp4,,\n")
    tree.write("train/v/b.txt", "from a file")
    tree.write("test/metadata.jsonl", {"file_name": "a.mp4", "caption": "held out"})
    listing = tree.read()
    expected = [("test/a.mp4", "held out"), ("train/a.mp4", "one"), ("train/v/b.mp4", "from a file")]
    assert tree.captions(listing) == expected
    assert list(tree.skips(listing)) == ["train/extra.mp4"]


def test_one_evident_manifest_is_used_and_two_that_differ_are_refused(tree):
    tree.touch("a.mp4")
    tree.write("scores.csv", "path,score\na.mp4,3\n")
    tree.write("settings.json", {"lr": 1})
    tree.write("clips.csv", "video,prompt\na.mp4,one\n")
    listing = tree.read()
    assert tree.captions(listing) == [("a.mp4", "one")]
    assert set(tree.skips(listing)) == {"scores.csv", "settings.json"}
    tree.write("clips.json", [{"video": "a.mp4", "prompt": "one"}])
    assert tree.read().records == listing.records
    tree.write("clips.json", [{"video": "a.mp4", "prompt": "other"}])
    with pytest.raises(ReeltrainError, match=r"clips\.csv, clips\.json\. Set data\.path"):
        tree.read()


def test_a_metadata_file_without_paths_stops_the_reading_unless_there_are_caption_files(tree):
    tree.touch("a.mp4")
    tree.write("metadata.json", {"author": "Ann"})
    with pytest.raises(ReeltrainError, match=r"data\.columns\.path"):
        tree.read()
    tree.write("a.txt", "one")
    assert tree.captions(tree.read()) == [("a.mp4", "one")]


def test_wrong_paths_are_explained(tree):
    (tree.root / "clips").mkdir()
    with pytest.raises(ReeltrainError, match=r"data\.path is .*Did you mean clips"):
        tree.read("clip")
    with pytest.raises(ReeltrainError, match="no usable videos"):
        tree.read("clips")
    with pytest.raises(ReeltrainError, match=r"data\.root is"):
        tree.read("clips", root=tree.root / "absent")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="The sample media is not beside this checkout.")
def test_captions_of_the_sample_media():
    expected = json.loads((SAMPLES / "expected.json").read_bytes())
    listing = read_dataset(SAMPLES / "files")
    found = {os.path.basename(record.source.path): record.captions for record in listing.records}
    assert (found.keys(), listing.skipped) == (expected.keys(), [])
    for name, entry in expected.items():
        assert entry == "skipped" or found[name] == (entry["caption"],)
