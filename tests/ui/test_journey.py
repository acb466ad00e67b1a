"""From raw footage to a downloaded LoRA in a real browser, with a server and a run killed on the way."""

import csv
import io
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import yaml
from safetensors import safe_open

from reeltrain import Recipe
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.stages import read_stages
from reeltrain.runs.folder import RunFolder
from reeltrain.ui.footage import CHUNK_BYTES
from tests.prepare.reels import barred, scene, write
from tests.support.runs import logged_steps, metrics
from tests.ui.serving import agree, click, expect, serving, type_in, until

pytestmark = pytest.mark.slow

CAPTION = '</textarea><b id="bold">a cat</b> & "猫"'
SETTINGS = """\
validation: # kept
  every: 100000
  steps: 1
sampling: {steps: 1}
checkpoint:
  every: 20   # often
  keep: 1
"""


def manifest(root):
    with open(root / "datasets/cat/metadata.csv", encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.DictReader(file) if "reel" in row["path"]]


def add_and_prepare(page, server, folder):
    shots = np.concatenate([scene(seed, length) for seed, length in enumerate((30, 10, 30, 30))])
    reel, broken = write(folder / "reel & co.mp4", barred(shots, down=12)), folder / "broken.mp4"
    broken.write_bytes(np.random.default_rng(0).bytes(CHUNK_BYTES + 5))
    page.get_by_label("Name").fill("cat")
    page.get_by_label("Files").set_input_files([reel, broken])
    page.get_by_label("Captioner").fill("none")
    for file in (reel, broken):
        assert (server.root / "footage/cat" / file.name).read_bytes() == file.read_bytes()
    page.get_by_label("Trigger word").fill("ohwx")
    click(page, "Prepare")
    expect(page.locator(".state")).to_have_text("Finished, with 1 warning")
    expect(page.locator(".warnings")).to_contain_text("footage/cat/broken.mp4")
    expect(page.locator(".command code")).to_have_text(
        "reeltrain prepare footage/cat --out datasets/cat --trigger ohwx --captioner none"
    )


def edit_clips(page, server):
    expect(page.locator(".reason")).to_contain_text(["unreadable", "too short"])
    first, _, second, third = (page.locator(".shot:has(video)").nth(place) for place in range(4))
    first.locator(".play").click()
    until(lambda: first.locator("video").evaluate("video => video.currentTime > 0"))
    assert first.locator("video").evaluate("video => [video.videoHeight, video.duration]") == [66, 30 / 25]
    type_in(first.get_by_label("Caption"), CAPTION)
    for card in (second, third):
        click(card, "Drop")
    click(second, "Restore")
    expect(page.locator(".shot.kept")).to_have_count(2)
    page.get_by_label("Show").select_option("kept")
    expect(page.locator(".shot")).to_have_count(2)
    page.get_by_text("Edit all at once").click()
    page.get_by_label("Change").select_option("after")
    page.get_by_label("New text").fill(", drifting")
    click(page, "Apply")
    assert "change 2 clips?" in agree(page)
    expect(page.get_by_label("Caption", exact=True).first).to_have_value(f"{CAPTION}, drifting")
    assert page.locator("#bold").count() == 0
    assert [(row["caption"], bool(row["left_out"])) for row in manifest(server.root)] == [
        (f"{CAPTION}, drifting", False),
        ("ohwx", True),
        ("ohwx, drifting", False),
        ("ohwx", True),
    ]


def write_recipe(page, server, wan):
    page.get_by_role("link", name="Train on it").click()
    page.get_by_label("Or another model").fill(str(wan))
    click(page, "Create the recipe")
    file, text = server.root / "recipes/cat.yaml", page.get_by_label("YAML")

    def field(key):
        return page.get_by_label(key, exact=True)

    type_in(text, text.input_value() + SETTINGS)
    expect(field("checkpoint.every")).to_have_value("20")
    page.locator("#section-checkpoint summary").click()
    type_in(field("checkpoint.every"), "0")
    expect(page.locator('[id="key-checkpoint.every"] p.error')).to_contain_text("checkpoint.every cannot be '0'")
    changes = {"checkpoint.every": "10", "train.steps": "100000", "data.frames": "5", "data.resolution": "24"}
    for key, value in (changes | {"validation.prompts": CAPTION}).items():
        type_in(field(key), value)
    until(lambda: "猫" in text.input_value())
    assert text.input_value() == file.read_text(encoding="utf-8")
    assert "validation: # kept\n" in text.input_value()
    assert "  every: 10   # often\n" in text.input_value()
    assert yaml.safe_load(text.input_value())["validation"]["prompts"] == [CAPTION]
    file.write_text(text.input_value() + "lora:\n  rank: 2\n", encoding="utf-8")  # as an editor would
    expect(field("lora.rank")).to_have_value("2")
    assert page.get_by_role("button", name="Start").count() == 0
    click(page, "Plan")
    expect(page.locator(".verdict")).to_contain_text("It fits")
    expect(field("train.batch_size")).to_have_attribute("placeholder", "default (1 at the last plan)")


