import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from reeltrain.data.media.read import frame_times, probe, read_frames
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from tests.media.samples import COLOURS, card, numbered, numbers_in, quadrants, shown

# The stored quadrants in the order in which they are shown, from the EXIF standard's table.
ORIENTATIONS = {
    1: [0, 1, 2, 3],
    2: [1, 0, 3, 2],
    3: [3, 2, 1, 0],
    4: [2, 3, 0, 1],
    5: [0, 2, 1, 3],
    6: [2, 0, 3, 1],
    7: [3, 1, 2, 0],
    8: [1, 3, 0, 2],
}


def animate(path, count, duration, **settings):
    first, *rest = [Image.fromarray(numbered(number)) for number in range(count)]
    first.save(path, save_all=True, append_images=rest, duration=duration, **settings)
    return Source(str(path))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff", ".avif"])
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(card()).save(tmp_path / f"a{suffix}", exif=exif)
    info, frames = shown(tmp_path / f"a{suffix}")
    assert info == (MediaInfo(48, 32, 1, None) if orientation < 5 else MediaInfo(32, 48, 1, None))
    assert quadrants(frames[0]) == pytest.approx(COLOURS[ORIENTATIONS[orientation]], abs=5)


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "CMYK"), ("a.tif", "CMYK"), ("a.png", "P"), ("a.bmp", "RGB")])
def test_colour_modes(tmp_path, name, mode):
    Image.fromarray(card()).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert quadrants(shown(tmp_path / name)[1][0]) == pytest.approx(COLOURS, abs=3)


@pytest.mark.parametrize(
    ("name", "scale"), [("a.png", np.uint8(1)), ("a.png", np.uint16(257)), ("a.tif", np.uint16(257)), ("a.tif", None)]
)
def test_grey_of_any_depth_is_scaled_not_clipped(tmp_path, name, scale):
    grey = card()[..., 0]
    Image.fromarray(grey * scale if scale else grey / np.float32(255)).save(tmp_path / name)
    assert np.array_equal(shown(tmp_path / name)[1][0], np.dstack([grey] * 3))


@pytest.mark.parametrize(("codec", "pix_fmt"), [("png", "rgb48be"), ("tiff", "rgb48le")])
def test_sixteen_bit_colour(tmp_path, codec, pix_fmt):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = 48, 32, pix_fmt
    frame = av.VideoFrame.from_ndarray(card() * np.uint16(256) + 100, format=pix_fmt)
    (tmp_path / "a").write_bytes(b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)])))
    assert np.array_equal(shown(tmp_path / "a")[1][0], card())


def test_transparency_is_shown_over_white_and_hidden_colours_stay_hidden(tmp_path):
    opacity = np.array([255, 0, 128, 255], np.uint8)
    rgba = np.dstack([card(), opacity.reshape(2, 2).repeat(16, axis=0).repeat(24, axis=1)])
    Image.fromarray(rgba).save(tmp_path / "a.png")
    info, frames = shown(tmp_path / "a.png")
    assert quadrants(frames[0]) == pytest.approx(255 - (255 - COLOURS) * (opacity[:, None] / 255), abs=1)
    assert info.notes == ("Transparent parts are shown over white.",)
    Image.fromarray(card()).save(tmp_path / "keyed.png", transparency=(30, 200, 30))
    assert quadrants(shown(tmp_path / "keyed.png")[1][0])[:2].tolist() == [[200, 30, 30], [255, 255, 255]]


def test_an_embedded_profile_is_applied(tmp_path):
    # sRGB with its red and blue primaries exchanged.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    Image.fromarray(card()).save(tmp_path / "a.png", icc_profile=profile)
    assert quadrants(shown(tmp_path / "a.png")[1][0]) == pytest.approx(COLOURS[:, ::-1], abs=2)


@pytest.mark.parametrize(("extra", "note"), [({"icc_profile": b"junk"}, "profile"), ({"exif": b"junk" * 4}, "EXIF")])
def test_broken_metadata_costs_a_note_not_the_image(tmp_path, extra, note):
    Image.fromarray(card()).save(tmp_path / "a.png", **extra)
    info, frames = shown(tmp_path / "a.png")
    assert np.array_equal(frames[0], card())
    assert note in info.notes[0]


@pytest.mark.parametrize("kind", ["MPO", "TIFF"])
def test_further_pictures_of_a_photo_are_not_frames(tmp_path, kind):
    Image.fromarray(card()).save(tmp_path / "a.jpg", kind, save_all=True, append_images=[Image.new("RGB", (24, 16))])
    info, frames = shown(tmp_path / "a.jpg")
    assert info == MediaInfo(48, 32, 1, None)
    assert quadrants(frames[0]) == pytest.approx(COLOURS, abs=3)


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png", ".avif"])
def test_animations_keep_each_frames_duration(tmp_path, suffix):
    source = animate(tmp_path / f"a{suffix}", 4, [50, 200, 50, 100])
    info = probe(source)
    assert info == MediaInfo(48, 32, 4, 10.0, constant_rate=False)
    assert frame_times(source, info) == pytest.approx([0, 0.05, 0.25, 0.3])
    assert numbers_in(read_frames(source, info, [1, 1, 3], (32, 48))) == [1, 1, 3]
    with pytest.raises(MediaError, match="not there"):
        read_frames(source, info, [3, 4], (32, 48))


@pytest.mark.parametrize(("duration", "fps"), [(40, 25), (60, 50 / 3), (0, 10), ([60, 60, 70, 60] * 3, 16)])
def test_gif_rates_allow_for_its_coarse_clock(tmp_path, duration, fps):
    info = probe(animate(tmp_path / "a.gif", 12, duration))
    assert (info.fps, info.constant_rate) == (pytest.approx(fps), True)


def test_the_fallback_picture_of_an_apng_is_not_a_frame(tmp_path):
    assert numbers_in(shown(animate(tmp_path / "a.png", 4, 50, default_image=True))[1]) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(40_000, 8), (13_000, 13_000), (30_000, 30_000)])
def test_a_small_file_that_claims_a_huge_picture_is_refused(tmp_path, size):
    Image.fromarray(card()).save(tmp_path / "a.bmp")
    data = (tmp_path / "a.bmp").read_bytes()
    (tmp_path / "a.bmp").write_bytes(data[:18] + struct.pack("<ii", *size) + data[26:])
    with pytest.raises(MediaError, match="over the limit of 32,768 pixels a side and 150 megapixels"):
        probe(Source(str(tmp_path / "a.bmp")))
