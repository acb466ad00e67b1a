"""The data screens' requests, with no browser."""

import os
import re

import pytest

from reeltrain.core.files import digest_of
from reeltrain.prepare.history import revising
from reeltrain.prepare.manifest import Row, read_rows
from tests.prepare.reels import scene, write
from tests.support.clips import write_clip
from tests.ui.clip_work import keys_in
from tests.ui.serving import Client, dataset_of, serving, until


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("page"), "--max-upload", 2**-20) as server:
        yield server


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("a\0cat", "a cat"),
        ("a" + "\n" * 1500 + "cat", "a cat"),
        ("a\nb.mp4,cat\nc", "a b.mp4,cat c"),
        ('a "cat",\n\nasleep', 'a "cat",\n\nasleep'),
    ],
    ids=["zero", "many lines", "like a row", "two paragraphs"],
)
def test_no_caption_makes_the_manifest_unreadable(client, typed, stored):
    dataset = dataset_of(client.root / "cat", Row("a.png"), Row("b.png"))
    key = keys_in(client.get("/dataset", path="cat"))[0]
    client.post("/clip/caption", path="cat", key=key, caption=typed, base=digest_of(""))
    client.post("/dataset/bulk", path="cat", how="set", new=typed, show="bare", confirmed="yes")
    assert [row.caption for row in read_rows(dataset)] == [stored, stored]


def test_restore_passes_over_unreadable_files_and_its_undo_keeps_the_reason(client):
    dataset = dataset_of(
        client.root / "cat", Row("a.mp4", left_out="unreadable: cut off"), Row("b.mp4", left_out="dark")
    )
    broken, dark = keys_in(client.get("/dataset", path="cat"))
    assert "a.mp4 cannot be read" in client.post("/dataset/bulk", path="cat", how="restore", keys=broken)["error"]
    assert client.post("/dataset/bulk", path="cat", how="restore", keys=dark) == {"note": "Restored b.mp4."}
    client.post("/dataset/undo", path="cat")
    assert read_rows(dataset)[1].left_out == "dark"
    client.post("/dataset/bulk", path="cat", how="restore", confirmed="yes")
    assert [row.left_out for row in read_rows(dataset)] == ["unreadable: cut off", ""]


def test_find_matches_only_what_a_card_shows(client):
    dataset_of(client.root / "set", Row("../cat/a.png", caption="a cat"), Row("../cat/b.png"), Row("../cat/cat.png"))
    assert client.get("/dataset", path="set", find="cat").count("<article") == 2


def test_uploads_that_are_refused_leave_nothing(server):
    def upload(name, content=b"x", **query):
        query = {"name": "up", "file": name, "size": len(content)} | query
        return server.client.post("/upload", params=query, content=content).json().get("error", "")

    assert "Up to 1.0 KiB each" in server.get("/data").text
    assert upload("a.mp4", b"x" * 1024) == ""
    assert "there already" in upload("a.mp4")
    assert "limit of 1.0 KiB" in upload("b.mp4", size=1025)
    assert "limit of 1.0 KiB" in upload("b.mp4", b"x" * 1025, size=1)
    assert "lost on the way" in upload("b.mp4", offset=5, size=6, id=1)
    assert upload("half.mp4", size=2) == ""
    assert "not a video" in upload("script.py")
    for name in ("../b.mp4", "..\\b.mp4", ".hidden.mp4", "x" * 300 + ".mp4"):
        assert "cannot be a file's name" in upload(name)
    assert os.listdir(server.root / "footage/up") == ["a.mp4"]
    assert (server.root / "footage/up/a.mp4").stat().st_size == 1024
    assert upload("day 2/a.mp4") == ""
    assert (server.root / "footage/up/day 2/a.mp4").read_bytes() == b"x"
    assert upload("half.mp4", size=2, id=7) == ""
    server.post("/upload/cancel", id=7)
    assert "lost on the way" in upload("half.mp4", size=2, offset=1, id=7)


def test_ten_thousand_clips_come_a_page_at_a_time_and_edits_find_their_row(server):
    rows = [Row("clip.mp4", n, n + 1, caption=f"clip {n}", others={"mine": "kept"}) for n in range(10_000)]
    rows[0].caption = '["clip one", "clip two"]'
    dataset = dataset_of(server.root / "many", *rows)
    assert server.get("/dataset", path="many").text.count("<article") == 24
    assert server.get("/dataset", path="many", find="CLIP 999").text.count("<article") == 11
    key = keys_in(server.get("/dataset", path="many").text)[5]
    with revising(dataset) as revision:
        revision.rows.reverse()
    edit = {"path": "many", "key": key, "caption": "new"}
    assert "changed meanwhile" in server.post("/clip/caption", **edit, base=digest_of("older"))["ask"]
    server.post("/clip/caption", **edit, base=digest_of("clip 5"))
    server.post("/dataset/bulk", path="many", how="replace", old="clip", new="shot", confirmed="yes")
    after = read_rows(dataset)[::-1]
    assert [row.caption for row in after[:7:5]] == ['["shot one", "shot two"]', "new"]
    assert all((row.caption, row.others) == (f"shot {row.start_frame}", {"mine": "kept"}) for row in after[6:])


def test_preparing_again_takes_the_settings_of_the_dataset_that_is_named(server, command):
    raw = server.root / "twice"
    raw.mkdir()
    write(raw / "a.mp4", scene(1, 30, (64, 48)))
    for word in ("ohwx", "sks"):
        assert command("prepare", raw, "--out", server.root / word, "--trigger", word, "--captioner", "none")[0] == 0
    page = server.get("/footage", path="twice", out="ohwx").text
    assert re.search(r'name="trigger"[^>]*value="ohwx"|value="ohwx"[^>]*name="trigger"', page)
    form = {"path": "twice", "shown": "ohwx", "trigger": "ohwx", "captioner": "none", "min-seconds": "5"}
    assert "error" not in server.post("/prepare", out="sks", **form)
    until(lambda: read_rows(server.root / "sks")[0].left_out)
    assert read_rows(server.root / "sks")[0].caption == "sks"


def test_no_preview_leads_out(server, tmp_path):
    dataset_of(server.root / "far", row := Row(str(write_clip(tmp_path / "secret.mp4"))))
    for route in ("/clip", "/clip/large"):
        assert server.get(route, path="far", file=row.path).status_code == 403
    assert server.get("/footage/picture", path=row.path).status_code == 403
    (server.root / "far/door").symlink_to(tmp_path)
    assert server.client.post("/upload?path=far&file=door/new.txt&size=1", content=b"x").status_code == 403
