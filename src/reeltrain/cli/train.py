"""`train`, `eval` and `demo`."""

import gc
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from reeltrain.cli.arguments import DataOption, EmaOption, ModelOption, Overrides, RecipeArguments, read_recipe
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of


def train(
    arguments: RecipeArguments = None,
    model: ModelOption = None,
    data: DataOption = None,
    out: Annotated[str | None, typer.Option(help="The run folder.")] = None,
) -> None:
    """Train a model. The same command again resumes."""
    recipe = read_recipe(arguments, model=model, data=data, out=out)

    from reeltrain.training.trainer import train_recipe

    train_recipe(recipe)


def evaluate(
    source: Annotated[str, Argument(help="A run, RUN/best, a checkpoint, a final/ folder or a base model.")],
    overrides: Overrides = None,
    data: Annotated[str | None, Option(help="Score all of these clips, in place of the run's held-out ones.")] = None,
    ema: EmaOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure the validation loss on held-out clips, with fixed noise."""
    from reeltrain.parallel.launch import place_in_job
    from reeltrain.recipe.idle import read_overrides
    from reeltrain.recipe.trees import Tree, merge
    from reeltrain.results.trained import TrainedModel
    from reeltrain.training import evaluation

    other_data: Tree = {"data": {"path": data, "root": None, "more": [], "limit": None, "filter": None}} if data else {}
    asked = read_overrides(overrides or (), "eval")
    model = TrainedModel.open(source, ema=ema, overrides=merge({"train": {"device": "auto"}}, other_data, asked))
    if model.step is not None and not data and {"held_out", "seed", "limit", "filter"} & asked.get("data", {}).keys():
        raise ReeltrainError(
            "data.held_out, data.seed, data.limit and data.filter decide which clips a run never saw, so they cannot "
            "change now. To score other clips, name them with --data."
        )
    scores: list[evaluation.Score] = []
    for part in model.networks:
        if scores:
            gc.collect()  # free the first network's memory for the second
        score, items = evaluation.evaluate(part, all_items=data is not None)
        scores.append(score)
    experts = dict(zip(("high", "low"), scores, strict=True)) if model.other else {}
    score = evaluation.Score([loss for own in reversed(scores) for loss in own.by_noise])
    if place_in_job().rank:
        return
    if as_json:
        figures = {"step": model.step, "items": items, "loss": score.loss, "by_noise": score.by_noise}
        each = {name: {"loss": own.loss, "by_noise": own.by_noise} for name, own in experts.items()}
        print(json.dumps(figures | ({"experts": each} if each else {})))
    else:
        print(f"Loss on {count_of(items, 'item')}: {score.loss:.5f}")
        print("From least noise to most: " + ", ".join(f"{loss:.5f}" for loss in score.by_noise))
        for name, own in experts.items():
            print(f"The {name}-noise expert: {own.loss:.5f}")


def demo(overrides: Overrides = None, out: Annotated[Path, Option(help="The run folder.")] = Path("runs/demo")) -> None:
    """Train a small text-to-video model from nothing, in a few minutes, and show the result."""
    from reeltrain.cli.demo import run_demo

    result = run_demo(out, overrides or ())
    print(f"{result.right} of {result.total} fresh samples show the prompted colour and direction.")
    print(f"Watch them in {result.gif}, or make your own:")
    print(f'  reeltrain sample {out} --prompt "a red square moving left" --out red.gif')
