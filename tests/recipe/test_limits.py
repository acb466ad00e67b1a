"""Settings that are too large, that do nothing, or that were not meant as they are read."""

import json
import subprocess
import sys

import pytest

import reeltrain
from reeltrain.core.errors import ReeltrainError
from tests.support.clips import write_clip
from tests.support.models import save_wan_i2v
from tests.support.runs import settings, train

FILES = {
    "deep": ("a: " + "[" * 200_000, "nested over 16 deep"),
    "dotted": ("a." * 400 + "a: 1", "nested over 16 deep"),
    "large": ("".join(f"key{n}: value\n" for n in range(200_000)), "over 1 MiB"),
    "many": ("".join(f"k{n}: 1\n" for n in range(90_000)), "over 50,000 values"),
    "unknown": ("".join(f"model.k{n}: 1\n" for n in range(20_000)), "There are more mistakes"),
    "aliases": ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "50,000"),
}
KEYS = {
    "data.repeats=1000000000": "less than or equal to 1000000",
    "train.batch_size=100000000": "less than or equal to 65536",
    "train.steps=" + "9" * 400: "train.steps cannot be",
    "validation.held_out=1000000000": "less than or equal to 10000",
    "cache.variants=1000000000": "less than or equal to 10000",
}
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from reeltrain.cli.arguments import read_recipe
from reeltrain.core.errors import ReeltrainError
for argument in sys.argv[1:]:
    try:
        read_recipe([argument])
    except ReeltrainError as error:
        print(json.dumps(str(error)))
"""


def test_input_past_a_limit_is_refused_in_little_memory(tmp_path):
    for name, (text, _) in FILES.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    arguments = [*(str(tmp_path / f"{name}.yaml") for name in FILES), *KEYS]
    result = subprocess.run([sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True, check=True)
    expected = [*(message for _, message in FILES.values()), *KEYS.values()]
    for message, line in zip(expected, result.stdout.splitlines(), strict=True):
        assert message in json.loads(line)
        assert len(line) < 4000


def test_an_epoch_that_is_too_long_is_refused(clips, tmp_path):
    with pytest.raises(ReeltrainError, match="at most 100,000,000"):
        train("tiny", clips, tmp_path, "data.repeats=1000000", "data.video_repeats=1000000")


def test_commas_and_brackets_are_explained_and_the_quoting_works(caplog):
    assert len(reeltrain.Recipe.load(None, ["validation.prompts=[ohwx man, smiling]"]).validation.prompts) == 2
    assert "has 2 prompts" in caplog.text
    assert "['ohwx man, smiling']" in caplog.text
    caplog.clear()
    recipe = reeltrain.Recipe.load(None, ["validation.prompts=['ohwx man, smiling']", "data.trigger='[ohwx]'"])
    assert (recipe.validation.prompts[0].prompt, recipe.data.trigger, caplog.text) == (
        "ohwx man, smiling",
        "[ohwx]",
        "",
    )
    for text in ("[ohwx]", "{ohwx}"):
        with pytest.raises(ReeltrainError) as refused:
            reeltrain.Recipe.load(None, [f"data.trigger={text}"])
        assert f"data.trigger='{text}'" in str(refused.value)


@pytest.mark.parametrize(
    ("idle", "working"),
    [
        ("model.vae_frames_per_pass=4", None),
        ("data.image_resolution=16", None),
        ("cache.variants=3", "data.flip=true"),
        ("optimizer.clip_decay_steps=5", "optimizer.clip_initial_ratio=2"),
        ("train.steps=9 train.epochs=2", "train.epochs=9"),
        ("train.epochs=9 train.steps=2", "train.steps=9"),
        ("data.mask_outside=0.5", None),
        ("tracking.project=x", "tracking.trackers=wandb"),
    ],
)
def test_a_key_that_does_nothing_gets_a_warning(wan, idle, working, tmp_path, command):
    def notes(*keys):
        return json.loads(command("check", *settings(wan, write_clip(tmp_path / "a.mp4"), "x", *keys), "--json")[1])[
            "notes"
        ]

    [note] = notes(*idle.split())
    assert note.startswith(f"{idle.partition('=')[0]} has no effect")
    assert notes(*(idle.split() if working else ()), *filter(None, [working])) == []


def test_a_run_warns_too(clips, tmp_path, caplog):
    train("tiny", clips, tmp_path, "model.vae_precision=bf16", "train.steps=1")
    assert "model.vae_precision has no effect: the model has no VAE" in caplog.text


@pytest.mark.parametrize(
    "words",
    [
        "train --model tiny --data . --out URL",
        "train URL",
        "prepare URL --out x",
        "sample x --out URL",
        "export x --out URL",
        "cache cache.dir=URL",
    ],
)
def test_an_address_is_named_as_it_was_typed(words, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    code, _, errors = command(*words.replace("URL", "s3://bucket/a.mp4").split())
    assert (code, list(tmp_path.iterdir())) == (1, [])
    assert "s3://bucket/a.mp4" in errors
    assert "local paths only" in errors


def test_a_text_prompt_for_an_image_model_gets_a_remedy_that_train_has(clips, tmp_path):
    model = save_wan_i2v(tmp_path / "i2v", "plain")
    with pytest.raises(ReeltrainError, match=r"validation.prompts, 'a cat'.*`image`[\s\S]*validation.items"):
        train(model, clips, tmp_path / "run", "validation.prompts=a cat")
    train(
        model,
        clips,
        tmp_path / "run",
        f"validation.prompts={{prompt: a cat, image: {clips / '4.png'}}}",
        "validation.steps=1",
    )


@pytest.mark.parametrize("what", ["cache", "file", "folder"])
def test_a_failed_write_names_the_users_own_path(wan, clips, what, tmp_path, command, monkeypatch):
    import resource

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit would leave cut-off .pyc files behind
    target = tmp_path / ("a.safetensors" if what == "file" else "target")
    words = ["export", wan, "--out", target]
    if what == "cache":
        words = ["cache", "--model", "tiny", "--data", clips, f"cache.dir={target}"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        code, _, errors = command(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1
    assert str(target) in errors.splitlines()[-1]
    assert ".partial" not in errors
