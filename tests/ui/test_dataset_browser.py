"""The data screens in a browser, with clicks and typing at a person's pace."""

import base64
import re
import time

import numpy as np
import pytest

from reeltrain.prepare.manifest import Row, read_rows
from reeltrain.ui.uploads import CHUNK_BYTES
from tests.support.clips import write_clip
from tests.ui.clip_work import SHOTS, column, copy_of, crop_of, frames_of, numbers_of, ranges, sheet
from tests.ui.serving import PACE, agree, click, dataset_of, double_click, expect, press, retype, serving, until, visit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory, browser):
    with serving(tmp_path_factory.mktemp("page")) as server:
        yield server


def middle(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag(page, element, across, down=0):
    x, y = middle(element)
    page.mouse.move(x, y)
    page.mouse.down()
    for share in (0.3, 0.7, 1):
        time.sleep(PACE / 1000)
        page.mouse.move(x + share * across, y + share * down)
    page.mouse.up()


def clips_in(server, name, count=3):
    write_clip(server.root / "footage/a.png", None)
    rows = (Row("../footage/a.png", 0, 1 + n, caption=f"clip {n}") for n in range(count))
    return dataset_of(server.root / name, *rows)


@pytest.fixture
def reel(prepared, server, page, request):
    """The dataset, with its last clip open large."""
    dataset = copy_of(prepared, server.root / request.node.originalname)
    visit(page, server, f"/dataset?path={request.node.originalname}/set")
    page.locator(".clip .tile").last.click()
    until(lambda: page.locator(".frame video").evaluate("video => video.readyState > 1"))
    return dataset


def frame_on_screen(page, dataset):
    pixels = page.locator(".frame video").evaluate(
        """async (video) => {
          while (video.seeking || video.readyState < 2) await new Promise(requestAnimationFrame);
          const context = new OffscreenCanvas(160, 90).getContext("2d");
          context.drawImage(video, 0, 0, 160, 90);
          return btoa(String.fromCharCode(...context.getImageData(0, 0, 160, 90).data));
        }"""
    )
    frame = np.frombuffer(base64.b64decode(pixels), np.uint8).reshape(90, 160, 4)[..., :3]
    return numbers_of([frame], frames_of((dataset.parent / "raw/reel.mp4").read_bytes()))[0]


def says(page, change):
    expect(page.locator("#last-change")).to_contain_text(change)


def test_a_clip_is_scrubbed_trimmed_split_and_joined_and_all_is_undone_after_a_reload(page, reel):
    expect(page.get_by_label("Start", exact=True)).to_have_value("0:02.000")
    assert frame_on_screen(page, reel) == 50
    timeline = page.locator(".timeline")
    per_frame = timeline.bounding_box()["width"] / 65  # it begins a second before the clip
    timeline.click(position={"x": (70.5 - 25) * per_frame, "y": 20})
    press(page, "ArrowRight", "ArrowRight", "ArrowLeft")
    expect(page.locator(".now")).to_have_text("0:02.840")
    assert frame_on_screen(page, reel) == 71
    click(page, "Split here")
    says(page, "Split reel.mp4 at 0:02.840")
    assert ranges(reel)[2:] == [(50, 71), (71, 90)]

    drag(page, page.get_by_role("slider", name="Start of the clip"), 5 * per_frame)
    until(lambda: ranges(reel)[2] == (55, 71))
    assert frame_on_screen(page, reel) == 55
    press(page, "ArrowLeft")  # the end that was dragged has the focus
    until(lambda: ranges(reel)[2] == (54, 71))
    retype(page, "End", "soon")
    expect(page.locator("#refusal")).to_contain_text('"soon" is not a time')
    retype(page, "End", "2.6")
    expect(page.locator(".lasts")).to_have_text("0.44 s, 11 frames")
    press(page, "Escape", "ArrowDown", "ArrowRight", "i", "Shift+ArrowRight", "o")
    until(lambda: ranges(reel)[2:] == [(54, 65), (72, 83)])
    press(page, "ArrowUp", "j")
    says(page, "Joined")
    assert ranges(reel)[2:] == [(54, 83)]

    page.reload()
    click(page, "Undo")
    says(page, "Undone: Joined")
    assert ranges(reel)[2:] == [(54, 65), (72, 83)]
    press(page, *["Control+z"] * 6)
    expect(page.get_by_role("button", name="Undo")).to_be_disabled()
    assert ranges(reel) == SHOTS
    click(page, "Redo")
    until(lambda: ranges(reel)[2:] == [(50, 71), (71, 90)])


def test_the_clip_loops_within_its_range_and_is_not_muted(page, reel):
    press(page, "ArrowUp")
    expect(page.get_by_label("End", exact=True)).to_have_value("0:02.000")
    press(page, "Space")
    seen = []
    until(lambda: seen.append(page.locator(".now").inner_text()) or seen != sorted(seen))
    assert "0:01.600" <= min(seen) < max(seen) < "0:02.000"
    video = page.locator(".frame video")
    assert video.evaluate("video => !video.muted && (video.mozHasAudio || video.webkitAudioDecodedByteCount > 0)")
    press(page, "m", "Space")
    until(lambda: video.evaluate("video => video.muted && video.paused"))


def test_the_crop_is_dragged_shaped_typed_and_removed(page, reel):
    def becomes(*box):
        until(lambda: crop_of(sheet(reel)[2]) == box)
        expect(page.locator(".facts")).to_contain_text("{}\xa0\u00d7\xa0{}".format(*box[2:] or (160, 90)))

    scale = page.locator(".frame").bounding_box()["width"] / 160
    drag(page, page.locator("[data-grip=se]"), -60 * scale, -30 * scale)
    becomes(0, 0, 100, 60)
    drag(page, page.locator(".box"), 20 * scale, 50 * scale)  # it stops at the edge
    becomes(20, 30, 100, 60)
    frame, box = (page.locator(name).bounding_box() for name in (".frame", ".box"))
    assert [(box[side] - frame[side]) / scale for side in "xy"] == pytest.approx([20, 30], abs=0.5)
    page.get_by_label("Shape of the crop").select_option("1:1")
    becomes(40, 30, 60, 60)
    drag(page, page.locator("[data-grip=nw]"), -10 * scale, -10 * scale)
    becomes(30, 20, 70, 70)
    retype(page, "Width", "200")
    expect(page.locator("#refusal")).to_contain_text("inside the frame")
    expect(page.get_by_label("Width")).to_have_value("70")
    retype(page, "Left", "120")
    becomes(120, 20, 40, 70)
    click(page, "Whole frame")
    becomes()
    press(page, "Control+z", "Control+z")
    becomes(30, 20, 70, 70)
    page.get_by_role("link", name="All clips").click()
    expect(page.locator(".clip .tile").last).to_be_focused()
    video = page.locator(".clip video").last
    until(lambda: video.evaluate("video => video.videoWidth === 70 && video.currentTime > 0"))


def test_the_keyboard_goes_from_clip_to_clip_and_captions_grow(server, page):
    dataset = clips_in(server, "keys", 26)
    visit(page, server, "/dataset?path=keys")
    assert page.locator(".tile").first.bounding_box()["y"] < 200
    press(page, "ArrowRight", "ArrowRight", "c")
    page.keyboard.type(", and so on" * 4, delay=PACE / 3)
    field = page.get_by_label("Caption", exact=True).nth(1)
    low = field.bounding_box()["height"]
    press(page, *["Enter", "x"] * 5)
    assert field.bounding_box()["height"] > low + 80
    assert field.evaluate("field => field.scrollHeight <= field.clientHeight + 1")
    press(page, "Control+Enter", "!", "Escape", "ArrowDown")
    above, below = (page.locator(name).bounding_box() for name in (".clip >> nth=2", ".clip:focus-within"))
    assert (below["x"], below["y"] > above["y"]) == (above["x"], True)
    until(lambda: column(dataset, "caption")[1:3] == ["clip 1" + ", and so on" * 4 + "\nx" * 5, "clip 2!"])

    page.get_by_label("Caption", exact=True).last.click()
    press(page, "Control+Enter")
    page.keyboard.type(" is on page 2", delay=PACE)  # with no wait for that page
    press(page, "Escape", "Enter")
    expect(page.locator(".count")).to_have_text("Clip 25 of 26")
    press(page, "c", "Control+Enter")
    page.keyboard.type(" is just so", delay=PACE)  # none of these is a shortcut
    press(page, "Escape", "Delete")
    says(page, "Dropped")
    assert column(dataset, "caption")[24:] == ["clip 24 is on page 2", "clip 25 is just so"]
    assert [bool(cell) for cell in column(dataset, "left_out")] == [False] * 25 + [True]
    page.go_back()
    expect(page.locator(".count")).to_have_text("Clip 25 of 26")


def test_several_clips_are_selected_across_pages_and_changed_together(server, page):
    dataset, chosen = clips_in(server, "several", 26), [1, 2, 3, 24, 25]
    visit(page, server, "/dataset?path=several")
    page.locator(".pick").nth(1).click()
    page.locator(".tile").nth(3).click(modifiers=["Shift"])
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".clip")).to_have_count(2)
    press(page, "ArrowRight", "Space", "Shift+ArrowRight")
    expect(page.locator("#selection")).to_contain_text("5 selected")
    click(page, "Edit captions")
    page.get_by_label("Old text").fill("left in a hidden field")
    page.get_by_label("Change").select_option("before")
    page.get_by_label("New text").press_sequentially("ohwx,", delay=PACE)
    click(page, "Apply")
    assert "change 5 clips?" in agree(page)
    says(page, "Edited 5 captions")
    assert column(dataset, "caption") == ["ohwx, " * (n in chosen) + f"clip {n}" for n in range(26)]
    click(page.locator("#selection"), "Drop")
    expect(page.locator("#selection")).to_be_hidden()
    assert [n for n, cell in enumerate(column(dataset, "left_out")) if cell] == chosen
    press(page, "Control+z", "Control+z")
    until(lambda: [(row.caption, row.left_out) for row in read_rows(dataset)] == [(f"clip {n}", "") for n in range(26)])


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
    third.fill("refused")
    (manifest := dataset / "metadata.csv").rename(dataset / "aside")
    manifest.write_text("not a manifest")
    third.blur()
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
    double_click(page.locator(".clip").first.get_by_role("button", name="Drop"))
    expect(page.locator(".clip")).to_have_count(2)
    click(page, "Undo")
    expect(page.get_by_role("button", name="Undo")).to_be_disabled()
    assert column(dataset, "left_out") == ["", "", ""]


