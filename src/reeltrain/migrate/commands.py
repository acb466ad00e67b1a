"""Picking the training commands out of a script."""

from pathlib import PurePosixPath
from typing import NamedTuple

from reeltrain.migrate.flags import Trainer
from reeltrain.migrate.launchers import DEEPSPEED_FLAGS, script_position
from reeltrain.migrate.settings import options_in
from reeltrain.migrate.shell.expansion import Word
from reeltrain.migrate.shell.script import Command
from reeltrain.migrate.trainers.registry import TRAINERS

_NOT_TRAINING = ("sample", "infer", "predict", "test", "eval")
_ONLY_TALK = ("echo", "printf", "cp", "cat", "pkill", "grep")


class Launch(NamedTuple):
    command: Command
    trainer: Trainer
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


def _trainer_of(script: str, arguments: list[Word]) -> Trainer | None:
    """The one that knows most of the flags. People rename their scripts."""
    names = {name for name, _ in options_in(arguments) if name}

    def score(trainer: Trainer) -> tuple[int, int]:
        shortened = sum(any(option.startswith(name) for option in trainer.options) for name in names)
        return shortened, len(names & trainer.options.keys())

    best, second = sorted(TRAINERS, key=score, reverse=True)[:2]
    if not names or 2 * score(best)[0] < len(names) or script.startswith(_NOT_TRAINING):
        return None
    if score(best) > score(second):
        return best
    return next((trainer for trainer in TRAINERS if trainer.script == script), None)
