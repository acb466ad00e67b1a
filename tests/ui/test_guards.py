"""Who may ask, where paths may lead, and what is asked before anything is lost."""

import os
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from reeltrain.core.files import file_digest
from reeltrain.prepare.manifest import Row
from reeltrain.runs.folder import RunFolder
from reeltrain.ui.server import create_app
from reeltrain.ui.workspace import Workspace
from tests.support.clips import write_clip
from tests.ui.serving import agree, click, dataset_of, expect, serving, type_in

MARKUP = "<b id=bold>Tom &amp; Jerry"


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("outside") / "secret.mp4", "the secret").parent


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("page"), "--max-upload", 2**-20) as server:
        yield server


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_every_route_needs_the_token(server):
    rules = create_app(Workspace(server.root), "", "", [], 0).url_map.iter_rules()
    asked = [(method, rule.rule) for rule in rules for method in rule.methods & {"GET", "POST"}]
    assert len(asked) > 30
    with httpx.Client(base_url=server.origin, trust_env=False) as stranger:
        for method, route in [
            *asked,
            ("GET", "/ui.js"),
            ("GET", "/?token=é"),
            ("POST", f"/upload?token={server.token}"),
        ]:
            assert stranger.request(method, route).status_code == 403, route


@pytest.mark.parametrize(
    "headers", [{"Host": "rebound.example"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}], ids=str
)
def test_other_hosts_and_origins_are_refused_even_with_the_token(server, headers):
    assert server.client.get(server.address, headers=headers).status_code == 403
    assert server.client.post("/jobs/clear", headers=headers).status_code == 403
    assert server.client.post("/jobs/clear", headers={"Origin": server.origin}).status_code == 200


@pytest.mark.parametrize(
    ("listening", "host", "code"),
    [("0.0.0.0", "10.0.0.5:80", 200), ("0.0.0.0", "other.example", 403), ("127.0.0.1", "10.0.0.5", 403)]
    + [("127.0.0.1", name, 200) for name in ("proxy.example", "[::1]:9000", "localhost:9000")],
)
def test_which_hosts_are_allowed(tmp_path, listening, host, code):
    client = create_app(Workspace(tmp_path), "key", listening, ["proxy.example"], 0).test_client()  # it has no socket
    assert client.get("/runs?token=key", headers={"Host": host}).status_code == code


def test_a_page_on_another_port_cannot_use_the_browsers_cookie(server, page, tmp_path):
    file = write_clip(server.root / "footage/kept.png")
    fields = '<input name="path" value="footage/kept.png"><input name="confirmed" value="yes"><button>Go</button>'
    (tmp_path / "index.html").write_text(
        f'<img src="{server.origin}/file?path=footage/kept.png">'
        f'<form method="post" action="{server.origin}/footage/delete">{fields}</form>'
    )
    page.goto(server.address)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    assert page.locator("img").evaluate("picture => picture.naturalWidth") == 0
    click(page, "Go")
    expect(page.locator("body")).to_contain_text("other pages are refused")
    assert file.exists()


def test_a_page_in_the_folder_cannot_act_as_the_user(server, page):
    script = "<script>document.write(origin)</script>"
    (server.root / "report.html").write_text(script)
    page.goto(server.address)
    page.goto(f"{server.origin}/file?path=report.html")
    expect(page.locator("body")).to_have_text("null")


def test_no_path_or_link_leads_out(server, outside):
    root = server.root
    (root / "door").symlink_to(outside)
    (root / "linked.mp4").symlink_to(outside / "secret.mp4")
    (run := RunFolder(root / "linked-run")).mark()
    run.logs.mkdir()
    (run.logs / "rank-0.log").symlink_to(outside / "secret.txt")
    for name in (
        outside / "secret.mp4",
        os.path.relpath(outside / "secret.mp4", root),
        "door/secret.mp4",
        "linked.mp4",
    ):
        assert server.get("/file", path=str(name)).status_code == 403
        assert "leads out" in server.post("/footage/delete", path=str(name), confirmed="yes")["error"]
    assert server.get("/footage", path="door").status_code == 403
    assert server.get("/run", path="linked-run").status_code == 403
    assert "leads out" in server.get("/runs").text
    assert server.client.post("/upload?path=door&file=new.txt&size=1", content=b"x").status_code == 403
    write_clip(root / "raw/a.mp4", None)
    assert "leads out" in server.post("/prepare", path="raw", out="door/made")["error"]
    (root / "raw/a.txt").symlink_to(outside / "secret.txt")
    assert "raw/a.txt leads out" in server.post("/prepare", path="raw", out="made")["error"]
    assert sorted(os.listdir(outside)) == ["secret.mp4", "secret.txt"]
    assert server.jobs == []


