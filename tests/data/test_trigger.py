"""`[trigger]` in a caption or a prompt means the trigger word."""

import pytest
import yaml

import reeltrain
from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.files import INDEX, digest_of, read_json, write_json
from reeltrain.core.geometry import Geometry
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import load_dataset
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, train


def load(folder, caption, **keys):
    write_clip(folder / "own/a.png", caption)
    config = DataConfig(path=folder / "own", **keys)
    return load_dataset(config, Geometry(), ConditioningConfig(), CacheFolder(folder / "cache"))


@pytest.mark.parametrize(
    ("caption", "keys", "expected"),
    [
        ("a photo of [trigger], and [trigger]'s hat", {}, r"a photo of Oh\1x, and Oh\1x's hat"),
        ("in [trigger]style", {}, r"in Oh\1xstyle"),
        ("A <b>Kite</b>, [trigger], [sic]", {"clean_captions": True}, r"a kite, Oh\1x, sic"),
        ("{t} and [trigger]", {"placeholder": "{t}"}, r"Oh\1x and [trigger]"),
        ("[trigger] sits", {"placeholder": ""}, r"Oh\1x, [trigger] sits"),
    ],
)
def test_the_word_takes_the_placeholders_place(tmp_path, caption, keys, expected):
    assert load(tmp_path, caption, trigger=r"Oh\1x", **keys).items[0].captions == (expected,)


def test_a_dataset_without_a_trigger_takes_the_recipes_only_where_it_asks(tmp_path):
    for name, caption in {"bare/a": "[trigger] runs", "bare/b": "a dog", "other/a": "[trigger] runs"}.items():
        write_clip(tmp_path / f"{name}.png", caption)
    more = [{"path": tmp_path / "bare"}, {"path": tmp_path / "other", "trigger": "sks"}]
    items = load(tmp_path, "a cat", trigger="ohwx", more=more).items
    expected = [("ohwx, a cat", "ohwx"), ("ohwx runs", "ohwx"), ("a dog", ""), ("sks runs", "sks")]
    assert [(*item.captions, item.trigger) for item in items] == expected


def test_without_a_trigger_word_it_stays_and_is_named(tmp_path):
    dataset = load(tmp_path, "[trigger] sits")
    assert dataset.items[0].captions == ("[trigger] sits",)
    assert "a.png, since there is no trigger word. Set data.trigger." in dataset.notes[0]


def test_a_run_and_its_prompts_are_those_of_the_word_written_out(tmp_path, wan):
    runs = []
    for number, word in enumerate(("[trigger]", "cat")):
        write_clip(tmp_path / f"clips{number}/a.mp4", f"a {word}", frames=5)
        keys = ["data.trigger=cat", "train.steps=1", f"validation.prompts=['red {word}']", "validation.steps=1"]
        runs.append(train(wan, tmp_path / f"clips{number}", tmp_path / f"run{number}", *keys))
    assert_same_run(*runs)
    assert read_json(RunFolder(runs[0]).prompts)["titles"] == ["red cat"]
    model = reeltrain.load(runs[0])
    filled, typed, other = (model.sample(prompt, steps=1).frames for prompt in ("[trigger]", "cat", "dog"))
    assert (filled == typed).all()
    assert (filled != other).any()


def test_a_run_from_before_the_placeholder_resumes_to_the_same_losses(tmp_path, wan):
    write_clip(tmp_path / "clips/a.mp4", "a [trigger]", frames=5)
    keys = [wan, tmp_path / "clips"], ["data.trigger=cat", "conditioning.text.dropout=0"]
    whole = train(*keys[0], tmp_path / "whole", *keys[1], "data.placeholder=", "train.steps=2")
    old = RunFolder(train(*keys[0], tmp_path / "old", *keys[1], "data.placeholder=", "train.steps=1"))
    # What an earlier release stored: the same, without the key.
    index = old.newest().index
    del index["recipe"]["data"]["placeholder"]
    index["run"]["given"].remove("data.placeholder")
    write_json(old.newest().path / INDEX, index | {"xxh3_128": digest_of(index)})
    old.recipe.write_text(yaml.safe_dump(index["recipe"]))
    assert "placeholder" not in old.newest().index["recipe"]["data"]
    train(*keys[0], old.path, *keys[1], "train.steps=2")
    assert_same_run(whole, old.path)
