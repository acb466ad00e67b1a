from typing import Annotated

import typer

from reeltrain.cli.arguments import DataOption, ModelOption, RecipeArguments, read_recipe


def train(
    arguments: RecipeArguments = None,
    model: ModelOption = None,
    data: DataOption = None,
    out: Annotated[str | None, typer.Option(help="The run folder.")] = None,
) -> None:
    """Train a model. The same command again resumes."""
    recipe = read_recipe(arguments, model=model, data=data, out=out)

    from reeltrain.training import run

    run.train(recipe)
