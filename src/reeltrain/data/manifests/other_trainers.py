"""Other trainers' dataset files: kohya's TOML, CogVideoX's line lists and Open-Sora-Plan's `data.txt`."""

import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.textfile import open_text, read_text
from reeltrain.data.manifests.loose_files import Folder, add_clip, clip_sidecars
from reeltrain.data.manifests.manifest import read_manifest
from reeltrain.data.manifests.rows import (
    MAX_PATH_CHARACTERS,
    Locator,
    Options,
    RowError,
    checked_caption,
    find_path,
    names_media,
    numbered_lines,
    suffix_of,
)
from reeltrain.data.manifests.sidecars import stem_of
from reeltrain.data.media.content import is_litter
from reeltrain.data.media.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from reeltrain.data.records import Listing, Record, Skip

MAX_TOML_BYTES = 1_000_000

# musubi-tuner reads a folder once for its videos and once for its images.
_FOLDERS = {"video_directory": VIDEO_SUFFIXES, "image_directory": IMAGE_SUFFIXES, "image_dir": IMAGE_SUFFIXES}
_MANIFESTS = ("video_jsonl_file", "image_jsonl_file", "metadata_file")
_READ = frozenset({*_FOLDERS, *_MANIFESTS, "caption_extension", "class_tokens", "control_directory"})


def read_dataset_toml(file: str, options: Options) -> Listing:
    listing = Listing("kohya")
    unused: dict[str, None] = {}
    try:
        for subset in _subsets(file, options):
            unused |= dict.fromkeys(key for key in subset if key not in _READ)
            listing.extend(_read_subset(subset, options.bases(file), options))
    except RowError as error:
        raise ReeltrainError(f"{file}: {error}.") from error
    if unused:
        listing.notes.append(
            f"{file} gives only the files and their captions; it does not set {', '.join(unused)}. Use the recipe's "
            "keys, such as data.resolution, data.frames, and data.repeats for each folder in data.more."
        )
    return listing


def _subsets(file: str, options: Options) -> Iterator[dict[str, Any]]:
    """Yields each subset with its inherited settings."""
    if os.path.getsize(file) > MAX_TOML_BYTES:
        raise RowError(f"the file is over the limit of {MAX_TOML_BYTES:,} bytes. Check that it is a dataset config")
    try:
        config = tomllib.loads(read_text(file, options.encoding))
    except (ValueError, RecursionError) as error:
        raise RowError(f"this is not valid TOML ({first_line(error)}). Correct it, and write paths with /") from error
    [general] = _tables([config.get("general", {})], "[general]")
    for dataset in _tables(config.get("datasets"), "[[datasets]]"):
        for subset in _tables(dataset.pop("subsets", [{}]), "[[datasets.subsets]]"):
            yield general | dataset | subset


