"""Every way of writing a mask gives the pixels of the same mask in white on black."""

import json
import logging

import av
import numpy as np
import pytest
import torch
from PIL import Image

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import load_dataset
from reeltrain.sampling.inputs import _mask
from tests.support.clips import pattern, write_clip
from tests.support.runs import shared

INSIDE = np.zeros((48, 48), np.uint8)
INSIDE[6:30, 12:36] = 1
SHAPE = Shape(5, 32, 32)


def rgba(colour, behind=0, opacity=255):
    return Image.fromarray(np.dstack([np.where(INSIDE[..., None], colour, [behind] * 3), opacity * INSIDE]).astype("B"))


def palette(colours, indices=INSIDE, **info):
    image = Image.frombytes("P", INSIDE.shape, indices.tobytes())
    image.putpalette(colours)
    image.info |= info
    return image


KINDS = {
    "white on transparent": rgba(255),
    "white throughout, with opacity": rgba(255, behind=255),
    "grey with opacity": rgba(255).convert("LA"),
    "a cut-out": rgba(pattern(1, 48, 48, 0)[0]),
    "a faint red brush": rgba([255, 0, 0], opacity=100),
    "a hole in black": Image.fromarray(np.dstack([0 * INSIDE] * 3 + [255 - 255 * INSIDE])),
    "a palette": palette([0, 0, 0, 128, 0, 0]),
    "two objects": palette([0, 0, 0, 128, 0, 0, 0, 128, 0], INSIDE * (1 + (np.arange(48) > 20)).astype("B")),
    "a palette without black": palette([68, 1, 84, 253, 231, 37]),
    "a black palette": palette([0] * 6),
    "a palette that starts with white": palette([255] * 3 + [0] * 3, 1 - INSIDE),
    "a transparent entry": palette([255] * 6, transparency=0),
    "blue on black": Image.fromarray(np.dstack([0 * INSIDE, 0 * INSIDE, 255 * INSIDE])),
    "0 and 1": Image.fromarray(INSIDE),
    "0 and 38": Image.fromarray(38 * INSIDE),
    "0 and 1 in 16 bits": Image.fromarray(INSIDE.astype(np.uint16)),
    "0 and 255 in 16 bits": Image.fromarray(255 * INSIDE.astype(np.uint16)),
    "one bit": Image.fromarray(INSIDE > 0),
}


@pytest.fixture
def load(tmp_path):
    def dataset(mask, length=5, **keys):
        if not (clip := tmp_path / "clip.mp4").exists():
            write_clip(clip, frames=length, size=(48, 48))
        (tmp_path / "list.jsonl").write_text(json.dumps({"path": str(clip), "caption": "a", "mask": str(mask)}))
        config = DataConfig(path=tmp_path / "list.jsonl", resolution=32, **keys)
        cache = CacheFolder(tmp_path / "cache")
        return load_dataset(config, Geometry(), ConditioningConfig(text={}), cache, paired_roles=["mask"])

    return dataset


def trained(dataset):
    return dataset.example(dataset.items[0], 0).paired["mask"]


def asked(file):
    return _mask(file, SHAPE, DataConfig(), logging.getLogger(__name__).warning)


def write_frames(file, frames, pixel_format):
    with av.open(file, "w") as container:
        stream = container.add_stream("png", rate=16, width=48, height=48, pix_fmt=pixel_format)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), pixel_format)))
        container.mux(stream.encode())
    return file


@pytest.fixture
def right(tmp_path):
    Image.fromarray(255 * INSIDE).save(tmp_path / "right.png")
    return tmp_path / "right.png"


@pytest.mark.parametrize("kind", KINDS)
def test_training_and_sampling_read_an_image_as_white_on_black(kind, load, right, tmp_path):
    KINDS[kind].save(file := tmp_path / "mask.png")
    wanted = trained(load(right)).load()
    assert wanted[:, :, 12, 16].min() == 1 == -wanted[:, :, 28, 2].max()
    assert torch.equal(trained(load(file)).load(), wanted)
    assert torch.equal(asked(file).load(), wanted)


def test_videos_and_folders_of_frames_are_read_alike(load, right, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(5):
        KINDS["a palette"].save(tmp_path / "frames" / f"{number:05d}.png")
    labels = write_frames(tmp_path / "labels.mov", [INSIDE] * 5, "gray")
    cut_out = write_frames(tmp_path / "cut-out.mov", [KINDS["a cut-out"]] * 5, "rgba")
    for mask in (tmp_path / "frames", labels, cut_out):
        assert torch.equal(trained(load(mask)).load(), trained(load(right)).load()), mask


@pytest.mark.parametrize("name", ["mask-alpha.png", "mask-labels.png"])
def test_the_masks_of_other_tools(name):
    assert torch.equal(asked(shared(f"inputs/{name}")).load(), asked(shared("inputs/mask-right.png")).load())


def test_a_stored_run_keeps_its_reading_and_only_other_pixels_get_another_cache_key(load, right, tmp_path):
    KINDS["white on transparent"].save(file := tmp_path / "mask.png")
    assert trained(load(file, reader_version=1)).load().min() == 1
    assert trained(load(file, reader_version=1)).key != trained(load(file)).key
    assert trained(load(right, reader_version=1)).key == trained(load(right)).key


def test_a_soft_mask_keeps_its_greys(load, tmp_path):
    Image.fromarray(np.tile(np.arange(48, dtype=np.uint8) * 2, (48, 1))).save(tmp_path / "soft.png")
    assert trained(load(tmp_path / "soft.png")).load().max() == pytest.approx(94 / 127.5 - 1, abs=0.02)


@pytest.mark.parametrize("mode", ["L", "RGBA", "P"])
def test_an_empty_mask_is_named(mode, load, tmp_path, caplog):
    Image.new(mode, (48, 48)).save(file := tmp_path / "empty.png")
    dataset = load(file)
    assert (list(dataset.items), [f"{file} is empty" in skip.reason for skip in dataset.skipped]) == ([], [True])
    asked(file)
    assert f"{file} is empty" in caplog.text


def test_a_window_in_which_the_mask_is_empty_is_left_out(load, tmp_path):
    file = write_frames(tmp_path / "late.mov", [0 * INSIDE] * 20 + [255 * INSIDE] * 20, "gray")
    for _ in ("read", "remembered"):
        dataset = load(file, 40, frames=20)
        assert [item.tile for item in dataset.items] == [1]
        assert "is empty in frames 0 to 20" in dataset.skipped[0].reason
