"""`videos.txt` with `prompts.txt`, paired line by line as CogVideoX and finetrainers do."""

import os

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.textfile import open_text
from reeltrain.data.manifests.rows import (
    MAX_PATH_CHARACTERS,
    Locator,
    Options,
    RowError,
    checked_caption,
    names_media,
    numbered_lines,
)
from reeltrain.data.records import Listing, Record, Skip

# Best first: beside videos.txt, CogVideoX's images.txt lists first frames.
_PATH_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_PROMPT_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
LIST_NAMES = _PATH_LISTS + _PROMPT_LISTS


def find_line_lists(folder: str, names: list[str], options: Options, given: str = "") -> tuple[str, str] | None:
    """The list of paths and the list of prompts among a folder's files. `given` is a name that must be one of them."""
    present = {name.lower(): name for name in names if name.lower() in LIST_NAMES}

    def first(choices: tuple[str, ...]) -> str | None:
        name = given if given.lower() in choices else next(filter(None, map(present.get, choices)), None)
        return name and os.path.join(folder, name)

    paths, prompts = first(_PATH_LISTS), first(_PROMPT_LISTS)
    if not (paths and prompts):
        return None
    with open_text(paths, options.encoding) as stream:
        start = stream.read(4 * MAX_PATH_CHARACTERS).split("\n")
    # Otherwise these are the captions of clips that happen to have such names.
    return (paths, prompts) if any(map(names_media, start[:10])) else None


def read_line_lists(path_list: str, prompt_list: str, options: Options) -> Listing:
    listing = Listing("lines")
    locator = Locator(options.root or os.path.dirname(path_list))
    for (number, written), (_, prompt) in _pairs(path_list, prompt_list, options):
        where = f"{path_list}:{number}"
        try:
            if not written:
                raise RowError("the line names no file. Fill it in, or remove it together with its prompt")
            where = str(source := locator.source(written))
            listing.records.append(Record(source, (checked_caption(prompt),) if prompt else ()))
        except RowError as error:
            listing.skipped.append(Skip(where, f"{os.path.basename(path_list)}, line {number}: {error}."))
    return listing


def _pairs(path_list: str, prompt_list: str, options: Options) -> list[tuple[tuple[int, str], tuple[int, str]]]:
    """Blank lines are dropped if that evens the lists, and else keep their places."""
    paths, prompts = _lines(path_list, options), _lines(prompt_list, options)
    filled_paths, filled_prompts = ([line for line in lines if line[1]] for lines in (paths, prompts))
    if len(filled_paths) == len(filled_prompts):
        return list(zip(filled_paths, filled_prompts, strict=True))
    if len(paths) != len(prompts):
        raise ReeltrainError(
            f"{path_list} lists {len(filled_paths):,} files, but {prompt_list} has {len(filled_prompts):,} prompts. "
            "Give each file one prompt, on the line of the same number."
        )
    return [(path, prompt) for path, prompt in zip(paths, prompts, strict=True) if path[1] or prompt[1]]


def _lines(file: str, options: Options) -> list[tuple[int, str]]:
    with open_text(file, options.encoding) as stream:
        return [(number, line.replace("\xa0", " ").strip()) for number, line in numbered_lines(stream, file)]
