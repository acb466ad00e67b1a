"""`v1-0.1.0/public.json` has that release's public names, its commands with their flags, and its recipe keys, each with
the words that it offers to choose from. Later releases may only add to them.
"""

import json
import re
from pathlib import Path

import pytest

import reeltrain

PUBLIC = json.loads((Path(__file__).parent / "v1-0.1.0/public.json").read_text())


def test_every_name_is_still_public():
    assert [name for name in PUBLIC["names"] if name not in reeltrain.__all__ or not hasattr(reeltrain, name)] == []


@pytest.mark.parametrize("name", PUBLIC["commands"])
def test_a_command_still_has_every_flag(name, command):
    code, text, errors = command(*name.split(), "--help")
    assert code == 0, errors
    entries = re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)", text, re.MULTILINE)
    assert set(PUBLIC["commands"][name]) - set(re.split(", | / ", ", ".join(entries))) == set()


def keys_of(node, definitions, path=""):
    """Yields each key of a JSON Schema with None, and with each of its choices."""
    inner = [*node.get("anyOf", ()), *node.get("allOf", ()), *node.get("oneOf", ())]
    inner += [definitions[node["$ref"].rpartition("/")[2]]] if "$ref" in node else []
    inner += [node["items"]] if isinstance(node.get("items"), dict) else []
    yield from ((path, choice) for choice in [None, *node.get("enum", ())])
    for each in inner:
        yield from keys_of(each, definitions, path)
    for name, each in node.get("properties", {}).items():
        yield from keys_of(each, definitions, f"{path}.{name}".lstrip("."))


def test_a_recipe_still_has_every_key_and_choice():
    schema = reeltrain.Recipe.model_json_schema()
    released = {(key, choice) for key, choices in PUBLIC["keys"].items() for choice in [None, *choices]}
    assert released - set(keys_of(schema, schema["$defs"])) == set()
