import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reeltrain.core.files import file_digest
from reeltrain.data.media.content import content_digest, signature
from reeltrain.data.media.read import probe, read_frames
from reeltrain.data.media.source import MediaError, MediaInfo, Source
from tests.media.samples import card, count_to, encode, numbered, numbers_in, quadrants, shown

SHARED = Path(__file__).resolve().parents[3] / "shared" / "media"


def frame_folder(path, count=11):
    path.mkdir()
    for number in range(count):
        Image.fromarray(numbered(number)).save(path / f"clip_{number}.png")
    return Source(str(path))


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/media is absent")
def test_the_shared_files_look_as_a_player_shows_them():
    for name, expected in json.loads((SHARED / "expected.json").read_bytes()).items():
        if expected == "skipped":
            with pytest.raises(MediaError):
                shown(SHARED / "files" / name)
            continue
        _, frames = shown(SHARED / "files" / name)
        assert frames.shape[:3] == (expected["frames"], expected["height"], expected["width"]), name
        assert quadrants(frames[0]) == pytest.approx(np.array(expected["quadrants"]), abs=5), name


def test_content_decides_the_format(tmp_path):
    Image.fromarray(card()).save(tmp_path / "picture.mp4", "PNG")
    assert np.array_equal(shown(tmp_path / "picture.mp4")[1][0], card())
    assert probe(count_to(tmp_path / "film.jpg", 5, format="matroska")).frames == 5


@pytest.mark.parametrize("name", ["100%d.mp4", "猫 [1] #2.mp4", "concat:other.mp4", "pipe:0"])
def test_any_name_is_a_local_file(tmp_path, monkeypatch, name):
    if os.name == "nt" and ":" in name:
        pytest.skip("Windows allows no colon in a name")
    count_to(tmp_path / "other.mp4", 2)
    count_to(tmp_path / name, 5, format="mp4")
    monkeypatch.chdir(tmp_path)
    assert probe(Source(name)).frames == 5


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, script):
    count_to(tmp_path / "other.ts", 5)
    (tmp_path / name).write_text(script)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MediaError, match="not a video or image"):
        probe(Source(name))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<html>Sign in to download</html>", "not a video or image"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIF image is cut short or damaged"),
        (b"\x89PNG\r\n", "PNG image is cut short or damaged"),
        (b"YUV4MPEG2 W20000 H16 F25:1 C420\nFRAME\n", r"16 x 20000 \(height x width\), over the limit of 16,384"),
        (b"YUV4MPEG2 W16 H16 F25:1 C420\n", "No frame decodes"),
    ],
)
def test_unusable_files_are_named_with_the_cause(tmp_path, data, reason):
    if data is not None:
        (tmp_path / "a.mp4").write_bytes(data)
    source = Source(str(tmp_path / "a.mp4"))
    with pytest.raises(MediaError, match=rf"a\.mp4: .*{reason}"):
        probe(source)
    with pytest.raises(MediaError, match=reason):
        read_frames(source, MediaInfo(8, 8, 9, 8.0), [0], (8, 8))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_is_refused_instead_of_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.mp4")
    with pytest.raises(MediaError, match="not a regular file"):
        probe(Source(str(tmp_path / "a.mp4")))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi", ".gif", ".png", ".webp", ".jpg", ".tif"])
def test_a_mangled_file_is_refused_in_the_scan_or_reads_in_full(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    if suffix in (".mp4", ".mkv", ".ts", ".avi"):
        encode(path, map(numbered, range(40)), options={"g": "8"})
    else:
        first, *rest = [Image.fromarray(numbered(number)) for number in range(3)]
        first.save(path, **({} if suffix == ".jpg" else {"save_all": True, "append_images": rest}))
    whole, random = np.fromfile(path, np.uint8), np.random.default_rng(0)
    count, noticed = probe(Source(str(path))).frames, 0
    for attempt in range(12):
        data = whole[: random.integers(len(whole))].copy() if attempt % 3 == 0 else whole.copy()
        data[random.integers(len(data), size=4)] = random.integers(256, size=4)
        data.tofile(path)
        try:
            info = probe(Source(str(path)))
        except MediaError:
            noticed += 1
        else:
            noticed += info.frames < count
            assert len(read_frames(Source(str(path)), info, range(info.frames), (8, 8))) == info.frames
    assert noticed


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_tar_members_read_like_the_files_they_were(tmp_path, mode):
    count_to(tmp_path / "a.mp4", 60, options={"g": "10"})
    Image.fromarray(card()).save(tmp_path / "b.tif", compression="tiff_lzw")
    with tarfile.open(tmp_path / "shard.tar", mode) as tar:
        for name in ["a.mp4", "b.tif"]:
            tar.add(tmp_path / name, name)
    video, still = (Source(str(tmp_path / "shard.tar"), name) for name in ["a.mp4", "b.tif"])
    assert numbers_in(read_frames(video, probe(video), [45, 59], (32, 48))) == [45, 59]
    assert np.array_equal(shown(still)[1][0], card())
    assert bool(probe(still).notes) == (mode == "w:gz")
    assert content_digest(video) == content_digest(Source(str(tmp_path / "a.mp4"))) == file_digest(tmp_path / "a.mp4")
    assert signature(video) == signature(Source(video.path))


def test_a_folder_of_frames_is_a_clip_without_a_rate(tmp_path):
    source = frame_folder(tmp_path / "clip")
    (tmp_path / "clip" / "._clip_0.png").write_bytes(b"resource fork")
    info = probe(source)
    assert info == MediaInfo(48, 32, 11, None)
    assert numbers_in(read_frames(source, info, [2, 2, 10], (64, 96))) == [2, 2, 10]
    with pytest.raises(MediaError, match="not there"):
        read_frames(source, info, [11], (8, 8))
    (tmp_path / "clip" / "clip_7.png").write_bytes((tmp_path / "clip" / "clip_7.png").read_bytes()[:200])
    with pytest.raises(MediaError, match=r"clip: Frame clip_7\.png: .*cut short"):
        probe(source)
    with pytest.raises(MediaError, match="holds no images"):
        probe(frame_folder(tmp_path / "none", count=0))


def test_signature_and_digest_follow_the_frames_and_not_the_litter(tmp_path):
    folder, file = frame_folder(tmp_path / "a"), Source(str(tmp_path / "a" / "clip_3.png"))

    def state():
        return [signature(folder), content_digest(folder), signature(file), content_digest(file)]

    before = state()
    assert content_digest(frame_folder(tmp_path / "copy")) == before[1]
    (tmp_path / "a" / ".DS_Store").touch()
    assert state() == before
    Image.fromarray(card()).save(file.path)
    assert all(new != old for new, old in zip(state(), before, strict=True))
    for function in (signature, content_digest):
        with pytest.raises(MediaError, match="does not exist"):
            function(Source(str(tmp_path / "gone.mp4")))


@pytest.mark.parametrize("indices", [[2, 1], [-1]])
def test_indices_out_of_order_are_the_callers_mistake(indices):
    with pytest.raises(ValueError, match="must rise"):
        read_frames(Source("a.mp4"), MediaInfo(8, 8, 9, 8.0), indices, (8, 8))
