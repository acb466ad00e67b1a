import io
import json
import struct
import sys
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.media.read import probe
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from tests.media.samples import COLOURS, card, count_to, numbers_in, quadrants, shown
from tests.support.runs import shared

MUTED = np.array([[170, 70, 70], [70, 170, 70], [70, 70, 170], [128, 128, 128]])
# From linear BT.709: to BT.2020 as ITU-R BT.2087 prints it, and to Display P3 as CSS Color 4's matrices give it.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def muted_card(kind):
    """The signal in [0, 1] that shows MUTED, and its primaries and transfer."""
    pixels = MUTED.reshape(2, 2, 3).repeat(32, axis=0).repeat(32, axis=1) / 255
    if kind == "p3":
        return 1.055 * (((pixels + 0.055) / 1.055) ** 2.4 @ TO_P3.T) ** (1 / 2.4) - 0.055, (12, 13)
    power = (203 * pixels**2.4 @ TO_BT2020.T / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375, (9, 16)


def saved(image, kind, **settings):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(data := io.BytesIO(), kind, **settings)
    return data.getvalue()


def by_ffmpeg(codec, frame):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def chunk(kind, body, checksum=None):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", checksum or zlib.crc32(kind + body))


def with_chunk(png, extra, at=33):
    return png[:at] + extra + png[at:]


@pytest.fixture
def show(tmp_path):
    def show(data, name="a"):
        (tmp_path / name).write_bytes(data)
        return shown(tmp_path / name)

    return show


def test_files_that_other_tools_wrote():
    pytest.importorskip("pillow_jxl")
    folder = shared("media-more")
    expected = json.loads((folder / "expected.json").read_text())
    listing = read_dataset(folder / "files")
    assert len(listing.records) == len(expected)
    for name, facts in expected.items():
        info, frames = shown(folder / "files" / name)
        assert (info.width, info.height, info.frames) == (facts["width"], facts["height"], facts["frames"]), name
        assert quadrants(frames[-1]) == pytest.approx(np.array(facts["quadrants"]), abs=2), name


def test_a_heic_photo_is_its_main_picture_turned_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    heif = pillow_heif.from_pillow(Image.new("RGB", (16, 16)))
    heif.add_from_pillow(Image.fromarray(card(64, 96))).info["thumbnails"] = [32]
    heif.save(tmp_path / "a.heic", primary_index=1, exif=exif.tobytes(), quality=95)
    info, frames = shown(tmp_path / "a.heic")
    assert info == MediaInfo(64, 96, 1, None)
    assert quadrants(frames[0]) == pytest.approx(COLOURS[[2, 0, 3, 1]], abs=3)


@pytest.mark.parametrize("container", [False, True])
def test_jpeg_xl(show, container):
    pytest.importorskip("pillow_jxl")
    assert np.array_equal(show(saved(card(), "JXL", lossless=True, use_container=container))[1][0], card())
    with pytest.raises(MediaError, match=r"3 x 40000 \(height x width\), over the limit"):
        show(saved(card(3, 40_000), "JXL", lossless=True, effort=1, use_container=container)[:100])


def test_jpeg_xl_without_its_package_gives_the_install_command(show, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_jxl.JpegXLImagePlugin", None)
    with pytest.raises(MediaError, match="pip install pillow-jxl-plugin"):
        show(b"\xff\x0a" + bytes(20))


@pytest.mark.parametrize("kind", ["p3", "pq"])
@pytest.mark.parametrize("container", ["png", "heic"])
def test_wide_gamut_and_hdr_stills(show, kind, container):
    signal, (primaries, transfer) = muted_card(kind)
    levels = np.rint(65535 * signal).astype(np.uint16)
    if container == "png":
        png = by_ffmpeg("png", av.VideoFrame.from_ndarray(levels, format="rgb48be"))
        data = with_chunk(png, chunk(b"cICP", bytes([primaries, transfer, 0, 1])))
    else:
        tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
        pillow_heif.encode("RGB;16", (64, 64), levels.tobytes(), file := io.BytesIO(), quality=-1, chroma=444, **tags)
        data = file.getvalue()
    info, frames = show(data)
    assert quadrants(frames[0]) == pytest.approx(MUTED, abs=2)
    assert ("HDR" if kind == "pq" else "Wide-gamut") in info.notes[0]


def test_wide_gamut_by_an_avifs_tags_or_a_pngs_chromaticities(show):
    pixels = np.rint(255 * muted_card("p3")[0]).astype(np.uint8)
    avif = saved(pixels, "AVIF", quality=100).replace(b"nclx\0\x01", b"nclx\0\x0c")
    corners = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
    for data in (avif, with_chunk(saved(pixels, "PNG"), chunk(b"cHRM", corners))):
        assert quadrants(show(data)[1][0]) == pytest.approx(MUTED, abs=3)


HUGE = zlib.compress(b"x" * (PngImagePlugin.MAX_TEXT_CHUNK + 1))


@pytest.mark.parametrize("at", [33, -12])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"zTXt", b"workflow\0\0" + HUGE),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\x01\0\0\0" + HUGE),
        chunk(b"tEXt", b"Software\0paint", checksum=1),
        chunk(b"iCCP", b"name\0\0junk", checksum=1),
        chunk(b"pHYs", b"\0"),
    ],
    ids=["long text", "long XMP", "text checksum", "profile checksum", "short chunk"],
)
def test_a_side_chunk_does_not_cost_a_png(show, extra, at):
    assert np.array_equal(show(with_chunk(saved(card(), "PNG"), extra, at))[1][0], card())


