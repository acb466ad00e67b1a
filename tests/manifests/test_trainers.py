"""The manifests of other trainers, read unchanged."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from reeltrain.errors import ReeltrainError
from reeltrain.media.source import MediaInfo, Source


def test_open_sora_plan_data_txt(tree, tmp_path, monkeypatch):
    kite = {"path": "a/kite.mp4", "cap": ["A kite.", "A beach."], "fps": 30.0, "duration": 4.1}
    tree.write("clips.json", [kite | {"resolution": {"height": 720, "width": 1280}}, {"path": "mug.jpg", "cap": "Mug"}])
    tree.touch("clips/mug.jpg")
    (tmp_path / "more").mkdir()
    (tmp_path / "more.json").write_text('[{"path": "c.mp4", "cap": "C"}]')
    monkeypatch.chdir(tmp_path)
    listing = tree.read("data.txt", "clips,clips.json\r\n\r\nmore , more.json\r\n")
    assert tree.captions(listing)[:2] == [("clips/a/kite.mp4", "A kite.", "A beach."), ("clips/mug.jpg", "Mug")]
    assert listing.records[2].source == Source(str(tmp_path / "more" / "c.mp4"))
    assert [record.declared for record in listing.records] == [MediaInfo(1280, 720, 123, 30.0), None, None]
    whole_folder = tree.read()
    assert (whole_folder.records, whole_folder.skipped) == (listing.records, [])


def test_data_txt_names_what_is_missing(tree):
    with pytest.raises(ReeltrainError, match=r"data\.txt, line 2: there is no .*absent\.json"):
        tree.read("data.txt", "\n.,absent.json\n")


def test_open_sora_plan_fork_table(tree):
    tree.touch("unpacked.tar/b.mp4")
    content = (
        "id,path,cap,num_frames,height,width,fps,start_frame,end_frame\n"
        "0,shard.tar/x/a.mp4,A,100,480,640,30000/1001,8,57\n"
        "1,unpacked.tar/b.mp4,B,49,480,640,24,100,149\n"
    )
    first, second = tree.read("m.csv", content).records
    assert first.source == Source(str(tree.root / "shard.tar"), "x/a.mp4")
    assert (first.start_frame, first.end_frame, first.declared) == (8, 57, MediaInfo(640, 480, 100, 30000 / 1001))
    assert (second.source.member, second.declared) == (None, None)


def test_easyanimate_declares_only_what_is_complete(tree):
    size = {"text": "x", "width": 64, "height": 48}
    rows = [{"file_path": name, "type": "image"} | size for name in ("a.mp4", "b.png", "c.gif")]
    assert [record.declared for record in tree.read("m.json", rows).records] == [None, MediaInfo(64, 48, 1, None), None]


def test_multi_view_detections_keep_their_numbers(tree):
    faces = [[{"detect": {"top": 40, "prob": 0.998}, "angle": {"yaw": -35.0}}], []]
    detections = {"facedetect_v1": faces, "facedetect_v1_frame_index": [0, 30]}
    rows = [{"disk_path": str(tree.root / "talk.mp4"), "text": "A man."} | detections, {"disk_path": "b.mp4"}]
    listing = tree.read("meta.txt", "\n".join(map(json.dumps, rows)))
    assert tree.captions(listing) == [("talk.mp4", "A man."), ("b.mp4",)]
    assert [record.extras for record in listing.records] == [detections, None]


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("reference_image", "r\\a.png", [["r/a.png"]]),
        ("vace_reference_image", "['a.png', 'b.png']", [["a.png", "b.png"]]),
        ("ref_images", [["a.png", "b.png"], ["c.png"]], [["a.png", "b.png"], ["c.png"]]),
    ],
)
def test_references_are_nested_by_identity_and_view(tree, column, value, expected):
    (record,) = tree.read("m.json", [{"video": "v.mp4", column: value}]).records
    assert [[tree.name(view) for view in views] for views in record.extras["references"]] == expected


def test_a_row_of_shots_takes_its_first_shots_path(tree):
    shots = [{"path": "a.mp4", "caption": "one", "seconds": 1.5}, {"caption": "two"}]
    listing = tree.read("m.json", [{"shots": shots}, {"path": "b.mp4", "shots": [3]}])
    assert tree.captions(listing) == [("a.mp4",)]
    assert listing.records[0].extras == {"shots": [shots[0] | {"path": str(tree.root / "a.mp4")}, shots[1]]}
    assert "not a list of objects" in tree.skips(listing)["b.mp4"]


def test_parquet(tree):
    table = {"embedding": [[0.5], [1.5], []], "file_name": ["a.mp4", None, "c.mp4"], "text": [["x", "y"], ["z"], None]}
    pyarrow.parquet.write_table(pyarrow.table(table | {"label": [3, 4, 0]}), tree.root / "metadata.parquet")
    listing = tree.read()
    assert tree.captions(listing) == [("a.mp4", "x", "y"), ("c.mp4",)]
    assert tree.labels(listing) == [("a.mp4", "3"), ("c.mp4", "0")]
    assert list(tree.skips(listing)) == ["metadata.parquet:2"]


def test_damaged_parquet_is_explained(tree):
    with pytest.raises(ReeltrainError, match=r"m\.parquet is not a readable Parquet file"):
        tree.read("m.parquet", b"PAR1 and no more")


def test_latte_still_list(tree):
    listing = tree.read("frames.txt", "v_Archery_g01_c01\\000012.jpg\r\n\r\nmy_best_take/a, b.jpg\r\n")
    assert tree.labels(listing) == [("v_Archery_g01_c01/000012.jpg", "Archery"), ("my_best_take/a, b.jpg", None)]
