from pathlib import Path

import pytest

from reeltrain.data.media.content import frame_files, is_litter
from reeltrain.data.media.source import MediaError


@pytest.mark.parametrize(
    "name", [".DS_Store", "._a.mp4", "Thumbs.db", "Desktop.ini", "__MACOSX", "@eaDir", ".ipynb_checkpoints", "~$a.csv"]
)
def test_system_files_are_litter(name):
    assert is_litter(name)


@pytest.mark.parametrize("name", ["a.mp4", "_a.mp4", "thumbs.png", "@cat.jpg", "take.1.mp4"])
def test_ordinary_names_are_not_litter(name):
    assert not is_litter(name)


@pytest.mark.parametrize(
    "names",
    [
        ["z_frames_2.jpg", "a_frames_10.jpg", "m_frames_011.x.jpg"],
        ["2.png", "10.PNG", "0100.png"],
        ["Frame2.png", "frame10.png", "frame²5.png"],
        ["cam_1.9.png", "cam_1.10.png"],
        ["a_1.png", "a_2.png", "b_1.png"],
        ["shot.png", "shot (2).png", "shot (10).png"],
    ],
)
def test_frames_come_in_playing_order_without_litter(tmp_path, names):
    for name in [*reversed(names), "._1.png", "Thumbs.db", "caption.txt"]:
        (tmp_path / name).touch()
    (tmp_path / "folder.png").mkdir()
    assert [Path(file) for file in frame_files(str(tmp_path))] == [tmp_path / name for name in names]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(MediaError, match=r"gone.*cannot be listed"):
        frame_files(str(tmp_path / "gone"))
