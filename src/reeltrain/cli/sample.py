"""`sample` and `export`."""

import math
import os
from collections.abc import Callable
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Argument, Option

from reeltrain.cli.arguments import EmaOption, Overrides
from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.storage import public

_Number = TypeVar("_Number", int, float)

LoraOption = Annotated[
    list[str] | None,
    Option(
        metavar="FILE[:STRENGTH]",
        help="A LoRA to add: a file, a run, or a folder with both of Wan 2.2's. Repeat it for more. End it in :high, "
        ":low or "
        ":both to choose Wan 2.2's expert.",
    ),
]


def sample(
    source: Annotated[str, Argument(help="A run or its mirror, a checkpoint, a final/ folder or a base model.")],
    overrides: Overrides = None,
    prompt: Annotated[list[str] | None, Option(metavar="<str>", help="What to show.")] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="A prompt on each line, or a .csv, .jsonl or .yaml with these options as columns."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            help="An .mp4, a .gif, or a .png contact sheet (by default sample.mp4, then sample-2.mp4). For several "
            "videos, a folder (by default samples/), which the same command again completes."
        ),
    ] = None,
    negative_prompt: Annotated[str | None, Option(help="What guidance steers away from.")] = None,
    label: Annotated[str | None, Option(help="The class, for a model that has classes.")] = None,
    all_labels: Annotated[bool, Option("--all-labels", help="A video of each class.")] = False,
    image: Annotated[Path | None, Option(help="The first frame.")] = None,
    last_image: Annotated[Path | None, Option(help="The last frame.")] = None,
    video: Annotated[Path | None, Option(help="A video to inpaint, with --mask.")] = None,
    mask: Annotated[Path | None, Option(help="An image or a video, white where --video is generated anew.")] = None,
    control: Annotated[
        Path | None, Option(help="A control video, such as depth or pose, for a model that takes one.")
    ] = None,
    reference: Annotated[
        list[Path] | None,
        Option(metavar="<path>", help="A reference picture, or a folder of one subject's pictures. Repeatable."),
    ] = None,
    shot: Annotated[
        list[str] | None, Option(metavar="<str>", help="One shot's prompt, in place of --prompt. Repeat it.")
    ] = None,
    shot_frames: Annotated[
        list[int] | None, Option(metavar="<int>", help="Each shot's length. The default is equal shares.")
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same video.")] = 0,
    seeds: Annotated[int | None, Option(min=1, help="Videos of each prompt, with the seeds from --seed up.")] = None,
    steps: Annotated[int | None, Option(help="Denoising steps.")] = None,
    guidance: Annotated[float | None, Option(help="The CFG scale; 1 turns it off.")] = None,
    reference_guidance: Annotated[
        float | None, Option(help="The CFG scale for references; by default --guidance.")
    ] = None,
    frames: Annotated[
        int | None, Option(help="The length; 1 makes a still. The default is what the run trained on.")
    ] = None,
    height: Annotated[int | None, Option(help="In pixels. The default is what the run trained on.")] = None,
    width: Annotated[int | None, Option(help="In pixels. The default is what the run trained on.")] = None,
    fps: Annotated[float | None, Option(help="The frame rate.")] = None,
    lora: LoraOption = None,
    lora_strength: Annotated[
        float | None, Option(help="Scales every LoRA: 0 is the base model, and 1, the default, is as trained.")
    ] = None,
    checkpoints: Annotated[
        str | None, Option(metavar="all|STEP,STEP", help="Make a grid, with a row for each of the run's saves.")
    ] = None,
    strengths: Annotated[
        str | None,
        Option(
            metavar="X,Y",
            help="Make a grid, with a column for each strength (0,0.5,1) of the run's LoRA, or else of the first "
            "--lora that has no :STRENGTH.",
        ),
    ] = None,
    ema: EmaOption = None,
) -> None:
    """Make a video, or a folder of them, with a run, a checkpoint or a base model."""
    from reeltrain.data.media.write import OUTPUT_SUFFIXES, check_video_path

    texts, is_grid = prompt or [], checkpoints is not None or strengths is not None
    if len(texts) > 1 and (out is None or out.suffix.lower() in OUTPUT_SUFFIXES):
        raise ReeltrainError("--prompt: for a video of each, name a folder as --out. For shots of one, use --shot.")
    is_bulk = bool(is_grid or prompts or seeds or all_labels or len(texts) > 1)
    is_named, out = out is not None, out or (Path("samples") if is_bulk else _new_sample())
    if not is_bulk:
        if out.is_dir():
            raise ReeltrainError(f"--out: {out} is a folder. Name a file, or add --seeds 1 to sample into the folder.")
        check_video_path(out)
    elif out.suffix.lower() in OUTPUT_SUFFIXES:
        raise ReeltrainError(f"--out: these options make several files. Name a folder, such as {out.stem}/.")
    if prompts and (texts or shot):
        raise ReeltrainError(f"--prompts and {'--prompt' if texts else '--shot'} are both given. Keep one.")
    if shot_frames and (len(shot_frames) != len(shot or ()) or min(shot_frames) < 1):
        raise ReeltrainError("--shot-frames: give a length of 1 or more for each --shot, or none.")
    shots = [{"prompt": text, "frames": length} for text, length in zip_longest(shot or (), shot_frames or ())]
    asked_steps = None if checkpoints == "all" else _numbers(checkpoints, int, "--checkpoints", "all, or 250,500")
    asked_strengths = _numbers(strengths, float, "--strengths", "0,0.5,1")
    keywords: dict[str, Any] = {"label": label, "shots": shots, "references": reference, "control": control}
    keywords |= {"image": image, "last_image": last_image, "video": video, "mask": mask}
    keywords |= {"negative_prompt": negative_prompt, "guidance": guidance, "reference_guidance": reference_guidance}
    keywords |= {"frames": frames, "height": height, "width": width, "fps": fps}
    keywords |= {"seed": seed, "steps": steps, "lora_strength": lora_strength}

    from reeltrain.parallel.config import ParallelConfig
    from reeltrain.parallel.launch import join
    from reeltrain.recipe.overwriting import Input, named_inputs, require_apart_from_data, require_replaceable
    from reeltrain.results.trained import on_disk
    from reeltrain.sampling import bulk, grid
    from reeltrain.sampling.pipeline import Pipeline, open_for_sampling, request_maker

    place = on_disk(source, asked_steps, ema)
    source, local = (public(source), str(place)) if is_url(source) else (source, source)
    trained = open_for_sampling(local, ema, lora, overrides or ())
    entries = bulk.gather_entries(trained, prompts, texts, keywords, all_labels=all_labels)
    given = named_inputs({f"--{key.replace('_', '-').removesuffix('s')}": value for key, value in keywords.items()})
    inputs = chain(given, [Input("the model", place)], trained.inputs())
    (require_apart_from_data if is_bulk else require_replaceable)("--out", out, inputs)
    if not is_bulk:
        out.parent.mkdir(parents=True, exist_ok=True)
        [result] = Pipeline(trained).videos([request_maker(trained).of_keywords(entries[0].keywords)])
        out = out if is_named else _new_sample()  # another `sample` may have ended meanwhile
        result.save(out)
        print(out)
        return
    if is_grid:
        models = grid.at_steps(trained, place, asked_steps, ema) if checkpoints else []
        layout = grid.plan_grid(trained, models, asked_strengths, entries, seeds or 1, out)
        targets = layout.cells
    else:
        targets = [bulk.Target(trained, out, bulk.list_samples(request_maker(trained), entries, seeds or 1))]
    with join(ParallelConfig(), trained.recipe.train.device) as world:
        files = bulk.sample_into(targets, source, ema, world)
        if is_grid:
            grid.write_grids(layout, files, out, world)
    if world.is_main:
        print(out)


