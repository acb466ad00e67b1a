import json
import os
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from reeltrain.cli.arguments import DataOption, ModelOption, read_recipe
from reeltrain.cli.output import printable
from reeltrain.progress import count_of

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
        Path | None, Option(help="Write each item's first frame, as the model would see it, here.")
    ] = None,
) -> None:
    """Show what is used, what is skipped and why. It loads no weights, and needs no model."""
    asked = read_recipe(arguments, data_may_be_first=True, model=model, data=data)
    root = asked.data.require_path()

    from reeltrain.cache.folder import CacheFolder
    from reeltrain.data.dataset import load_dataset
    from reeltrain.data.survey import survey, write_previews
    from reeltrain.interfaces.geometry import Geometry
    from reeltrain.recipe.checks import adjustments
    from reeltrain.recipe.resolve import resolve, resolve_without_model

    recipe, family = resolve(asked) if asked.model.name else (resolve_without_model(asked), None)
    dataset = load_dataset(
        recipe.data,
        family.geometry if family else Geometry(),
        recipe.conditioning,
        CacheFolder(recipe.cache.dir),
    )
    dataset.notes += adjustments(recipe, dataset.cutter)
    if preview is not None:
        write_previews(dataset, preview)
    report = survey(dataset, recipe.cache.variants or dataset.useful_variants)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _print_tables(report, f"{root if root.is_dir() else root.parent}{os.sep}")
    dataset.require_items()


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
