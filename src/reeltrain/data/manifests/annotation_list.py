"""Open-Sora-Plan's data.txt, whose lines are `media_root,annotation.json`."""

import os
import re
from dataclasses import replace

from reeltrain.data.manifests.limits import MAX_PATH_CHARACTERS, numbered_lines
from reeltrain.data.manifests.manifest import read_manifest
from reeltrain.data.manifests.options import Options
from reeltrain.data.manifests.paths import Locator, names_media, suffix_of
from reeltrain.data.manifests.rows import RowError
from reeltrain.data.records import Listing
from reeltrain.errors import ReeltrainError
from reeltrain.textfile import open_text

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
        part = read_manifest(annotations, replace(options, root=root))
        listing.records += part.records
        listing.skipped += part.skipped
        listing.notes += part.notes
    return listing


def annotation_entries(file: str, options: Options) -> list[tuple[str, str]]:
    """Each line's media folder and annotation file."""
    bases = [base for base in (options.root, os.path.dirname(file), os.getcwd()) if base]
    entries = []
    with open_text(file, options.encoding) as stream:
        for number, line in numbered_lines(stream, file):
            if not _is_filled(line):
                continue
            try:
                if len(line) > 2 * MAX_PATH_CHARACTERS or not (entry := _ENTRY.fullmatch(line)):
                    raise RowError("the line is not a folder, a comma and a file. Write it as: clips,clips.json")
                entries.append((_find(entry[1], bases), _find(entry[2], bases)))
            except RowError as error:
                raise ReeltrainError(f"{file}, line {number}: {error}.") from error
    return entries


def _is_filled(line: str) -> bool:
    return bool(line.strip(" \t,;")) and not line.lstrip().startswith("#")


def _find(written: str, bases: list[str]) -> str:
    """Open-Sora-Plan follows the working directory, but a dataset that was moved follows its own folder."""
    candidates = list(dict.fromkeys(Locator(base).path(written) for base in bases))
    for candidate in candidates:
        if os.path.exists(candidate):
            return candidate
    raise RowError(f"there is no {' and no '.join(candidates)}. Correct the path, or set data.root")
