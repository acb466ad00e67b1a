"""The check against overwriting or deleting a user's files: what a command or a run reads, and what a folder holds.

Paths are compared by the files that they lead to, so links, relative paths and letter case make no difference.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import LATENTS_MARK, PREVIEW_MARK, RUN_MARKS, SAMPLES_MARK
from reeltrain.core.section import Section
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.data.manifests.detect import absolute
from reeltrain.data.manifests.elsewhere import read_anywhere
from reeltrain.data.manifests.manifest import MANIFEST_SUFFIXES
from reeltrain.data.manifests.rows import names_media
from reeltrain.data.manifests.sidecars import CAPTION_SUFFIXES
from reeltrain.data.media.source import MEDIA_SUFFIXES, Source
from reeltrain.data.prepared import STATE
from reeltrain.data.records import Record
from reeltrain.data.shards.finding import look_at, options_of
from reeltrain.families.config import COMPONENTS
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import merge
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.ref import RunRef

WRITTEN_KEYS = ("out", "cache.dir", "tracking.dir", "checkpoint.mirror")
DATA_SUFFIXES = MEDIA_SUFFIXES | MANIFEST_SUFFIXES | set(CAPTION_SUFFIXES)
_KINDS = {**dict.fromkeys(RUN_MARKS, "run"), STATE: "dataset", LATENTS_MARK: "dataset", "model_index.json": "model"}


class Input(NamedTuple):
    """A file or folder that is read."""

    key: str
    """The recipe key or flag that names it, or that names its dataset."""
    path: Path
    is_data: bool = False
    """Of a folder of data, only the clips, captions and manifests are read."""


def named_inputs(value: Any, key: str = "", *, is_data: bool = True) -> Iterator[Input]:
    """Yields each path in a recipe section, a mapping or a list, under its dotted key."""
    if isinstance(value, Path):
        yield Input(key, value, is_data)
    elif isinstance(value, Section | dict):
        for name, inner in dict(value).items():
            yield from named_inputs(inner, f"{key}.{name}".lstrip("."), is_data=is_data)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from named_inputs(inner, key, is_data=is_data)


def data_configs(recipe: Recipe) -> list[DataConfig]:
    """Returns the recipe's data section, and that of each stage."""
    staged = (Recipe.from_dict({"data": merge(recipe.data.given(), stage.data)}).data for stage in recipe.stages)
    return [recipe.data, *staged]


def recipe_paths(recipe: Recipe, base: Path = Path()) -> list[Input]:
    """Returns the paths that a recipe names, in any stage. `base` decides whether a model's name is a path."""
    score = recipe.validation.score
    names = {f"model.{role}": getattr(recipe.model, role) for role in COMPONENTS}
    names |= {"validation.score.features": score and score.features}
    found = [Input(key, Path(name).expanduser()) for key, name in names.items() if name and is_path(name, base)]
    for name, section in [*recipe, *(("data", data) for data in data_configs(recipe))]:
        found += named_inputs(section, name, is_data=name in ("data", "conditioning", "validation"))
    return list(dict.fromkeys(found))


def is_path(name: str, base: Path) -> bool:
    return os.path.isabs(name := os.path.expanduser(name)) or os.path.lexists(base / name)


def dataset_files(
    data: DatasetConfig, base: Path = Path(), *, with_left_out: bool = False, in_shards: bool = False
) -> list[str]:
    """Returns a dataset's local clips, masks, controls and references. Shards are opened only if `in_shards`."""
    if isinstance(data.path, Path) and not isinstance(data.root, str):
        if os.path.exists(base / data.path / LATENTS_MARK):
            return []
        data = data.model_copy(update={"path": base / data.path, "root": data.root and base / data.root})
        with suppress(ReeltrainError):  # a command that reads it fails in the same way, and says why
            files, shards = look_at(data, options := options_of(data, reader_version=2))
            if shards and not (in_shards and shards.listing.layout == "tar"):
                return [file.path for file in (files if with_left_out else shards.files)]
            listing = read_anywhere(absolute(Path(data.require_path())), files, options, copies=Path())
            skipped = [skip.path for skip in listing.skipped if os.path.splitext(skip.path)[1].lower() in DATA_SUFFIXES]
            return list(dict.fromkeys([*_files_in(listing.records), *skipped * with_left_out]))
    return []