def drop(element, **sizes):
    """Drops files of these sizes, in which byte n is n modulo 251."""
    element.evaluate(
        """(target, sizes) => {
          const dataTransfer = new DataTransfer();
          for (const [name, size] of Object.entries(sizes)) {
            dataTransfer.items.add(new File([new Uint8Array(size).map((_, n) => n % 251)], name));
          }
          for (const type of ["dragover", "drop"]) {
            const event = new Event(type, { bubbles: true, cancelable: true });
            target.dispatchEvent(Object.assign(event, { dataTransfer }));
          }
        }""",
        sizes,
    )


def test_files_are_dropped_on_any_screen_and_each_has_its_own_progress(server, page):
    visit(page, server, "/runs")
    drop(page.locator("h1"), **{"my cat.mp4": CHUNK_BYTES + 5, "notes.doc": 1, "unwanted.png": 1, "empty.txt": 0})
    rows = page.locator("#uploads li")
    expect(page.get_by_label("Name", exact=True)).to_have_value("my cat")
    page.keyboard.type("a/b\n", delay=PACE)
    expect(page.locator("#uploads .error")).to_contain_text("letters, digits")
    click(rows.nth(2), "Cancel")
    page.get_by_label("Name", exact=True).fill("cat")
    click(page, "Upload")
    expect(page.locator("#uploads b")).to_have_text("2 of 4 files added to footage/cat")
    expect(rows.nth(1)).to_contain_text("notes.doc is not a video")
    assert page.locator("#uploads progress").evaluate_all("bars => bars.map(bar => bar.position)") == [1, 0, 0, 1]
    sent = np.frombuffer((server.root / "footage/cat/my cat.mp4").read_bytes(), np.uint8)
    assert np.array_equal(sent, np.arange(CHUNK_BYTES + 5) % 251)
    assert not (server.root / "footage/cat/unwanted.png").exists()
    click(rows.nth(2), "Retry")
    page.get_by_label("Name", exact=True).press("Enter")
    expect(page.locator("#uploads b")).to_contain_text("3 of 4")
    page.get_by_role("link", name="Prepare").click()
    expect(page.locator("#files .folder")).to_have_count(3)
    expect(page.locator('[id="file-my cat.mp4"] .mosaic')).to_have_attribute("data-failed", re.compile("damaged"))


def test_files_that_are_dropped_on_a_dataset_s_card_join_its_footage(prepared, server, page):
    dataset = copy_of(prepared, server.root / "growing")
    visit(page, server, "/data")
    card = page.locator('[id="folder-growing/set"]')
    card.scroll_into_view_if_needed()
    until(lambda: card.locator("img").evaluate_all("all => all.map(each => each.naturalWidth)") == [160, 160])
    drop(card, **{"more.txt": 3})
    expect(page.locator("#prepare")).to_contain_text("Into growing/set")
    assert (dataset.parent / "raw/more.txt").read_bytes() == bytes(range(3))
