"""From three choices to a recipe that trains, and the recipe's screen."""

import json
import re
from html import unescape

import pytest
from huggingface_hub import constants

import reeltrain
from reeltrain.families.catalogue import GOALS
from reeltrain.methods.config import METHOD_CONFIGS
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.trees import flatten
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.ui.clip_work import copy_of
from tests.ui.serving import Client, stored_run

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


@pytest.fixture
def client(tmp_path):
    write_clip(tmp_path / "cat/a.png")
    return Client(tmp_path)


def create(client, **choices):
    """Returns the new recipe's keys, or the refusal."""
    reply = client.post("/recipe/new", **{"goal": "character", "task": "text", "model": WAN, "data": "cat"} | choices)
    return reply.get("error") or flatten(read_yaml(client.root / reply["go"].partition("=")[2]))


def screen_of(client, text):
    (client.root / "r.yaml").write_text(text)
    return unescape(client.get("/recipe", path="r.yaml"))


def test_each_goal_writes_its_keys_under_a_free_name(client):
    common = {"model.name": WAN, "data.path": "cat"}
    assert create(client) == common | {"data.frames": "49", "out": "runs/cat"}
    assert create(client, goal="motion") == common | {"out": "runs/cat-2"}
    fast = {"method.kind": "dmd", "method.steps": "4", "out": "runs/cat-4-steps"}
    assert create(client, goal="speed-up") == common | fast
    pair = create(client, goal="style", task="image", model="Wan-AI/Wan2.2-I2V-A14B-Diffusers", name="mine")
    assert (pair["model.expert"], pair["conditioning.first_frame"], pair["out"]) == ("both", "true", "runs/mine")


@pytest.mark.slow
def test_a_dataset_with_a_trigger_word_gets_prompts_that_try_it(client, prepared):
    state = copy_of(prepared, client.root) / ".prepare/state.json"
    assert "validation.prompts" not in create(client, data="set")
    stored = json.loads(state.read_text())
    state.write_text(json.dumps(stored | {"settings": stored["settings"] | {"trigger": "ohwx"}}))
    assert create(client, data="set")["validation.prompts"] == list(GOALS["character"].prompts)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"model": "*", "other": " "}, "Choose a model"),
        ({"data": "*", "elsewhere": "absent"}, "absent does not exist"),
        ({"data": "*", "elsewhere": "../up"}, "leads out"),
        ({"goal": "speed-up", "data": "*prompts", "prompts": "\n"}, "Type a prompt"),
        ({"goal": "speed-up", "data": "*prompts", "prompts": "a cat", "name": "taken"}, "runs/taken exists already"),
        ({"goal": "speed-up", "model": "runs/taken"}, "has not saved yet"),
        ({"goal": "dance"}, "Choose what it should learn"),
        ({"name": "../up"}, "Give the run a name"),
    ],
)
def test_a_wrong_choice_writes_nothing(client, choices, message):
    stored_run(client.root / "runs/taken", {})
    assert message in create(client, **choices)
    assert sorted(path.name for path in client.root.iterdir()) == ["cat", "runs"]


def test_a_run_as_the_model_brings_its_loras_inputs_sizes_and_schedule(client):
    keys = {"lora": {"rank": 2}, "conditioning": {"first_frame": {}}, "data": {"frames": 81, "resolution": 320}}
    keys |= {"method": {"kind": "dmd"}, "sampling": {"sigmas": [1, 0.5], "scheduler": "lcm", "guidance": 1}}
    stored_run(client.root / "runs/fast", keys, saves=[5, 10])
    made = create(client, goal="preference", model="runs/fast")
    assert made["model.loras"] == ["runs/fast/loras/step-10.safetensors"]
    assert (made["model.name"], made["conditioning.first_frame"], made["method.kind"]) == ("tiny", "true", "dpo")
    assert (made["data.frames"], made["data.resolution"], made["sampling.sigmas"]) == ("81", "320", ["1.0", "0.5"])


