import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reeltrain.core.errors import ReeltrainError

logger = logging.getLogger(__name__)


def import_(
    file: Annotated[Path, Argument(help="A launch script, or a config in TOML or YAML.")],
    ranks: Annotated[
        int | None, Option(min=1, help="How many processes the original ran on. The default is the script's count.")
    ] = None,
    launch_config: Annotated[
        Path | None, Option(help="The accelerate or DeepSpeed config, in place of one that the script names.")
    ] = None,
    variable: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A shell variable's value. 1 is the first argument.")
    ] = None,
    command: Annotated[int | None, Option(min=1, help="Which of a script's training commands, from 1.")] = None,
) -> None:
    """Print the recipe for another trainer's setup. It runs nothing.

    It reads musubi-tuner, diffusion-pipe, ai-toolkit, DiffSynth, VideoX-Fun, EasyAnimate, Open-Sora-Plan and Latte.
    """
    from reeltrain.migrate.importing import import_file

    variables = {}
    for text in variable or ():
        name, equals, variables[name] = text.partition("=")
        if not (name and equals):
            raise ReeltrainError(f"Cannot use --variable {text}. Write it as NAME=VALUE.")
    imported = import_file(file, ranks=ranks, launch_config=launch_config, variables=variables, command=command)
    # A redirected stream on Windows would take the code page, which cannot hold every path and prompt.
    sys.stdout.buffer.write(imported.to_yaml().encode())
    sys.stdout.flush()
    for note in imported.notes:
        logger.info("Note: %s", note)
