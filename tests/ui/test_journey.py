"""From raw footage to a downloaded LoRA in a real browser, with a server and a run killed on the way."""

from pathlib import Path

import psutil
import pytest
import yaml
from safetensors import safe_open

from reeltrain.runs.folder import RunFolder
from tests.support.runs import logged_steps, metrics
from tests.ui.data_steps import CAPTION, add_and_prepare, edit_clips, play_as_the_model_will
from tests.ui.serving import click, expect, serving, type_in, until

pytestmark = pytest.mark.slow

SETTINGS = """\
sampling: # kept
  steps: 1
checkpoint:
  every: 20   # often
  keep: 1
"""


def write_recipe(page, server, wan):
    page.get_by_role("link", name="Train on it").click()
    page.get_by_role("radio", name="Motion").check()
    page.get_by_role("radio", name="Another model").check()
    page.get_by_label("Its name or path", exact=True).fill(str(wan))
    click(page, "Continue")
    file, text = server.root / "recipes/cat.yaml", page.get_by_label("YAML")

    def field(key):
        return page.get_by_label(key, exact=True)

    type_in(text, text.input_value() + SETTINGS)
    expect(field("checkpoint.every")).to_have_value("20")
    page.locator("#section-checkpoint summary").click()
    type_in(field("checkpoint.every"), "0")
    expect(page.locator('[id="key-checkpoint.every"] p.error')).to_contain_text("checkpoint.every cannot be '0'")
    page.locator("#section-validation summary").click()
    changes = {"validation.every": "100000", "validation.steps": "1"}
    changes |= {"checkpoint.every": "10", "train.steps": "100000", "data.frames": "5", "data.resolution": "24"}
    for key, value in (changes | {"validation.prompts": CAPTION}).items():
        type_in(field(key), value)
    until(lambda: "猫" in text.input_value())
    assert text.input_value() == file.read_text(encoding="utf-8")
    assert "sampling: # kept\n" in text.input_value()
    assert "  every: 10   # often\n" in text.input_value()
    assert yaml.safe_load(text.input_value())["validation"]["prompts"] == [CAPTION]
    file.write_text(text.input_value() + "lora:\n  rank: 2\n", encoding="utf-8")  # as an editor would
    expect(field("lora.rank")).to_have_value("2")
    expect(page.get_by_role("button", name="Start")).to_be_disabled()
    expect(page.locator(".verdict")).to_contain_text("It fits")
    expect(field("train.batch_size")).to_have_attribute("placeholder", "Default: 1")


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
    expect(videos := page.locator("#made video")).to_have_count(4)
    expect(page.locator("#made th b")).to_have_text(["Step 10", f"Step {last}"])
    expect(page.locator("#made thead th")).to_have_text(["Strength 0 (base model)", "Strength 50"])
    files = [server.client.get(source).content for source in videos.evaluate_all("all => all.map(each => each.src)")]
    assert files[0] == files[2] != files[3] != files[1]
    with page.expect_download() as download:
        page.locator("#made").get_by_role("link", name=f"cat-step-{last}.safetensors").click()
    assert download.value.suggested_filename == f"cat-step-{last}.safetensors"
    with safe_open(Path(download.value.path()), "pt") as lora:
        assert lora.metadata()["reeltrain.trigger"] == "ohwx"
        assert lora.get_tensor("diffusion_model.blocks.0.self_attn.q.lora_B.weight").abs().sum(0).count_nonzero() == 2


def pick_a_pair(page, server):
    page.get_by_role("link", name="Pick pairs").click()
    page.get_by_label("Pairs for each prompt").select_option("1")
    click(page, "Sample pairs")
    expect(page.locator("#judging > h3")).to_have_text(CAPTION)
    page.get_by_label("The left one").click()
    expect(page.get_by_role("button", name="Train on 1 pair")).to_be_visible()
    assert len({file.read_bytes() for file in (server.root / "pairs/cat/videos").iterdir()}) == 2


def test_from_raw_footage_to_a_downloaded_lora(page, wan, tmp_path):
    with serving(tmp_path / "my folder", "--read", wan) as server:
        page.goto(server.address)
        add_and_prepare(page, server, tmp_path)
        assert server.token not in page.url
        edit_clips(page, server)
        write_recipe(page, server, wan)
        play_as_the_model_will(page, server)
        take_results(page, server, train_through_kills(page, server))
        pick_a_pair(page, server)
