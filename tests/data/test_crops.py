"""A manifest's crop, against the same pixels cut out beforehand."""

import json

import numpy as np
import pytest
from PIL import Image

from reeltrain.data.media import read
from reeltrain.data.media.source import Box, Source
from tests.support.clips import pattern, write_clip
from tests.support.runs import QUICK, metrics, train

HEADER = "path,caption,crop_left,crop_top,crop_width,crop_height,mask\n"


def test_a_cropped_row_and_its_mask_train_as_files_that_were_cropped(wan, tmp_path, command):
    picture, mask = pattern(1, 64, 80, 0)[0], np.zeros((128, 160), np.uint8)
    mask[:, :60] = 255
    for name, pixels in {"a": picture, "am": mask, "b": picture[8:40, 16:64], "bm": mask[16:80, 32:128]}.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    (tmp_path / "a.csv").write_text(f"{HEADER}a.png,x,16,8,48,32,am.png\n")
    (tmp_path / "b.csv").write_text(f"{HEADER}b.png,x,,,,,bm.png\n")
    first, second = (train(wan, tmp_path / f"{name}.csv", tmp_path / name, "train.steps=1") for name in "ab")
    assert metrics(first, "loss") == metrics(second, "loss")
    (tmp_path / "a.csv").write_text(f"{HEADER}a.png,x,0,8,48,32,am.png\n")
    assert metrics(train(wan, tmp_path / "a.csv", tmp_path / "moved", "train.steps=1"), "loss") != metrics(
        first, "loss"
    )
    code, _, err = command("train", first, *QUICK)
    assert code == 1
    assert "range or crop" in err


@pytest.mark.parametrize("size", [(20, 32), (40, 64), (200, 320), (300, 480)])
def test_nothing_outside_a_crop_bleeds_in(size, tmp_path):
    Image.fromarray(np.pad(np.full((200, 320), 200, np.uint8), ((37, 41), (5, 0)))).save(tmp_path / "barred.png")
    source = Source(str(tmp_path / "barred.png"))
    frames = read.read_frames(source, read.probe(source), [0], size, Box(5, 37, 320, 200))
    assert frames.shape == (1, *size, 3)
    assert np.abs(frames.astype(int) - 200).max() <= 3


def test_a_wrong_crop_costs_its_row(tmp_path, command):
    write_clip(tmp_path / "a.mp4", None)
    crops = ["2,4,16,28", "20,0,16,16", "0,0,,16", "-1,0,8,8"]
    (tmp_path / "a.csv").write_text(HEADER + "".join(f"a.mp4,x,{crop},\n" for crop in crops))
    report = json.loads(command("check", tmp_path / "a.csv", "--json")[1])
    assert [(item["width"], item["height"]) for item in report["items"]] == [(16, 28)]
    for skip, text in zip(report["skipped"], ("no size", "whole pixels", "reaches to x=36"), strict=True):
        assert text in skip["reason"]
