"""The manual against the product."""

import re

import jsonschema
import pytest
import typer
import yaml

import reeltrain
from reeltrain.cli.app import app
from reeltrain.core.mistakes import fields_of
from reeltrain.methods.config import METHOD_CONFIGS
from reeltrain.recipe.reference import generated_files, json_schema
from tests.docs.pages import PAGES, ROOT, blocks, commands

KEYS = dict(fields_of(reeltrain.Recipe))
KEYS |= {key: field for config in METHOD_CONFIGS.values() for key, field in fields_of(config, "method.")}


def test_the_generated_files_are_current():
    for name, text in generated_files().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("file", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda file: file.stem)
def test_the_json_schema_accepts_the_recipes(file):
    jsonschema.validate(yaml.safe_load(file.read_text()), json_schema())
    jsonschema.validate(reeltrain.Recipe.load(file).to_dict(), json_schema())


def test_the_json_schema_takes_short_forms_and_refuses_unknown_keys():
    short = {
        "lora": {"targets": "ffn"},
        "validation": {"prompts": ["a", {"shots": ["b"]}]},
        "conditioning": {"text": True},
    }
    jsonschema.validate(short, json_schema())
    with pytest.raises(jsonschema.ValidationError, match="stepz"):
        jsonschema.validate({"train": {"stepz": 1}}, json_schema())


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"[^\"]\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], name


@pytest.mark.parametrize("page", PAGES)
def test_keys_and_options_exist(page):
    text = PAGES[page].read_text(encoding="utf-8")
    for key in re.findall(r"[` ']([a-z]+\.[a-z_0-9.]+)[`=]", text):
        is_setting = key.split(".")[0] in KEYS and not key.startswith(
            ("model.config.", "data.columns.", "losses.colour")
        )
        if is_setting and not key.endswith((".", ".txt", ".py", ".yaml", ".sh", ".json")):
            assert key in KEYS, key
    for name, *words in commands(page):
        options = {flag for option in typer.main.get_command(app).commands[name].params for flag in option.opts}
        assert {word for word in words if word.startswith("--")} <= options
    for code in blocks(page, "yaml"):
        reeltrain.Recipe.from_dict(yaml.safe_load(code))


def test_the_readme_links_every_page():
    assert [name for name in PAGES if f"docs/{name}" not in PAGES["README.md"].read_text(encoding="utf-8")] == [
        "README.md"
    ]
