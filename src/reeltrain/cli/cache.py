from typing import Annotated

from typer import Option

from reeltrain.cli.arguments import DataOption, ModelOption, RecipeArguments, read_recipe
from reeltrain.errors import ReeltrainError
from reeltrain.progress import size_text


def cache(
    arguments: RecipeArguments = None,
    model: ModelOption = None,
    data: DataOption = None,
    verify: Annotated[bool, Option("--verify", help="Check every entry, and delete the damaged ones.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Delete the entries that no existing run or filled dataset uses.")
    ] = False,
) -> None:
    """Fill the cache for a recipe, if one is given, and show its size."""
    recipe = read_recipe(arguments, data_may_be_first=True, model=model, data=data)

    from reeltrain.cache import upkeep
    from reeltrain.cache.folder import CacheFolder
    from reeltrain.parallel.launch import place_in_job

    fills = bool(recipe.model.name or recipe.data.path)
    if not fills and not recipe.cache.dir.exists():
        if "dir" in recipe.cache.model_fields_set:
            raise ReeltrainError(
                f"cache.dir: {recipe.cache.dir} does not exist. Correct it, or give a recipe to fill it."
            )
        print(f"{recipe.cache.dir}: nothing is cached yet")
        return
    folder, is_main = CacheFolder(recipe.cache.dir), place_in_job().rank == 0
    if verify and is_main:
        damaged = upkeep.verify(folder)
        print(*(f"Deleted the damaged entry {path}" for path in damaged), f"Damaged entries: {len(damaged)}", sep="\n")
    if fills:
        from reeltrain.training.caching import fill_cache

        fill_cache(recipe)
    if not is_main:
        return
    if prune:
        freed = upkeep.prune(folder)
        print(f"Pruned entries: {freed.entries:,} ({size_text(freed.size)})")
    usage = upkeep.usage(folder)
    print(f"{folder.root}: {size_text(sum(part.size for part in usage.values()))}")
    for role, part in usage.items():
        print(f"  {role:<10}{part.entries:>10,} entries{size_text(part.size):>12}")
