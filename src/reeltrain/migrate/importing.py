"""Converts a launch script or a config file to a recipe and notes."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.mistakes import fields_of
from reeltrain.migrate.commands import Launch, launches_in, require_convertible, trainer_of, trainings_among
from reeltrain.migrate.flags import Draft, FlagStatus, ForeignScript, Origin
from reeltrain.migrate.launchers import NamedFiles, is_launch_config, read_job
from reeltrain.migrate.settings import (
    Settings,
    doubts_of,
    from_arguments,
    from_keys,
    from_tree,
    is_toml,
    located,
    read_small_text,
    read_tree,
)
from reeltrain.migrate.shell.script import read_commands, read_windows_commands, windows_dialect
from reeltrain.migrate.trainers.ai_toolkit import AI_TOOLKIT
from reeltrain.migrate.trainers.diffsynth import DIFFSYNTH
from reeltrain.migrate.trainers.diffusion_pipe import DIFFUSION_PIPE, DIFFUSION_PIPE_DATASETS
from reeltrain.migrate.trainers.latte import LATTE
from reeltrain.migrate.trainers.musubi import MUSUBI
from reeltrain.migrate.trainers.musubi_data import MUSUBI_DATASETS
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, nest

_STARTS_AS_YAML = re.compile(r"(\s*#.*\n)*\s*(---|[\w\"']+:\s)")
_WINDOWS_PATH = re.compile(r"'([A-Za-z]:[/\\][^']*)'")
_YAML_ENDINGS = (".yaml", ".yml", ".json")
_SUPPORTED = (
    "Give a launch script of musubi-tuner, diffusion-pipe, DiffSynth, VideoX-Fun, EasyAnimate, Open-Sora-Plan or "
    "Latte, a TOML file of the first two, or a YAML file of ai-toolkit, Latte or the multi-view trainer."
)
_TOML_TRAINERS = (MUSUBI, MUSUBI_DATASETS, DIFFUSION_PIPE_DATASETS, DIFFUSION_PIPE)
_YAML_TRAINERS = (AI_TOOLKIT, LATTE, DIFFSYNTH, MUSUBI_DATASETS)
_NEEDED = {"model.name": "--model", "data.path": "--data", "out": "--out"}


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, all(isinstance(entry, int | float) for entry in sequence))


class Imported(NamedTuple):
    recipe: Tree
    notes: list[str]

    def to_yaml(self) -> str:
        return yaml.dump(self.recipe, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def import_file(
    file: Path,
    *,
    ranks: int | None = None,
    launch_config: Path | None = None,
    variables: Mapping[str, str] = {},
    command: int | None = None,
) -> Imported:
    text = read_small_text(file)
    notes: list[str] = []
    launch = None
    if file.suffix.lower() in (".py", ".ipynb"):
        raise ReeltrainError(f"{file} is not a shell script. Put the command that starts the training in a .sh file.")
    dialect = windows_dialect(file, text)
    is_script = file.suffix.lower() in (".bat", ".cmd", ".ps1")
    if not is_script and (is_toml(file, text) or file.suffix.lower() in _YAML_ENDINGS or _STARTS_AS_YAML.match(text)):
        if variables or command:
            raise ReeltrainError(f"--variable and --command are for scripts, and {file} is a config. Remove them.")
        trainer, settings = _read_config(file, _TOML_TRAINERS if is_toml(file, text) else _YAML_TRAINERS, notes)
        where, files = str(file), NamedFiles(file, "", notes)
        job, origin = read_job([], {}, launch_config, files, notes), Origin(files.find)
    else:
        read = partial(read_windows_commands, dialect) if dialect else read_commands
        launches = launches_in(read(text, str(file), variables))
        launch, trainer = _choose(launches, command, file, notes)
        where, files = _line_of(launch, file), NamedFiles(file, launch.command.folder, notes)
        with located(where, " Its other commands are chosen with --command." * (len(trainings_among(launches)) > 1)):
            require_convertible(launch, trainer)
        settings = _read_launch(launch, trainer, file, files, notes)
        job = read_job(launch.launcher, launch.command.variables, launch_config, files, notes)
        earlier = [other for other in launches[: launches.index(launch)] if other.only_caches]
        cache_notes = [] if trainer.has_cache_scripts else notes
        encodings = [from_arguments(each.arguments, trainer, _line_of(each, file), cache_notes) for each in earlier]
        origin = Origin(files.find, launch.script, encodings)
    if ranks and job.ranks not in (None, ranks):
        notes.append(f"--ranks {ranks} replaces the launcher's process count of {job.ranks}.")
    job.ranks = ranks or job.ranks
    draft = Draft(trainer, settings, job, origin, notes)
    with located(where):
        draft.complete()
        if launch and draft.keys.get("lora.rank") == 0:
            _require_no_lora(launch, trainer)
    for key, option in _NEEDED.items():
        if key not in draft.keys:
            notes.append(f"Nothing gives {key}. Add it to the recipe, or train with {option}.")
    if os.name != "nt" and (drive := _WINDOWS_PATH.search(str(list(draft.keys.values())))):
        notes.append(f"Paths such as {drive[1]} are of Windows. Correct them in the recipe to train on this system.")
    return Imported(_validated_recipe(draft, file), list(dict.fromkeys(notes)))


def _line_of(launch: Launch, file: Path) -> str:
    return f"{file}, line {launch.command.line}"


def _choose(launches: list[Launch], number: int | None, file: Path, notes: list[str]) -> tuple[Launch, ForeignScript]:
    trainings = trainings_among(launches)
    if not trainings:
        for launch in launches:
            with located(_line_of(launch, file)):
                _raise_why_skipped(launch)
        raise ReeltrainError(f"{file} has no command that starts a known trainer's .py file. {_SUPPORTED}")
    if (number or 1) > len(trainings):
        raise ReeltrainError(f"--command is {number}, but {file} has only {len(trainings)}. Lower it.")
    if len(trainings) > 1 and not number:
        lines = ", ".join(str(launch.command.line) for launch, _ in trainings)
        notes.append(f"The script trains {len(trainings)} times (lines {lines}). This is the first; see --command.")
    return trainings[(number or 1) - 1]


def _raise_why_skipped(launch: Launch) -> None:
    if "train" in launch.name:
        require_convertible(launch, trainer_of(launch))
    if launch.name == AI_TOOLKIT.script and launch.arguments and launch.arguments[0].text.endswith(_YAML_ENDINGS):
        raise ReeltrainError(f"ai-toolkit has every setting in {launch.arguments[0].text}. Import that file.")
    if launch.only_caches and "--task" not in launch.options:
        raise ReeltrainError(
            f"{launch.name} only fills a cache, which reeltrain does by itself. Put the command that trains after it."
        )
    if launch.only_caches:
        raise ReeltrainError(
            f"--task {launch.options['--task']} only encodes the data, which reeltrain does by itself. Put the command "
            "that trains, with --task sft:train, after it in the same file."
        )


def _require_no_lora(launch: Launch, trainer: ForeignScript) -> None:
    if flags := [name for name in trainer.unknown(launch.options) if re.search(r"(?<![a-z])[ld]ora", name)]:
        raise ReeltrainError(
            f"{flags[0]} speaks of a LoRA, but is not a flag of {trainer.title}, and without it all weights would be "
            "trained. Remove it, import again, and set lora.rank and lora.targets in the recipe."
        )


def _read_launch(launch: Launch, trainer: ForeignScript, file: Path, files: NamedFiles, notes: list[str]) -> Settings:
    command = launch.command
    notes.append(f"Line {command.line} starts {launch.name}, which is read as {trainer.title}.")
    notes += doubts_of(launch.launcher)
    if launch.cut_off:
        notes.append(
            f"The flags from line {launch.cut_off.line} on are left out, as the shell left them: a comment, a blank "
            "line or a missing backslash ends the command before them. Join the lines to import them."
        )
    if command.folder:
        notes.append(f"The script changes to {command.folder}. Relative paths stay as typed, so train from there.")
    settings = from_arguments(launch.arguments, trainer, _line_of(launch, file), notes)
    named = settings.get(trainer.config_flag or "")
    if named and not named.endswith(trainer.config_suffix):
        named += trainer.config_suffix
    if found := named and files.find(named):
        stored = _read_config(found, [trainer], notes)[1]
        if trainer.config_gives_defaults:
            return stored | settings
        if replaced := [f"--{word}" for word in settings if stored.get(word, settings[word]) != settings[word]]:
            notes.append(f"{named} outranks {', '.join(replaced)}, as in the original.")
        return settings | stored
    has_only_config_flag = sum(flag.status is FlagStatus.MAPPED for flag in trainer.options.values()) == 1
    if has_only_config_flag or (named and trainer.model_flag and trainer.model_flag not in settings):
        raise ReeltrainError(
            f"{file}: {named or 'the config'} is not found, and it has every setting. Import that file."
        )
    if named:
        notes.append(f"{named} is not found, so its settings are missing. Put it beside the script and import again.")
    return settings


def _read_config(file: Path, trainers: Sequence[ForeignScript], notes: list[str]) -> tuple[ForeignScript, Settings]:
    tree = read_tree(file)
    tree = tree if isinstance(tree, dict) else {}
    keys = {*tree, *(f"{name}.{key}" for name, section in tree.items() if isinstance(section, dict) for key in section)}
    keys |= {"*." + key.partition(".")[2] for key in keys}
    trainer = next((trainer for trainer in trainers if trainer.config_signs & keys), None)
    if len(trainers) == 1 and trainers[0].config_gives_defaults:
        trainer = trainers[0]
    if trainer is None and is_launch_config(tree):
        raise ReeltrainError(f"{file} is a launcher's config. Import the script, and give this as --launch-config.")
    if trainer is None:
        raise ReeltrainError(f"{file} has none of the keys of a known trainer. {_SUPPORTED}")
    if trainer.unwrap:
        notes.append(f"{file} is read as a config of {trainer.title}.")
        with located(str(file)):
            tree = trainer.unwrap(tree, notes)
        return trainer, from_tree(tree, trainer, str(file), notes)
    # The multi-view trainer sorts its keys into sections, whose names add nothing.
    values = {key: value for key, value in tree.items() if not key.endswith("_args")}
    for name, section in tree.items():
        if name.endswith("_args") and section is not None:
            if not isinstance(section, dict):
                raise ReeltrainError(f"{file}: {name} should be a section. Indent its keys below it.")
            values |= section
    return trainer, from_keys(values, trainer, str(file), notes)


def _validated_recipe(draft: Draft, file: Path) -> Tree:
    order = {key: at for at, (key, _) in enumerate(fields_of(Recipe))}
    tree = nest(dict(sorted(draft.keys.items(), key=lambda entry: order.get(entry[0], order["model.config"]))))
    try:
        Recipe.from_dict(tree)
    except ReeltrainError as error:
        wrong = [line.partition(" ")[0] for line in str(error).splitlines()]
        blamed = [
            flag.name
            for flag in draft.trainer.flags
            if draft.has(flag.word) and any(key.startswith(name) for key in flag.keys for name in wrong)
        ]
        raise ReeltrainError(f"{file}: {error}\nCorrect {' or '.join(blamed) or 'the file'}.") from None
    return tree
