"""`sample` and `export`."""

from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from reeltrain.cli.arguments import EmaOption, Overrides
from reeltrain.errors import ReeltrainError

LoraOption = Annotated[
    list[str] | None,
    Option(
        metavar="FILE[:STRENGTH]",
        help="A LoRA to add: a file, a run, or a folder with a pair. Repeat it for more. End it in :high, :low or "
        ":both to choose Wan 2.2's expert.",
    ),
]


def sample(
    source: Annotated[str, Argument(help="A run, a checkpoint, a final/ folder or a base model.")],
    overrides: Overrides = None,
    prompt: Annotated[list[str] | None, Option(metavar="<str>", help="What to show.")] = None,
    out: Annotated[Path, Option(help="An .mp4, a .gif, or a .png contact sheet.")] = Path("sample.mp4"),
    negative_prompt: Annotated[str | None, Option(help="What guidance steers away from.")] = None,
    label: Annotated[str | None, Option(help="The class, for a model that has classes.")] = None,
    image: Annotated[Path | None, Option(help="The first frame.")] = None,
    last_image: Annotated[Path | None, Option(help="The last frame.")] = None,
    video: Annotated[Path | None, Option(help="A video to inpaint, with --mask.")] = None,
    mask: Annotated[Path | None, Option(help="An image or a video, white where --video is generated anew.")] = None,
    reference: Annotated[
        list[Path] | None,
        Option(metavar="<path>", help="A reference picture, or a folder with one identity's. Repeat it for more."),
    ] = None,
    shot: Annotated[
        list[str] | None, Option(metavar="<str>", help="One shot's prompt, in place of --prompt. Repeat it.")
    ] = None,
    shot_frames: Annotated[
        list[int] | None, Option(metavar="<int>", help="Each shot's length. The default is equal shares.")
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same video.")] = 0,
    steps: Annotated[int | None, Option(help="Denoising steps.")] = None,
    guidance: Annotated[float | None, Option(help="Classifier-free guidance; 1 turns it off.")] = None,
    reference_guidance: Annotated[float | None, Option(help="Towards the references; by default --guidance.")] = None,
    frames: Annotated[
        int | None, Option(help="The length; 1 makes a still. The default is what the run trained on.")
    ] = None,
    height: Annotated[int | None, Option(help="The default is what the run trained on.")] = None,
    width: Annotated[int | None, Option(help="The default is what the run trained on.")] = None,
    fps: Annotated[float | None, Option(help="The rate written into the file.")] = None,
    lora: LoraOption = None,
    lora_strength: Annotated[float, Option(help="Scales every LoRA: 0 is the base model, and 1 is as trained.")] = 1.0,
    ema: EmaOption = None,
) -> None:
    """Make a video with a run, a checkpoint or a base model."""
    from reeltrain.media.write import check_video_path

    check_video_path(out)
    if out.is_dir():
        raise ReeltrainError(f"--out: {out} is a folder. Name a file.")
    if len(prompt or ()) > 1:
        raise ReeltrainError("--prompt: give one for each call. For several shots in one video, use --shot.")
    if shot_frames and (len(shot_frames) != len(shot or ()) or min(shot_frames) < 1):
        raise ReeltrainError("--shot-frames: give a length of 1 or more for each --shot, or none.")
    shots = [{"prompt": text, "frames": length} for text, length in zip_longest(shot or (), shot_frames or ())]
    out.parent.mkdir(parents=True, exist_ok=True)

    from reeltrain.sampling.model import load

    result = load(source, ema=ema, lora=lora, overrides=overrides or ()).sample(
        prompt[0] if prompt else None,
        label=label,
        negative_prompt=negative_prompt,
        image=image,
        last_image=last_image,
        video=video,
        mask=mask,
        references=reference or (),
        shots=shots,
        seed=seed,
        steps=steps,
        guidance=guidance,
        reference_guidance=reference_guidance,
        frames=frames,
        height=height,
        width=width,
        fps=fps,
        lora_strength=lora_strength,
    )
    result.save(out)
    print(out)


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
            "transformer in its original names. The default is `diffusers` for a LoRA (`comfyui` for what that "
            "cannot hold), and `model` otherwise.",
        ),
    ] = None,
    lora: LoraOption = None,
    lora_strength: Annotated[float, Option(help="Scales every LoRA.")] = 1.0,
    precision: Annotated[Literal["fp32", "bf16", "fp16"], Option(help="The number format of the file.")] = "fp32",
    ema: EmaOption = None,
) -> None:
    """Write a LoRA or a whole model for another tool."""
    from reeltrain.export.exporting import export_model
    from reeltrain.recipe.changes import require_read
    from reeltrain.recipe.parsing import parse_override
    from reeltrain.recipe.trees import merge
    from reeltrain.runs.trained import TrainedModel

    changes = require_read(merge(*map(parse_override, overrides or ())), "export")
    model = TrainedModel.open(source, ema=ema, lora=lora, overrides=changes)
    print(*export_model(model, out, format_name, precision, lora_strength), sep="\n")
