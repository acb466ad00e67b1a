"""Is each condition learned? python -m benchmarks.conditioning [CASE]... [KEY=VALUE]... [--pictures DIR]

Each case trains a small model from scratch on moving shapes, once with the condition and once without. Both then
make 32 videos from held-out clips' conditions, and a video counts only if its pixels show what the condition asks.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import reeltrain
from benchmarks.learning import DDPM, FLOW, FUN, V2, V4, VACE, write_control_architectures, write_older_architectures
from reeltrain.cli.demo import COLOURS, SCENES, Scene, draw, observe
from reeltrain.core import rng
from reeltrain.data.media.write import write_video

COMMON = """data.frames=4 data.resolution=16 data.window=first train.batch_size=8 train.steps=2000 train.precision=fp32
    optimizer.lr=1.5e-3 optimizer.schedule=cosine checkpoint.every=null validation.prompts=[] sampling.steps=12"""
WAN = "model.name=tiny model.config.patch_size=[1,4,4]"
EASYANIMATE = """model.name=easyanimate-tiny model.vae=pixels model.text_encoder=words model.text_length=8
    model.config.num_layers=2 model.config.num_attention_heads=4 model.config.attention_head_dim=32
    model.config.patch_size=4 objective.prediction=clean"""
TAKES = 24
NEAR = 1.5
"""Pixels, of 16, within which a shape counts as being in the right place."""

Row = dict[str, Any]


def clip(scene: Scene, *take: object) -> np.ndarray:
    """The demo's clip at half its size and rate: [4, 16, 16, 3]."""
    frames = draw(scene, rng.generator("conditioning", *scene, *map(str, take)))[::2]
    return frames.reshape(4, 16, 2, 16, 2, 3).mean((2, 4)).astype(np.uint8)


def seen(frames: np.ndarray) -> tuple[str, str] | None:
    return observe(frames.repeat(2, axis=1).repeat(2, axis=2))


def follows(frames: np.ndarray, target: np.ndarray) -> bool:
    """The same colour and direction, and in the same place in every frame."""
    if seen(frames) != seen(target):
        return False
    ours, theirs = ([np.argwhere(frame.max(-1) > 100).mean(0) for frame in video] for video in (frames, target))
    return bool(np.abs(np.subtract(ours, theirs)).max() <= NEAR)


def saved(path: Path, frames: np.ndarray) -> Path:
    if path.suffix == ".png":
        Image.fromarray(frames).save(path)
    else:
        write_video(path, frames, 8)
    return path


def colourless(scene: Scene) -> str:
    return f"a {scene.shape} moving {scene.direction}"


def other_scene(scene: Scene, *take: object) -> Scene:
    others = [other for other in SCENES if other.colour != scene.colour]
    return others[rng.generator("other", *scene, *map(str, take)).integers(len(others))]


class Trial(NamedTuple):
    conditions: Row
    prompt: str
    """All that a model without the condition can be told."""
    shown: np.ndarray
    is_right: Callable[[np.ndarray], bool]


def plain_row(folder: Path, scene: Scene, take: int) -> Row:
    path = saved(folder / f"{'-'.join(scene)}-{take}.mp4", clip(scene, take))
    return {"path": path.name, "caption": colourless(scene)}


def first_frame_trial(folder: Path, scene: Scene) -> Trial:
    target = clip(scene, "held out")
    request = {"prompt": colourless(scene), "image": saved(folder / "first.png", target[0])}
    return Trial(request, colourless(scene), target[:1], lambda frames: follows(frames, target))


def inpaint_trial(folder: Path, scene: Scene) -> Trial:
    """The half of the frame into which the shape moves is hidden."""
    target = clip(scene, "held out")
    hidden = np.zeros_like(target)
    half = {"left": np.s_[:, :, :8], "right": np.s_[:, :, 8:], "up": np.s_[:, :8], "down": np.s_[:, 8:]}
    hidden[half[scene.direction]] = 255
    files = {"video": saved(folder / "video.gif", target), "mask": saved(folder / "mask.png", hidden[0])}
    shown = np.where(hidden, 128, target).astype(np.uint8)
    return Trial({"prompt": colourless(scene), **files}, colourless(scene), shown, lambda f: follows(f, target))


def reference_row(folder: Path, scene: Scene, take: int) -> Row:
    picture = saved(folder / f"{'-'.join(scene)}-{take}.png", clip(scene, take, "reference")[take % 4])
    return plain_row(folder, scene, take) | {"references": [picture.name]}