def _files_in(value: Any) -> Iterator[str]:
    if isinstance(value, Source):
        yield value.path
    elif isinstance(value, Record):
        yield value.source.path
        yield from _files_in(value.extras)
    elif isinstance(value, str) and os.path.isabs(value) and os.path.lexists(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _files_in(inner)


def dataset_inputs(
    key: str, data: DatasetConfig, base: Path = Path(), *, with_left_out: bool = True
) -> Iterator[Input]:
    if isinstance(data.path, Path):
        yield Input(key, base / data.path, True)
        yield from (Input(key, Path(file), True) for file in dataset_files(data, base, with_left_out=with_left_out))


def recipe_inputs(
    recipe: Recipe,
    base: Path = Path(),
    *,
    with_left_out: bool = True,
    of_dataset: Callable[[DatasetConfig], Iterable[Input]] | None = None,
) -> Iterator[Input]:
    """Yields all that a recipe reads. Datasets are listed last, and only if the caller gets that far.

    `of_dataset` gives the inputs of each dataset, in place of its folder and its listing.
    """
    others = (*WRITTEN_KEYS, "data.path", "data.more.path") if of_dataset else WRITTEN_KEYS
    yield from (each._replace(path=base / each.path) for each in recipe_paths(recipe, base) if each.key not in others)
    parts = {(part.path, part.root): part for data in data_configs(recipe) for part in data.datasets}
    for part in parts.values():
        yield from (
            of_dataset(part) if of_dataset else dataset_inputs("data.path", part, base, with_left_out=with_left_out)
        )


def stored_recipe(run: Path) -> Recipe | None:
    """Returns a run's recipe, or None if it has none that can be read."""
    with suppress(ReeltrainError, OSError):
        return Recipe.from_dict(next(iter(RunFolder(run).networks.values())).read_recipe())
    return None


def with_their_runs(inputs: Iterable[Input]) -> Iterator[Input]:
    """Yields the inputs, and then those of every run that one of them comes from."""
    runs: dict[Path, None] = {}
    for each in inputs:
        yield each
        if not each.is_data:
            real = Path(os.path.realpath(each.path))
            runs |= dict.fromkeys(folder for folder in (real, *real.parents) if kind_of(folder) == "run")
    for recipe in filter(None, map(stored_recipe, runs)):
        yield from recipe_inputs(recipe)


def _identity(path: str | Path) -> Hashable:
    with suppress(OSError, ValueError):
        if (stat := os.stat(path)).st_ino:  # some network drives have no such numbers
            return stat.st_dev, stat.st_ino
    return os.path.normcase(os.path.realpath(path))


def _lineages() -> Callable[[str | Path], frozenset[Hashable]]:
    """Returns a function that identifies a path and every folder on the way to it, before and after any link."""

    @cache
    def lineage(path: str) -> frozenset[Hashable]:
        ends = {path, os.path.realpath(path)} if os.path.islink(path) else {path}
        parents = {os.path.dirname(end) for end in ends} - {path}
        return frozenset({_identity(path)}).union(*map(lineage, parents))

    # Past a link, `..` does not cancel the name before it.
    return lambda path: lineage(os.path.realpath(path) if ".." in Path(path).parts else os.path.abspath(path))


def _with_links(inputs: Iterable[Input]) -> Iterator[Input]:
    """Yields the inputs, and the links in those that are folders, since these may lead anywhere."""
    seen: set[Hashable] = set()

    def below(each: Input) -> Iterator[Input]:
        yield each
        if not os.path.isdir(each.path) or kind_of(each.path) == "run" or _identity(each.path) in seen:
            return
        seen.add(_identity(each.path))
        for parent, folders, files in os.walk(each.path):
            for link in (Path(parent, name) for name in folders + files if os.path.islink(os.path.join(parent, name))):
                yield from below(each._replace(path=link))

    for each in inputs:
        yield from below(each)


def reader_of(path: Path, inputs: Iterable[Input]) -> Input | None:
    """Returns the first input that replacing or deleting `path` would harm."""
    lineage, own = _lineages(), _identity(path)
    around, suffix = lineage(path), path.suffix.lower()
    for each in _with_links(inputs):
        if own in lineage(each.path):
            return each
        is_of_its_kind = suffix in DATA_SUFFIXES if each.is_data else suffix not in MEDIA_SUFFIXES
        # A run is read only for its own files, which `require_replaceable` knows.
        if is_of_its_kind and _identity(each.path) in around and kind_of(each.path) != "run":
            return each
    return None


def kind_of(folder: Path) -> str | None:
    """Returns "run", "dataset" or "model" for a folder that is one."""
    return next((kind for mark, kind in _KINDS.items() if os.path.exists(folder / mark)), None)


def held_in(folder: Path) -> str | None:
    """Names a run, a dataset or a model below the folder. Those that are part of a run do not count."""
    own = RunFolder(folder).parts | set(folder.glob(".*")) if kind_of(folder) == "run" else set()
    for parent, below, _ in os.walk(folder):
        below[:] = sorted(name for name in below if Path(parent, name) not in own)
        for path in (Path(parent, name) for name in below):
            if not path.is_symlink() and (kind := kind_of(path)):
                return f"the {kind} {path}"
    return None


def require_replaceable(flag: str, file: Path, inputs: Iterable[Input]) -> None:
    """Refuses to write over a file that is read, or that is part of a run or a model."""
    if not file.exists():
        return
    real = Path(os.path.realpath(file))
    for folder in real.parents:
        if kind_of(folder) == "run" and any(map(real.is_relative_to, RunFolder(folder).parts)):
            raise ReeltrainError(f"{flag}: {file} belongs to a run, {folder}. Name another file.")
    if reader := reader_of(file, with_their_runs(inputs)):
        raise ReeltrainError(f"{flag}: {file} is read as {reader.key}, and would be lost. Name another file.")
    if RunRef(real.parent).is_step or any(kind_of(folder) == "model" for folder in real.parents[1:2]):
        raise ReeltrainError(f"{flag}: {file} is part of a model. Name another file.")


def require_apart_from_data(flag: str, folder: Path, inputs: Iterable[Input]) -> None:
    """Refuses to add videos to a folder of data, where they and their manifest would take the clips' place."""
    if not folder.is_dir() or any((folder / mark).exists() for mark in (SAMPLES_MARK, PREVIEW_MARK)):
        return
    own, identity = _identity(folder), cache(_identity)
    for each in with_their_runs(inputs):
        is_clip = each.key == "data.path" and each.path.suffix.lower() in MEDIA_SUFFIXES
        if each.is_data and identity(each.path.parent if is_clip else each.path) == own:
            raise ReeltrainError(f"{flag}: {folder} is part of the data ({each.key}). Name a new folder.")


def require_own_folder(flag: str, folder: Path, kind: str = "", inputs: Iterable[Input] = ()) -> None:
    """Refuses a folder for a new run or dataset that holds other work, or what is read. One of this `kind` passes.

    Scans for clips do not look inside a run, and the web page deletes a run or a dataset with all that is in it.
    """
    if not folder.is_dir() or (found := kind_of(folder)) == kind:
        return
    if found:
        raise ReeltrainError(f"{flag}: {folder} is a {found}. Name a new folder.")
    if held := held_in(folder):
        raise ReeltrainError(f"{flag}: {folder} holds {held}. Name a new folder, such as {folder / 'new'}.")
    lineage, own = _lineages(), _identity(folder)
    for each in _with_links(inputs) if any(folder.iterdir()) else ():
        if own in lineage(each.path) and os.path.lexists(each.path):
            raise ReeltrainError(f"{flag}: {folder} holds {each.path}, which is read as {each.key}. Name a new folder.")


def footage_in(folder: Path, made_mark: str) -> str | None:
    """Names footage below the folder. Previews, and a subfolder with the file `made_mark`, hold only copies."""
    for parent, below, names in os.walk(folder):
        is_made = parent != str(folder) and not {made_mark, PREVIEW_MARK}.isdisjoint(names)
        if not is_made and (clip := min(filter(names_media, names), default=None)):
            return f"footage, such as {Path(parent, clip)}"
        below[:] = sorted(set(below) - {STATE})
    return None
