"""The commands for datasets: `check`, `cache` and `prepare`."""

import json
import math
import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from reeltrain.cli.arguments import DataOption, ModelOption, RecipeArguments, read_recipe
from reeltrain.cli.output import printable
from reeltrain.core.errors import ReeltrainError, is_url, refuse
from reeltrain.core.progress import count_of, size_text

_ITEMS_SHOWN = 200
_SKIPS_OF_A_CAUSE = 50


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
    """Show which clips a run would use, and why it skips the others. It needs no model."""
    asked = read_recipe(arguments, data_may_be_first=True, model=model, data=data)

    from reeltrain.data.cache.folder import CacheFolder
    from reeltrain.data.check import check_report, listed_items, write_previews
    from reeltrain.prepare.warnings import add_warnings
    from reeltrain.recipe.overwriting import recipe_inputs, require_apart_from_data
    from reeltrain.recipe.resolve import resolve, resolve_without_model
    from reeltrain.recipe.stages import notes_on, read_stages, require_paths

    require_paths(asked)
    if preview and preview.is_dir() and any(preview.iterdir()):
        require_apart_from_data("--preview", preview, recipe_inputs(asked))
    recipe, family = resolve(asked) if asked.model.name else (resolve_without_model(asked), None)
    stages = read_stages(recipe, family)
    stages[-1].dataset.notes = notes_on(stages, recipe, family)
    reports = []
    for number, stage in enumerate(stages, start=1):
        if preview is not None:
            held = "latents" if stage.latents else "prompts" * ("prompts" in stage.dataset.layouts)
            refuse((held, f"--preview shows footage, and data.path holds {held}. Leave it out."))
            write_previews(stage.dataset, preview if stage is stages[-1] else preview / f"stage-{number}")
        reports.append(check_report(stage.dataset, stage.variants or stage.dataset.useful_variants))
        items = [item for item, _ in listed_items(stage.dataset)]
        if not stage.latents:
            add_warnings(reports[-1], items, stage.dataset, CacheFolder(recipe.cache.dir))
        if not as_json:
            print(f"Stage {number} of {len(stages)}, from step {stage.after + 1:,}\n\n" * (len(stages) > 1), end="")
            _print_tables(reports[-1], os.path.join(stage.recipe.data.folder, ""))
    if as_json:
        print(json.dumps(reports[-1] | ({"earlier_stages": reports[:-1]} if recipe.stages else {}), indent=1))
    for stage in stages:
        stage.dataset.require_items()


def _print_tables(report: dict[str, Any], root: str) -> None:
    from reeltrain.data.records import Skip
    from reeltrain.data.skips import skip_lines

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
        listed = "which --json lists" if len(items) == report["item_count"] else "of which --json lists some"
        print(f"... and {report['item_count'] - _ITEMS_SHOWN:,} more, {listed}.\n")
    show(["Bucket", "Items"], [[shape(bucket), f"{bucket['clips']:,.7g}"] for bucket in report["buckets"]])
    skips = (Skip(skip["path"].removeprefix(root), skip["reason"]) for skip in skipped)
    for line in [f"Skipped {line}" for line in skip_lines(skips, None, _SKIPS_OF_A_CAUSE)] + report["notes"]:
        print(printable(line))
    print(
        f"{count_of(report['item_count'], 'item')} in {count_of(len(report['buckets']), 'bucket')}, "
        f"{len(skipped):,} skipped. An epoch has {count_of(report['epoch_size'], 'sample')}, and the cache keeps "
        f"{count_of(report['variants'], 'variant')} of each item."
    )


