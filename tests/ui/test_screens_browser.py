"""New run, Runs and Results in a browser, with clicks and typing at a person's pace."""

import csv
from pathlib import Path

import pytest
import yaml

from tests.support.clips import write_clip
from tests.ui.made import grid_of, samples_of, trained_run
from tests.ui.serving import PACE, agree, click, double_click, expect, press, serving, until, visit

pytestmark = pytest.mark.slow

LARGE = """\
data: {frames: 17, resolution: 256}
validation.prompts: []
train:
  batch_size: 4096
  micro_batch_tokens: 10000000
"""


@pytest.fixture(scope="module")
def server(browser, wan, tmp_path_factory):
    with serving(root := tmp_path_factory.mktemp("page"), "--read", wan) as server:
        write_clip(root / "footage/cat/a.mp4", frames=33, size=(256, 256))
        yield server


def choose(page, name):
    page.get_by_role("radio", name=name).click(delay=PACE)


def keys_into(field, text):
    field.click(delay=PACE)
    press(field.page, "Control+a")
    field.page.keyboard.type(text, delay=PACE)


def test_the_choices_follow_each_other_and_a_method_brings_its_keys(server, page):
    trained_run(server.root / "runs/base", 10, saves=[10])
    visit(page, server, "/new")
    prompts, run = page.get_by_label("Prompts, one on each line"), page.get_by_role("radio", name="runs/base")
    expect(page.get_by_role("radio", name="Character")).to_be_checked()
    expect(page.locator(".sets .choice:has(:checked) img")).not_to_have_js_property("naturalWidth", 0)
    expect(run).to_have_count(0)
    choose(page, "Latte-1")
    choose(page, "Image to video")
    expect(page.get_by_role("radio", name="Latte-1")).to_have_count(0)
    expect(page.locator(".models .choice:has(:checked)")).to_be_visible()
    choose(page, "Speed-up")
    choose(page, "Only prompts")
    run.click(delay=PACE)
    click(page, "Continue")
    expect(page.locator("#start > .reply")).to_have_text("Type a prompt.")
    keys_into(prompts, "a cat\na dog")
    write_clip(server.root / "footage/late/a.png")
    expect(page.get_by_role("radio", name="late")).to_have_count(1)  # the screen is drawn again, and the choices stay
    click(page, "Continue")

    kind, file = page.get_by_label("method.kind"), server.root / "recipes/prompts-4-steps.yaml"
    expect(kind).to_have_value("dmd")
    assert (server.root / "prompts/prompts-4-steps.txt").read_text() == "a cat\na dog\n"
    keys_into(page.get_by_label("method.critic_updates"), "3\n")
    until(lambda: yaml.safe_load(file.read_text())["method"] == {"kind": "dmd", "steps": 4, "critic_updates": 3})
    assert yaml.safe_load(file.read_text())["model"]["loras"] == ["runs/base/loras/step-10.safetensors"]
    kind.select_option("nft")
    expect(page.get_by_label("method.reward")).to_be_visible()
    expect(page.get_by_label("method.critic_lr_ratio")).to_have_count(0)
    page.get_by_text("Copy or delete").click()
    click(page, "Delete the recipe")
    assert "recipes/prompts-4-steps.yaml" in agree(page)
    until(lambda: not file.exists())


def test_the_plan_comes_unasked_and_a_remedy_makes_it_fit(server, page, wan):
    file = server.root / "big.yaml"
    file.write_text(f"model.name: {wan}\n{LARGE}   x: 1\n")
    visit(page, server, "/recipe?path=big.yaml")
    text, start = page.get_by_label("YAML"), page.locator("#train button")
    mark, box = page.locator(".source mark").bounding_box(), text.bounding_box()
    assert (mark["y"] - box["y"]) // mark["height"] == 6
    expect(start).to_be_disabled()
    text.click(delay=PACE)
    press(page, "Control+End", *["Backspace"] * 8, "Tab")
    expect(page.locator(".source mark")).to_have_count(0)
    until(lambda: [job.subject for job in server.jobs if job.is_live] == ["big.yaml"])

    keys_into(page.get_by_label("Card"), "8GB\n")
    expect(page.locator(".verdict")).to_contain_text("more VRAM")
    expect(page.get_by_role("meter")).to_have_count(2)
    expect(page.locator(".memory.over b")).to_have_text("VRAM")
    expect(page.locator(".costs")).to_contain_text("All is on disk")
    expect(start).to_have_text("Start anyway")
    expect(remedy := page.locator(".remedies > .row").first).to_contain_text("of VRAM")
    click(remedy, "Apply")
    expect(page.locator(".verdict")).to_contain_text("It fits")
    assert yaml.safe_load(file.read_text())["train"]["micro_batch_tokens"] == "auto"
    vram = float(page.get_by_role("meter", name="VRAM").get_attribute("aria-valuenow"))
    assert vram == pytest.approx(server.jobs[0].result()["peak_memory"])
    expect(start).to_be_enabled()
    expect(page.locator("#plan .command code")).to_be_hidden()
    page.get_by_text("Show command").click()
    expect(page.locator("#plan .command code")).to_have_text("reeltrain train big.yaml")


