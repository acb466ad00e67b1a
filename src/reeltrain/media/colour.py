"""From HDR and wide-gamut signals to BT.709 SDR, after ITU-R BT.2100, BT.2390 and BT.2408."""

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

HDR_TRANSFERS: dict[int, str] = {ColorTrc.SMPTE2084: "PQ", ColorTrc.ARIB_STD_B67: "HLG"}
WHITE_NITS = 203.0
"""HDR's reference white, which becomes the SDR display's peak."""
PEAK_NITS = 1000.0
"""The brightest light that keeps detail. It is fixed, so that a scene looks the same in every file and window."""

_DISPLAY_GAMMA = 2.4
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C, _HLG_SYSTEM_GAMMA = 0.17883277, 0.28466892, 0.55991073, 1.2


def _to_xyz(*primaries: tuple[float, float]) -> np.ndarray:
    """The matrix from linear RGB to XYZ, for these chromaticities and a D65 white."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, (0.3127, 0.3290))]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])


_BT709 = _to_xyz((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_BT2020 = _to_xyz((0.708, 0.292), (0.170, 0.797), (0.131, 0.046))
_DISPLAY_P3 = _to_xyz((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
WIDE_GAMUTS: dict[int, np.ndarray] = {ColorPrimaries.BT2020: _BT2020, ColorPrimaries.SMPTE432: _DISPLAY_P3}


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in HDR_TRANSFERS or primaries in WIDE_GAMUTS


def to_sdr(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Map non-linear float RGB [H, W, 3] in [0, 1] to uint8 BT.709."""
    if transfer in HDR_TRANSFERS:
        nits = _pq_to_nits(signal) if transfer == ColorTrc.SMPTE2084 else _hlg_to_nits(signal)
        gamut = _BT709 if primaries == ColorPrimaries.BT709 else WIDE_GAMUTS.get(primaries, _BT2020)
        light = _roll_off(_to_bt709(nits, gamut)) / WHITE_NITS
    else:
        light = _to_bt709(signal**_DISPLAY_GAMMA, WIDE_GAMUTS[primaries])
    return np.rint(255 * np.minimum(light, 1) ** (1 / _DISPLAY_GAMMA)).astype(np.uint8)


def _to_bt709(light: np.ndarray, gamut: np.ndarray) -> np.ndarray:
    return np.maximum(np.stack([_mix(light, row) for row in np.linalg.solve(_BT709, gamut)], axis=-1), 0)


def _mix(light: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Not a matrix product, whose rounding may depend on the number of BLAS threads.
    red, green, blue = weights.tolist()
    return red * light[..., 0] + green * light[..., 1] + blue * light[..., 2]


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / _PQ_M2)
    return 10_000 * (np.maximum(power - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * power)) ** (1 / _PQ_M1)


def _nits_to_pq(nits: np.ndarray) -> np.ndarray:
    power = (nits / 10_000) ** _PQ_M1
    return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    return PEAK_NITS * _mix(scene, _BT2020[1])[..., None] ** (_HLG_SYSTEM_GAMMA - 1) * scene


def _roll_off(nits: np.ndarray) -> np.ndarray:
    """BT.2390's curve: leave the mid-tones, and bend the peak down to white. One gain for a pixel keeps its hue."""
    white, peak = _nits_to_pq(np.array([WHITE_NITS, PEAK_NITS])).tolist()
    knee = 1.5 * white - 0.5 * peak
    brightest = np.maximum(nits.max(axis=-1, keepdims=True), 1e-6)
    level = _nits_to_pq(brightest)
    t = np.clip((level - knee) / (peak - knee), 0, 1)
    bent = white - (white - knee) * (1 - t) ** 3  # the standard's Hermite spline, simplified for this knee
    return nits * np.where(level > knee, _pq_to_nits(bent) / brightest, 1)
