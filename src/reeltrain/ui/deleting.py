"""Deleting from the page: refused while a job or a run reads the path, and otherwise only after a question."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import remove_folder
from reeltrain.core.status import read_status
from reeltrain.data.config import DatasetConfig
from reeltrain.recipe.overwriting import (
    Input,
    dataset_inputs,
    held_in,
    is_path,
    reader_of,
    recipe_inputs,
    stored_recipe,
)
from reeltrain.recipe.parsing import parse_override, read_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, merge
from reeltrain.ui.jobs import Job, all_jobs
from reeltrain.ui.request import confirm, workspace

_MOST_NAMED = 10
_PATH_FLAGS = ("--model", "--data", "--captioner", "--image", "--control", "--video", "--mask", "--reference")
_READS_NO_DATA = ("sample", "export")


def delete(path: Path, what: str) -> None:
    """Deletes a file or a folder. `what` continues the question after the path's name."""
    name = workspace.name(path)
    if path == workspace.root:
        raise ReeltrainError(f"{path} is the page's own folder. Delete it from a shell.")
    if path.is_dir() and (held := held_in(path)):
        raise ReeltrainError(f"{name} also holds {held}. Delete that first, or move it out.")
    for job in (job for job in all_jobs(workspace) if job.is_live and job.kind != "plan"):  # those run unasked
        if found := reader_of(path, _job_inputs(job)):
            state = "queued" if job.is_waiting else "at work"
            raise ReeltrainError(f"`{job.kind} {job.subject}` is {state}, and needs {_name(found)}. Stop it first.")
    contents, dependents, harmed = workspace.contents(), [], dict[str, list[Input]]()

    def harmed_in(data: DatasetConfig) -> list[Input]:
        """Lists a dataset once, however many runs share it."""
        if (key := data.model_dump_json(include={"path", "root", "layout", "columns", "encoding"})) not in harmed:
            inputs = dataset_inputs("data.path", data, workspace.root, with_left_out=False)
            harmed[key] = list(filter(None, [reader_of(path, inputs)]))
        return harmed[key]

    for run in (run for run in contents.runs if run != path):
        recipe = stored_recipe(run)
        if recipe and (found := reader_of(path, recipe_inputs(recipe, workspace.root, of_dataset=harmed_in))):
            if (status := read_status(run)) and status.is_live:
                raise ReeltrainError(f"{workspace.name(run)} is running, and needs {_name(found)}. Stop it first.")
            dependents.append(f"The run {workspace.name(run)} needs it ({found.key}).")
    dependents += [
        f"The dataset {workspace.name(dataset)} needs it."
        for dataset in contents.datasets
        if dataset != path and harmed_in(DatasetConfig(path=dataset))
    ]
    more = [f"So do {len(dependents) - _MOST_NAMED:,} more."] * (len(dependents) > _MOST_NAMED)
    confirm("\n".join([f"Delete {name}, {what}? This cannot be undone.", *dependents[:_MOST_NAMED], *more]), "Delete")
    remove_folder(path) if path.is_dir() else path.unlink()


def _name(found: Input) -> str:
    return workspace.name(Path(os.path.normpath(found.path)))


def _job_inputs(job: Job) -> Iterator[Input]:
    """Yields the paths that a job names, and all that its recipe, its run or its datasets read."""
    root, (kind, first, *rest) = workspace.root, job.words
    words = (word for flag, word in pairwise(job.words) if flag in _PATH_FLAGS or not flag.startswith("--"))
    named = dict.fromkeys([*job.paths, *(word for word in words if is_path(word, root))])
    yield from (Input(kind, root / name, kind == "prepare") for name in named)
    if kind in ("prepare", "check"):
        for name in filter(None, (job.subject, job.about.get("raw"))):
            yield from dataset_inputs(kind, DatasetConfig(path=root / name))
    if kind != "compare":
        with suppress(ReeltrainError):  # the job then fails in the same way
            values = merge(_recipe_values(root / first), *map(parse_override, rest if kind == "train" else ()))
            inputs = recipe_inputs(Recipe.from_dict(values), root, with_left_out=False)
            yield from (each for each in inputs if not (each.is_data and kind in _READS_NO_DATA))


def _recipe_values(path: Path) -> Tree:
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return read_yaml(path)
    return recipe.given() if (recipe := stored_recipe(path)) else {}
