"""The models on disk that the page offers: diffusers folders, ComfyUI's files, the hub's cache, and runs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import read_json
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import flatten
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.moving import relocated
from reeltrain.ui.workspace import Workspace, listing

_FOLDERS = ("diffusion_models", "unet", "checkpoints")
_SUFFIXES = (".safetensors", ".gguf")
_SIZES, _SCHEDULE = {"frames", "fps", "resolution", "max_pixels"}, {"sigmas", "scheduler", "guidance"}
_DEEPEST = 3  # as in diffusion_models/Wan/2.2/FILE, from where the VAE and the encoders are still found


def local_models(workspace: Workspace) -> dict[str, str]:
    """Maps each model's name, as a recipe takes it, to its title."""
    found = {workspace.arg(path): workspace.name(path) for path in workspace.contents().models}
    for top in (workspace.root, *workspace.readable):
        for folder in _transformer_folders(top):
            for file in _files_under(folder, _DEEPEST):
                found[workspace.arg(file)] = f"{file.relative_to(folder).as_posix()} (ComfyUI's {folder.name})"
    return found


def downloaded_models() -> set[str]:
    """Returns the video models whose transformer is in the Hugging Face cache. A plan fetches only configs."""
    found = set()
    for config in Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*/transformer/config.json"):
        with suppress(ReeltrainError, OSError):
            kind = str(read_json(config).get("_class_name"))
            if ("3D" in kind or "Video" in kind) and any(config.parent.glob("*.safetensors")):
                found.add(config.parents[3].name.removeprefix("models--").replace("--", "/"))
    return found


def keys_on_top_of(workspace: Workspace, name: str) -> dict[str, Any]:
    """Returns the keys that make a run's result the base model of a new run, with its conditioning and its sizes."""
    run = RunFolder(workspace.tree(name))
    if not (saves := run.saves()):
        raise ReeltrainError(f"{name} has not saved yet. Wait for it, or choose another model.")
    recipe = Recipe.from_dict(relocated(read_yaml(run.recipe), run.path, base=workspace.root))
    keys: dict[str, Any]
    if recipe.lora.rank:
        usual = flatten(Recipe().model_dump(mode="json"))
        values = flatten(recipe.model_dump(mode="json", include={"model", "conditioning"}, exclude_defaults=True))
        keys = {key: value for key, value in values.items() if value != usual.get(key) and "." in key}
        keys |= {key: "true" for key, value in keys.items() if value == {}}
        # The files of this step, since the run may go on.
        files = [each.lora_file(saves[-1]) for each in run.networks.values()]
        keys["model.loras"] = [*map(str, recipe.model.loras), *map(workspace.arg, files)]
    elif run.final.is_dir():
        keys = {"model.name": workspace.arg(run.final)}
    else:
        raise ReeltrainError(f"{name} trains the whole model, and has not finished. Wait for it, or resume it.")
    kept = {"data": _SIZES, "sampling": _SCHEDULE if recipe.method.kind == "dmd" else set()}
    values = flatten(recipe.model_dump(mode="json", include=kept, exclude_none=True))
    return keys | {key: value for key, value in values.items() if value != {}}


def _transformer_folders(top: Path) -> Iterator[Path]:
    """`top` may be such a folder, ComfyUI's `models`, ComfyUI itself, or the folder that holds ComfyUI."""
    if top.name in _FOLDERS:
        yield top
    homes = [top / name / "models" for name in (".", *_subfolders(top))]
    # Other trainers and diffusers use two of these names too.
    if top.name == "models" or os.path.isdir(top / _FOLDERS[0]):
        homes.append(top)
    yield from (home / name for home in homes for name in _FOLDERS if os.path.isdir(home / name))


def _subfolders(folder: Path) -> list[str]:
    try:
        inside = listing(folder)
    except OSError:  # such as lost+found
        return []
    names = [*inside.folders, *(name for name in inside.links if os.path.isdir(folder / name))]
    return [name for name in names if not name.startswith(".")]


def _files_under(folder: Path, depth: int) -> Iterator[Path]:
    """Follows the links by which people share models, and leaves out the shards of diffusers folders."""
    if os.path.exists(folder / "model_index.json") or not os.access(folder, os.R_OK):
        return
    yield from sorted(file for file in folder.glob("[!.]*") if file.suffix in _SUFFIXES and file.is_file())
    for name in _subfolders(folder) if depth > 1 else ():
        yield from _files_under(folder / name, depth - 1)
