"""The local models that the page offers: diffusers folders, and the transformers' files of a ComfyUI folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from reeltrain.ui.workspace import Workspace, listing

_FOLDERS = ("diffusion_models", "unet", "checkpoints")
_SUFFIXES = (".safetensors", ".gguf")
_DEEPEST = 3  # as in diffusion_models/Wan/2.2/FILE, from where the VAE and the encoders are still found


def local_models(workspace: Workspace) -> dict[str, str]:
    """Maps each model's name, as a recipe takes it, to its title."""
    found = {workspace.arg(path): workspace.name(path) for path in workspace.contents().models}
    for top in (workspace.root, *workspace.readable):
        for folder in _transformer_folders(top):
            for file in _files_under(folder, _DEEPEST):
                found[workspace.arg(file)] = f"{file.relative_to(folder).as_posix()} (ComfyUI's {folder.name})"
    return found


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