def reference_trial(folder: Path, scene: Scene) -> Trial:
    picture = clip(scene, "held out")[1]
    request = {"prompt": colourless(scene), "references": [saved(folder / "reference.png", picture)]}
    return Trial(request, colourless(scene), picture[None], lambda f: seen(f) == (scene.colour, scene.direction))


def clip_image_trial(folder: Path, scene: Scene) -> Trial:
    """Only the colour counts, which the caption leaves out. Chance is 8 of 32."""

    def is_right(frames: np.ndarray) -> bool:
        lit = frames[frames.max(-1) > 100].astype(float)
        return len(lit) > 0 and min(COLOURS, key=lambda name: np.abs(lit - COLOURS[name]).mean()) == scene.colour

    picture = clip(scene, "held out")[1]
    request = {"prompt": colourless(scene), "image": saved(folder / "image.png", picture)}
    return Trial(request, colourless(scene), picture[None], is_right)


def write_clip_encoder(folder: Path) -> None:
    """A small CLIP with random weights, whose features still tell colours apart."""
    from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModelWithProjection

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CLIPVisionConfig(image_size=4, patch_size=2, projection_dim=32, **sizes)
    CLIPVisionModelWithProjection(config).save_pretrained(folder)
    pixels = {"image_mean": [0.0] * 3, "image_std": [0.1] * 3}
    CLIPImageProcessorPil(size={"shortest_edge": 4}, crop_size=4, **pixels).save_pretrained(folder)


def outline(frames: np.ndarray) -> np.ndarray:
    """White where the shape is. Like a depth map, it shows the place and the motion, and not the colour."""
    return (frames.max(-1, keepdims=True) > 100).repeat(3, axis=-1).astype(np.uint8) * 255


def control_row(folder: Path, scene: Scene, take: int) -> Row:
    control = saved(folder / f"{'-'.join(scene)}-{take}-control.mp4", outline(clip(scene, take)))
    return plain_row(folder, scene, take) | {"caption": f"a {scene.colour} {scene.shape}", "control": control.name}


def control_trial(folder: Path, scene: Scene) -> Trial:
    target, prompt = clip(scene, "held out"), f"a {scene.colour} {scene.shape}"
    request = {"prompt": prompt, "control": saved(folder / "control.mp4", outline(target))}
    return Trial(request, prompt, outline(target), lambda frames: follows(frames, target))


def shots_row(folder: Path, scene: Scene, take: int) -> Row:
    second, cut = other_scene(scene, take), 2 + take % 3
    frames = np.concatenate([clip(scene, take)[:cut], clip(second, take, "second")[: 6 - cut]])
    shots = [{"end_frame": cut, "caption": scene.caption}, {"start_frame": cut, "caption": second.caption}]
    path = saved(folder / f"{'-'.join(scene)}-{take}.mp4", frames)
    return {"path": path.name, "caption": f"{scene.caption} then {second.caption}", "shots": shots}


def shots_trial(folder: Path, scene: Scene) -> Trial:
    second, cut = other_scene(scene, "held out"), 2 + SCENES.index(scene) % 3

    def is_right(frames: np.ndarray) -> bool:
        parts = zip(np.split(frames, [cut]), (scene, second), strict=True)
        return all(
            seen(part[start : start + 2]) == (wanted.colour, wanted.direction)
            for part, wanted in parts
            for start in range(len(part) - 1)
        )

    shots = [{"prompt": scene.caption, "frames": cut}, {"prompt": second.caption, "frames": 6 - cut}]
    return Trial({"shots": shots}, f"{scene.caption} then {second.caption}", np.zeros((0, 16, 16, 3)), is_right)


class Case(NamedTuple):
    model: str
    condition: str
    row: Callable[[Path, Scene, int], Row]
    trial: Callable[[Path, Scene], Trial]
    without: str = ""
    """The keys of the other model, where the condition is on by default."""


RECTANGLES = " ".join(f"conditioning.inpaint.masks.{kind}" for kind in ("rectangle=1", "everything=0.05"))
# Inpainting is off, so that the picture reaches the network through CLIP alone.
OLDER = f"""model.vae=pixels data.resolution=8 data.fps=8 conditioning.inpaint=false {DDPM} objective.logit_mean=1
    model.config.patch_size=2 objective.prediction=clean optimizer.betas=[0.9,0.99] ema.decay=0.98 sampling.guidance=3
    train.steps=1000"""
