"""report.html in a real browser, opened as a file with no network."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import pytest
from playwright.sync_api import expect

from reeltrain.results.report.comparison import ComparedRun
from reeltrain.results.report.page import Report
from reeltrain.runs.folder import RunFolder
from tests.prepare.reels import barred, scene, write
from tests.report.logs import append
from tests.support.clips import write_clip, write_mixed_clips
from tests.support.runs import metrics, train

CAPTION = '</script><b id="bold">a cat</b> & "猫" <!--'
NAME = "Tom &amp; Jerry" if os.name == "nt" else "<b id=bold>Tom &amp; Jerry"
ALL_PLAY = "videos => videos.length > 0 && videos.every(v => v.videoWidth && !v.paused && v.played.length)"


@pytest.fixture
def visit(browser):
    """Fails the test if a page throws, breaks its own content policy, or asks for anything but a file."""
    pages, problems = [], []

    def open_report(folder, name="report.html", **options):
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto((folder / name).as_uri())
        return page

    yield open_report
    for page in pages:
        page.close()
    assert problems == []


@pytest.fixture(scope="module")
def run(wan, tmp_path_factory):
    clips = write_mixed_clips(tmp_path_factory.mktemp("clips"))
    for number in (1, 2):  # one of them may be held out
        write_clip(clips / f"{NAME} {number}.mp4", CAPTION, seed=10 + number)
    (clips / f"{NAME} broken.mp4").write_bytes(b"not a video")
    (clips / f"{NAME} broken.txt").write_text("a caption")
    validation = [f"validation.prompts=['{CAPTION}', a dog]", "validation.steps=1", "validation.every=2"]
    out = tmp_path_factory.mktemp("runs") / NAME
    return train(wan, clips, out, *validation, "data.held_out=0.15", "tracking.layer_norms_every=2")


def wait_for_videos(element, condition=ALL_PLAY):
    """By polling, since the page's content policy forbids the evaluation that Playwright's own waiting needs."""
    element.scroll_into_view_if_needed()
    for _ in range(600):
        if element.locator("video").evaluate_all(condition):
            return
        element.page.wait_for_timeout(50)
    pytest.fail(f"Never true: {condition}")


def point_at_end(page, chart):
    plot = page.locator(f"#chart-{chart} .plot")
    plot.hover(position={"x": plot.bounding_box()["width"] - 1, "y": 20})
    return plot.locator("output").inner_text().splitlines()


def test_the_page_shows_the_whole_run(run, visit):
    page = visit(run)
    assert page.locator(".state").inner_text() == "Finished"
    assert set(page.locator(".chart").evaluate_all("charts => charts.map(chart => chart.id)")) >= {
        f"chart-{name}" for name in ("loss", "by-noise", "lr", "grad-norm", "seconds")
    }
    step, training, held_out = point_at_end(page, "loss")
    assert step == "Step 4"
    assert float(training.removeprefix("training: ")) == pytest.approx(metrics(run, "loss")[-1], rel=1e-3)
    levels = [float(line.rpartition(" ")[2]) for line in point_at_end(page, "by-noise")[1:]]
    assert sum(levels) / 4 == pytest.approx(float(held_out.removeprefix("held-out: ")), rel=2e-3)
    assert page.locator("#first-batch img").evaluate("image => image.naturalWidth") > 0
    expect(page.locator("#buckets")).to_contain_text("32 × 32")
    expect(page.locator("#largest-gradients")).to_contain_text("lora_B")
    page.get_by_text("recipe.yaml").click()
    assert "layer_norms_every: 2" in page.locator("pre").inner_text()


def test_a_loras_samples_come_first_and_its_utilisation_is_folded(run, visit):
    page = visit(run)
    tops = [page.locator(part).first.bounding_box()["y"] for part in (".prompt", ".tiles", "#chart-loss")]
    assert tops == sorted(tops)
    expect(page.locator("#chart-seconds")).to_be_hidden()
    page.get_by_text("Speed, memory and utilisation").click()
    assert point_at_end(page, "seconds")[0] == "Step 4"
    name, caption = (cell.bounding_box()["width"] for cell in page.locator("#captions th").all())
    assert caption > max(2 * name, 600)


def test_captions_and_file_names_stay_text(run, visit):
    page = visit(run)
    assert page.locator("h1").inner_text() == NAME
    assert page.locator(".prompt h3").all_inner_texts() == [CAPTION, "a dog"]
    assert CAPTION in page.locator("#captions td").all_inner_texts()
    assert f"{NAME} broken.mp4" in page.locator("#skipped-files").inner_text()
    assert page.locator("#bold").count() == 0


def test_videos_play_side_by_side_and_pause_at_one_moment(run, visit):
    page = visit(run)
    row = page.locator(".prompt").first
    assert [text.removesuffix("best") for text in row.locator("figcaption").all_text_contents()] == [
        "Untrained",
        "Step 2",
        "Step 4",
    ]
    wait_for_videos(row)
    assert len({video.bounding_box()["y"] for video in row.locator("video").all()}) == 1
    assert row.locator("video").last.evaluate("video => video.currentSrc").endswith("samples/step-00000004-0.mp4")
    page.get_by_role("button", name="Pause").click()
    row.locator("video").last.evaluate("video => video.currentTime = (video.currentTime + 0.25) % video.duration")
    wait_for_videos(row, "all => all.every(v => v.paused && Math.abs(v.currentTime - all[0].currentTime) < 0.02)")


def test_the_file_alone_still_plays(run, visit, tmp_path):
    shutil.copy(run / "report.html", tmp_path)
    wait_for_videos(visit(tmp_path).locator(".prompt").first)


def test_a_dark_phone_needs_no_scrolling_sideways(run, visit):
    page = visit(run, viewport={"width": 360, "height": 740}, color_scheme="dark")
    page.get_by_text("recipe.yaml").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    background = page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/g).map(Number)")
    assert max(background) < 64


def test_every_sample_of_a_long_run_can_be_reached(visit, tmp_path):
    folder, video = RunFolder(tmp_path), write_clip(tmp_path / "one.mp4")
    folder.samples.mkdir()
    for step in range(0, 310, 10):
        for prompt in range(9):
            shutil.copy(video, folder.samples / f"step-{step:08d}-{prompt}.mp4")
    Report(folder).write(200)  # the later samples are those of an attempt that was killed
    page = visit(tmp_path)
    captions = page.locator(".prompt").first.locator("figcaption")
    overview = ["Untrained", *(f"Step {step}" for step in range(40, 201, 40))]
    expect(captions).to_have_text(overview)
    page.get_by_label("Prompts").select_option(label="Prompts 9 to 9")
    page.get_by_role("slider").fill("7")
    expect(page.locator(".prompt h3")).to_have_text(["Prompt 9"])
    expect(captions).to_have_text(["Untrained", *(f"Step {step}" for step in range(30, 71, 10))])
    wait_for_videos(page.locator(".prompt"))
    (folder.samples / "step-00000200-8.mp4").unlink()
    page.get_by_role("button", name="Overview").click()
    expect(captions).to_have_text(overview)
    expect(page.locator(".absent")).to_contain_text("step-00000200-8.mp4")


def test_speed_and_memory_are_shown_where_rows_have_them(visit, tmp_path):
    folder = RunFolder(tmp_path)
    append(folder.metrics, [{"step": 1, "loss": None}, {"step": 2, "tokens_per_second": 900, "mfu": None}])
    Report(folder).write(2)
    assert visit(tmp_path).locator(".chart h3").all_inner_texts() == ["Tokens per second"]
    append(folder.metrics, [{"step": 3, "step_seconds": 2, "mfu": 0.42, "peak_memory": 3 * 2**30}])
    Report(folder).write(3)
    page = visit(tmp_path)
    assert point_at_end(page, "mfu") == ["Step 3", "MFU: 42"]
    assert point_at_end(page, "memory") == ["Step 3", "GiB: 3"]
    expect(page.locator(".tiles")).to_contain_text("42% MFU")
    expect(page.locator(".tiles")).to_contain_text("3 GiB")


def test_runs_are_compared_by_step_and_by_time(run, visit, tmp_path, command):
    """The second run has twice the steps, of a minute each, and a score."""
    other = RunFolder(shutil.copytree(run, tmp_path / "slow"))
    other.recipe.write_text(other.recipe.read_text().replace("  steps: 4\n", "  steps: 8\n"))
    other.metrics.unlink()
    append(other.metrics, [{"step": step, "loss": 1 / step, "step_seconds": 60} for step in range(1, 9)])
    append(other.metrics, [{"step": 8, "accuracy": 0.75, "detector": "i3d"}])
    append(other.path / "scores.jsonl", [{"step": 0, "kvd": 900.0}, {"step": 8, "kvd": 150.0, "kvd_error": 9.0}])
    append(other.held_out, [{"step": 6, "score": {"fvd": 300}}, {"step": 8, "score": {"fvd": 400}}])
    for step in (8, 10):  # the later one was left by an attempt that was killed
        shutil.copy(other.samples / "step-00000004-0.mp4", other.samples / f"step-{step:08d}-0.mp4")
    before = sorted(other.path.rglob("*"))
    assert command("compare", run, other.path, "--out", tmp_path / "page.html")[0] == 0
    assert sorted(other.path.rglob("*")) == before
    shutil.rmtree(other.path)

    page = visit(tmp_path, "page.html", viewport={"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#settings").inner_text().split() == ["Run", "train.steps", *NAME.split(), "4", "slow", "8"]
    assert page.locator("#bold").count() == 0
    expect(page.locator("#figures tr").last).to_contain_text("400lowest 300, step 6")
    assert point_at_end(page, "kvd-by-time") == ["8 min", "slow: 150"]
    assert page.locator("#figures th").all_inner_texts()[3:-1] == ["accuracy", "KVD", "score FVD", "Held-out loss"]
    step, first, second = point_at_end(page, "loss-by-step")
    assert (step, second) == ("Step 8", "slow: 0.125")
    assert first == f"{NAME}: {metrics(run, 'loss')[-1]:.4g} at 4"
    row = page.locator(".prompt:visible").first
    assert row.locator("h3").inner_text() == CAPTION
    expect(row.locator("figcaption").last).to_have_text("slowstep 8, 8.0 min")
    wait_for_videos(row)
    page.get_by_label("Samples").select_option(label="Nearest to step 4")
    expect(row.locator("figcaption").last).to_have_text("slowstep 4, 4.0 min")
    wait_for_videos(row)


def test_the_first_releases_runs_are_compared_with_todays(run, visit, tmp_path, command):
    stored = Path(__file__).parents[1] / "formats"
    old = [stored / "v1/lora", stored / "v1-families/experts"]
    assert command("compare", *old, run, "--out", tmp_path / "page.html")[0] == 0
    page = visit(tmp_path, "page.html")
    assert page.locator("#figures .key").all_inner_texts() == ["lora", "experts/high", "experts/low", NAME]
    keys = page.locator("#settings td:first-child").all_inner_texts()
    assert {"model.expert", "data.mask_outside"} <= set(keys)
    assert not {"out", "lora.kind"} & set(keys)  # a key that is merely newer is no difference
    assert page.locator("#chart-loss-by-time polyline").count() == 4
    for wrong, message in [([run], "two runs"), ([run, run], "named twice"), ([run, tmp_path], "not a run folder")]:
        assert message in command("compare", *wrong, "--out", tmp_path / "page.html")[2]
    assert "belongs to a run" in command("compare", *old, run, "--out", run / "report.html")[2]


def test_the_time_of_a_long_run_adds_up(tmp_path):
    append(tmp_path / "metrics.jsonl", ({"step": step, "step_seconds": step / 1000} for step in range(1, 5001)))
    times = ComparedRun("long", "blue", RunFolder(tmp_path)).seconds_at([1000, 2345, 5000])
    assert times == pytest.approx([step * (step + 1) / 2000 for step in (1000, 2345, 5000)], rel=1e-4)


def test_the_page_of_shots_shows_what_is_kept_and_what_is_not(visit, command, tmp_path):
    write(tmp_path / f"raw/{NAME} #1.mp4", barred(np.concatenate([scene(1, 30), scene(2, 5)]), down=12))
    (tmp_path / f"raw/{NAME} #1.txt").write_text(CAPTION, encoding="utf-8")
    assert command("prepare", tmp_path / "raw", "--out", tmp_path / "dataset")[0] == 0
    page = visit(tmp_path / "dataset", "shots.html", viewport={"width": 375, "height": 1200})
    expect(page.locator(".shot.kept blockquote")).to_contain_text(CAPTION)
    assert page.locator("#bold").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    for picture in page.locator("img").all():
        expect(picture).to_have_js_property("naturalWidth", 256)
    page.get_by_label("Left out").check()
    expect(page.locator(".shot:visible")).to_have_count(1)
    expect(page.locator(".shot:visible")).to_contain_text("too short")
    link = urlsplit(page.locator(".shot:visible a").evaluate("link => link.href"))
    assert Path(url2pathname(link.path)).is_file()
    assert link.fragment == "t=1.200,1.360"