def index(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="DATA|RECIPE.yaml|KEY=VALUE", help="Shards or a recipe, and settings.", show_default=False),
    ] = None,
    data: DataOption = None,
) -> None:
    """Index tar or Parquet shards, so that runs can start without reading them whole."""
    recipe = read_recipe(arguments, data_may_be_first=True, data=data)

    from reeltrain.data.cache.folder import CacheFolder
    from reeltrain.data.listing import store_indexes
    from reeltrain.parallel.config import ParallelConfig
    from reeltrain.parallel.launch import join
    from reeltrain.recipe.overwriting import data_configs

    parts = {part.path: (part, config) for config in data_configs(recipe) for part in config.datasets}
    with join(ParallelConfig(), "cpu") as world:
        for path, (part, config) in parts.items():
            indexes = store_indexes(part, config, CacheFolder(recipe.cache.dir), world)
            clips, skipped = sum(each.rows for each in indexes), sum(len(each.skipped) for each in indexes)
            if world.is_main:
                counts = f"{count_of(clips, 'clip')} in {count_of(len(indexes), 'shard')}, {skipped:,} skipped"
                print(printable(f"{path}: {counts}. Each shard has its index beside it."))


def cache(
    arguments: RecipeArguments = None,
    model: ModelOption = None,
    data: DataOption = None,
    out: Annotated[
        str | None, Option(help="Write a dataset of latents, which --data takes, to this folder or URL.")
    ] = None,
    verify: Annotated[bool, Option("--verify", help="Check every entry, and delete the damaged ones.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Delete the entries that no run and no earlier `cache` command needs.")
    ] = False,
) -> None:
    """Encode a recipe's clips and captions ahead of training, and show the cache's size."""
    recipe = read_recipe(arguments, data_may_be_first=True, model=model, data=data)
    if out is not None:
        if verify or prune or not out:
            raise ReeltrainError("--out takes a folder or a URL, and --verify and --prune are for the cache alone.")
        from reeltrain.training.caching import write_latents

        if summary := write_latents(recipe, out):
            print(printable(summary))
        return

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
        from reeltrain.training.caching import fill_cache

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