CLIP = "model.image_encoder=FOLDER/clip conditioning.clip_image.sampling_below=1"
CONTROL = f"""model.vae=pixels model.config.patch_size=[1,4,4] {FLOW} objective.prediction=clean objective.shift=2
    optimizer.betas=[0.9,0.99] ema.decay=0.98 sampling.shift=2 sampling.guidance=2 conditioning.first_frame=false
    data.fps=8 train.steps=600"""
NO_CONTROL = "conditioning.control_video.dropout=1"
CASES = {
    "first-frame": Case(WAN, "conditioning.first_frame=true", plain_row, first_frame_trial),
    "inpaint": Case(EASYANIMATE, f"{RECTANGLES} cache.latents=false", plain_row, inpaint_trial),
    "clip-v3": Case(f"{V2} {OLDER}", CLIP, plain_row, clip_image_trial),
    "clip-v4": Case(f"{V4} {OLDER}", CLIP, plain_row, clip_image_trial),
    "vace": Case(f"{VACE} {CONTROL}", "", control_row, control_trial, NO_CONTROL),
    "fun-control": Case(f"{FUN} {CONTROL}", "", control_row, control_trial, NO_CONTROL),
    "references": Case(WAN, "conditioning.references.views=1", reference_row, reference_trial),
    "shots": Case(f"{WAN} data.frames=6 train.steps=4000", "conditioning.shots=true", shots_row, shots_trial),
}


def draw_picture(path: Path, rows: list[list[np.ndarray]], titles: list[str]) -> None:
    """A row for each trial, and in it a strip of frames for each title."""
    cell, gap = 48, 14
    strips = [[np.concatenate(list(video), axis=1) for video in row if len(video)] for row in rows]
    lefts = np.cumsum([gap] + [strip.shape[1] * cell // 16 + gap for strip in strips[0]]).tolist()
    sheet = Image.new("RGB", (lefts[-1], 26 + len(rows) * (cell + 6) + 6), (52, 52, 58))
    for left, title in zip(lefts, titles[-len(strips[0]) :], strict=False):
        ImageDraw.Draw(sheet).text((left, 6), title, "white", ImageFont.load_default(13))
    for number, row in enumerate(strips):
        for left, strip in zip(lefts, row, strict=False):
            large = strip.repeat(cell // 16, axis=0).repeat(cell // 16, axis=1)
            large[:, cell::cell] = 70
            sheet.paste(Image.fromarray(large), (left, 26 + number * (cell + 6)))
    sheet.save(path, optimize=True)


def run_case(name: str, folder: Path, overrides: list[str], pictures: Path | None) -> str:
    case = CASES[name]
    folder.mkdir()
    rows = [case.row(folder, scene, take) for scene in SCENES for take in range(TAKES)]
    (folder / "clips.json").write_text(json.dumps(rows))
    write_control_architectures(folder)
    if case.condition == CLIP:
        write_older_architectures(folder)
        write_clip_encoder(folder / "clip")
    model, condition = (
        [key.replace("FOLDER", str(folder)) for key in keys.split()] for keys in (case.model, case.condition)
    )
    common = [*COMMON.split(), *model, f"data.path={folder / 'clips.json'}", f"cache.dir={folder / 'cache'}"]
    conditioned, plain = (
        reeltrain.load(
            reeltrain.train(reeltrain.Recipe.load(None, [*common, f"out={folder / out}", *keys, *overrides]))
        )
        for out, keys in (("with", condition), ("without", case.without.split()))
    )
    right, shown = np.zeros(2, int), []
    for seed, scene in enumerate(SCENES):
        trial = case.trial(folder, scene)
        videos = [
            conditioned.sample(**trial.conditions, seed=seed).frames,
            plain.sample(trial.prompt, seed=seed).frames,
        ]
        right += [trial.is_right(video) for video in videos]
        shown.append([trial.shown, *(v.repeat(16 // v.shape[1], 1).repeat(16 // v.shape[2], 2) for v in videos)])
    if pictures:
        draw_picture(pictures / f"{name}.png", shown[::9], ["Given", "With the condition", "Trained without it"])
    return f"| {name} | {right[0]} of 32 | {right[1]} of 32 |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"recipe keys, and cases out of: {', '.join(CASES)}")
    parser.add_argument("--pictures", type=Path, help="a folder for a picture of each case")
    arguments = parser.parse_args()
    overrides = [word for word in arguments.words if "=" in word]
    with tempfile.TemporaryDirectory() as scratch:
        print("| Condition | Right with it | Right without |\n|---|---|---|")
        for name in [word for word in arguments.words if "=" not in word] or CASES:
            print(run_case(name, Path(scratch) / name, overrides, arguments.pictures), flush=True)


if __name__ == "__main__":
    main()
