"""A prepared reel for the tests of the dataset's screen, read with nothing of the product's."""

import csv
import io
import re
import shutil
import subprocess
from html import unescape

import av
import numpy as np
import pytest

from reeltrain.data.media.write import Sound, write_video
from tests.prepare.reels import scene
from tests.support.runs import COMMAND

SHOTS = [(0, 40), (40, 50), (50, 90)]
BEEP = 2.4, 2.6


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """`raw/reel.mp4` has SHOTS at 25 fps, of which the second is too short, and is silent but for a BEEP."""
    folder = tmp_path_factory.mktemp("prepared")
    frames = np.concatenate([scene(seed, end - start, speed=3) for seed, (start, end) in enumerate(SHOTS)])
    times = np.arange(16_000 * len(frames) // 25) / 16_000
    beep = 0.5 * np.sin(2 * np.pi * 440 * times) * (times >= BEEP[0]) * (times < BEEP[1])
    write_video(folder / "raw/reel.mp4", frames, 25, Sound(np.stack([beep, beep]).astype(np.float32), 16_000))
    (folder / "raw/reel.txt").write_text("a pan")
    subprocess.run([*COMMAND, "prepare", "raw", "--out", "set", "--captioner", "none"], cwd=folder, check=True)
    assert ranges(folder / "set") == SHOTS
    return folder


def copy_of(prepared, folder):
    return shutil.copytree(prepared, folder, dirs_exist_ok=True) / "set"


def sheet(dataset):
    with open(dataset / "metadata.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_sheet(dataset, rows):
    with open(dataset / "metadata.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, {name: 0 for row in rows for name in row})
        writer.writeheader()
        writer.writerows(rows)


def cells(dataset):
    return [{name: cell for name, cell in row.items() if name != "row_id"} for row in sheet(dataset)]


def column(dataset, name):
    return [row[name] for row in sheet(dataset)]


def ranges(dataset):
    return [(int(row["start_frame"]), int(row["end_frame"])) for row in sheet(dataset)]


def crop_of(row):
    return tuple(int(row[f"crop_{side}"]) for side in ("left", "top", "width", "height") if row[f"crop_{side}"])


def keys_in(screen):
    return re.findall('data-key="(.*?)"', screen)


def links_in(screen, attribute):
    return [unescape(link) for link in re.findall(f' {attribute}="(/clip.*?)"', screen)]


def frames_of(video):
    with av.open(io.BytesIO(video)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


def numbers_of(frames, among):
    """Returns the place in `among` of the picture that is nearest to each frame."""
    return [int(np.abs(among - frame).mean((1, 2, 3)).argmin()) for frame in frames]
