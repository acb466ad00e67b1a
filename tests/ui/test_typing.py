"""Nothing that is typed, ticked or chosen in the browser is lost."""

import pytest
import yaml

from reeltrain.runs.folder import RunFolder
from reeltrain.ui.merging import merged
from tests.ui.serving import click, expect, serving, stored_run, type_in, until, visit


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("page")) as server:
        yield server


def test_the_form_and_the_yaml_are_edited_in_quick_turns(server, page):
    (file := server.root / "quick.yaml").write_text("model:\n  name: tiny  # mine\n")
    visit(page, server, "/recipe?path=quick.yaml")
    text, steps = page.get_by_label("YAML"), page.get_by_label("train.steps", exact=True)
    steps.fill("7")
    text.hover()
    page.mouse.down()  # the field is saved, and the screen cannot follow while the button is held
    until(lambda: "7" in file.read_text())
    page.keyboard.press("Control+End")
    page.keyboard.insert_text("train:\n  seed: 3\n")
    page.mouse.up()
    text.blur()
    until(lambda: "seed" in file.read_text())
    assert yaml.safe_load(file.read_text()) == {"model": {"name": "tiny"}, "train": {"steps": 7, "seed": 3}}
    expect(page.locator("#ask")).to_be_hidden()
    expect(text).to_have_value(file.read_text())

    for field in (steps, text):
        field.press("x")
        field.press("Backspace")
    file.write_text("train.steps: soon\n")
    expect(steps).to_have_value("soon")
    expect(text).to_have_value("train.steps: soon\n")

    click(page, "Plan")
    expect(page.locator("#plan .reply.error")).to_contain_text("train.steps")
    type_in(steps, "9")
    expect(page.locator(".error:visible")).to_have_count(0)


@pytest.mark.parametrize(
    ("original", "typed", "current", "both"),
    [
        ("a: 1\nb: 1\n", "a: 2\nb: 1\n", "a: 1\n", "a: 2\n"),
        ("a: 1\nb: 1\n", "a: 1\nb: [\n", "a: 2\nb: 1\n", "a: 2\nb: [\n"),
        ("a: 1\nb: 1\n", "a: 1\nb: 2\n", "# why\na: 1\nb: 1\n", "# why\na: 1\nb: 2\n"),
        ("a: 1\n", "a: 1\nb: 2\n", "a: 1\nb: 3\n", None),
        ("a: 1\n", "a: 1  # mine\n", "a: 1  # theirs\n", None),
    ],
)
def test_two_edits_of_a_recipe_are_merged_unless_they_clash(original, typed, current, both):
    assert merged(original, typed, current) == both


def test_ticks_stay_as_the_run_saves_and_a_prompt_outlives_a_reload(server, page):
    run = RunFolder(stored_run(server.root / "saving", {"conditioning": {"text": {}}}, saves=[10]))
    visit(page, server, "/results?path=saving")
    page.get_by_label("Prompt", exact=True).fill("a long prompt")
    run.lora_file(20).touch()
    expect(page.get_by_label("20", exact=True)).not_to_be_checked()
    assert page.get_by_label("10", exact=True).is_checked()
    page.reload()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("a long prompt")
