"""Files with several audio tracks, against twins that hold the same sound in one."""

from fractions import Fraction

import av
import numpy as np
import pytest

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.geometry import Geometry
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import load_dataset
from reeltrain.data.media.sound import read_sound
from reeltrain.data.media.source import Source
from tests.media.test_sound import write as write_beep
from tests.support.runs import shared

RATE = 16_000


def tone(pitch, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)).astype(np.float32)


def write(path, tracks, codec="pcm_s16le", start=0, rate=RATE):
    """A second of video. Each track is a layout, the pitches of its channels, and maybe a language."""
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", rate=8, width=32, height=32, options={"bf": "0"})
        streams = [file.add_stream(codec, rate=rate, layout=layout) for layout, *_ in tracks]
        packets = []
        for stream, (_, _, *language) in zip(streams, tracks, strict=True):
            stream.metadata.update(zip(["language"], language, strict=False))
        for stream, (layout, pitches, *_) in zip(streams, tracks, strict=True):
            wave = np.stack([tone(pitch, rate) for pitch in pitches])
            frame = av.AudioFrame.from_ndarray(wave, "fltp", layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, start * rate, Fraction(1, rate)
            packets += [*stream.encode(frame), *stream.encode(None)]
        for number in range(8):
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            picture.pts, picture.time_base = 8 * start + number, Fraction(1, 8)
            packets += video.encode(picture)
        file.mux(sorted([*packets, *video.encode(None)], key=lambda one: one.dts * one.time_base))
    return path


@pytest.fixture
def load(tmp_path):
    return lambda path, **keys: load_dataset(
        DataConfig(path=path, **keys),
        Geometry(),
        ConditioningConfig(),
        CacheFolder(tmp_path / "cache"),
        paired_roles=["sound"],
    )


def sound(dataset):
    return dataset.example(dataset.items[0], 0).sound


SURROUND = dict(zip(["FL", "FR", "FC", "LFE", "BL", "BR"], range(200, 800, 100), strict=True))
STEREO = ("stereo", [300, 500])


@pytest.mark.parametrize(
    ("tracks", "twin"),
    [
        ([("FL", [300]), ("FR", [500])], STEREO),
        ([("FR", [500]), ("FL", [300])], STEREO),
        ([("FL", [0]), ("FR", [500])], ("stereo", [0, 500])),
        ([("mono", [300]), ("mono", [500]), ("mono", [0]), ("mono", [0])], STEREO),
        ([("mono", [0]), ("mono", [500])], ("mono", [500])),
        ([("stereo", [0, 0]), STEREO], STEREO),
        ([STEREO, ("stereo", [700, 700])], STEREO),
        ([("mono", [300], "eng"), ("mono", [500], "fra")], ("mono", [300])),
        ([(name, [pitch]) for name, pitch in SURROUND.items()], ("5.1", list(SURROUND.values()))),
    ],
    ids=["sides", "right first", "one side", "camera", "second mono", "second", "alternatives", "languages", "5.1"],
)
def test_tracks_give_the_sound_of_their_twin(tracks, twin, load, tmp_path):
    file, wanted = write(tmp_path / "a.mov", tracks), sound(load(write(tmp_path / "b.mov", [twin]))).load(RATE)
    assert wanted.max() > 0.2
    for _ in ("read", "remembered"):
        np.testing.assert_allclose(sound(load(file)).load(RATE), wanted, atol=2e-4)
    np.testing.assert_allclose(read_sound(Source(str(file)), 0, 1, RATE), wanted, atol=2e-4)


def test_an_editors_file_gives_its_twin(load):
    first, second = (sound(load(shared(f"inputs/{name}.mov"))).load(RATE) for name in ("tracks", "tracks-twin"))
    np.testing.assert_allclose(first, second, atol=1e-4)  # the two files differ in the last of their 16 bits


def test_a_stored_run_keeps_its_track_and_only_other_sound_gets_another_cache_key(load, tmp_path):
    file, twin = write(tmp_path / "a.mov", [("FL", [300]), ("FR", [500])]), write(tmp_path / "b.mov", [STEREO])
    old = sound(load(file, reader_version=1))
    np.testing.assert_allclose(old.load(RATE), [tone(300)] * 2, atol=2e-4)
    assert old.key != sound(load(file)).key
    assert sound(load(twin, reader_version=1)).key == sound(load(twin)).key
    assert sound(load(write(tmp_path / "c.mov", [("stereo", [0, 0]), STEREO]), reader_version=1)) is None


def test_stereo_that_turns_to_surround_is_heard_throughout(load, tmp_path):
    parts = [STEREO, ("5.1(side)", [700, 900, 0, 0, 0, 0])]
    files = [write(tmp_path / f"{n}.ts", [part], "ac3", 5 + n, 48_000) for n, part in enumerate(parts)]
    (tmp_path / "joined.ts").write_bytes(b"".join(file.read_bytes() for file in files))
    wave = sound(load(tmp_path / "joined.ts")).load(RATE).numpy()
    pitches = [2 * np.abs(np.fft.rfft(wave[:, at : at + RATE // 2])).argmax(1) for at in (RATE // 4, 5 * RATE // 4)]
    assert np.array(pitches).tolist() == [[300, 500], [700, 900]]


def test_damage_is_found_before_anything_is_encoded_and_costs_only_its_window(load, tmp_path):
    source = write_beep(tmp_path / "a.mp4")
    with av.open(source.path) as file:
        packet = next(one for one in file.demux(audio=0) if one.pts * one.time_base > 4.3)
    with open(source.path, "r+b") as file:
        file.seek(packet.pos)
        file.write(b"\x7f" * packet.size)
    dataset = load(tmp_path / "a.mp4", frames=50)
    assert ["damaged at 4.3 s" in skip.reason for skip in dataset.skipped] == [True]
    assert [dataset.example(item, 0).sound.load(RATE).shape for item in dataset.items] == [(2, 2 * RATE)] * 2
