import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reeltrain.data.media.read import frame_times, probe, read_frames
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from tests.media.samples import count_to, encode, numbered, numbers_in

COUNT, SIZE = 150, (32, 48)
NTSC = Fraction(24000, 1001)
CLOSED = {"x264-params": "keyint=13:bframes=3:b-adapt=0:scenecut=0"}
OPEN = {"x264-params": "keyint=14:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
MPEG = {"g": "12", "bf": "2", "qmax": "4"}
UNEVEN = np.cumsum([0, *np.random.default_rng(0).integers(1, 5, COUNT - 1)]).tolist()
KINDS = {
    "closed.mp4": {"options": CLOSED, "rate": NTSC},
    "open.mp4": {"options": OPEN},
    "late.mkv": {"options": OPEN, "rate": NTSC, "stamps": range(500, 500 + COUNT)},
    "fragments.mp4": {"options": CLOSED, "container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "open.ts": {"options": OPEN, "rate": NTSC, "stamps": range(77, 77 + COUNT)},
    "mpeg2.ts": {"codec": "mpeg2video", "options": MPEG, "rate": 25},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": MPEG, "rate": 25},
    "open.avi": {"options": OPEN},
    "mpeg4.avi": {"codec": "mpeg4", "options": MPEG},
    "dropped.avi": {"codec": "mpeg4", "options": {"g": "12", "qmax": "4"}, "stamps": UNEVEN},
    "closed.flv": {"options": CLOSED, "rate": 30},
    "wmv2.wmv": {"codec": "wmv2", "options": {"g": "12", "qmax": "4"}},
    "uneven.mp4": {"options": OPEN, "stamps": UNEVEN},
    "uneven.mkv": {"options": CLOSED, "stamps": UNEVEN, "rate": 30},
    "uneven.ts": {"options": OPEN, "stamps": UNEVEN},
    "refresh.mkv": {"options": {"x264-params": "keyint=20:intra-refresh=1:bframes=0"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=14:log-level=none:pools=none"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "20", "cpu-used": "8", "deadline": "realtime", "b": "200k"}},
    "bare.h264": {"options": CLOSED},
}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")

    @cache
    def make(name):
        source = count_to(folder / name, COUNT, **KINDS[name])
        # A source without a rate is never sought: this is sequential decoding.
        frames = read_frames(source, MediaInfo(48, 32, COUNT, None), range(COUNT), SIZE)
        assert numbers_in(frames) == list(range(COUNT))
        return source, probe(source), frames

    return make


@pytest.mark.parametrize("name", KINDS)
@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(start=st.integers(0, COUNT - 1), steps=st.lists(st.integers(0, 9), max_size=6))
def test_seeking_equals_sequential_decoding(clip, name, start, steps):
    source, info, frames = clip(name)
    indices = np.minimum(COUNT - 1 - start + np.cumsum([0, *steps]), COUNT - 1).tolist()
    assert np.array_equal(read_frames(source, info, indices, SIZE), frames[indices])


@pytest.mark.parametrize("name", KINDS)
def test_frames_appear_at_the_times_they_were_given(clip, name):
    source, info, _ = clip(name)
    rate, stamps = KINDS[name].get("rate", 16), np.array(KINDS[name].get("stamps", range(COUNT)))
    even = KINDS[name].get("stamps") is not UNEVEN
    assert info.frames == COUNT
    assert info.constant_rate == even or name == "mpeg2.mpg"  # its muxer mislabels some frames
    if even:
        assert info.fps == float(rate)
    else:
        assert info.fps == pytest.approx(COUNT * rate / (stamps[-1] - stamps[0]), rel=0.02)
    assert frame_times(source, info) == pytest.approx((stamps - stamps[0]) / float(rate), abs=0.0011)


def test_a_seek_in_a_program_stream_does_not_trust_the_first_timestamp(tmp_path):
    source = count_to(
        tmp_path / "a.mpg", COUNT, codec="mpeg2video", rate=25, options={"g": "9", "bf": "2", "qmax": "2"}
    )
    info = probe(source)
    for index in range(100, COUNT, 3):
        assert numbers_in(read_frames(source, info, [index], SIZE)) == [index]


def test_threads_read_the_same_frames(clip):
    jobs = [(name, start) for name in ["open.mp4", "uneven.mkv"] for start in range(0, COUNT - 5, 12)]
    clips = {name: clip(name) for name, _ in jobs}
    with ThreadPoolExecutor(4) as pool:
        windows = pool.map(lambda job: read_frames(*clips[job[0]][:2], range(job[1], job[1] + 5), SIZE), jobs)
    for (name, start), window in zip(jobs, windows, strict=True):
        assert np.array_equal(window, clips[name][2][start : start + 5])


@pytest.mark.parametrize("name", ["open.mp4", "open.ts", "uneven.mkv"])
@pytest.mark.parametrize("lie", [{"fps": 8.0}, {"fps": 16.5}, {"fps": 32.0}, {"frames": 400}, {"frames": 120}])
def test_a_manifest_that_lies_still_gets_the_right_frames(clip, name, lie):
    source, info, _ = clip(name)
    info = replace(info, constant_rate=True, **lie)
    assert numbers_in(read_frames(source, info, [70, 100], SIZE)) == [70, 100]


@pytest.mark.parametrize("name", ["open.mp4", "open.ts", "uneven.mkv", "bare.h264"])
def test_frames_that_a_manifest_invented_are_reported(clip, name):
    source, info, _ = clip(name)
    for indices in [[COUNT - 1, COUNT], [399]]:
        with pytest.raises(MediaError, match=rf"listed with 400 frames, but frame {indices[-1]} .* not there"):
            read_frames(source, replace(info, frames=400), indices, SIZE)
    with pytest.raises(MediaError, match="not there"):
        frame_times(source, replace(info, frames=400, constant_rate=False))


def test_joined_recordings_whose_clock_restarts_play_on(tmp_path):
    parts = [encode(tmp_path / f"{n}.ts", map(numbered, range(n, n + 60)), options=CLOSED) for n in (0, 60)]
    (tmp_path / "joined.ts").write_bytes(b"".join(Path(part.path).read_bytes() for part in parts))
    source = Source(str(tmp_path / "joined.ts"))
    info = probe(source)
    assert frame_times(source, info) == pytest.approx(np.arange(120) / 16)
    for indices in [[40], [59, 60], [100]]:
        assert numbers_in(read_frames(source, info, indices, SIZE)) == indices


def test_a_recording_that_begins_between_key_frames_starts_at_the_first_whole_picture(clip, tmp_path):
    data = Path(clip("mpeg2.ts")[0].path).read_bytes()
    (tmp_path / "cut.ts").write_bytes(data[188 * 12 :])
    source = Source(str(tmp_path / "cut.ts"))
    info = probe(source)
    assert COUNT - 13 <= info.frames < COUNT
    for index in [0, 90]:
        assert np.array_equal(read_frames(source, info, [index], SIZE)[0], clip("mpeg2.ts")[2][index - info.frames])


def looped(path, loops, size=(96, 128), length=20):
    """A long file at the cost of a short one: one group of noisy frames, stored over and over."""
    noise = np.random.default_rng(0).integers(0, 256, (length, 96, 128, 3), np.uint8)
    frames = [np.pad(frame, ((0, size[0] - 96), (0, size[1] - 128), (0, 0))) for frame in noise]
    short = encode(path.with_stem("short"), frames, options={"preset": "ultrafast", "qp": "30"})
    with av.open(short.path) as original, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(original.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in original.demux() if packet.size]
        for number, (data, is_keyframe) in enumerate(packets * loops):
            packet = av.Packet(data)
            packet.stream, packet.is_keyframe, packet.time_base = stream, is_keyframe, Fraction(1, 16)
            packet.pts = packet.dts = number
            container.mux(packet)
    return short, Source(str(path)), MediaInfo(size[1], size[0], length * loops, 16.0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes read as Linux reports them")
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi"])
def test_windows_of_a_long_file_read_a_small_part_of_it(tmp_path, suffix):
    short, source, info = looped(tmp_path / f"long{suffix}", loops=300)
    expected = read_frames(short, probe(short), [3, 5, 6, 19], SIZE)
    before = psutil.Process().io_counters().read_chars
    frames = read_frames(source, info, [3, 3005, 3006, 5999], SIZE)
    assert psutil.Process().io_counters().read_chars - before < Path(source.path).stat().st_size / 6
    assert np.array_equal(frames, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_a_window_of_large_frames_is_scaled_as_it_is_decoded(tmp_path):
    _, source, info = looped(tmp_path / "long.mp4", loops=200, size=(1080, 1920), length=10)
    script = f"""
from reeltrain.data.media.read import read_frames
from reeltrain.data.media.source import MediaInfo, Source
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
read_frames({source!r}, {info!r}, range(1505, 1565), (36, 64))
print(peak() - before)
"""
    kilobytes = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert kilobytes < 90_000  # the window's 60 frames take 186 MB as they are decoded, and twice that as RGB
