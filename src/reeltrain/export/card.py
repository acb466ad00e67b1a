"""The model card. It is made for strangers, so it names no folder, file or caption of the training data."""

from importlib.metadata import version
from pathlib import Path

import yaml

from reeltrain.export.lora import base_name
from reeltrain.runs.experts import EXPERTS
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.metrics import read_rows
from reeltrain.runs.trained import TrainedModel

_OPTIONS = {
    "text": '--prompt "..."',
    "label": "--label 0",
    "first_frame": "--image first.png",
    "references": "--reference subject.png",
}


def model_card(model: TrainedModel, run: Path, repo: str) -> str:
    recipe, name = model.recipe, repo.rpartition("/")[2]
    base, conditioning = base_name(model), recipe.conditioning
    from_scratch = recipe.model.from_scratch or not model.family.has_weights
    # A base that is on disk has lost its folders, so one that still has a slash is on the Hub.
    hub_base = "/".join(base.split("/")[:2]) if "/" in base and not from_scratch else None
    metadata = {
        "pipeline_tag": "image-to-video" if conditioning.first_frame else conditioning.text and "text-to-video",
        "library_name": "diffusers" if (RunFolder(run).final / "model_index.json").exists() else None,
        "base_model": hub_base,
        "base_model_relation": hub_base and ("adapter" if recipe.lora.rank else "finetune"),
        "tags": ["reeltrain", model.family.name, *["lora"] * bool(recipe.lora.rank)],
    }
    if from_scratch:
        origin = f"A video diffusion model with the architecture of `{base}`, trained from scratch"
    else:
        part = "both experts of " if model.other else ""
        origin = f"A {'LoRA for' if recipe.lora.rank else 'full fine-tune of'} {part}`{base}`, trained"
    request = " ".join(_OPTIONS[kind] for kind in conditioning.active if kind in _OPTIONS)
    own_base = f"model.name=PATH/TO/{Path(recipe.model.name).name}" if _needs_local_base(model) else ""
    return "\n".join(
        [
            "---",
            yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False) + "---",
            f"\n# {name}\n",
            f"{origin} with reeltrain {version('reeltrain')}.",
            "\n## Use\n",
            "```sh",
            f"hf download {repo} --local-dir {name}",
            " ".join(filter(None, ["reeltrain sample", name, request, "--out sample.mp4", own_base])),
            "```",
            "\n## Training\n",
            "| Setting | Value |",
            "|---|---|",
            *(f"| {setting} | {value} |" for setting, value in _settings(model, run).items() if value),
            "",
        ]
    )


def _needs_local_base(model: TrainedModel) -> bool:
    return bool(model.recipe.lora.rank) and Path(model.recipe.model.name).is_absolute()


def _settings(model: TrainedModel, run: Path) -> dict[str, object]:
    recipe, sampling = model.recipe, model.recipe.sampling
    runs = {f", {expert}-noise expert": run / expert for expert in EXPERTS} if model.other else {"": run}
    return {
        "Steps": model.step,
        "Batch size": recipe.train.batch_size,
        "Optimizer": recipe.optimizer.name,
        "Learning rate": f"{recipe.optimizer.lr:g}, {recipe.optimizer.schedule}",
        "LoRA rank": recipe.lora.rank,
        "LoRA alpha": recipe.lora.rank and f"{recipe.lora.scale * recipe.lora.rank:g}",
        "EMA decay": recipe.ema.decay,
        "Frames x height x width": f"{sampling.frames} x {sampling.height} x {sampling.width}",
        **{f"Held-out loss{part}": _held_out(RunFolder(path), model.step) for part, path in runs.items()},
    }


def _held_out(run: RunFolder, last_step: int | None) -> str:
    rows = (row for row in read_rows(run.held_out) if row["step"] in (0, last_step) and row["loss"] is not None)
    return ", ".join(f"{row['loss']:.4g} at step {row['step']:,}" for row in rows)
