"""Sound against the frames of the same file: a beep starts with a flash."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry
from reeltrain.data.cache.folder import Memo
from reeltrain.data.clips import ClipSampler
from reeltrain.data.config import DataConfig
from reeltrain.data.examples import example_of
from reeltrain.data.media import read
from reeltrain.data.media.sound import has_sound, read_sound
from reeltrain.data.media.source import MediaError, Source
from reeltrain.data.media.write import Sound, write_video
from reeltrain.data.sound import listen, with_sound
from reeltrain.sampling.inputs import open_item

RATE, PITCH, FLASH, SECONDS = 16_000, 1000, 4.0, 6


def write(path, codec="aac", rate=48_000, layout="stereo", start=0.0, sound_from=0.0, gap=None, level=0.5, fps=25):
    """The file's clock begins at `start`, and the flash comes `FLASH` seconds after its first frame."""
    with av.open(path, "w") as file:
        video = file.add_stream("mpeg4" if path.suffix == ".avi" else "libx264", rate=fps, options={"g": "12"})
        video.width, video.height, track = 32, 32, file.add_stream(codec, rate=rate, layout=layout)
        packets = []
        for number in range(round(SECONDS * fps)):
            pixels = np.full((32, 32, 3), 255 * (FLASH <= number / fps < FLASH + 0.4), np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = round(start * fps) + number, 1 / Fraction(fps)
            packets += video.encode(frame)
        times = np.arange(round(sound_from * rate), SECONDS * rate) / rate
        wave = level * np.sin(2 * np.pi * PITCH * times) * ((times >= FLASH) & (times < FLASH + 0.4))
        frame = av.AudioFrame.from_ndarray(
            np.tile(wave.astype(np.float32), (track.layout.nb_channels, 1)), "fltp", layout
        )
        frame.sample_rate, frame.pts, frame.time_base = rate, round((start + sound_from) * rate), Fraction(1, rate)
        heard = [*track.encode(frame), *track.encode(None)]
        packets += [one for one in heard if not (gap and gap[0] < one.pts * one.time_base < gap[1])]
        for packet in sorted([*packets, *video.encode(None)], key=lambda one: one.dts * one.time_base):
            file.mux(packet)
    return Source(str(path))


def onset(wave):
    return np.argmax(np.abs(wave[0]) > 0.15) / RATE


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("primed.mp4", {}),
        ("cut-by-an-edit-list.mp4", {"sound_from": -0.6}),
        ("late-sound.mp4", {"sound_from": 3.3, "rate": 44_100}),
        ("late-start.mov", {"start": 2, "codec": "pcm_s16le", "layout": "mono", "rate": 22_050}),
        ("broadcast.ts", {"start": 1000, "codec": "ac3", "layout": "5.1(side)"}),
        ("opus.mkv", {"codec": "libopus", "sound_from": 0.3}),
        ("with-a-gap.mkv", {"codec": "flac", "gap": (3.2, 3.7)}),
        ("old.avi", {"codec": "pcm_s16le", "rate": 11_025}),
    ],
)
def test_the_beep_comes_with_the_flash(name, options, tmp_path):
    source = write(tmp_path / name, **options)
    info = read.probe(source)
    flash = np.argmax(read.read_frames(source, info, range(info.frames), (2, 2))[:, 0, 0, 0] > 128) / info.fps
    assert has_sound(source, info)
    for start in (0, 3.0, 3.96):
        wave = read_sound(source, start, 5, RATE)
        assert wave.shape == (2, 5 * RATE)
        assert start + onset(wave) == pytest.approx(flash, abs=0.003)
        assert 0.4 < np.abs(wave[1]).max() < 0.65, "at its own level, however many channels it has"


@pytest.mark.parametrize(
    ("fps", "keys"),
    [(25, {"fps": 16}), (25, {"fps": 16, "speed": 1.5}), (25, {"stride": 3}), (Fraction(24_000, 1001), {"fps": 24})],
    ids=["resampled", "sped up", "strided", "NTSC"],
)
def test_a_clips_sound_is_that_of_its_window(fps, keys, tmp_path):
    write(tmp_path / "a.mp4", fps=fps)
    config = DataConfig(frames=round(2.6 * keys.get("fps", 8)), window="tiled", **keys)
    [item], _ = listen([open_item(tmp_path / "a.mp4")], Memo(tmp_path / "memo"))
    sampler, item = ClipSampler(config, Geometry()), replace(item, tile=1)
    example = with_sound(example_of(sampler, item, 0), sampler, item, 0)
    wave, flash = example.sound.load(RATE).numpy(), np.argmax(example.clip.load()[0, :, 0, 0].numpy() > 0)
    assert wave.shape[1] == pytest.approx(example.shape.frames / example.fps * RATE, abs=1)
    assert flash > 0
    assert (flash - 1) / example.fps - 0.02 < onset(wave) < flash / example.fps + 0.02
    assert np.abs(np.fft.rfft(wave[0], RATE * 3)).argmax() / 3 == pytest.approx(PITCH, rel=0.01)


def test_silent_tracks_stills_and_clips_that_are_spread_thin_have_no_sound(tmp_path):
    write(tmp_path / "silent.mp4", level=0)
    write(tmp_path / "loud.mp4")
    write_video(tmp_path / "none.mp4", np.zeros((3, 16, 16, 3), np.uint8), 8)
    write_video(tmp_path / "still.png", np.zeros((1, 16, 16, 3), np.uint8), 8)
    items, _ = listen([open_item(file) for file in sorted(tmp_path.iterdir())], Memo(tmp_path / "memo"))
    assert [item.has_sound for item in items] == [True, False, False, False]
    sampler = ClipSampler(DataConfig(frames=9, fps=24, window="spread"), Geometry())
    assert with_sound(Example(sampler.shape(items[0], 0)), sampler, items[0], 0).sound is None


def test_damage_inside_the_window_is_refused(tmp_path):
    source = write(tmp_path / "a.mp4")
    with av.open(source.path) as file:
        packet = next(one for one in file.demux(audio=0) if one.pts * one.time_base > FLASH + 0.1)
    with open(source.path, "r+b") as file:
        file.seek(packet.pos)
        file.write(b"\x7f" * packet.size)
    with pytest.raises(MediaError, match=r"damaged at 4\.1 s"):
        read_sound(source, 3, 2, RATE)
    assert not read_sound(source, 0, 2, RATE).any()


def test_a_written_video_has_its_sound_in_step(tmp_path):
    times = np.arange(24_000) / 24_000
    wave = (0.5 * np.sin(2 * np.pi * PITCH * times) * (times > 0.5)).astype(np.float32)
    write_video(tmp_path / "a.mp4", np.zeros((8, 16, 16, 3), np.uint8), 8, Sound(np.stack([wave, 0 * wave]), 24_000))
    heard = read_sound(Source(str(tmp_path / "a.mp4")), 0, 1, RATE)
    assert onset(heard) == pytest.approx(0.5, abs=0.002)
    assert np.abs(heard[1]).max() < 0.01