def play_as_the_model_will(page, server):
    click(page, "Preview the clips")
    expect(page.locator("#view .state")).to_contain_text("Finished")
    card = page.locator(".shot.kept").first
    expect(card.locator(".treated")).to_contain_text("Trains as 5 frames")
    with av.open(io.BytesIO(server.client.get(card.locator("video").get_attribute("src")).content)) as video:
        shown = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(int)
        assert video.streams.video[0].average_rate == 16
    recipe = Recipe.load(server.root / "recipes/cat.yaml", [f"data.path={server.root / 'datasets/cat'}"])
    dataset = read_stages(*resolve(recipe))[-1].dataset
    trained, other = (dataset.clip_sampler.clip(item, 0).read(item) for item in dataset.items)
    assert np.abs(shown - trained).mean() < 8 < np.abs(shown - other).mean() / 2
    page.go_back()


def train_through_kills(page, server):
    run, state = RunFolder(server.root / "runs/cat"), page.locator("header .state")
    click(page, "Start")
    expect(page.locator("#phase")).to_contain_text("of 100,000")
    expect(page.locator("#chart-loss polyline")).to_be_visible()
    expect(page.locator("#samples h3")).to_have_text(CAPTION)
    assert not any("torch" in each.path for each in psutil.Process(server.process.pid).memory_maps())

    server.kill()
    step = logged_steps(run.path)
    until(lambda: max(run.steps(), default=0) > step)
    process = psutil.Process(server.jobs[0].status.pid)
    process.suspend()  # to spare the processor; it is still alive
    expect(page.locator("#lost")).to_contain_text("does not answer")
    server.start()
    page.goto(server.address)
    page.get_by_role("link", name="Runs").click()
    page.get_by_role("link", name="runs/cat").click()
    expect(state).to_have_text("Running")

    process.kill()
    expect(state).to_have_text("Stopped")
    expect(page.locator("#now")).to_contain_text("was killed")
    saved = max(run.steps())
    page.get_by_label("Up to step").fill("200000")
    click(page, "Resume")
    expect(page.locator("#phase")).to_contain_text("of 200,000")
    click(page, "Save and stop")
    expect(state).to_have_text("Stopped")
    expect(page.locator(".log")).to_contain_text(f"Resuming from step {saved} ")
    expect(page.locator(".log")).to_contain_text(f"Stopped by a STOP file at step {max(run.steps())},")
    assert metrics(run.path, "step") == list(range(1, max(run.steps()) + 1))
    assert page.locator("#now .error:visible").count() == 0
    return max(run.steps())


def take_results(page, server, last):
    page.locator("header").get_by_role("link", name="Results").click()
    page.get_by_label("10", exact=True).check()
    page.get_by_label("LoRA strengths").fill("0,50")
    click(page, "Sample")
    expect(page.locator("#made .state")).to_contain_text("Finished")
    expect(page.locator("#made figcaption")).to_have_text(
        [f"step {step}, strength {strength}" for step in (10, last) for strength in (0, 50)]
    )
    videos = page.locator("#made video")
    until(lambda: videos.evaluate_all("all => all.every(each => each.videoWidth && each.controls)"))
    files = [server.client.get(source).content for source in videos.evaluate_all("all => all.map(each => each.src)")]
    assert files[0] == files[2] != files[3] != files[1]
    with page.expect_download() as download:
        page.get_by_role("link", name=f"cat-step-{last}.safetensors").click()
    assert download.value.suggested_filename == f"cat-step-{last}.safetensors"
    with safe_open(Path(download.value.path()), "pt") as lora:
        assert lora.metadata()["reeltrain.trigger"] == "ohwx"
        assert lora.get_tensor("diffusion_model.blocks.0.self_attn.q.lora_B.weight").abs().sum(0).count_nonzero() == 2


def test_from_raw_footage_to_a_downloaded_lora(page, wan, tmp_path):
    with serving(tmp_path / "my folder", "--read", wan) as server:
        page.goto(server.address)
        add_and_prepare(page, server, tmp_path)
        assert server.token not in page.url
        edit_clips(page, server)
        write_recipe(page, server, wan)
        play_as_the_model_will(page, server)
        take_results(page, server, train_through_kills(page, server))
