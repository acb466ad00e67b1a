"""Training both experts of a model from one recipe."""

from pathlib import Path

from reeltrain.errors import ReeltrainError
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, merge
from reeltrain.runs.folder import EXPERTS, holds_experts


def expert_recipes(recipe: Recipe, out: Path) -> list[Recipe]:
    """One for each run. All are checked now, so that the second cannot fail on its keys a day later."""
    start = recipe.train.start_from
    if recipe.lora.text_encoder or recipe.lora.init_from or (start and not holds_experts(start)):
        raise ReeltrainError(
            "With model.expert=both, lora.text_encoder and lora.init_from cannot be used, and train.start_from must "
            "name a run of both experts. Remove the key, or train each expert by itself."
        )
    recipes = []
    for expert in EXPERTS:
        own: Tree = {"out": str(out / expert), "model": {"expert": expert}}
        if start:
            own["train"] = {"start_from": str(start / expert)}
        recipes.append(Recipe.from_dict(merge(recipe.given(), own)))
        resolve(recipes[-1])
    return recipes
