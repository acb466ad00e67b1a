"""The commands. Each imports its work when it runs, so that `--help` does not wait for torch."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from reeltrain.cli import import_, plan, sample, train
from reeltrain.cli.data import cache, check
from reeltrain.cli.doctor import doctor
from reeltrain.cli.output import end_with, show_messages
from reeltrain.cli.sample import export
from reeltrain.cli.train import demo, evaluate
from reeltrain.errors import ReeltrainError, first_line

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "sample": sample.sample,
    "check": check,
    "plan": plan.plan,
    "cache": cache,
    "eval": evaluate,
    "export": export,
    "import": import_.import_,
    "demo": demo,
    "doctor": doctor,
}
for name, command in _COMMANDS.items():
    # A flag that should have been a setting then reaches the recipe's reader, which knows the nearest key.
    app.command(name, context_settings={"ignore_unknown_options": name in ("train", "plan")})(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"reeltrain {version('reeltrain')}")
        raise typer.Exit


@app.callback()
def _options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train video diffusion transformers, from a folder of clips to a model."""
    show_messages()


def main() -> None:
    try:
        app(prog_name="reeltrain")
    except ReeltrainError as error:
        end_with(str(error), error.exit_code)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        end_with(
            f"{where}{error.strerror or first_line(error)}. Check the path, its permissions and the free space.", 1
        )
    except RuntimeError as error:
        if "torch" not in sys.modules or not isinstance(error, sys.modules["torch"].OutOfMemoryError):
            raise
        end_with(
            "The device is out of memory. Lower train.memory_gib, data.frames or data.resolution, or set "
            "model.vae_tiling=true. `reeltrain plan` lists settings that fit.",
            1,
        )
