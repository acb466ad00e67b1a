import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.stream import Disposition

from reeltrain.data.media.read import frame_times, probe, read_frames
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from tests.media.samples import COLOURS, add_silence, card, count_to, encode, numbered, numbers_in, quadrants, shown

FASTSTART = {"movflags": "+faststart"}


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("rate", [16, 24, Fraction(24000, 1001), Fraction(30000, 1001), Fraction(25, 2), 60])
def test_short_clips_have_their_exact_count_and_rate(tmp_path, suffix, rate):
    assert probe(count_to(tmp_path / f"a{suffix}", 9, rate=rate)) == MediaInfo(48, 32, 9, float(rate))


def test_constant_times_need_no_file():
    assert frame_times(Source("gone.mp4"), MediaInfo(8, 8, 3, 4.0)).tolist() == [0, 0.25, 0.5]


def test_one_frame_is_a_still(tmp_path):
    assert probe(count_to(tmp_path / "a.mp4", 1)) == MediaInfo(48, 32, 1, None)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_longer_sound_adds_no_frames(tmp_path, suffix):
    assert probe(count_to(tmp_path / f"a{suffix}", 9, audio_seconds=3)) == MediaInfo(48, 32, 9, 16.0)


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    source = count_to(tmp_path / "a.mp4", 60, stamps=range(-5, 55), options={"g": "12"})
    info, frames = shown(source)
    assert numbers_in(frames) == list(range(5, 60))
    assert info.notes == ("The header lists 60 frames, but 55 play.",)
    assert numbers_in(read_frames(source, info, [40], (32, 48))) == [45]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_an_interrupted_download_keeps_its_whole_frames(tmp_path, name):
    path = tmp_path / name
    settings = {"container_options": FASTSTART} if name == "a.mp4" else {}
    _, whole = shown(count_to(path, 80, options={"bf": "0", "qp": "5"}, **settings))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    info, frames = shown(path)
    assert 20 < info.frames < 70
    assert np.array_equal(frames, whole[: info.frames])
    assert any("The header" in note for note in info.notes)


def test_damage_in_the_middle_is_refused(tmp_path):
    source = count_to(tmp_path / "a.mp4", 80, options={"qp": "5"})
    data = bytearray(Path(source.path).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 1500] = bytes(1500)
    Path(source.path).write_bytes(data)
    with pytest.raises(MediaError, match=r"damaged after frame \d+\. Copy it again"):
        probe(source)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_display_matrix_turns_and_mirrors(tmp_path, turns, mirrored):
    source = encode(tmp_path / "a.mp4", [card()] * 2, prepare=lambda s: s.set_display_rotation(90 * turns, mirrored))
    expected = np.rot90(card(), turns)[:, :: -1 if mirrored else 1]
    _, frames = shown(source)
    assert frames[0].shape == expected.shape
    assert quadrants(frames[0]) == pytest.approx(quadrants(expected), abs=4)


@pytest.mark.parametrize(("degrees", "size"), [(0, (64, 32)), (90, (32, 64))])
def test_wide_pixels_widen_the_picture_before_it_turns(tmp_path, degrees, size):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    info = probe(encode(tmp_path / "a.mp4", [card()] * 2, prepare=prepare))
    assert (info.width, info.height) == size


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mkv", "ffv1", "yuv420p"),
        ("a.mkv", "ffv1", "yuv422p10le"),
        ("a.mkv", "ffv1", "gbrp12le"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.mov", "png", "rgb24"),
        ("a.y4m", "rawvideo", "yuv444p"),
    ],
)
def test_pixel_formats_at_an_odd_size(tmp_path, name, codec, pix_fmt):
    _, frames = shown(encode(tmp_path / name, [card(31, 47)] * 2, codec=codec, pix_fmt=pix_fmt))
    assert frames.shape == (2, 31, 47, 3)
    assert quadrants(frames[1]) == pytest.approx(COLOURS, abs=4)


def test_grey_and_palette_video(tmp_path):
    _, frames = shown(encode(tmp_path / "a.mkv", [numbered(5)] * 2, codec="ffv1", pix_fmt="gray"))
    assert frames[0] == pytest.approx(numbered(5).astype(int), abs=1)
    palette = np.full((256, 4), 255, np.uint8)
    palette[:4, 1:] = COLOURS
    entries = np.arange(4, dtype=np.uint8).reshape(2, 2).repeat(16, axis=0).repeat(24, axis=1)
    frame = av.VideoFrame.from_ndarray((entries, palette), format="pal8")
    _, frames = shown(encode(tmp_path / "a.mov", [frame], codec="png", pix_fmt="pal8"))
    assert quadrants(frames[0]) == pytest.approx(COLOURS, abs=1)