def test_a_speed_up_trains_on_typed_prompts_and_says_its_settings(wan, tmp_path, monkeypatch):
    client = Client(tmp_path, wan)
    create(client, goal="speed-up", model="*", other=str(wan), data="*prompts", prompts="a cat\r\n\r\n a dog ")
    assert (tmp_path / "prompts/prompts-4-steps.txt").read_text() == "a cat\na dog\n"
    small = {"train.steps": 1, "data.frames": 5, "data.resolution": 16, "validation.prompts": "[]", "lora.rank": 2}
    for key, value in (small | {"method.steps": 2, "method.critic_updates": 1}).items():
        assert client.post("/recipe/key", path="recipes/prompts-4-steps.yaml", key=key, value=value) == {}
    monkeypatch.chdir(tmp_path)
    assert RunFolder(reeltrain.train(reeltrain.Recipe.load("recipes/prompts-4-steps.yaml"))).saves() == [1]
    screen = client.get("/results", path="runs/prompts-4-steps")
    assert "In ComfyUI, use steps 2, cfg 1, the sampler <code>lcm</code>" in screen
    assert "Train a speed-up" not in screen
    assert "LoRA of rank 2 \u00b7 dmd" in client.get("/runs")


def test_only_models_whose_weights_are_in_the_hubs_cache_are_on_disk(client, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := tmp_path_factory.mktemp("hub")))
    kinds = {WAN: "WanTransformer3DModel", "own/video": "LTXVideoTransformer3DModel", "own/stills": "Flux2DModel"}
    for name, kind in (kinds | {"Lightricks/LTX-Video": kinds["own/video"]}).items():
        (folder := cache / f"models--{name.replace('/', '--')}/snapshots/abc/transformer").mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"_class_name": kind}))
        if name in kinds:
            (folder / "diffusion_pytorch_model.safetensors").touch()
    notes = dict(re.findall(r'name="model" value="(.*?)".*?<small.*?>(.*?)<', client.get("/new")))
    assert {name for name, note in notes.items() if note == "On disk"} == {WAN, "own/video"}
    assert notes["Lightricks/LTX-Video"] == "To download"


@pytest.mark.parametrize("kind", ["diffusion", *METHOD_CONFIGS])
def test_the_form_has_the_keys_of_the_chosen_method(client, kind):
    own = METHOD_CONFIGS[kind].model_fields if kind in METHOD_CONFIGS else {}
    screen = screen_of(client, f"method.kind: {kind}\n")
    assert re.findall(r'id="key-method\.(\w+)"', screen) == ["kind", *own, "class"]
    assert "beta" not in own or own["beta"].description[:30] in screen  # two kinds have one, with different meanings


def test_another_methods_key_has_a_field_until_it_is_emptied(client):
    assert 'id="key-method.steps"' in screen_of(client, "method: {kind: dpo, steps: 4}\n")
    client.post("/recipe/key", path="r.yaml", key="method.steps", value="")
    assert 'id="key-method.steps"' not in client.get("/recipe", path="r.yaml")


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("model:\n  name: tiny\n", []),
        ("# a note\nmodel:\n  name: tiny\n   vae: pixels\n", [4]),
        ("train:\n  seed: 1\n  steps: soon\nlora:\n  rank: 1\n  rnk: 2\n", [3, 6]),
        ("model.name: tiny\ntrain.steps: -1\n", [2]),
        ("model: {name: tiny}\n\ndata:\n  path: ../up\n", [4]),
    ],
)
def test_a_mistake_is_marked_on_its_line_and_is_not_planned(client, text, lines):
    screen = screen_of(client, text)
    assert sorted(map(int, re.findall(r'<mark [^>]*data-line="(\d+)"', screen))) == lines
    assert ("data-unasked" in screen) == (not lines)


@pytest.mark.parametrize("line", ["losses.mine.class: mine:Loss", "method: {kind: nft, reward: ['mine:Loss:2']}"])
def test_a_recipe_that_names_code_is_planned_only_on_a_click(client, line):
    digest = re.search('data-unasked="(.*?)"', screen_of(client, "model.name: tiny\n"))[1]
    screen = screen_of(client, f"model.name: tiny\n{line}\n")
    assert "This recipe runs Python code: mine:Loss." in screen
    assert "data-unasked" not in screen
    assert client.post("/recipe/plan", path="r.yaml", digest=digest) == {}  # from the screen before the change
    assert "Nothing is running" in client.get("/jobs")
