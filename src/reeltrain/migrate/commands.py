"""Finds the training commands in a script, and which trainer each one starts."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import ForeignScript
from reeltrain.migrate.launchers import DEEPSPEED_FLAGS, script_position
from reeltrain.migrate.refusals import is_hunyuan_15, is_known_model, other_model, other_training
from reeltrain.migrate.settings import options_in
from reeltrain.migrate.shell.script import Command
from reeltrain.migrate.shell.words import Word
from reeltrain.migrate.trainers.diffsynth import DIFFSYNTH
from reeltrain.migrate.trainers.diffusion_pipe import DIFFUSION_PIPE
from reeltrain.migrate.trainers.easyanimate import EASYANIMATE
from reeltrain.migrate.trainers.latte import LATTE
from reeltrain.migrate.trainers.musubi import MUSUBI, MUSUBI_MODELS
from reeltrain.migrate.trainers.opensora import OPEN_SORA_PLAN
from reeltrain.migrate.trainers.videox import VIDEOX_FUN, is_dmd

_NOT_TRAINING = ("sample", "infer", "predict", "test", "eval", "valid")
_NOT_LAUNCHERS = ("echo", "printf", "cp", "cat", "pkill", "grep")
_CACHING = re.compile(r"cache_(latents|text_encoder)")
_MODES = ("--task", "--train_mode")
_WAN = re.compile(r"(?<![a-z])wan(?![a-z])", re.IGNORECASE)
_VIDEOX_FOLDER = re.compile(r"(?:^|/)scripts/([^/]+)/[^/]+$")
_VIDEOX_WAN_FOLDER = re.compile(r"wan2\.\d(_fun)?")
_DIFFSYNTH_FOLDER = re.compile(r"(?:^|/)examples/([^/]+)/model_training/")


class Launch(NamedTuple):
    command: Command
    script: str
    """The path of the .py file, or the module's name."""
    launcher: list[Word]
    arguments: list[Word]
    cut_off: Command | None
    """Flags on the next lines, which a missing backslash or a comment has cut off."""

    @property
    def name(self) -> str:
        return PurePosixPath(self.script).name

    @property
    def options(self) -> dict[str, str]:
        """Maps each flag, even one that is cut off, to its first value."""
        words = self.arguments + (self.cut_off.words if self.cut_off else [])
        return {name: values[0].text if values else "" for name, values in options_in(words) if name}

    @property
    def only_caches(self) -> bool:
        """Whether the command only fills a cache, as DiffSynth's first stage does."""
        return self.options.get("--task", "").endswith("data_process") or bool(_CACHING.search(self.name))


def launches_in(commands: list[Command]) -> list[Launch]:
    launches = []
    for command, following in zip(commands, [*commands[1:], None], strict=False):
        at = script_position(command.words)
        if at is None or command.words[0].text in _NOT_LAUNCHERS:
            continue
        launcher, arguments = command.words[:at], list[Word]()
        target = arguments
        for word in command.words[at + 1 :]:
            if word.text.startswith("--"):
                target = launcher if word.text.partition("=")[0] in DEEPSPEED_FLAGS else arguments
            target.append(word)
        cut_off = following if following and following.words[0].text.startswith("--") else None
        launches.append(Launch(command, command.words[at].text, launcher, arguments, cut_off))
    return [launch for launch in launches if not launch.name.startswith(_NOT_TRAINING)]


def trainings_among(launches: list[Launch]) -> list[tuple[Launch, ForeignScript]]:
    known = [(launch, trainer) for launch in launches if not launch.only_caches and (trainer := trainer_of(launch))]
    # A script may sample or prepare data too, with some of the same flags.
    known = [(launch, trainer) for launch, trainer in known if "--cache_only" not in launch.options] or known
    return [(launch, trainer) for launch, trainer in known if "train" in launch.name] or known


