"""Which frames and pixels the model gets, read back from files in which they are painted."""

import json
from collections import Counter
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import load_dataset
from tests.support.clips import write_clip

CAUSAL = Geometry(16, Shape(4, 8, 8), Shape(1, 2, 2))


def write_counter(path, count, fps, times=None):
    """Frame k has the grey level 2k."""
    with av.open(str(path), "w") as container:
        order = container.add_stream("ffv1", rate=Fraction(fps).limit_denominator(1001))
        order.width, order.height, order.pix_fmt = 32, 16, "bgr0"
        order.codec_context.time_base = Fraction(1, 1000)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), 2 * number, np.uint8))
            frame.pts, frame.time_base = round(1000 * (times[number] if times else number / fps)), Fraction(1, 1000)
            container.mux(order.encode(frame))
        container.mux(order.encode())
    path.with_suffix(".txt").write_text("counting")
    return path


@pytest.fixture
def load(tmp_path_factory):
    cache = CacheFolder(tmp_path_factory.mktemp("cache"))
    return lambda path, geometry=CAUSAL, **keys: load_dataset(
        DataConfig(path=path, **keys), geometry, ConditioningConfig(text={}), cache
    )


def numbers(dataset, variant=0):
    return [(dataset.clip_sampler.clip(item, variant).read(item)[:, 0, 0, 0] // 2).tolist() for item in dataset.items]


@pytest.mark.parametrize(
    ("count", "fps", "keys", "expected"),
    [
        (40, 24, {}, [[0, 1, 2, 3, 4]]),
        (40, 24, {"fps": 16}, [[0, 1, 3, 4, 6]]),
        (40, 8, {"fps": 16}, [[0, 0, 1, 1, 2]]),
        (40, 24000 / 1001, {"fps": 24}, [[0, 1, 2, 3, 4]]),
        (40, 24, {"stride": 3}, [[0, 3, 6, 9, 12]]),
        (40, 24, {"speed": 2}, [[0, 2, 4, 6, 8]]),
        (10, 24, {"speed": 4}, [[0, 2, 4, 6, 8]]),
        (41, 24, {"window": "spread"}, [[0, 10, 20, 30, 40]]),
        (12, 24, {"window": "tiled"}, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [7, 8, 9, 10, 11]]),
        (8, 24, {"frames": 9}, [[0, 1, 2, 3, 4]]),
        (3, 24, {"frames": 9, "short_clips": "stretch"}, [[0, 0, 0, 1, 1, 1, 2, 2, 2]]),
        (49, 16, {"frames": 49, "fps": 16}, [list(range(49))]),
    ],
)
def test_frames(load, tmp_path, count, fps, keys, expected):
    assert (
        numbers(load(write_counter(tmp_path / "a.mkv", count, fps), **{"frames": 5, "window": "first", **keys}))
        == expected
    )


def test_a_variable_rate_is_resampled_by_timestamps(load, tmp_path):
    times = [0, 0.05, 0.1, 0.15, 0.2, 0.5, 0.55, 0.6, 0.9, 1.0]
    assert numbers(load(write_counter(tmp_path / "a.mkv", 10, 20, times), fps=10, frames=9)) == [
        [0, 2, 4, 4, 4, 5, 7, 7, 7]
    ]


def test_a_manifests_range_bounds_the_clip(load, tmp_path):
    write_counter(tmp_path / "a.mkv", 40, 24)
    (tmp_path / "list.csv").write_text("path,text,start_frame,end_frame\na.mkv,x,10,16\na.mkv,y,35,99\na.mkv,z,50,60\n")
    dataset = load(tmp_path / "list.csv", frames=9)
    assert numbers(dataset) == [[10, 11, 12, 13, 14], [35, 36, 37, 38, 39]]
    assert "starts at frame 50" in dataset.skipped[0].reason


def test_random_windows_reach_both_ends(load, tmp_path):
    dataset = load(write_counter(tmp_path / "a.mkv", 12, 24), frames=5, window="random")
    windows = [numbers(dataset, variant)[0] for variant in range(24)]
    assert {tuple(window) for window in windows} == {tuple(range(start, start + 5)) for start in range(8)}


def test_a_short_clip_is_skipped_with_what_it_becomes(load, tmp_path):
    dataset = load(write_counter(tmp_path / "a.mkv", 101, 24000 / 1001), fps=16, frames=81, short_clips="skip")
    assert "101 frames at 23.976 fps become 68" in dataset.skipped[0].reason
    assert len(numbers(load(tmp_path / "a.mkv", fps=16, frames=81))[0]) == 65


@pytest.fixture
def ramp(tmp_path):
    """A still in which each pixel's red level is four times its column."""
    pixels = np.zeros((16, 64, 3), np.uint8)
    pixels[..., 0] = 4 * np.arange(64)
    Image.fromarray(pixels).save(tmp_path / "ramp.png")
    (tmp_path / "ramp.txt").write_text("a ramp")
    return tmp_path / "ramp.png"


def columns(dataset, variant):
    (item,) = dataset.items
    return (dataset.clip_sampler.clip(item, variant).read(item)[0, 0, :, 0] // 4).tolist()


def test_centre_crop_and_both_flips_in_two_variants(load, ramp):
    dataset = load(ramp, resolution=(16, 16), flip=True)
    assert dataset.clip_sampler.useful_variants == 2
    assert sorted(columns(dataset, variant) for variant in (0, 1)) == [list(range(24, 40)), list(range(39, 23, -1))]


def test_random_crops_cover_the_frame(load, ramp):
    dataset = load(ramp, resolution=(16, 16), crop="random")
    assert {column for variant in range(100) for column in columns(dataset, variant)} == set(range(64))


def test_resolutions_follow_their_weights(load, ramp):
    buckets = load(ramp, resolutions={64: 3, 128: 1}).buckets(400)
    assert [buckets[Shape(1, 32, 128)], buckets[Shape(1, 64, 256)]] == pytest.approx([300, 100], abs=5)


def test_random_aspect_length_and_the_size_of_stills(load, tmp_path):
    write_clip(tmp_path / "a.mp4", frames=17, size=(64, 64))
    write_clip(tmp_path / "b.png", size=(64, 64))
    lengths = Counter(shape.frames for shape in load(tmp_path / "a.mp4", random_length=0.3).buckets(300).elements())
    assert lengths.keys() == {5, 9, 13, 17}
    assert lengths[17] == pytest.approx(210, abs=5)
    aspects = {
        shape.height / shape.width for shape in load(tmp_path / "b.png", resolution=256, random_aspect=1).buckets(99)
    }
    assert 1 / 2.7 < min(aspects) < 0.5 < 2 < max(aspects) < 2.7
    assert load(tmp_path, resolution=32, image_resolution=128).buckets(1).keys() == {(17, 32, 32), (1, 128, 128)}
    assert load(tmp_path, resolution=128, max_pixels=48 * 48).buckets(1).keys() == {(17, 48, 48), (1, 48, 48)}


def test_datasets_have_their_own_repeats_and_triggers(load, tmp_path):
    write_clip(tmp_path / "one/a.mp4", "A <b>Kite</b> http://example.com")
    write_clip(tmp_path / "one/b.png", "a sks mug")
    write_clip(tmp_path / "one/c.png", None)
    write_clip(tmp_path / "two/d.png", "a mug")
    write_clip(tmp_path / "two/e.png", None)
    dataset = load(
        tmp_path / "one",
        trigger="sks",
        repeats=2,
        video_repeats=3,
        clean_captions=True,
        more=[{"path": tmp_path / "two"}],
    )
    expected = [(("sks, a kite",), 6), (("a sks mug",), 2), (("sks",), 2), (("a mug",), 1)]
    assert [(item.captions, item.repeats) for item in dataset.items] == expected
    assert [(skip.path, "no caption" in skip.reason) for skip in dataset.skipped] == [
        (str(tmp_path / "two/e.png"), True)
    ]


def test_the_split_keeps_windows_and_copies_of_a_video_together(load, tmp_path):
    for seed in range(10):
        for copy in "ab":
            write_clip(tmp_path / f"{seed}{copy}.mp4", frames=10, size=(16, 16), seed=seed)

    def videos(items):
        return {item.record.source.path[-6] for item in items}

    splits = [load(tmp_path, held_out=0.3, window="tiled", frames=5, seed=seed) for seed in (0, 0, 1)]
    assert (len(splits[0].held_out), len(splits[0].items)) == (12, 28)
    assert not videos(splits[0].held_out) & videos(splits[0].items)
    assert videos(splits[0].held_out) == videos(splits[1].held_out) != videos(splits[2].held_out)
    assert len(load(tmp_path, limit=7).items) == 7


def test_the_file_wins_over_the_manifest_unless_that_is_trusted(load, tmp_path):
    write_clip(tmp_path / "a.mp4", frames=9)
    row = {"path": "a.mp4", "cap": ["one", "two"], "fps": 16, "duration": 2, "resolution": {"height": 64, "width": 96}}
    (tmp_path / "list.json").write_text(json.dumps([row]))
    assert load(tmp_path / "list.json").buckets(1).keys() == {(9, 32, 32)}
    assert load(tmp_path / "list.json", trust_manifest=True).buckets(1).keys() == {(29, 64, 96)}


def test_large_frames_get_fewer_of_them_and_stills_their_own_sides(load, tmp_path):
    write_clip(tmp_path / "video.mp4", frames=17, size=(64, 64))
    write_clip(tmp_path / "still.png", size=(64, 64))
    sides = {"resolutions": {32: 1, 64: 1}, "image_resolution": {16: 1, 48: 1}}
    dataset = load(tmp_path, frames=17, max_clip_pixels=20 * 32 * 32, **sides)
    assert set(dataset.buckets(4)) == {(17, 32, 32), (5, 64, 64), (1, 16, 16), (1, 48, 48)}
    for item in dataset.items:
        assert all(dataset.clip_sampler.clip(item, n).shape == dataset.clip_sampler.shape(item, n) for n in range(4))


def test_a_share_of_short_videos_is_skipped(load, tmp_path):
    for seed in range(60):
        write_clip(tmp_path / f"{seed}.mp4", frames=2, size=(16, 16), seed=seed)
    assert 7 <= len(load(tmp_path, short_clips="skip", skip_share=0.25).skipped) <= 23


@pytest.mark.parametrize(
    ("count", "keys", "starts"),
    [
        (100, {"frames": 41}, [0, 29, 59]),
        (100, {"frames": 41, "window": "first"}, [0]),
        (50, {"frames": 41}, [0]),
        (100, {"frames": 81, "max_clip_pixels": 41 * 16 * 32}, [0, 29, 59]),
        (48, {"frames": 1}, [0, 23, 47]),
    ],
    ids=["long", "asked for", "hardly longer", "fewer frames for its size", "stills"],
)
def test_all_of_a_long_clip_is_used_by_default(count, keys, starts, load, tmp_path):
    windows = numbers(load(write_counter(tmp_path / "a.mkv", count, 16), **keys))
    assert windows == [list(range(start, start + min(keys["frames"], 41))) for start in starts]


def test_clips_that_repeat_frames_are_counted(load, tmp_path):
    for name, fps in (("slow", 2), ("even", 16), ("fast", 30)):
        write_counter(tmp_path / f"{name}.mkv", 10, fps)
    [note] = load(tmp_path, fps=16, frames=9).notes
    assert note.startswith("1 of 3 clips repeat frames")
    assert "slow.mkv, at 2 fps" in note
    assert load(tmp_path, frames=9).notes == []