def test_runs_are_searched_as_one_types_and_sorted(server, page):
    for name, step in (("pet-b", 30), ("pet-a", 20), ("car", 40)):
        trained_run(server.root / name, step, saves=[step])
    visit(page, server, "/runs")
    keys_into(page.get_by_label("Search"), "pet")
    for order, names in (("Name", ["pet-a", "pet-b"]), ("Most steps", ["pet-b", "pet-a"])):
        page.get_by_label("Sort").select_option(label=order)
        expect(page.locator(".run h3")).to_have_text(names)
    page.reload()
    expect(page.locator(".run h3")).to_have_text(["pet-b", "pet-a"])
    expect(page.get_by_label("Search")).to_have_value("pet")
    (card := page.locator(".run").first).hover()
    until(lambda: card.locator("video").evaluate("video => video.currentTime > 0"))
    card.click(delay=PACE)
    click(page, "Delete")
    assert "Delete pet-b, with 1 LoRA file, 1 sample and" in agree(page)
    until(lambda: not (server.root / "pet-b").exists())


def test_a_grid_plays_in_step_and_each_row_downloads_its_lora(server, page):
    trained_run(server.root / "grid", 20, saves=[10, 20])
    grid_of(server.root / "results/grid", "grid", (10, 20), (0, 1), write_clip(server.root / "4s.mp4", None, frames=64))
    visit(page, server, "/results?path=grid")
    page.set_viewport_size({"width": 800, "height": 1000})
    grid = page.locator("#made .together")

    def times():
        return grid.locator("video").evaluate_all("all => all.map((each) => each.currentTime)")

    click(grid, "Play")
    until(lambda: min(times()) > 0)
    grid.locator("video").last.evaluate("video => { video.currentTime = (video.currentTime + 2) % 4 }")
    until(lambda: max(now := times()) - min(now) < 0.06)
    scrubber = grid.get_by_label("Time")
    scrubber.click(position={"x": scrubber.bounding_box()["width"] * 0.75, "y": 12}, delay=PACE)
    expect(grid.get_by_role("button", name="Play")).to_be_visible()
    moment = 4 * int(scrubber.input_value()) / 1000
    assert moment == pytest.approx(3, abs=0.2)
    until(lambda: times() == pytest.approx([moment] * 4, abs=0.01))
    grid.locator("video").nth(1).click(delay=PACE)
    assert grid.locator("video").evaluate_all("all => all.map((each) => each.muted)") == [True, False, True, True]

    link = grid.get_by_role("row", name="Step 10").get_by_role("link")
    with page.expect_download() as download:
        link.click(delay=PACE)
    assert download.value.suggested_filename == "grid-step-10.safetensors"
    assert Path(download.value.path()).read_text() == "step 10"


def test_pairs_are_picked_with_clicks_and_keys_and_lead_to_a_recipe(server, page):
    def picked():
        with open(server.root / "pairs/taste/pairs.csv", encoding="utf-8-sig", newline="") as file:
            return [(row["caption"], row["path"][-5], row["rejected"][-5]) for row in csv.DictReader(file)]

    trained_run(server.root / "runs/taste", 10, saves=[10])
    rows = [{"prompt": prompt, "seed": seed} for prompt in ("one", "two", "three") for seed in (0, 1)]
    samples_of(server.root / "results/pairs", "runs/taste", rows, server.root / "footage/cat/a.mp4")
    visit(page, server, "/results?path=runs/taste")
    page.get_by_role("link", name="Pick pairs").click()
    prompt = page.locator("#judging > h3")
    expect(prompt).to_have_text("one")
    double_click(page.get_by_label("The right one"))  # which is one answer
    for now, key in (("two", "ArrowRight"), ("three", "Backspace"), ("two", "ArrowDown"), ("three", "ArrowLeft")):
        expect(prompt).to_have_text(now)
        press(page, key)
    expect(page.locator("#duel")).to_contain_text("No pair is left")
    keys_into(page.get_by_label("Prompts, one on each line"), "ab")
    press(page, "Backspace")  # in a field, it undoes nothing
    expect(page.get_by_label("Prompts, one on each line")).to_have_value("a")
    click(page, "Train on 2 pairs")
    expect(page.get_by_label("method.kind")).to_have_value("dpo")
    expect(page.get_by_label("data.path")).to_have_value("pairs/taste/pairs.csv")
    assert picked() == [("one", "b", "a"), ("three", "a", "b")]


@pytest.mark.parametrize("address", ["/new", "/runs", "/run?path=narrow", "/results?path=narrow"])
def test_a_phone_needs_no_scrolling_sideways(server, page, address):
    if not (server.root / "narrow").exists():
        trained_run(server.root / "narrow", 20, saves=[10, 20], data={"trigger": "long" * 30})
        grid_of(server.root / "results/wide", "narrow", (10, 20), range(5), server.root / "footage/cat/a.mp4")
    visit(page, server, address)
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth <= 360")