def trainer_of(launch: Launch) -> ForeignScript | None:
    """Returns the trainer that knows most of the flags, since people rename scripts."""
    names = launch.options.keys()
    if _is_musubi(launch.name, launch.options):
        return MUSUBI
    if "train" in launch.name and launch.options.get("--config", "").lower().endswith(".toml"):
        return DIFFUSION_PIPE

    def known(trainer: ForeignScript) -> int:
        return len(names) - len(trainer.unknown(names))

    def is_recognised(trainer: ForeignScript) -> bool:
        # Most trainers descend from diffusers' examples, and share dozens of flags with them.
        is_signed = not trainer.signs.isdisjoint([*names, launch.name])
        return is_signed or (launch.name == trainer.script and known(trainer) == len(names))

    fitting = [trainer for trainer in (OPEN_SORA_PLAN, EASYANIMATE, LATTE, DIFFSYNTH) if is_recognised(trainer)]
    best = max(fitting, key=lambda trainer: (known(trainer), len(names & trainer.options.keys())), default=None)
    if best is EASYANIMATE and _is_videox(launch):
        best = VIDEOX_FUN
    return best if best and names and 2 * known(best) >= len(names) else None


def _is_musubi(script: str, flags: Mapping[str, str]) -> bool:
    """musubi-tuner, like sd-scripts, has a script for each model."""
    has_its_flags = "--dataset_config" in flags and not {"--dit", "--network_module"}.isdisjoint(flags)
    return "train_network" in script or ("train" in script and has_its_flags)


def _require_known_musubi_script(script: str) -> None:
    """Refuses a script that is named for another model."""
    prefix = script.removeprefix("musubi_tuner.").partition("_train")[0]
    if is_known_model(prefix) and not ("wan" in prefix or is_hunyuan_15(prefix)):
        raise other_model(script, prefix, MUSUBI_MODELS)


def _is_videox(launch: Launch) -> bool:
    """VideoX-Fun grew out of EasyAnimate, so the flags alone may not tell them apart."""
    options = launch.options
    named = " ".join(
        PurePosixPath(options.get(flag, "")).name for flag in ("--pretrained_model_name_or_path", "--config_path")
    )
    if "easyanimate" in named.lower():
        return False
    return bool(_WAN.search(named) or _VIDEOX_FOLDER.search(launch.script) or VIDEOX_FUN.signs & options.keys())


def require_convertible(launch: Launch, trainer: ForeignScript | None) -> None:
    """Refuses other kinds of training, whose scripts have nearly the same flags."""
    options = launch.options
    if "--dit_path" in options or launch.name == "train_wan_t2v.py":
        raise ReeltrainError(
            f"{launch.name} is DiffSynth's earlier Wan trainer, with --dataset_path and --dit_path, whose flags are "
            "not converted. Start from recipes/wan-diffsynth-lora.yaml, and set model.name and data.path."
        )
    if trainer is MUSUBI:
        _require_known_musubi_script(launch.name)
    unknown = trainer.unknown(options) if trainer else options
    modes = {flag: value for flag, value in options.items() if flag in _MODES}
    videox, diffsynth = _VIDEOX_FOLDER.search(launch.script), _DIFFSYNTH_FOLDER.search(launch.script)
    is_plain = not videox or _VIDEOX_WAN_FOLDER.fullmatch(videox[1])
    distils = trainer is VIDEOX_FUN and is_plain and is_dmd(launch.name, [name[2:] for name in options])
    if reason := other_training(launch.name, unknown, modes, converted="distill|dmd2?" * bool(distils)):
        raise ReeltrainError(reason)
    if trainer is VIDEOX_FUN and videox and not is_plain:
        raise ReeltrainError(
            f"{launch.script} is VideoX-Fun's trainer for {videox[1]}. Only its scripts for plain Wan are converted: "
            "those in scripts/wan2.1, wan2.2, wan2.1_fun and wan2.2_fun. If it is a copy of one, write that path."
        )
    if trainer is DIFFSYNTH and diffsynth and not diffsynth[1].startswith("wan"):
        raise ReeltrainError(
            f"{launch.script} is DiffSynth's trainer for {diffsynth[1]}. Only its Wan trainer, in examples/wanvideo, "
            "is converted. If this is a copy of it, write that path."
        )