def test_what_a_png_needs_is_still_read_and_checked(show):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2 << 20)
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert quadrants(show(saved(card(), "PNG", icc_profile=swapped))[1][0]) == pytest.approx(COLOURS[:, ::-1], abs=2)
    png = saved(card(), "PNG")
    turned = with_chunk(png, chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="3"/>'))
    assert np.array_equal(show(turned)[1][0], card()[::-1, ::-1])
    for damaged in (png[:29] + bytes(4) + png[33:], png[:60]):
        with pytest.raises(MediaError, match="cut short or damaged"):
            show(damaged)


@pytest.mark.parametrize("settings", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_may_lack_its_end_mark_but_none_of_its_picture(show, settings):
    data = saved(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8), "JPEG", **settings)
    whole = show(data)[1]
    for cut in (1, 2):
        assert np.array_equal(show(data[:-cut])[1], whole)
    marks = [at for at in range(len(data) - 2) if data[at] == 0xFF and data[at + 1] in b"\xc4\xda\xd0\xd1"]
    for end in (len(data) - 8, len(data) // 2, *marks):
        with pytest.raises(MediaError, match="cut short"):
            show(data[:end])


@pytest.mark.parametrize("ending", ["tga", "jp2", "j2k", "ppm", "qoi", "pcx", "sgi", "dds", "dpx", "exr"])
def test_stills_under_rarer_endings(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    if ending == "exr":
        light = (((card() / 255 + 0.055) / 1.055) ** 2.4).astype(np.float32)
        path.write_bytes(by_ffmpeg(ending, av.VideoFrame.from_ndarray(light, format="gbrpf32le")))
    elif ending == "dpx":
        path.write_bytes(by_ffmpeg(ending, av.VideoFrame.from_ndarray(card())))
    else:
        Image.fromarray(card()).save(path)
    [record] = read_dataset(tmp_path).records
    assert quadrants(shown(record.source)[1][0]) == pytest.approx(COLOURS, abs=1)
    assert probe(Source(str(tmp_path))) == MediaInfo(48, 32, 1, None)


@pytest.mark.parametrize(
    ("ending", "settings"),
    [
        ("h264", {}),
        ("m2t", {"format": "mpegts"}),
        ("ivf", {"codec": "libvpx"}),
        ("mjpeg", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("mj2", {"codec": "jpeg2000", "format": "mov"}),
    ],
)
def test_videos_under_rarer_endings(tmp_path, ending, settings):
    count_to(tmp_path / f"a.{ending}", 5, **settings)
    [record] = read_dataset(tmp_path).records
    assert numbers_in(shown(record.source)[1]) == [0, 1, 2, 3, 4]


def test_an_avifs_crop_comes_before_its_turn(show):
    # An ICC profile of the right length holds the place of the box, which Pillow cannot write.
    exif = Image.Exif()
    exif[0x0112] = 6
    padded = np.pad(card(), ((8, 24), (14, 2), (0, 0)))
    data = saved(padded, "AVIF", quality=100, subsampling="4:4:4", icc_profile=bytes(28), exif=exif)
    place = data.index(b"colrprof")
    data = data[:place] + b"clap" + struct.pack(">8i", 48, 1, 32, 1, 6, 1, -8, 1) + data[place + 36 :]
    links = data.index(b"ipma") + 15
    data = (
        data[:links]
        + bytes(link | 0x80 for link in data[links : links + data[links - 1]])
        + data[links + data[links - 1] :]
    )
    info, frames = show(data)
    assert (info.width, info.height) == (32, 48)
    assert frames[0] == pytest.approx(np.rot90(card(), -1).astype(int), abs=3)
