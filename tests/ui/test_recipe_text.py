"""The form's edits of a recipe's text, against PyYAML's reading of the result."""

import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from reeltrain import Recipe
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.catalogue import MODELS, keys_for
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.recipe.trees import flatten
from reeltrain.ui import form
from reeltrain.ui.splicing import REMOVE, with_key
from tests.docs.pages import ROOT

CASES = [
    ("", "a.b", "1", "a:\n  b: 1\n"),
    ("# top\n", "a", "no", "# top\na: no\n"),
    ("a:\n    b: 1  # x\n\n# y\nc: 2", "a.d.e", "3", "a:\n    b: 1  # x\n    d:\n      e: 3\n\n# y\nc: 2"),
    ("a:\n  b: '1'  # x\n", "a.b", "#2", "a:\n  b: '#2'  # x\n"),
    ("a.b: 1\nc: 2\n", "a.b", "3", "a.b: 3\nc: 2\n"),
    ("a: # x\n  # b: 1\nc: 2\n", "a.b", "3", "a: # x\n  b: 3\n  # b: 1\nc: 2\n"),
    ("a:\n  b: true\n", "a.b.c", "1", "a:\n  b:\n    c: 1\n"),
    ("a:\n  b:\n    c: 1\n", "a.b.c", REMOVE, "a:\n  b: {}\n"),
    ("a:\n  b: 1 # x\n  # y\n  c: 2\n", "a.b", REMOVE, "a:\n  # x\n  # y\n  c: 2\n"),
    ("a:\n  b: 1\n# y\nc: 2\n", "a.b", REMOVE, "# y\nc: 2\n"),
    ("a:\n- 1 # x\n- 2\nb: 3\n", "a", ["4"], "a: [4]\n# x\nb: 3\n"),
    ("a: |\n  one # no comment\n  two\nb: 3\n", "a", "x\ny", 'a: "x\\ny"\nb: 3\n'),
    ('{"a": {"b": 1, "c": 2}}', "a.b", REMOVE, '{"a": {"c": 2}}'),
    ("a: {b: 1, c: 2} # x", "a.c", REMOVE, "a: {b: 1} # x"),
    ("a: {}", "a.b.c", "x, y", "a: {b: {c: 'x, y'}}"),
    ("a: &n 1\nb: *n # x\n", "b", "2", "a: &n 1\nb: 2 # x\n"),
    ("é: 猫🐈\nb: 1\n", "b", None, "é: 猫🐈\nb: null\n"),
]


@pytest.mark.parametrize(("before", "key", "value", "after"), CASES)
def test_only_the_key_changes(before, key, value, after):
    assert with_key(before, key, value) == after


@pytest.mark.parametrize("text", ["a: &n 1\nb: *n\n", "x: &n {a: 1}\n<<: *n\n"])
def test_an_edit_that_would_reach_further_or_not_hold_is_refused(text):
    with pytest.raises(ReeltrainError, match="Change it in the YAML"):
        with_key(text, "a", REMOVE)


@pytest.mark.parametrize("file", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda file: file.stem)
def test_each_field_of_the_shipped_recipes_means_what_the_file_says(file):
    text = file.read_text()
    values, edited = parse_yaml(text, ""), text
    shown = {"model.config" if key.startswith("model.config.") else key for key in flatten(values)}
    for key in sorted(shown):
        edited = with_key(
            with_key(edited, key, REMOVE), key, form.value_of(key, form.text_of(key, form.value_at(values, key)))
        )
    assert yaml.safe_load(edited) == yaml.safe_load(text)
    assert sorted(re.findall("#.*", edited)) == sorted(re.findall("#.*", text))


@given(st.text(st.sampled_from("ab 猫#:,-'\"[]{}*&!%\\"), min_size=1).map(str.strip).filter(bool))
def test_any_text_goes_through_its_field_unchanged(word):
    for key, value in (("data.trigger", word), ("validation.prompts", [word, word])):
        section, name = key.split(".")
        text = with_key("out: x\n", key, form.value_of(key, form.text_of(key, value)))
        assert yaml.safe_load(text)[section][name] == value


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.task}-{model.title}")
def test_each_model_starts_a_valid_recipe(model):
    text = ""
    for key, value in keys_for(model.task, model.name).items():
        text = with_key(text, key, value)
    assert Recipe.from_dict(yaml.safe_load(text)).model.name == model.name
