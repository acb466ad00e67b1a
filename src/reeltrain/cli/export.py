from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from reeltrain.cli.arguments import EmaOption, Overrides

Format = Literal["diffusers", "comfyui", "kohya", "diffsynth", "easyanimate", "model", "original"]


def export(
    source: Annotated[str, Argument(help="A run, a checkpoint, a final/ folder or a base model.")],
    out: Annotated[Path, Option(help="A .safetensors file, or a folder for --format model.")],
    overrides: Overrides = None,
    format_name: Annotated[
        Format | None,
        Option(
            "--format",
            help="A tool's LoRA file; `model`, a diffusers folder with any LoRA merged in; or `original`, the "
            "transformer in its original names. The default is `diffusers` for a LoRA, and `model` otherwise.",
        ),
    ] = None,
    lora: Annotated[Path | None, Option(help="A LoRA file to put on a base model, to convert or merge it.")] = None,
    lora_strength: Annotated[float, Option(help="Scales the LoRA.")] = 1.0,
    precision: Annotated[Literal["fp32", "bf16", "fp16"], Option(help="The number format of the file.")] = "fp32",
    ema: EmaOption = None,
) -> None:
    """Write a LoRA or a whole model for another tool."""
    from reeltrain.export.exporting import export_model
    from reeltrain.recipe.overrides import require_read
    from reeltrain.recipe.parsing import parse_override
    from reeltrain.recipe.trees import merge
    from reeltrain.runs.trained import TrainedModel

    changes = require_read(merge(*map(parse_override, overrides or ())), "export")
    model = TrainedModel.open(source, ema=ema, lora=lora, overrides=changes)
    print(*export_model(model, out, format_name, precision, lora_strength), sep="\n")
