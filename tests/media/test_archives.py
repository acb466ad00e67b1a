import io
import tarfile

import pytest

from reeltrain.data.media.content import list_members, read_member
from reeltrain.data.media.source import MediaError, Source


def make_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
        for name, kind in [("folder", tarfile.DIRTYPE), ("link.txt", tarfile.SYMTYPE)]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, "../outside.txt"
            tar.addfile(entry)
    return str(path)


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_regular_members_are_listed_and_read_in_place(tmp_path, mode):
    long_name = "猫/" + "x" * 150 + ".txt"
    archive = make_tar(tmp_path / "a.tar", {"./b.txt": b"bee", long_name: b"cat" * 9000, "empty.txt": b""}, mode)
    assert list_members(archive) == ["b.txt", long_name, "empty.txt"]
    assert read_member(Source(archive, "b.txt")) == read_member(Source(archive, "./b.txt")) == b"bee"
    assert read_member(Source(archive, long_name)) == b"cat" * 9000
    assert read_member(Source(archive, "empty.txt")) == b""
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]


def test_links_absent_names_and_oversized_members_are_refused(tmp_path):
    archive = make_tar(tmp_path / "a.tar", {"a.txt": b"12345"})
    for name in ["link.txt", "b.txt"]:
        with pytest.raises(MediaError, match="does not hold"):
            read_member(Source(archive, name))
    with pytest.raises(MediaError, match="over the limit of 4"):
        read_member(Source(archive, "a.txt"), limit=4)


def test_a_rewritten_archive_is_indexed_again(tmp_path):
    archive = make_tar(tmp_path / "a.tar", {"a.txt": b"old"})
    assert read_member(Source(archive, "a.txt")) == b"old"
    make_tar(tmp_path / "a.tar", {"first.txt": b"x" * 20000, "a.txt": b"new"})
    assert read_member(Source(archive, "a.txt")) == b"new"


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:700], lambda data: data[:1100], lambda data: data[:1024] + b"?" * 512 + data[1536:], bytes.hex],
    ids=["cut in a member", "cut in a header", "bad header", "not a tar"],
)
def test_damage_never_drops_members_in_silence(tmp_path, damage):
    path = tmp_path / "a.tar"
    make_tar(path, {"a.txt": b"a" * 500, "b.txt": b"b" * 500})
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged.encode() if isinstance(damaged, str) else damaged)
    with pytest.raises(MediaError, match="cut short, damaged or not a tar"):
        list_members(str(path))
