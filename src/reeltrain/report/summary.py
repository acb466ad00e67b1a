"""The top of the page: what the run is, and where it stands."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from reeltrain.report.charts import Best, Chart, short_number
from reeltrain.report.curves import Curve
from reeltrain.report.markup import Markup, tag
from reeltrain.runs.experts import holds_experts
from reeltrain.runs.folder import RunFolder


def run_name(folder: RunFolder) -> str:
    """The run of one of two experts is only called `high` or `low`, so it takes the pair's name too."""
    path = folder.path.resolve()
    return f"{path.parent.name}-{path.name}" if holds_experts(path.parent) else path.name


def header(name: str, recipe: Mapping[str, Any], metrics: Mapping[str, Curve], step: int, *, ended: bool) -> Markup:
    train, model = recipe.get("train", {}), recipe.get("model", {}).get("name", "")
    epoch = metrics["epoch"].last if "epoch" in metrics else 0
    done = max(step / (train.get("steps") or float("inf")), epoch / (train.get("epochs") or float("inf")))
    state = "Training" if not ended else "Finished" if done >= 1 else "Stopped"
    rank = recipe.get("lora", {}).get("rank")
    facts = [
        Path(model).name if Path(model).is_absolute() else model,
        f"LoRA of rank {rank}" if rank else "full training" if recipe else "",
        f"batch of {train['batch_size']}" if train.get("batch_size") else "",
        f"written {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    ]
    return tag(
        "header",
        tag("h1", name),
        tag("span", state, class_=f"state {state.lower()}"),
        tag("p", " \u00b7 ".join(filter(None, facts))),
        tag("progress", value=f"{done:.4f}") if 0 < done < 1 else None,
    )


def tiles(
    recipe: Mapping[str, Any], metrics: Mapping[str, Curve], charts: Mapping[str, Chart], best: Best | None, step: int
) -> Markup:
    def lately(key: str) -> float:
        return float(charts[key].lines[0].points.mean[-1])

    steps = recipe.get("train", {}).get("steps")
    skips = int(metrics["skipped"].total) if "skipped" in metrics else 0
    notes = [f"of {steps:,}" if steps else "", f"{skips:,} skipped" if skips else ""]
    shown = [("Step", f"{step:,}", ", ".join(filter(None, notes)))]
    if "loss" in metrics:
        shown.append(("Training loss", short_number(lately("loss")), "recent average"))
    if best:
        shown.append(("Best held-out loss", short_number(best.loss), f"at step {best.step:,}"))
    if "step_seconds" in metrics:
        mfu = f", {lately('mfu'):.0f}% MFU" if "mfu" in charts else ""
        shown.append(("Speed", f"{lately('seconds'):.3g} s", f"per step{mfu}"))
        epochs = f"{short_number(round(metrics['epoch'].last, 1))} epochs" if "epoch" in metrics else ""
        shown.append(("Time in steps", _duration(metrics["step_seconds"].total), epochs))
    if "memory" in charts:
        shown.append(("Peak memory", f"{charts['memory'].lines[0].points.high.max():.3g} GiB", ""))
    cells = (
        tag("div", tag("dt", name), tag("dd", value, tag("small", note)), class_="card") for name, value, note in shown
    )
    return tag("dl", cells, class_="tiles")


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"
