"""Finding the VAE and the encoders that go with a transformer's single file, in ComfyUI's model folders."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError, log_once
from reeltrain.model.weights.location import Convert, Location

_FOLDERS = {
    "text_encoder": ("text_encoders", "clip"),
    "image_encoder": ("clip_vision",),
    "vae": ("vae",),
}
"""ComfyUI's folders for each kind of component. Any other kind is looked for in all of them."""
_ALL_IN_ONE = "checkpoints"
_MOST_LEVELS = 3  # as in models/diffusion_models/Wan/2.2/FILE
_SUFFIXES = (".safetensors", ".pth", ".pt", ".gguf")
# The makers' and ComfyUI's names, without punctuation. Fine-tunes of these files have the same shapes, and other names.
_STOCK_NAMES = re.compile(
    r"(wan2[12]vae|hunyuanvideo(15)?vae|(um)?t5(v11)?xxl(enc|encoder)?|byt5smallglyphxl|clipl|clipvisionh"
    r"|sigclipvisionpatch14384|qwen25vl7b(instruct)?|qwen3vl32b(instruct|minimaxh3)|gemma312bit)"
    r"((bf|fp?)\d+|e\dm\d(fn)?|scaled|q\d+k?[sml]?)*"
)


def converted(file: Location, converters: Sequence[Convert]) -> Location | None:
    """Returns the file as the first kind of component that it holds."""
    component = next(filter(None, (convert(file) for convert in converters)), None)
    return component and replace(file, component=component)


def find_companion(
    transformer: Location, role: str, converters: Sequence[Convert], fits: Callable[[dict[str, Any]], bool]
) -> Location | None:
    """Returns the first file that holds a fitting component, judged by its contents alone."""
    for path in _candidates(transformer.path, role):
        try:
            found = converted(Location(path), converters)
        except (ReeltrainError, OSError) as error:  # people's folders also hold unfinished downloads
            log_once(f"Passing over {path} in the search for model.{role}: {error}")
            continue
        if found and fits(found.config()):
            log_once(f"Taking {path} as model.{role}.", logging.INFO)
            return found
    return None


def announce_download(role: str, model: object, repo: str) -> None:
    log_once(
        f"{model} has no file for model.{role} here, so that comes from {repo} on the Hugging Face Hub.",
        logging.INFO,
    )


def _candidates(transformer: Path, role: str) -> list[Path]:
    """Returns the files to try, best first: the transformer's own, which may hold everything, and then its siblings.

    Some models' files have equal shapes, so a stock name goes first, and then one that starts like the transformer's.
    Then comes the larger file, which is the more precise, and GGUF files last.
    """
    names = (*_FOLDERS.get(role.removesuffix("_2"), chain.from_iterable(_FOLDERS.values())), _ALL_IN_ONE)
    near = (root / name for root in transformer.parents[: _MOST_LEVELS + 1] for name in names)
    paths = [*transformer.parent.iterdir(), *(path for folder in near for path in _files_under(folder))]
    files = [path for path in dict.fromkeys(paths) if path.suffix in _SUFFIXES and path.is_file()]

    def rank(path: Path) -> tuple[Any, ...]:
        stems = [re.sub(r"[\W_]", "", each.stem.lower()) for each in (path, transformer)]
        shared = len(os.path.commonprefix(stems))  # noqa: RUF071
        by_name = (False, 0) if _STOCK_NAMES.fullmatch(stems[0]) else (True, -shared * (shared > 2))
        return path != transformer, by_name, path.suffix == ".gguf", -path.stat().st_size, path

    return sorted(files, key=rank)


def _files_under(folder: Path) -> Iterator[Path]:
    for depth in range(_MOST_LEVELS):  # unlike rglob, this follows the links by which people share model folders
        yield from folder.glob("*/" * depth + "*")
