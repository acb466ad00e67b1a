import pytest

from reeltrain.data.config import DatasetConfig
from reeltrain.data.media.content import frame_files
from reeltrain.data.media.source import Source
from reeltrain.data.paired import PairedFiles


def paired(tree, listing, role="mask"):
    found = {record.source: (record.extras or {}).get(role) for record in listing.records}
    return {tree.name(source): path and tree.name(path) for source, path in found.items()}


@pytest.mark.parametrize(
    ("mask", "control"),
    [
        ("mask", "control"),
        ("mask_path", "control_path"),
        ("Mask File", "control_video"),
        ("loss_mask", "control_file_path"),
    ],
)
def test_columns_name_a_mask_and_a_control_video(tree, mask, control):
    tree.touch("a.mp4", "b.mp4", "masks/a.png", "depth/a/1.png", "depth/a/2.png")
    tree.write("metadata.csv", f"path,caption,{mask},{control}\na.mp4,cat,masks\\a.png,./depth/a\nb.mp4,dog,,\n")
    listing = tree.read()
    assert paired(tree, listing) == {"a.mp4": "masks/a.png", "b.mp4": None}
    assert paired(tree, listing, "control") == {"a.mp4": "depth/a", "b.mp4": None}
    assert not listing.skipped


def test_a_mask_that_is_no_path_costs_no_row(tree):
    listing = tree.read("m.json", [{"path": "a.mp4", "caption": "cat", "mask": [[0, 0], [5, 5]]}])
    assert paired(tree, listing) == {"a.mp4": None}
    assert "the mask is not a path" in listing.notes[0]


def test_a_masklabel_file_is_its_clips_mask_and_never_an_item(tree):
    tree.touch("a.mp4", "a-masklabel.png", "b.v2.jpg", "B.v2-MaskLabel.PNG", "c.mp4", "gone-masklabel.png")
    tree.touch("d.mp4", "d.png", "d-masklabel.mp4", "d-masklabel.png", "e.mp4", "E.mov", "E-masklabel.png")
    tree.write("a.txt", "cat")
    listing = tree.read()
    assert paired(tree, listing) == {
        "a.mp4": "a-masklabel.png",
        "b.v2.jpg": "B.v2-MaskLabel.PNG",
        "c.mp4": None,
        "d.mp4": "d-masklabel.mp4",
        "d.png": "d-masklabel.png",
        "e.mp4": None,
        "E.mov": "E-masklabel.png",
    }
    assert list(tree.skips(listing)) == ["gone-masklabel.png"]
    assert "no video or still beside it" in listing.skipped[0].reason
    assert paired(tree, tree.read("a.mp4")) == {"a.mp4": "a-masklabel.png"}


def test_masklabel_files_in_class_folders_and_archives(tree):
    tree.touch("cat/a.mp4", "cat/a-masklabel.mp4", "dog/a.mp4")
    listing = tree.read()
    assert paired(tree, listing) == {"cat/a.mp4": "cat/a-masklabel.mp4", "dog/a.mp4": None}
    assert tree.labels(listing) == [("cat/a.mp4", "cat"), ("dog/a.mp4", "dog")]
    tree.tar("s.tar", {"a.mp4": b"", "a-masklabel.png": b""})
    assert paired(tree, tree.read("s.tar")) == {"s.tar/a.mp4": "s.tar/a-masklabel.png"}
    files = PairedFiles(DatasetConfig(path=tree.root / "s.tar"), ["mask"]).of(tree.read("s.tar").records[0])
    assert files == {"mask": Source(str(tree.root / "s.tar"), "a-masklabel.png")}


@pytest.mark.parametrize("start", ["", "metadata.csv"])
def test_manifest_rows_without_a_mask_take_the_masklabel_file(tree, start):
    tree.touch("own.png", *(f"v/{name}{ending}" for name in "abc" for ending in (".mp4", "-masklabel.png")))
    tree.write("metadata.csv", "path,caption,mask\nv/a.mp4,x,\nv/b.mp4,y,own.png\nv/a-masklabel.png,z,\n")
    listing = tree.read(start)
    assert paired(tree, listing) == {"v/a.mp4": "v/a-masklabel.png", "v/b.mp4": "own.png"}
    assert list(tree.skips(listing)) == ([] if start else ["v/c.mp4"])


def test_masks_are_not_frames(tree):
    tree.touch("clip/frame1.png", "clip/frame2.png", "clip/frame1-masklabel.png", "clip-masklabel.mp4")
    listing = tree.read(layout="frames")
    assert paired(tree, listing) == {"clip": "clip-masklabel.mp4"}
    assert list(map(tree.name, frame_files(str(tree.root / "clip")))) == ["clip/frame1.png", "clip/frame2.png"]
    assert list(tree.skips(listing)) == ["clip/frame1-masklabel.png"]