def _tables(value: Any, header: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
        raise RowError(f"there is no {header} table. Give a dataset config of sd-scripts or musubi-tuner")
    return value


def _read_subset(subset: dict[str, Any], bases: list[str], options: Options) -> Listing:
    for key in _READ.intersection(subset):
        if not isinstance(subset[key], str):
            raise RowError(f"{key} is not text. Put it in quotes")
    kind = next((key for key in _FOLDERS if subset.get(key)), None)
    folder = kind and find_path(subset[kind], bases)
    if manifest := next(filter(None, map(subset.get, _MANIFESTS)), None):
        manifest = find_path(manifest, bases)
        listing = _read_metadata(manifest, [folder] if folder else [os.path.dirname(manifest), *bases], options)
    elif kind and folder:
        listing = _read_folder(folder, _FOLDERS[kind], subset.get("caption_extension"), options)
    else:
        raise RowError(f"a dataset names no files. Give it one of {', '.join([*_FOLDERS, *_MANIFESTS])}")
    if tokens := subset.get("class_tokens", "").strip():
        listing.records = [replace(record, captions=record.captions or (tokens,)) for record in listing.records]
    if controls := subset.get("control_directory"):
        locator = Locator(find_path(controls, bases))
        for index, record in enumerate(listing.records):
            control = locator.completed(locator.source(stem_of(os.path.basename(record.source.path)))).path
            if os.path.exists(control):
                listing.records[index] = replace(record, extras={"control": control, **(record.extras or {})})
    return listing


def _read_metadata(file: str, roots: list[str], options: Options) -> Listing:
    """Reads a manifest against the first root that has its files."""
    for root in roots:
        listing = read_manifest(file, replace(options, root=root))
        if len(roots) == 1 or any(os.path.exists(record.source.path) for record in listing.records[:20]):
            return listing
    return read_manifest(file, replace(options, root=roots[0]))


def _read_folder(path: str, kinds: frozenset[str], extension: str | None, options: Options) -> Listing:
    """Lists a folder without its subfolders, as kohya's tools do."""
    listing = Listing("kohya")
    folder = Folder(path, sorted(name for name in os.listdir(path) if not is_litter(name)))
    names = set(folder.files)
    for clip, usual in clip_sidecars(folder).items():
        if suffix_of(clip) in kinds:
            own = f"{stem_of(clip)}.{extension.removeprefix('.')}" if extension else None
            sidecar = own if own in names else usual
            add_clip(listing, os.path.join(path, clip), sidecar and os.path.join(path, sidecar), options)
    if not listing.records and not listing.skipped:
        what = "videos" if kinds is VIDEO_SUFFIXES else "images"
        listing.skipped.append(Skip(path, f"No {what} lie directly in this folder. Correct the dataset config."))
    return listing


# Best first. Beside videos.txt, CogVideoX's images.txt lists first frames.
_PATH_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_PROMPT_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
LIST_NAMES = _PATH_LISTS + _PROMPT_LISTS


def find_line_lists(folder: str, names: list[str], options: Options, given: str = "") -> tuple[str, str] | None:
    """Finds `videos.txt` and `prompts.txt`, or the like, in a folder. `given` must be one of the two."""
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
    """Pairs the lines, dropping blank ones if that makes the lists equally long."""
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


_ENTRY = re.compile(r'([^,;\t]*)[,;\t]([^,;\t]+\.(?:jsonl?|csv|parquet)"?)[,;\s]*', re.IGNORECASE)


def is_annotation_list(file: str, options: Options) -> bool:
    if suffix_of(os.path.basename(file)) not in (".txt", ".list", ""):
        return False
    with open(file, "rb") as raw:
        if raw.read(4) == b"PAR1":
            return False
    with open_text(file, options.encoding) as stream:
        lines = stream.read(4 * MAX_PATH_CHARACTERS).split("\n")
    entry = _ENTRY.fullmatch(next(filter(_is_filled, lines), ""))
    return entry is not None and not names_media(entry[1])


def read_annotation_list(file: str, options: Options) -> Listing:
    listing = Listing("open-sora-plan")
    for root, annotations in annotation_entries(file, options):
        listing.extend(read_manifest(annotations, replace(options, root=root)))
    return listing


def annotation_entries(file: str, options: Options) -> list[tuple[str, str]]:
    """Returns each line's media folder and annotation file."""
    bases, entries = options.bases(file), []
    with open_text(file, options.encoding) as stream:
        for number, line in numbered_lines(stream, file):
            if not _is_filled(line):
                continue
            try:
                if len(line) > 2 * MAX_PATH_CHARACTERS or not (entry := _ENTRY.fullmatch(line)):
                    raise RowError("the line is not a folder, a comma and a file. Write it as: clips,clips.json")
                entries.append((find_path(entry[1], bases), find_path(entry[2], bases)))
            except RowError as error:
                raise ReeltrainError(f"{file}, line {number}: {error}.") from error
    return entries


def _is_filled(line: str) -> bool:
    return bool(line.strip(" \t,;")) and not line.lstrip().startswith("#")
