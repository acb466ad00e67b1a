"""`check` and `cache`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from reeltrain.cli.arguments import DataOption, ModelOption, RecipeArguments, read_recipe
from reeltrain.cli.output import printable
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of, size_text

_ITEMS_SHOWN = 200


def check(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="DATA|RECIPE.yaml|KEY=VALUE", help="The data or a recipe, and settings.", show_default=False),
    ] = None,
    model: ModelOption = None,
    data: DataOption = None,
    as_json: Annotated[bool, Option("--json", help="Print everything as JSON.")] = False,
    preview: Annotated[
        Path | None, Option(help="Write each item's first frame and whole window here, as the model sees them.")
    ] = None,
) -> None:
    """Show what is used, what is skipped and why. It loads no weights, and needs no model."""
    asked = read_recipe(arguments, data_may_be_first=True, model=model, data=data)

    from reeltrain.data.cache.folder import CacheFolder
    from reeltrain.data.check import check_report, listed_items, write_previews
    from reeltrain.prepare.warnings import add_warnings
    from reeltrain.recipe.notes import notes_on
    from reeltrain.recipe.resolve import resolve, resolve_without_model
    from reeltrain.recipe.stages import read_stages, require_paths

    require_paths(asked)
    recipe, family = resolve(asked) if asked.model.name else (resolve_without_model(asked), None)
    stages = read_stages(recipe, family)
    stages[-1].dataset.notes = notes_on(stages, recipe, family)
    reports = []
    for number, stage in enumerate(stages, start=1):
        if preview is not None:
            write_previews(stage.dataset, preview if stage is stages[-1] else preview / f"stage-{number}")
        reports.append(check_report(stage.dataset, stage.variants or stage.dataset.useful_variants))
        items = [item for item, _ in listed_items(stage.dataset)]
        add_warnings(reports[-1], items, stage.dataset, CacheFolder(recipe.cache.dir))
        if not as_json:
            print(f"Stage {number} of {len(stages)}, from step {stage.after + 1:,}\n\n" * (len(stages) > 1), end="")
            root = stage.recipe.data.require_path()
            _print_tables(reports[-1], f"{root if root.is_dir() else root.parent}{os.sep}")
    if as_json:
        print(json.dumps(reports[-1] | ({"earlier_stages": reports[:-1]} if recipe.stages else {}), indent=1))
    for stage in stages:
        stage.dataset.require_items()


def _print_tables(report: dict[str, Any], root: str) -> None:
    console = Console(markup=False, emoji=False, highlight=False, width=None if os.isatty(1) else 200)

    def show(columns: list[str], rows: list[list[str]]) -> None:
        table = Table(box=None, pad_edge=False, header_style="bold")
        for column in columns:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        if rows:
            console.print(table, "")

    def shape(entry: dict[str, Any]) -> str:
        return f"{entry['frames']} x {entry['height']} x {entry['width']}"

    items, skipped = report["items"], report["skipped"]
    show(
        ["File", "Frames x height x width", "Trains as", "Caption", "Notes"],
        [
            [
                item["path"].removeprefix(root),
                shape(item),
                shape(item["bucket"]) if item["split"] == "train" else item["split"].replace("_", " "),
                item["caption"][:50] + "..." * (len(item["caption"]) > 50),
                "; ".join(item["notes"]),
            ]
            for item in items[:_ITEMS_SHOWN]
        ],
    )
    if len(items) > _ITEMS_SHOWN:
        print(f"... and {len(items) - _ITEMS_SHOWN:,} more, which --json lists.\n")
    show(["Bucket", "Items"], [[shape(bucket), f"{bucket['clips']:,.7g}"] for bucket in report["buckets"]])
    for line in [f"Skipped {skip['path'].removeprefix(root)}: {skip['reason']}" for skip in skipped] + report["notes"]:
        print(printable(line))
    print(
        f"{count_of(len(items), 'item')} in {count_of(len(report['buckets']), 'bucket')}, {len(skipped):,} skipped. "
        f"An epoch has {count_of(report['epoch_size'], 'sample')}, and the cache keeps "
        f"{count_of(report['variants'], 'variant')} of each item."
    )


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

    from reeltrain.data.cache.folder import CacheFolder, delete_damaged, delete_unclaimed, usage_by_role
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
        damaged = delete_damaged(folder)
        print(*(f"Deleted the damaged entry {path}" for path in damaged), f"Damaged entries: {len(damaged)}", sep="\n")
    if fills:
        from reeltrain.training.data import fill_cache

        fill_cache(recipe)
    if not is_main:
        return
    if prune:
        freed = delete_unclaimed(folder)
        print(f"Pruned entries: {freed.entries:,} ({size_text(freed.size)})")
    usage = usage_by_role(folder)
    print(f"{folder.root}: {size_text(sum(part.size for part in usage.values()))}")
    for role, part in usage.items():
        print(f"  {role:<10}{part.entries:>10,} entries{size_text(part.size):>12}")
