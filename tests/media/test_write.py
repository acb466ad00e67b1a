from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.media.write import write_video


def ramp(count, height=32, width=48):
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = np.array([[200, 30 + 4 * number, 30] for number in range(count)])[:, None, None]
    return frames


@pytest.mark.parametrize(("count", "height", "width", "stored"), [(9, 32, 48, (32, 48)), (1, 31, 47, (32, 48))])
def test_mp4_is_tagged_bt709_h264_that_starts_fast(tmp_path, count, height, width, stored):
    path, frames = tmp_path / "new" / "a.MP4", ramp(count, height, width)
    write_video(path, frames, 24000 / 1001)
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", Fraction(24000, 1001))
        assert (stream.colorspace, stream.color_range, stream.color_primaries, stream.color_trc) == (1, 1, 1, 1)
        decoded = list(container.decode(stream))
    assert [(frame.height, frame.width) for frame in decoded] == [stored] * count
    luma = np.array([frame.to_ndarray()[: stored[0]].mean() for frame in decoded])
    assert luma == pytest.approx(16 + 219 / 255 * frames[:, 0, 0] @ [0.2126, 0.7152, 0.0722], abs=1.5)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert list(path.parent.iterdir()) == [path]


def test_a_relative_name_is_not_taken_for_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        Path("run:1").mkdir()
    except OSError:
        pytest.skip("this file system allows no colon in a name")
    write_video(Path("run:1/a.mp4"), ramp(2), 8)
    assert (tmp_path / "run:1" / "a.mp4").stat().st_size > 0


@pytest.mark.parametrize(("count", "fps", "kept"), [(48, 16, 48), (48, 24, 48), (48, 120, 20), (1, 10, 1)])
def test_gif_loops_and_lasts_as_long_as_the_clip(tmp_path, count, fps, kept):
    write_video(tmp_path / "a.gif", ramp(count), fps)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.info["loop"] == 0
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert (len(durations), sum(durations)) == (kept, 1000 * count / fps)
    assert min(durations) >= 20


def test_gif_of_a_motionless_clip_keeps_its_duration(tmp_path):
    write_video(tmp_path / "a.gif", ramp(1).repeat(8, axis=0), 8)
    with Image.open(tmp_path / "a.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 1000


def test_png_holds_one_frame_as_it_is_and_several_row_by_row(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (3, 5, 7, 3), np.uint8)
    write_video(tmp_path / "one.png", frames[:1], 16)
    write_video(tmp_path / "three.png", frames, 16)
    assert np.array_equal(Image.open(tmp_path / "one.png"), frames[0])
    expected = np.vstack([np.hstack(frames[:2]), np.hstack([frames[2], 0 * frames[2]])])
    assert np.array_equal(Image.open(tmp_path / "three.png"), expected)


def test_bad_requests_are_refused_and_leave_nothing(tmp_path):
    with pytest.raises(ReeltrainError, match=r"a\.avi.*\.mp4, \.gif, \.png"):
        write_video(tmp_path / "a.avi", ramp(2), 8)
    with pytest.raises(ValueError, match="float32"):
        write_video(tmp_path / "a.mp4", ramp(2).astype(np.float32), 8)
    (tmp_path / "taken.mp4").mkdir()
    with pytest.raises(ReeltrainError, match=r"Cannot write .*taken\.mp4"):
        write_video(tmp_path / "taken.mp4", ramp(2), 8)
    assert [path.name for path in tmp_path.iterdir()] == ["taken.mp4"]
