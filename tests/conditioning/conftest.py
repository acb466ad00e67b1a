import pytest
import torch

from reeltrain import Recipe
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.training.setup import load_data
from tests.support.runs import settings


@pytest.fixture
def prepared(tmp_path):
    """A run's data and conditionings, with the cache filled."""

    def make(model, data, *overrides):
        cpu = World(torch.device("cpu"))
        return load_data(*resolve(Recipe.load(None, settings(model, data, tmp_path / "run", *overrides))), cpu)

    return make
