"""The commands that assess or produce a recipe without training: `plan` and `import`."""

import importlib.util
import json
import logging
import math
import shutil
import sys
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from reeltrain.cli.arguments import DataOption, ModelOption, RecipeArguments, read_recipe
from reeltrain.cli.output import printable
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of, size_text

logger = logging.getLogger(__name__)


if TYPE_CHECKING:
    from reeltrain.planning.plan import Plan

_CAVEATS = """\
The tensors and the work of a step are counted in a trace. The rates of kernels, launches and the bus
were measured on an H100, and are scaled to other cards by their data sheets."""
_NEED_BITSANDBYTES = {"model.quantize=nf4", "optimizer.name=adamw_8bit"}


def plan(
    arguments: RecipeArguments = None,
    model: ModelOption = None,
    data: DataOption = None,
    out: Annotated[str | None, Option(help="Accepted as in `train`. Nothing is written there.")] = None,
    device: Annotated[
        str | None, Option(help="A card, such as 4090 or H100, or its memory: 16GB. The default is this machine.")
    ] = None,
    count: Annotated[int | None, Option(help="The number of cards.")] = None,
    host_memory: Annotated[
        float | None,
        Option(metavar="GIB", help="The RAM of each machine. With no --device, the default is this one's."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON, with sizes in bytes.")] = False,
) -> None:
    """Estimate VRAM, RAM and time. It loads no weights, and needs no GPU and no data."""
    asked = read_recipe(arguments, model=model, data=data, out=out)
    if host_memory is not None:
        if not 0 < host_memory < math.inf:
            raise ReeltrainError(f"--host-memory cannot be {host_memory:g}. Give the machine's RAM in GiB, such as 32.")
        asked.train.host_memory_gib = host_memory

    from reeltrain.planning.choice import has_own_memory, usable
    from reeltrain.planning.gpus import find_target
    from reeltrain.planning.plan import make_plan
    from reeltrain.planning.remedies import remedies
    from reeltrain.recipe.resolve import resolve
    from reeltrain.recipe.shipped import drop_placeholders
    from reeltrain.recipe.wiring import kind_of_run

    drop_placeholders(asked.data)
    recipe, family = resolve(asked)
    made = make_plan(recipe, family, find_target(recipe, device, count))
    found, is_known = remedies(made), made.host_memory < math.inf
    figures = _summary(made) | {
        "model": recipe.model.name,
        "kind": kind_of_run(recipe, family),
        "device": made.target.name,
        "precision": str(made.dtype).removeprefix("torch."),
        "trained_weights": made.estimator.weight_sizes.trained_values,
        "largest": made.largest._asdict() | {"tokens": made.estimator.trace.flops.tokens},
        "epoch_size": made.data.epoch_size,
        "available_memory": made.memory,
        "usable_memory": usable(made.memory),
        "device_memory": made.stages(),
        "device_is_host": not has_own_memory(made.target.kind),
        "vae_tiling": made.tiles,
        "cuda_graph_tokens": made.graph_tokens,
        "host_memory": made.host(),
        "ranks_on_host": made.target.ranks_on_host,
        "least_host_memory": made.host_peak / usable(1),
        "available_host_memory": made.host_memory if is_known else None,
        "usable_host_memory": usable(made.host_memory) if is_known else None,
        "steps": made.steps,
        "runs": made.runs,
        "total_seconds": made.steps and made.runs * made.steps * made.seconds_per_step,
        "tokens_per_step": made.tokens_per_step,
        "flops_per_step": made.flops_per_step,
        "recomputed_share": made.recomputed_share,
        "assumed_utilisation": made.utilisation,
        "compiled": made.estimator.compiled,
        "seconds_by_part": made.step_time._asdict(),
        "cache_size": made.cache_bytes(),
        "checkpoint_size": made.estimator.checkpoint_bytes,
        "recipe": recipe.to_dict(),
        "notes": _notes(made, {change for remedy in found for change in remedy.changes}),
        "remedies": [_summary(remedy.plan) | {"changes": remedy.changes} for remedy in found],
    }
    figures["verdict"] = _verdict(figures)
    if as_json:  # it costs a request for each file
        figures["download_size"] = made.download_bytes()
    print(json.dumps(figures, indent=1) if as_json else printable("\n".join(_lines(figures))))


def _summary(made: "Plan") -> dict[str, Any]:
    return {
        "fits": made.fits,
        "count": made.target.count,
        "peak_memory": made.peak,
        "peak_host_memory": made.host_peak,
        "settings": made.memory_plan._asdict(),
        "strategy": str(made.memory_plan),
        "seconds_per_step": made.seconds_per_step,
    }


def _notes(made: "Plan", changes: set[str]) -> list[str]:
    from reeltrain.parallel.devices import host_memory
    from reeltrain.planning.choice import usable
    from reeltrain.planning.plan import SPARE_SHARE
    from reeltrain.planning.remedies import product_format_note, sampled_gradient_note
    from reeltrain.recipe.idle import idle_ranks

    notes = [made.estimator.trace.note, made.encoding.note, idle_ranks(made.recipe, made.target.count)]
    if made.graph_tokens and made.recipe.train.cuda_graphs == "auto":
        notes.append(f"Micro-batches of up to {made.graph_tokens:,} tokens are replayed as CUDA graphs.")
    if made.tiles:
        notes.append("The VAE encodes in tiles, which leaves faint seams in the latents.")
    for role, size in made.encoders_on_device().items():
        if size < made.encoder_sizes[role].loaded:
            how = "a layer at a time" if size else "on the CPU"
            notes.append(f"The {role} encoder does not fit in VRAM, so it runs {how}.")
    if made.host_memory == math.inf and made.host_peak > usable(host_memory()):
        notes.append(f"This machine has only {size_text(host_memory())} of RAM. --host-memory plans for that.")
    if made.fits and made.target.kind == "cuda":
        roomy = made.with_changes(f"train.host_memory_gib={2**20}")
        if (gain := 1 - roomy.seconds_per_step / made.seconds_per_step) > 0.03:
            size = math.ceil(roomy.host_peak / SPARE_SHARE / 2**30)
            notes.append(f"With {size} GiB of RAM, a step takes {gain:.0%} less time: {roomy.memory_plan}.")
    notes.append(product_format_note(made))
    notes.append(sampled_gradient_note(made))
    if (needing := changes & _NEED_BITSANDBYTES) and importlib.util.find_spec("bitsandbytes") is None:
        notes.append(f"For {' and '.join(sorted(needing))}: pip install bitsandbytes")
    return list(filter(None, notes))


def _verdict(figures: dict[str, Any]) -> list[str]:

    def against(peak: float, limit: float, whole: float) -> str:
        excess = f", {size_text(peak - limit)} too much" * (peak > limit)
        return f"{size_text(peak)} of {size_text(limit)} usable (nine tenths of {size_text(whole)}){excess}"

    device = against(figures["peak_memory"], figures["usable_memory"], figures["available_memory"])
    ranks = f" for a machine's {figures['ranks_on_host']} processes" * (figures["ranks_on_host"] > 1)
    peak, limit = figures["peak_host_memory"], figures["usable_host_memory"]
    verdict = "It fits" if figures["fits"] else "It does not fit"
    if limit is None:
        least = f"a machine with at least {math.ceil(figures['least_host_memory'] / 2**30)} GiB of RAM"
        return [f"{verdict}: the peak is {device}.", f"RAM{ranks}: {size_text(peak)}, so take {least}."]
    host, fits_device = (
        against(peak, limit, figures["available_host_memory"]),
        figures["peak_memory"] <= figures["usable_memory"],
    )
    if fits_device and (peak > limit or figures["device_is_host"]):
        where = f" in RAM{ranks}" if peak > limit else ""
        lines = [f"{verdict}{where}: the peak{'' if where else ranks} is {host}."]
        return lines if figures["device_is_host"] else [*lines, f"VRAM: {device}."]
    if figures["device_is_host"]:
        return [f"{verdict}: the tensors alone take {device}.", f"RAM{ranks}: {host}."]
    return [f"{verdict}: the peak is {device}.", f"RAM{ranks}: {host}."]


def _lines(figures: dict[str, Any]) -> list[str]:
    largest, steps, seconds = figures["largest"], figures["steps"], figures["seconds_per_step"]
    shape = f"{largest['frames']} x {largest['height']} x {largest['width']}"
    has_data = figures["epoch_size"] is not None
    lines = [
        f"{figures['model']}, {figures['kind']}: {figures['trained_weights']:,} trained weights",
        f"On {figures['count']} x {figures['device']}, in {figures['precision']}: {figures['strategy']}",
        f"Largest clip{'' if has_data else ' that the recipe allows'}: {shape}, {largest['tokens']:,} tokens",
        "",
    ]
    ranks, stages = figures["ranks_on_host"], {} if figures["device_is_host"] else figures["device_memory"]
    tables = {f"VRAM in {stage}": parts for stage, parts in stages.items()}
    host = {name: size * ranks for name, size in figures["host_memory"].items()}
    for title, parts in (tables | {"RAM" + f" for {ranks} processes" * (ranks > 1): host}).items():
        lines.append(f"{title:<34}{size_text(sum(parts.values())):>11}")
        lines += [f"  {name:<32}{size_text(size):>11}" for name, size in parts.items()]
    each = " for each of the two experts" * (figures["runs"] > 1)
    speed = f"{'compiled' if figures['compiled'] else 'eager'}, at {figures['assumed_utilisation']:.0%} of peak FLOPs"
    whole = steps and f"; {count_of(steps, 'step')}{each} take {timedelta(seconds=round(figures['total_seconds']))}"
    lines += [
        "",
        f"A step: {figures['tokens_per_step']:,.0f} tokens and {figures['flops_per_step'] / 1e12:,.5g} TFLOP, "
        f"and {figures['recomputed_share']:.0%} more for gradient checkpointing",
        f"Time, {speed}: {seconds:.3g} s a step{whole or ''}",
        f"Disk: a cache of up to {size_text(figures['cache_size'])}{'' if has_data else ' for each clip'}, and "
        f"{size_text(figures['checkpoint_size'])} for each checkpoint",
        "",
        *figures["verdict"],
    ]
    if figures["remedies"]:
        lines.append("These fit without swapping blocks:" if figures["fits"] else "These fit, the cheapest first:")
    elif not figures["fits"]:
        lines.append("No memory setting makes it fit. Lower data.frames or data.resolution, or take more memory.")
    for remedy in figures["remedies"]:
        devices = f" on {remedy['count']} devices" * (remedy["count"] != figures["count"])
        lines.append(f"  {' '.join(remedy['changes'])}{devices}")
        sizes = f"{size_text(remedy['peak_memory'])}, " * (not figures["device_is_host"])
        sizes += f"{size_text(remedy['peak_host_memory'])} of RAM"
        lines.append(f"      {sizes}, {remedy['seconds_per_step']:.3g} s a step, {remedy['strategy']}")
    return [*lines, *figures["notes"], "", _CAVEATS]


def import_(
    file: Annotated[Path | None, Argument(help="A launch script, or a config in TOML or YAML.")] = None,
    explain: Annotated[
        str | None, Option(metavar="TRAINER", help="List what becomes of each of a trainer's flags. Takes no file.")
    ] = None,
    ranks: Annotated[
        int | None, Option(min=1, help="How many processes the original ran on. The default is the script's count.")
    ] = None,
    launch_config: Annotated[
        Path | None, Option(help="The accelerate or DeepSpeed config, in place of one that the script names.")
    ] = None,
    variable: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A shell variable's value. 1 is the first argument.")
    ] = None,
    command: Annotated[int | None, Option(min=1, help="Which of a script's training commands, from 1.")] = None,
) -> None:
    """Print the recipe for another trainer's setup. It runs nothing.

    It reads musubi-tuner, diffusion-pipe, ai-toolkit, DiffSynth, VideoX-Fun, EasyAnimate, Open-Sora-Plan and Latte.
    """
    from reeltrain.migrate.explaining import explanation, trainer_named
    from reeltrain.migrate.importing import import_file

    if explain is not None:
        if file or ranks or launch_config or variable or command:
            raise ReeltrainError("--explain takes no file and no other option. Leave it out to import a file.")
        print(explanation(trainer_named(explain), shutil.get_terminal_size((120, 0)).columns), end="")
        return
    if file is None:
        raise ReeltrainError("Name a launch script or a config to import, or give --explain TRAINER.")
    variables = {}
    for text in variable or ():
        name, equals, variables[name] = text.partition("=")
        if not (name and equals):
            raise ReeltrainError(f"Cannot use --variable {text}. Write it as NAME=VALUE.")
    imported = import_file(file, ranks=ranks, launch_config=launch_config, variables=variables, command=command)
    # A redirected stream on Windows would take the code page, which cannot hold every path and prompt.
    sys.stdout.buffer.write(imported.to_yaml().encode())
    sys.stdout.flush()
    for note in imported.notes:
        logger.info("Note: %s", note)