def prepare(
    raw: Annotated[Path, Argument(metavar="RAW", help="A folder of videos and photos, or one file. It is only read.")],
    out: Annotated[Path, Option(help="The dataset's folder. Run again to resume, or to add new footage.")],
    captioner: Annotated[
        str | None,
        Option(help="A hub id, a folder, an OpenAI-compatible address, none, or auto: Qwen3-VL-4B; SmolVLM on a CPU."),
    ] = None,
    captioner_model: Annotated[str | None, Option(help="The model's name on an OpenAI-compatible server.")] = None,
    captioner_frames: Annotated[
        int | None, Option(help="How many frames the captioner sees. Default: 8; 4 on a CPU.")
    ] = None,
    instruction: Annotated[str | None, Option(help="general, character, style, motion, or your own words.")] = None,
    trigger: Annotated[str | None, Option(help="The trigger word, which every caption gets.")] = None,
    recaption: Annotated[
        bool, Option("--recaption", help="Replace the model-labelled captions that you have not edited.")
    ] = False,
    model: Annotated[
        str | None, Option(help="Split long shots to this model's length. Default: Wan's 5 seconds.")
    ] = None,
    seconds: Annotated[float | None, Option(help="Split long shots to this length instead.")] = None,
    min_seconds: Annotated[float | None, Option(help="Leave out shorter shots. Default: 1.")] = None,
    max_blur: Annotated[float | None, Option(help="Leave out shots with a higher blur score. Default: 5.")] = None,
    min_fps: Annotated[float | None, Option(help="Leave out footage with a lower frame rate. Default: 8.")] = None,
    clips: Annotated[
        Path | None, Option(help="Also write real clips with .txt captions here, for other tools.")
    ] = None,
    layout: Annotated[
        Literal["auto", "files", "frames"] | None,
        Option(help="Whether numbered images are photos or a video's frames."),
    ] = None,
    device: Annotated[str | None, Option(help="For the captioner: auto, cpu, cuda or cuda:N.")] = None,
) -> None:
    """Turn raw footage into a dataset: find the shots, crop black bars, leave out the bad ones and caption the rest."""
    given = {"seconds": seconds, "min_seconds": min_seconds, "max_blur": max_blur, "min_fps": min_fps}
    given |= {"captioner_frames": captioner_frames}
    for name, number in given.items():
        if number is not None and not (0 < number < math.inf or (number == 0 and name.startswith("min_"))):
            raise ReeltrainError(f"--{name.replace('_', '-')} cannot be {number:g}. Give a positive number.")
    whole, dataset, clips = (path and Path(os.path.abspath(path.expanduser())) for path in (raw, out, clips))
    assert whole and dataset  # noqa: PT018

    from reeltrain.prepare.folders import require_own_folders
    from reeltrain.prepare.instructions import require_instruction
    from reeltrain.prepare.manifest import MANIFEST
    from reeltrain.prepare.page import PAGE, reasons
    from reeltrain.prepare.run import Preparation
    from reeltrain.prepare.state import State

    stored = State(dataset).settings
    if captioner not in (None, "", "auto", "none") and os.path.isdir(folder := os.path.expanduser(str(captioner))):
        captioner = os.path.abspath(folder)  # it is stored, for runs from any directory
    used = captioner or stored.captioner
    is_off = "" if captioner else ", and this dataset's is none"
    for is_refused, message in (
        (model and seconds, "--model and --seconds both set the length. Keep one."),
        (captioner_model and not is_url(used), "--captioner-model is for a --captioner that is an address."),
        (device and (is_url(used) or used == "none"), "--device is for a --captioner that runs here."),
        (
            used == "none" and (instruction or recaption or captioner_frames),
            f"--instruction, --captioner-frames and --recaption need a --captioner{is_off}.",
        ),
    ):
        if is_refused:
            raise ReeltrainError(message)
    require_own_folders(whole, dataset, clips)
    if instruction is not None:
        require_instruction(instruction)
    texts = {"trigger": trigger and trigger.strip(), "instruction": instruction, "layout": layout}
    texts |= {"captioner": captioner or None, "captioner_model": captioner_model}
    changes: dict[str, Any] = {"captioner_model": "", "captioner_frames": None} if used != stored.captioner else {}
    changes |= {name: value for name, value in (given | texts).items() if value is not None}
    changes |= _length_of(model) if model else {"frames": None} if seconds else {}
    with ExitStack() as stack:
        world = None
        if {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} & os.environ.keys():
            from reeltrain.parallel.config import ParallelConfig
            from reeltrain.parallel.launch import join

            world = stack.enter_context(join(ParallelConfig(), "cpu"))  # ranks exchange only names
        preparation = Preparation(whole, dataset, changes, recaption, clips, device or "auto", world)
        rows = preparation.run()
    if world and not world.is_main:
        return
    kept = [row for row in rows if not row.left_out]
    print(printable(f"Kept {count_of(len(kept), 'shot')}, and left out {reasons(rows) or 'none'}."))
    print(printable(f"Look at {out / PAGE}, and edit {out / MANIFEST}."))
    if bare := sum(not row.caption for row in kept):
        print(
            f"Without a caption: {bare:,}. Write them in the manifest, or run again with a --captioner or a --trigger."
        )
    elif used == "none" and not captioner and (bare := sum(row.caption_by == "trigger" for row in kept)):
        print(f"With only the trigger word: {bare:,}. This dataset's captioner is none, until you name a --captioner.")
    if preparation.unfinished:
        raise ReeltrainError(" ".join(dict.fromkeys(preparation.unfinished)) + " All else is saved.")
    if not kept:
        raise ReeltrainError(
            f"No shot of {raw} is kept. {out / MANIFEST} gives each reason: empty it to restore a shot."
        )
    words = ["--model", model or "MODEL", "--data", str(out), "--out", "runs/NAME"]
    print(printable(f"Then: reeltrain train {shlex.join(words)}"))


def _length_of(model: str) -> dict[str, Any]:
    from reeltrain.recipe.resolve import resolve

    data = resolve(read_recipe([], model=model))[0].data
    return (
        {"seconds": data.frames / data.fps, "frames": None}
        if data.fps
        else {"frames": data.frames * (data.stride or 1)}
    )
