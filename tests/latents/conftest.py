import json
import shutil

import pytest

from reeltrain import Recipe
from reeltrain.core.plugins import import_named_classes
from reeltrain.training.caching import write_latents
from tests.support.clips import write_clip
from tests.support.runs import settings

KEYS = ["data.flip=true", "data.held_out=0.2", "train.batch_size=3", "conditioning.text.dropout=0.3", "train.steps=3"]


def write_footage(folder, count=6):
    """Clips with two captions and a column. The first is long enough for several windows, and the second is a still."""
    rows = []
    for number in range(count):
        name = f"{number}.png" if number == 1 else f"{number}.mp4"
        write_clip(folder / name, None, frames=9 if number else 30, seed=number)
        rows.append({"path": name, "caption": [f"a cat {'up ' * number}", "a dog"], "motion": number})
    (folder / "clips.json").write_text(json.dumps(rows))
    return folder / "clips.json"


def store(model, data, out, *keys):
    recipe = Recipe.load(None, settings(model, data, "unused", *keys))
    import_named_classes(recipe.given())
    return write_latents(recipe, str(out))


def without_encoders(model, folder):
    """A copy of a pipeline with only the transformer's weights."""
    shutil.copytree(model, folder)
    for file in folder.glob("*/*.safetensors"):
        if not file.parent.name.startswith("transformer"):
            file.unlink()
    return folder


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("reeltrain.training.caching._MOST_IN_A_CHUNK", 2)


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    return write_footage(tmp_path_factory.mktemp("footage"))


@pytest.fixture(scope="session")
def latents(wan, footage, tmp_path_factory):
    """Made with previews, from footage that is then deleted. Tests must not change it."""
    folder = tmp_path_factory.mktemp("latents")
    copy = shutil.copytree(footage.parent, folder / "clips")
    store(wan, copy / footage.name, folder / "out", *KEYS, "validation.prompts=null", f"cache.dir={folder / 'cache'}")
    shutil.rmtree(copy)
    return folder / "out"


@pytest.fixture(scope="session")
def bare(wan, tmp_path_factory):
    return without_encoders(wan, tmp_path_factory.mktemp("bare") / "wan")
