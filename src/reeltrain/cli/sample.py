from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reeltrain.cli.arguments import EmaOption, Overrides
from reeltrain.errors import ReeltrainError


def sample(
    source: Annotated[str, Argument(help="A run, a checkpoint, a final/ folder or a base model.")],
    overrides: Overrides = None,
    prompt: Annotated[str | None, Option(help="What to show.")] = None,
    out: Annotated[Path, Option(help="An .mp4, a .gif, or a .png contact sheet.")] = Path("sample.mp4"),
    negative_prompt: Annotated[str | None, Option(help="What guidance steers away from.")] = None,
    label: Annotated[str | None, Option(help="The class, for a model that has classes.")] = None,
    seed: Annotated[int, Option(help="The same seed gives the same video.")] = 0,
    steps: Annotated[int | None, Option(help="Denoising steps.")] = None,
    guidance: Annotated[float | None, Option(help="Classifier-free guidance; 1 turns it off.")] = None,
    frames: Annotated[
        int | None, Option(help="The length; 1 makes a still. The default is what the run trained on.")
    ] = None,
    height: Annotated[int | None, Option(help="The default is what the run trained on.")] = None,
    width: Annotated[int | None, Option(help="The default is what the run trained on.")] = None,
    fps: Annotated[float | None, Option(help="The rate written into the file.")] = None,
    lora: Annotated[Path | None, Option(help="A LoRA file to put on a base model.")] = None,
    lora_strength: Annotated[float, Option(help="0 is the base model, and 1 is as trained.")] = 1.0,
    ema: EmaOption = None,
) -> None:
    """Make a video with a run, a checkpoint or a base model."""
    from reeltrain.media.write import check_video_path

    check_video_path(out)
    if out.is_dir():
        raise ReeltrainError(f"--out: {out} is a folder. Name a file.")
    out.parent.mkdir(parents=True, exist_ok=True)

    from reeltrain.sampling.model import load

    video = load(source, ema=ema, lora=lora, overrides=overrides or ()).sample(
        prompt,
        label=label,
        negative_prompt=negative_prompt,
        seed=seed,
        steps=steps,
        guidance=guidance,
        frames=frames,
        height=height,
        width=width,
        fps=fps,
        lora_strength=lora_strength,
    )
    video.save(out)
    print(out)