@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("out", "out: ../run"),
        ("cache.dir", "cache.dir: ~/elsewhere"),
        ("model.vae", "model.vae: OUTSIDE"),
        ("data.path", "data.path: listed.csv"),
        ("data.more.path", "data.more: [{path: OUTSIDE}]"),
        ("data.path", "stages: [{steps: 1, data: {path: OUTSIDE}}]"),
        ("validation.prompts.image", "validation.prompts: [{image: OUTSIDE/secret.mp4}]"),
    ],
)
def test_a_recipe_that_leads_out_is_not_started(server, outside, key, line):
    (server.root / "listed.csv").write_text(f"path,caption\n{outside / 'secret.mp4'},a caption\n")
    (file := server.root / "far.yaml").write_text(f"model.name: tiny\n{line.replace('OUTSIDE', str(outside))}\n")
    for route in ("/recipe/plan", "/recipe/start"):
        error = server.post(route, path="far.yaml", digest=file_digest(file))["error"]
        assert error.startswith(f"{key}: ")
        assert "leads out" in error
    assert server.jobs == []


def test_nothing_is_deleted_without_a_yes(server):
    RunFolder(server.root / "doomed/run").mark()
    dataset_of(server.root / "doomed/data", Row("../clip.png"))
    write_clip(server.root / "doomed/clip.png", None)
    write_clip(server.root / "results/old/grid.png", None)
    (server.root / "doomed/recipe.yaml").touch()
    names = {"run": "doomed/run", "dataset": "doomed/data", "footage": "doomed/clip.png"}
    for kind, name in (names | {"recipe": "doomed/recipe.yaml", "result": "results/old"}).items():
        assert "error" in server.post(f"/{kind}/delete", path="doomed", confirmed="yes")
        assert server.post(f"/{kind}/delete", path=name)["ask"].startswith(f"Delete {name},")
        assert (server.root / name).exists()
        server.post(f"/{kind}/delete", path=name, confirmed="yes")
        assert not (server.root / name).exists()


def test_names_and_logs_stay_text(server, page):
    write_clip(server.root / MARKUP / f"{MARKUP}.png")
    dataset_of(server.root / f"set {MARKUP}", Row(f"../{MARKUP}/{MARKUP}.png", left_out=MARKUP))
    (run := RunFolder(server.root / f"run {MARKUP}")).mark()
    run.logs.mkdir()
    (run.logs / "rank-0.log").write_text(f"</pre>{MARKUP}")
    page.goto(server.address)
    for tab, link, shown in (
        ("Data", f"set {MARKUP}", ".reason"),
        ("Data", f"{MARKUP} 1 file", "#files"),
        ("Runs", f"run {MARKUP}", ".log"),
    ):
        page.get_by_role("link", name=tab, exact=True).click()
        page.get_by_role("link", name=link).click()
        expect(page.locator(shown)).to_contain_text(MARKUP)
        assert page.locator("#bold").count() == 0


def test_typing_survives_an_edit_from_elsewhere_and_asks_before_replacing_it(server, page):
    (file := server.root / "shared.yaml").write_text("train.steps: 1\n")
    page.goto(f"{server.origin}/recipe?path=shared.yaml&token={server.token}")
    page.get_by_label("YAML").fill("train.steps: [3\n")
    file.write_text("train.steps: 2\n")
    expect(page.get_by_label("train.steps", exact=True)).to_have_value("2")
    page.get_by_label("YAML").blur()
    assert "has changed since you began" in agree(page)
    expect(page.locator("#file p.error")).to_contain_text("shared.yaml, line 2 is not valid YAML")
    assert file.read_text() == "train.steps: [3\n"
    type_in(page.get_by_label("YAML"), "train.stepz: 3\n")
    expect(page.locator("#file p.error")).to_contain_text("Did you mean train.steps?")
    expect(page.locator("#ask")).to_be_hidden()


def test_mistakes_on_the_command_line(server, command, tmp_path, monkeypatch):
    assert "Give another --port" in command("ui", tmp_path, "--port", server.origin.rpartition(":")[2])[2]
    assert "--read" in command("ui", tmp_path, "--read", tmp_path / "absent")[2]
    monkeypatch.setitem(sys.modules, "flask", None)
    assert "pip install flask waitress" in command("ui", tmp_path)[2]
