"""Planes are painted from the standards' formulas, so no converter checks itself."""

import math

import av
import numpy as np
import pytest

from tests.media.samples import encode, shown

BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
PQ, HLG = 16, 18


def seen(tmp_path, signal, weights, *, bits=10, full=False, size=(16, 16), **tags):
    """The notes and the colour shown for a video of one non-linear RGB signal in [0, 1]."""
    (red, green, blue), (kr, kb) = signal, weights
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.array([(blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)])
    levels = [255 * luma, *(128 + 255 * chroma)] if full else [16 + 219 * luma, *(128 + 224 * chroma)]
    pix_fmt, dtype = ("yuv420p", np.uint8) if bits == 8 else ("yuv420p10le", np.uint16)
    frame = av.VideoFrame(size[1], size[0], pix_fmt)
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, dtype)[:] = round(level * 2 ** (bits - 8))

    def tag(stream):
        for key, value in (tags | {"color_range": 2 if full else 1}).items():
            setattr(stream.codec_context, key, value)

    info, frames = shown(encode(tmp_path / "a.mp4", [frame], pix_fmt=pix_fmt, prepare=tag, options={"qp": "0"}))
    return info.notes, frames[0, 8, 8].astype(int)


def pq(nits):
    power = (np.asarray(nits) / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(nits):
    display = np.asarray(nits) / 1000
    scene = display * (display @ [0.2627, 0.6780, 0.0593]) ** (-0.2 / 1.2)
    return [math.sqrt(3 * e) if e <= 1 / 12 else 0.17883277 * math.log(12 * e - 0.28466892) + 0.55991073 for e in scene]


def hdr(tmp_path, transfer, nits):
    signal = (pq if transfer == PQ else hlg)(BT709_TO_BT2020 @ nits)
    return seen(tmp_path, signal, BT2020, colorspace=9, color_primaries=9, color_trc=transfer)


@pytest.mark.parametrize(("bits", "full"), [(8, False), (8, True), (10, False)])
@pytest.mark.parametrize(("weights", "tag"), [(BT601, 6), (BT709, 1), (BT2020, 9)])
def test_the_tagged_matrix_and_range_are_used(tmp_path, weights, tag, bits, full):
    _, colour = seen(tmp_path, np.array([30, 200, 60]) / 255, weights, bits=bits, full=full, colorspace=tag)
    assert colour == pytest.approx([30, 200, 60], abs=2)


@pytest.mark.parametrize(("size", "weights"), [((576, 720), BT601), ((720, 960), BT709), ((544, 1280), BT709)])
def test_untagged_video_has_the_matrix_usual_at_its_size(tmp_path, size, weights):
    _, colour = seen(tmp_path, np.array([30, 200, 60]) / 255, weights, bits=8, size=size)
    assert colour == pytest.approx([30, 200, 60], abs=2)


def test_wide_gamut_sdr_is_brought_to_bt709(tmp_path):
    signal = (BT709_TO_BT2020 @ (np.array([200, 90, 60]) / 255) ** 2.4) ** (1 / 2.4)
    _, colour = seen(tmp_path, signal, BT2020, colorspace=9, color_primaries=9, color_trc=1)
    assert colour == pytest.approx([200, 90, 60], abs=2)


@pytest.mark.parametrize(("transfer", "name"), [(PQ, "PQ"), (HLG, "HLG")])
@pytest.mark.parametrize("nits", [(26, 26, 26), (70, 20, 8), (1, 2, 4)])
def test_hdr_mid_tones_keep_their_light_relative_to_reference_white(tmp_path, transfer, name, nits):
    notes, colour = hdr(tmp_path, transfer, nits)
    assert colour == pytest.approx(255 * (np.array(nits) / 203) ** (1 / 2.4), abs=2)
    assert notes == (f"HDR ({name}) is tone-mapped to SDR.",)


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("nits", [120, 203, 400, 1000])
def test_hdr_highlights_follow_the_bt2390_curve(tmp_path, transfer, nits):
    top = pq(203) / pq(1000)
    knee = 1.5 * top - 0.5
    t = (pq(nits) / pq(1000) - knee) / (1 - knee)
    level = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * top
    sdr_levels = pq(203 * (np.arange(256) / 255) ** 2.4)
    expected = np.abs(sdr_levels - level * pq(1000)).argmin()
    assert hdr(tmp_path, transfer, [nits] * 3)[1] == pytest.approx([expected] * 3, abs=2)


def test_light_beyond_the_peak_is_white(tmp_path):
    assert hdr(tmp_path, PQ, [9000] * 3)[1].min() >= 253
