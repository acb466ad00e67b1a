"""`prepare`."""

import math
import os
import shlex
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from reeltrain.cli.arguments import read_recipe
from reeltrain.cli.output import printable
from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.progress import count_of


def prepare(
    raw: Annotated[Path, Argument(metavar="RAW", help="A folder of videos and photos, or one file. It is only read.")],
    out: Annotated[Path, Option(help="The dataset's folder. Run again to resume, or to add new footage.")],
    captioner: Annotated[
        str | None,
        Option(
            help="A hub id, a folder, an OpenAI-compatible address, or none. Default: Qwen3-VL-4B; SmolVLM on a CPU."
        ),
    ] = None,
    captioner_model: Annotated[str | None, Option(help="The model to ask for at that address.")] = None,
    instruction: Annotated[str | None, Option(help="general, character, style, motion, or your own words.")] = None,
    trigger: Annotated[str | None, Option(help="A word that every caption gets.")] = None,
    recaption: Annotated[
        bool, Option("--recaption", help="Replace the model-labelled captions that you have not edited.")
    ] = False,
    model: Annotated[
        str | None, Option(help="Split long shots to this model's length. Default: Wan's 5 seconds.")
    ] = None,
    seconds: Annotated[float | None, Option(help="Split long shots to this length instead.")] = None,
    min_seconds: Annotated[float | None, Option(help="Leave out shorter shots. Default: 1.")] = None,
    max_blur: Annotated[float | None, Option(help="Leave out shots with a higher blur score. Default: 5.")] = None,
    clips: Annotated[
        Path | None, Option(help="Also write real clips with .txt captions here, for other tools.")
    ] = None,
    layout: Annotated[
        Literal["auto", "files", "frames"], Option(help="Whether numbered images are photos or a video's frames.")
    ] = "auto",
    device: Annotated[str | None, Option(help="For the captioner: auto, cpu, cuda or cuda:N.")] = None,
) -> None:
    """Turn raw footage into a dataset: find the shots, crop black bars, leave out the bad ones and caption the rest."""
    given = {"seconds": seconds, "min_seconds": min_seconds, "max_blur": max_blur}
    for name, number in given.items():
        if number is not None and not (0 < number < math.inf or (number == 0 and name == "min_seconds")):
            raise ReeltrainError(f"--{name.replace('_', '-')} cannot be {number:g}. Give a positive number.")
    is_remote = is_url(captioner or "")
    for is_idle, message in (
        (model and seconds, "--model and --seconds both set the length. Keep one."),
        (captioner_model and not is_remote, "--captioner-model is for a --captioner that is an address."),
        (device and (is_remote or captioner == "none"), "--device is for a --captioner that runs here."),
        (captioner == "none" and (instruction or recaption), "--instruction and --recaption need a --captioner."),
    ):
        if is_idle:
            raise ReeltrainError(message)
    whole, dataset, clips = (path and Path(os.path.abspath(path.expanduser())) for path in (raw, out, clips))
    assert whole and dataset  # noqa: PT018
    _require_apart(whole, dataset, clips)

    from reeltrain.prepare.captioners import open_captioner
    from reeltrain.prepare.instructions import require_instruction
    from reeltrain.prepare.manifest import MANIFEST
    from reeltrain.prepare.page import PAGE, reasons
    from reeltrain.prepare.run import Preparation

    if instruction is not None:
        require_instruction(instruction)
    texts = {"trigger": trigger and trigger.strip(), "instruction": instruction}
    changes: dict[str, Any] = {name: value for name, value in (given | texts).items() if value is not None}
    changes |= _length_of(model) if model else {"frames": None} if seconds else {}
    with ExitStack() as stack:
        world = None
        if {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} & os.environ.keys():
            from reeltrain.parallel.config import ParallelConfig
            from reeltrain.parallel.launch import join

            world = stack.enter_context(join(ParallelConfig(), "cpu"))  # ranks exchange only names
        opener = partial(open_captioner, captioner, captioner_model, device or "auto", world.local_rank if world else 0)
        preparation = Preparation(
            whole, dataset, changes, None if captioner == "none" else opener, recaption, clips, layout, world
        )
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
    if preparation.unfinished:
        raise ReeltrainError(" ".join(dict.fromkeys(preparation.unfinished)) + " All else is saved.")
    if not kept:
        raise ReeltrainError(
            f"No shot of {raw} is kept. {out / MANIFEST} gives each reason: empty it to restore a shot."
        )
    word = preparation.state.settings.trigger
    words = [
        "--model",
        model or "MODEL",
        "--data",
        str(out),
        "--out",
        "runs/NAME",
        *[f"data.trigger={word}"] * bool(word),
    ]
    print(printable(f"Then: reeltrain train {shlex.join(words)}"))


def _require_apart(raw: Path, dataset: Path, clips: Path | None) -> None:
    if not raw.exists():
        raise ReeltrainError(f"{raw} does not exist. Name a folder of videos and photos.")
    for flag, folder in (("--out", dataset), ("--clips", clips)):
        if folder and (folder.is_file() or raw.resolve().is_relative_to(folder.resolve())):
            raise ReeltrainError(f"{flag}: {folder} is a file, or holds the footage. Name a new folder.")
    if clips and dataset.resolve().is_relative_to(clips.resolve()):
        raise ReeltrainError(f"--clips: {clips} holds the dataset. Name a new folder.")


def _length_of(model: str) -> dict[str, Any]:
    from reeltrain.recipe.resolve import resolve

    data = resolve(read_recipe([], model=model))[0].data
    return (
        {"seconds": data.frames / data.fps, "frames": None}
        if data.fps
        else {"frames": data.frames * (data.stride or 1)}
    )
