"""The data screens in a browser."""

import pytest

from reeltrain.prepare.manifest import Row, read_rows
from tests.support.clips import write_clip
from tests.ui.serving import click, dataset_of, expect, serving, type_in, until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("page")) as server:
        yield server


def visit(page, server, address):
    page.goto(server.address)
    page.goto(server.origin + address)


def clips_in(server, name):
    write_clip(server.root / "footage/a.png", None)
    return dataset_of(server.root / name, *(Row("../footage/a.png", n, n + 1, caption=f"clip {n}") for n in range(3)))


def test_a_caption_outlives_a_reload_back_and_a_failed_save(server, page):
    dataset = clips_in(server, "drafts")
    visit(page, server, "/dataset?path=drafts")
    first, second, third = (page.get_by_label("Caption", exact=True).nth(place) for place in range(3))
    first.fill("reloaded")
    page.reload()
    expect(first).to_have_value("reloaded")
    second.fill("gone back")
    page.go_back()
    until(lambda: [row.caption for row in read_rows(dataset)] == ["reloaded", "gone back", "clip 2"])

    page.go_forward()
    (manifest := dataset / "metadata.csv").rename(dataset / "aside")
    manifest.write_text("not a manifest")
    type_in(third, "refused")
    expect(page.locator("article").nth(2).locator(".reply.error")).to_contain_text("metadata.csv")
    page.reload()
    expect(page.locator("h1")).to_have_text("This cannot be shown")
    (dataset / "aside").replace(manifest)
    expect(third).to_have_value("refused")
    until(lambda: read_rows(dataset)[2].caption == "refused")
    expect(page.locator("#ask")).to_be_hidden()


def test_a_double_click_drops_one_clip_and_that_can_be_undone(server, page):
    dataset = clips_in(server, "dropping")
    visit(page, server, "/dataset?path=dropping&show=kept")
    click(page.locator(".shot").first, "Drop")
    expect(page.locator(".shot")).to_have_count(2)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    click(page, "Undo")
    expect(page.locator("#undo")).to_be_hidden()
    assert [row.left_out for row in read_rows(dataset)] == ["", "", ""]


def test_files_wait_for_their_name(server, page, tmp_path):
    visit(page, server, "/data")
    page.get_by_label("Files").set_input_files(write_clip(tmp_path / "early.png"))
    for name, answer in (("a/b", "#add .reply.error"), ("late", "#prepare")):
        page.get_by_label("Name").fill(name)
        page.keyboard.press("Enter")
        expect(page.locator(answer)).to_be_visible()
    assert (server.root / "footage/late/early.png").read_bytes() == (tmp_path / "early.png").read_bytes()
