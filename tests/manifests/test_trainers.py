"""The manifests of other trainers, read unchanged."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.media.source import MediaInfo, Source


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


@pytest.mark.parametrize("start", ["", "videos.txt", "prompt.txt"])
def test_videos_txt_and_prompts_txt_pair_line_by_line(tree, start):
    tree.touch("videos/a.mp4", "videos/b c.mp4")
    tree.write("videos.txt", "videos/a.mp4\r\n\r\nvideos\\b c.mp4\r\n\r\n")
    tree.write("prompt.txt", '\ufeff"Go", she says\u2028twice\n007'.encode("utf-16-le"))
    listing = tree.read(start)
    assert tree.captions(listing) == [("videos/a.mp4", '"Go", she says\u2028twice'), ("videos/b c.mp4", "007")]
    assert not listing.skipped


def test_a_missing_prompt_never_shifts_the_others(tree):
    tree.write("videos.txt", "a.mp4\nhttp://host/b.mp4\nc.mp4\nd.mp4\n")
    tree.write("prompts.txt", "A\nB\n\nD\n")
    assert tree.captions(tree.read()) == [("a.mp4", "A"), ("c.mp4",), ("d.mp4", "D")]
    tree.write("prompts.txt", "A\nB\nD\n")
    with pytest.raises(ReeltrainError, match=r"videos\.txt lists 4 files, but .*prompts\.txt has 3 prompts"):
        tree.read()


def test_caption_files_for_every_clip_come_before_lists_made_from_them(tree):
    tree.touch("a.png")
    tree.write("a.txt", "own")
    tree.write("images.txt", "a.png")
    tree.write("prompts.txt", "listed")
    tree.write("meta_cap.json", {"a": {"caption": "merged"}})
    tree.write("meta_clean.json", {"a": {"caption": "cleaned"}})
    listing = tree.read()
    assert tree.captions(listing) == [("a.png", "own")]
    assert all("data.path" in reason for reason in tree.skips(listing).values())


@pytest.mark.parametrize("form", ["stems", "full stems", "names", "lines"])
def test_the_metadata_of_sd_scripts(tree, form):
    entries = {
        "a.png": {"caption": "a cat", "tags": "cat, sofa", "train_resolution": [512, 512]},
        "b.v2.JPG": {"tags": "dog", "remarks": "blurred"},
        "image.webp": {"caption": "a bird"},
    }
    tree.touch(*entries, "a.npz")
    stems = {name.rpartition(".")[0]: entry for name, entry in entries.items()}
    content = {
        "stems": stems,
        "full stems": {str(tree.root / stem): entry for stem, entry in stems.items()},
        "names": entries,
        "lines": "\n".join(json.dumps({"image_path": name} | entry) for name, entry in entries.items()),
    }
    tree.write("meta_lat.json", content[form])
    expected = [("a.png", "a cat, cat, sofa"), ("b.v2.JPG", "dog"), ("image.webp", "a bird")]
    assert tree.captions(tree.read()) == tree.captions(tree.read("meta_lat.json")) == expected
    assert tree.captions(tree.read("meta_lat.json", columns={"caption": "caption"}))[0] == ("a.png", "a cat")


def test_tags_never_replace_a_caption_under_another_name(tree):
    assert tree.captions(tree.read("m.json", [{"image_path": "a.png", "text": "a cat", "tags": "x"}])) == [
        ("a.png", "a cat")
    ]


def test_a_name_without_an_ending_is_a_folder_first_and_never_a_guess(tree):
    tree.touch("a/1.png", "a.mp4", "b.png", "b.jpg")
    listing = tree.read("m.csv", "path,caption,tags\na,cat,x\nb,dog,y\n")
    assert tree.captions(listing) == [("a", "cat")]
    assert "b.jpg or b.png" in listing.skipped[0].reason


def test_the_dataset_config_of_musubi_tuner(tree):
    tree.touch("v/a.mp4", "v/s.png", "v/cache/x.mp4", "depth/a.mov", "more/b.mp4")
    tree.write("v/a.txt", "not this")
    tree.write("v/a.cap", "a cat")
    tree.write("lists/m.jsonl", {"video_path": "more/b.mp4", "caption": "a dog"})
    config = """
        [general]
        caption_extension = ".cap"
        resolution = [960, 544]
        [[datasets]]
        video_directory = "v"
        control_directory = "depth"
        num_repeats = 2
        [[datasets]]
        video_jsonl_file = 'lists\\m.jsonl'
    """
    listing = tree.read("dataset.toml", config)
    assert tree.captions(listing) == [("v/a.mp4", "a cat"), ("more/b.mp4", "a dog")]
    assert listing.records[0].extras == {"control": str(tree.root / "depth" / "a.mov")}
    assert "does not set resolution, num_repeats" in listing.notes[0]


def test_the_dataset_config_of_sd_scripts(tree):
    tree.touch("dog/a.png", "dog/b.png", "all/c.png")
    tree.write("dog/a.caption", "a shs dog runs")
    tree.write("meta.json", {"c": {"caption": "a cat"}})
    config = """
        [[datasets]]
        [[datasets.subsets]]
        image_dir = "dog"
        class_tokens = "shs dog"
        [[datasets.subsets]]
        image_dir = "all"
        metadata_file = "meta.json"
    """
    expected = [("dog/a.png", "a shs dog runs"), ("dog/b.png", "shs dog"), ("all/c.png", "a cat")]
    assert tree.captions(tree.read("dataset.toml", config)) == expected


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ("learning_rate = 1e-4", r"no \[\[datasets\]\] table"),
        ('[[datasets]]\nimage_directory = "C:\\Users"', "not valid TOML.*line 2"),
        ('[[datasets]]\nimage_directory = "gone"', "there is no .*gone"),
        ("[[datasets]]\nimage_directory = 3", "image_directory is not text"),
        ("[[datasets]]\nbatch_size = 1", "names no files"),
    ],
)
def test_a_faulty_dataset_config_is_explained(tree, config, fault):
    with pytest.raises(ReeltrainError, match=rf"dataset\.toml: .*{fault}"):
        tree.read("dataset.toml", config)
