"""From a launch script or a YAML file to a recipe and notes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from reeltrain.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript
from reeltrain.migrate.launchers import (
    DEEPSPEED_FLAGS,
    NamedFiles,
    is_launch_config,
    read_job,
    read_small_text,
    script_position,
)
from reeltrain.migrate.settings import Settings, doubts_of, from_arguments, from_keys, options_in
from reeltrain.migrate.shell.expansion import Word
from reeltrain.migrate.shell.script import Command, read_commands
from reeltrain.migrate.trainers import TRAINERS
from reeltrain.mistakes import fields_of
from reeltrain.recipe.parsing import parse_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, nest

_NOT_TRAINING = ("sample", "infer", "predict", "test", "eval")
_ONLY_TALK = ("echo", "printf", "cp", "cat", "pkill", "grep")


class Launch(NamedTuple):
    command: Command
    trainer: ForeignScript
    script: str
    launcher: list[Word]
    arguments: list[Word]
    cut_off: Command | None
    """Flags on the lines that follow, which a missing backslash or a comment has cut off."""


def training_commands(commands: list[Command]) -> list[Launch]:
    launches = []
    for command, following in zip(commands, [*commands[1:], None], strict=False):
        at = script_position(command.words)
        if at is None or command.words[0].text in _ONLY_TALK:
            continue
        launcher, arguments = command.words[:at], list[Word]()
        target = arguments
        for word in command.words[at + 1 :]:
            if word.text.startswith("--"):
                target = launcher if word.text.partition("=")[0] in DEEPSPEED_FLAGS else arguments
            target.append(word)
        cut_off = following if following and following.words[0].text.startswith("--") else None
        script = PurePosixPath(command.words[at].text).name
        if trainer := _trainer_of(script, arguments + (cut_off.words if cut_off else [])):
            launches.append(Launch(command, trainer, script, launcher, arguments, cut_off))
    # A script may sample or prepare data too, with some of the same flags.
    return [launch for launch in launches if "train" in launch.script] or launches


def _trainer_of(script: str, arguments: list[Word]) -> ForeignScript | None:
    """The one that knows most of the flags. People rename their scripts."""
    names = {name for name, _ in options_in(arguments) if name}

    def score(trainer: ForeignScript) -> tuple[int, int]:
        shortened = sum(any(option.startswith(name) for option in trainer.options) for name in names)
        return shortened, len(names & trainer.options.keys())

    best, second = sorted(TRAINERS, key=score, reverse=True)[:2]
    if not names or 2 * score(best)[0] < len(names) or script.startswith(_NOT_TRAINING):
        return None
    if score(best) > score(second):
        return best
    return next((trainer for trainer in TRAINERS if trainer.script == script), None)


_STARTS_AS_YAML = re.compile(r"(\s*#.*\n)*\s*(---|[\w\"']+:\s)")
_WHAT_IS_READ = (
    "Give a launch script of Open-Sora-Plan, EasyAnimate, DiffSynth or Latte, or a YAML file of Latte or the "
    "multi-view trainer."
)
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
    if file.suffix.lower() in (".py", ".bat", ".cmd", ".ps1", ".ipynb"):
        raise ReeltrainError(f"{file} is not a shell script. Put the command that starts the training in a .sh file.")
    if file.suffix.lower() in (".yaml", ".yml", ".json") or _STARTS_AS_YAML.match(text):
        if variables or command:
            raise ReeltrainError(f"--variable and --command are for scripts, and {file} is YAML. Remove them.")
        trainer, settings = _read_config(file, TRAINERS, notes)
        job = read_job([], {}, launch_config, NamedFiles(file, "", notes), notes)
    else:
        launch = _chosen(training_commands(read_commands(text, str(file), variables)), command, file, notes)
        files = NamedFiles(file, launch.command.folder, notes)
        trainer, settings = launch.trainer, _read_launch(launch, file, files, notes)
        job = read_job(launch.launcher, launch.command.variables, launch_config, files, notes)
    if ranks and job.ranks not in (None, ranks):
        notes.append(f"--ranks {ranks} replaces the launcher's process count of {job.ranks}.")
    job.ranks = ranks or job.ranks
    draft = Draft(trainer, settings, job, notes)
    draft.complete()
    for key, option in _NEEDED.items():
        if key not in draft.keys:
            notes.append(f"Nothing gives {key}. Add it to the recipe, or train with {option}.")
    return Imported(_checked(draft, file), list(dict.fromkeys(notes)))


def _chosen(launches: list[Launch], number: int | None, file: Path, notes: list[str]) -> Launch:
    if not launches:
        raise ReeltrainError(f"{file} has no command that starts a known trainer's .py file. {_WHAT_IS_READ}")
    if (number or 1) > len(launches):
        raise ReeltrainError(f"--command is {number}, but {file} has only {len(launches)}. Lower it.")
    if len(launches) > 1 and not number:
        lines = ", ".join(str(launch.command.line) for launch in launches)
        notes.append(f"The script trains {len(launches)} times (lines {lines}). This is the first; see --command.")
    return launches[(number or 1) - 1]


def _read_launch(launch: Launch, file: Path, files: NamedFiles, notes: list[str]) -> Settings:
    trainer, command = launch.trainer, launch.command
    notes.append(f"Line {command.line} starts {launch.script}, which is read as {trainer.title}.")
    notes += doubts_of(launch.launcher)
    if launch.cut_off:
        notes.append(
            f"The flags from line {launch.cut_off.line} on are left out, as the shell left them: a comment, a blank "
            "line or a missing backslash ends the command before them. Join the lines to import them."
        )
    if command.folder:
        notes.append(f"The script changes to {command.folder}. Relative paths stay as typed, so train from there.")
    settings = from_arguments(launch.arguments, trainer, f"{file}, line {command.line}", notes)
    named = settings.get(trainer.config_flag or "")
    if found := named and files.find(named):
        stored = _read_config(found, [trainer], notes)[1]
        if replaced := [f"--{word}" for word in settings if stored.get(word, settings[word]) != settings[word]]:
            notes.append(f"{named} outranks {', '.join(replaced)}, as in the original.")
        return settings | stored
    if len(trainer.options) == 1:
        raise ReeltrainError(
            f"{file}: {named or 'the config'} is not found, and it has every setting. Import that file."
        )
    if named:
        notes.append(f"{named} is not found, so its settings are missing. Put it beside the script and import again.")
    return settings


def _read_config(file: Path, trainers: Iterable[ForeignScript], notes: list[str]) -> tuple[ForeignScript, Settings]:
    tree = parse_yaml(read_small_text(file), str(file))
    tree = tree if isinstance(tree, dict) else {}
    trainer = next((trainer for trainer in trainers if trainer.telling_keys & tree.keys()), None)
    if trainer is None and is_launch_config(tree):
        raise ReeltrainError(f"{file} is a launcher's config. Import the script, and give this as --launch-config.")
    if trainer is None:
        raise ReeltrainError(f"{file} has none of the keys of a known trainer. {_WHAT_IS_READ}")
    # The multi-view trainer sorts its keys into sections, whose names add nothing.
    values = {key: value for key, value in tree.items() if not key.endswith("_args")}
    for name, section in tree.items():
        if name.endswith("_args") and section is not None:
            if not isinstance(section, dict):
                raise ReeltrainError(f"{file}: {name} should be a section. Indent its keys below it.")
            values |= section
    return trainer, from_keys(values, trainer, str(file), notes)


def _checked(draft: Draft, file: Path) -> Tree:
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
