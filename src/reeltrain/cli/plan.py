import json
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from reeltrain.cli.arguments import DataOption, ModelOption, RecipeArguments, read_recipe
from reeltrain.cli.output import printable
from reeltrain.progress import count_of, size_text

if TYPE_CHECKING:
    from reeltrain.planning.plan import Plan

_CAVEATS = """\
Training's tensors are counted in a trace with a CPU's kernels. Not calibrated on a GPU: the tenth of
the memory that is left for the allocator, the VAE at work, gathered and dequantised weights, and the time."""


def plan(
    arguments: RecipeArguments = None,
    model: ModelOption = None,
    data: DataOption = None,
    out: Annotated[str | None, Option(help="Accepted as in `train`. Nothing is written there.")] = None,
    device: Annotated[str | None, Option(help="A card, such as 4090 or H100. The default is this machine.")] = None,
    count: Annotated[int | None, Option(help="How many of them.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON, with sizes in bytes.")] = False,
) -> None:
    """Estimate memory, FLOPs and time. It loads no weights, and needs no GPU and no data."""
    asked = read_recipe(arguments, model=model, data=data, out=out)

    from reeltrain.planning.gpus import find_target
    from reeltrain.planning.plan import UTILISATION, make_plan
    from reeltrain.planning.remedies import remedies
    from reeltrain.recipe.checks import idle_ranks
    from reeltrain.recipe.resolve import resolve
    from reeltrain.recipe.wiring import kind_of_run

    recipe, family = resolve(asked)
    made = make_plan(recipe, family, find_target(recipe, device, count))
    figures = _summary(made) | {
        "model": recipe.model.name,
        "kind": kind_of_run(recipe, family),
        "device": made.target.name,
        "precision": str(made.dtype).removeprefix("torch."),
        "trained_weights": made.estimator.weight_sizes.trained_values,
        "largest": made.largest._asdict() | {"tokens": made.estimator.trace.flops.tokens},
        "epoch_size": made.data.epoch_size,
        "available_memory": made.memory,
        "device_memory": made.stages(),
        "host_memory": made.host(),
        "steps": made.steps,
        "tokens_per_step": made.tokens_per_step,
        "flops_per_step": made.flops_per_step,
        "recomputed_share": made.recomputed_share,
        "assumed_utilisation": UTILISATION,
        "cache_size": made.cache_bytes(),
        "checkpoint_size": made.estimator.checkpoint_bytes,
        "notes": list(filter(None, [made.estimator.trace.note, idle_ranks(recipe, made.target.count)])),
        "remedies": [_summary(remedy.plan) | {"changes": remedy.changes} for remedy in remedies(made)],
    }
    print(json.dumps(figures, indent=1) if as_json else printable("\n".join(_lines(figures))))


def _summary(made: "Plan") -> dict[str, Any]:
    return {
        "fits": made.fits,
        "count": made.target.count,
        "peak_memory": made.peak,
        "settings": made.memory_plan._asdict(),
        "strategy": str(made.memory_plan),
        "seconds_per_step": made.seconds_per_step,
    }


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
    for stage, parts in [*figures["device_memory"].items(), ("host", figures["host_memory"])]:
        title = "Host memory for each process" if stage == "host" else f"Device memory in {stage}"
        lines.append(f"{title:<34}{size_text(sum(parts.values())):>11}")
        lines += [f"  {name:<32}{size_text(size):>11}" for name, size in parts.items()]
    whole = f"; {count_of(steps, 'step')} take {timedelta(seconds=round(steps * seconds))}" if steps else ""
    verdict = "It fits" if figures["fits"] else "It does not fit"
    lines += [
        "",
        f"A step: {figures['tokens_per_step']:,.0f} tokens and {figures['flops_per_step'] / 1e12:.4g} TFLOP, "
        f"and {figures['recomputed_share']:.0%} more for recomputation",
        f"Time, at an assumed {figures['assumed_utilisation']:.0%} of peak FLOPs: {seconds:.3g} s a step{whole}",
        f"Disk: a cache of up to {size_text(figures['cache_size'])}{'' if has_data else ' for each clip'}, and "
        f"{size_text(figures['checkpoint_size'])} for each checkpoint",
        "",
        f"{verdict}: the peak is {size_text(figures['peak_memory'])} of {size_text(figures['available_memory'])}.",
    ]
    if figures["remedies"]:
        lines.append("These fit without swapping blocks:" if figures["fits"] else "These fit, the cheapest first:")
    elif not figures["fits"]:
        lines.append("No setting makes it fit. Lower data.frames or data.resolution, or take a larger device.")
    for remedy in figures["remedies"]:
        devices = f" on {remedy['count']} devices" * (remedy["count"] != figures["count"])
        lines.append(f"  {' '.join(remedy['changes'])}{devices}")
        lines.append(
            f"      {size_text(remedy['peak_memory'])}, {remedy['seconds_per_step']:.3g} s a step, {remedy['strategy']}"
        )
    return [*lines, *figures["notes"], "", _CAVEATS]