@pytest.mark.parametrize(("name", "codec", "pix_fmt"), [("a.mov", "png", "rgba"), ("a.webm", "libvpx-vp9", "yuva420p")])
def test_transparent_video_is_shown_over_black(tmp_path, name, codec, pix_fmt):
    opacity = np.array([255, 0, 128, 255], np.uint8)
    rgba = np.dstack([card(), opacity.reshape(2, 2).repeat(16, axis=0).repeat(24, axis=1)])
    source = encode(tmp_path / name, [rgba] * 40, codec=codec, pix_fmt=pix_fmt, options={"g": "8"})
    info = probe(source)
    assert quadrants(read_frames(source, info, [37], (16, 24))[0]) == pytest.approx(
        COLOURS * (opacity[:, None] / 255), abs=5
    )
    assert "over black" in info.notes[0]


def test_interlaced_video_shows_one_field_without_combing(tmp_path):
    combed = np.full((64, 64, 3), 40, np.uint8)
    combed[::2] = 210
    info, frames = shown(encode(tmp_path / "a.mp4", [combed] * 2, options={"x264-params": "tff=1", "qp": "8"}))
    assert np.abs(frames.astype(int) - 210).max() <= 4
    assert "interlaced" in info.notes[0]


def test_a_change_of_size_is_scaled_away(tmp_path):
    small = count_to(tmp_path / "a.ts", 40, options={"bf": "0"})
    large = [numbered(n, 64, 96) for n in range(40, 50)]
    large = encode(tmp_path / "b.ts", large, stamps=range(40, 50), options={"bf": "0"})
    (tmp_path / "both.ts").write_bytes(Path(small.path).read_bytes() + Path(large.path).read_bytes())
    info, frames = shown(tmp_path / "both.ts")
    assert (info.width, info.height, numbers_in(frames)) == (48, 32, list(range(50)))
    assert "size changes" in info.notes[0]


def test_fine_stripes_scale_to_grey_not_to_false_patterns(tmp_path):
    stripes = np.zeros((120, 120, 3), np.uint8)
    stripes[:, ::2] = 255
    source = encode(tmp_path / "a.mkv", [stripes], codec="ffv1")
    assert np.abs(read_frames(source, probe(source), [0], (17, 17))[0, :, 2:-2] - 127.5).max() < 4


def test_cover_art_is_not_the_video(tmp_path):
    def write(name, frames):
        with av.open(str(tmp_path / name), "w", format="mp4") as container:
            cover = container.add_stream("png", width=96, height=96, pix_fmt="rgb24")
            cover.disposition = Disposition.attached_pic
            audio = container.add_stream("aac", rate=8000, layout="mono")
            streams = {cover: [card(96, 96)]}
            if frames:
                streams[container.add_stream("libx264", rate=16, width=48, height=32)] = frames
            for stream, pictures in streams.items():
                for picture in [*(av.VideoFrame.from_ndarray(pixels) for pixels in pictures), None]:
                    container.mux(stream.encode(picture))
            add_silence(container, audio, 1)
        return Source(str(tmp_path / name))

    assert probe(write("film.mp4", [card()] * 5)) == MediaInfo(48, 32, 5, 16.0)
    with pytest.raises(MediaError, match="no video stream"):
        probe(write("song.mp4", []))


@pytest.mark.parametrize(("name", "default"), [("a.mkv", False), ("a.mkv", True), ("a.mov", False), ("a.nut", False)])
def test_a_larger_track_of_one_frame_is_not_the_video(tmp_path, name, default):
    with av.open(str(tmp_path / name), "w") as container:
        cover = container.add_stream("mjpeg", width=96, height=96, pix_fmt="yuvj420p")
        cover.disposition = Disposition.default if default else Disposition(0)
        film = container.add_stream("libx264", rate=16, width=48, height=32)
        for stream, pictures in ((cover, [card(96, 96)]), (film, map(numbered, range(5)))):
            for picture in [*map(av.VideoFrame.from_ndarray, pictures), None]:
                container.mux(stream.encode(picture))
    info, frames = shown(tmp_path / name)
    assert (info.width, info.height, numbers_in(frames)) == (48, 32, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(("degrees", "turns"), [(0, 0), (90, 1)])
def test_the_containers_crop_is_applied_before_the_turn(tmp_path, degrees, turns):
    padded = np.pad(card(), ((7, 25), (13, 3), (0, 0)))
    path = tmp_path / "a.mov"
    encode(path, [padded] * 2, codec="png", pix_fmt="rgb24", prepare=lambda s: s.set_display_rotation(degrees))
    # A clean aperture box, at the end of the sample entry and so of each box around that.
    data = bytearray(path.read_bytes())
    entry = data.rindex(b"stsd") + 12
    end = entry + int.from_bytes(data[entry : entry + 4])
    for at in (entry, *(data.rindex(kind) - 4 for kind in (b"stsd", b"stbl", b"minf", b"mdia", b"trak", b"moov"))):
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + 40).to_bytes(4)
    data[end:end] = struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 5, 1, -9, 1)
    path.write_bytes(data)
    assert np.array_equal(shown(path)[1][1], np.rot90(card(), turns))
    assert av.logging.get_level() is None