def _new_sample() -> Path:
    names = (Path("sample" + f"-{number}" * (number > 1) + ".mp4") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _numbers(text: str | None, kind: Callable[[str], _Number], flag: str, example: str) -> list[_Number]:
    try:
        numbers = [] if text is None else [kind(part) for part in text.split(",")]
        if len(set(numbers)) == len(numbers) and all(map(math.isfinite, numbers)):
            return numbers
    except (ValueError, OverflowError):
        pass
    raise ReeltrainError(f"{flag} cannot be {text!r:.60}. Give different numbers with commas between: {example}.")


Format = Literal["diffusers", "comfyui", "kohya", "diffsynth", "easyanimate", "model", "original"]


def export(
    source: Annotated[str, Argument(help="A run or its mirror, a checkpoint, a final/ folder or a base model.")],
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
    step: Annotated[int | None, Option(help="The step to export. Every saved step of a LoRA is available.")] = None,
    lora: LoraOption = None,
    lora_strength: Annotated[float, Option(help="Scales every LoRA.")] = 1.0,
    precision: Annotated[Literal["fp32", "bf16", "fp16"], Option(help="The number format of the file.")] = "fp32",
    ema: EmaOption = None,
) -> None:
    """Write a LoRA or a whole model for another tool."""
    from reeltrain.recipe.idle import read_overrides
    from reeltrain.results.export.model import export_model
    from reeltrain.results.trained import TrainedModel

    changes = read_overrides(overrides or (), "export")
    model = TrainedModel.open(source, ema=ema, lora=lora, overrides=changes, step=step)
    print(*export_model(model, out, format_name, precision, lora_strength), sep="\n")
