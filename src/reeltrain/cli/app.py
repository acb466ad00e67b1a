"""The commands. Each imports its work when it runs, so that `--help` does not wait for torch."""

import gc
import re
import sys
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from reeltrain.cli import plan, sample, train
from reeltrain.cli.data import cache, check, index, prepare
from reeltrain.cli.doctor.command import doctor
from reeltrain.cli.output import end_with, show_messages
from reeltrain.cli.pages import compare, ui
from reeltrain.cli.sample import export
from reeltrain.cli.score import score
from reeltrain.cli.train import demo, evaluate
from reeltrain.core.errors import URL_REMEDY, ReeltrainError, first_line, is_url
from reeltrain.core.storage import redacted

_PATHS = {"out", "model", "file", "lora", "preview", "launch_config"}
_PATHS |= {"image", "last_image", "video", "mask", "control", "reference", "prompts"}
_PATHS |= {"generated", "raw", "clips", "folder", "read"}


_TYPE, _RANGE = re.compile(r" <(.+)>$"), re.compile(r"(; )?[\d.]*(<=?)?x[<>]=?[\d.]+(?=\])")


def _metavar(found: re.Match[str]) -> str:
    kind = found[1]
    words = {"int": "N", "float": "NUMBER", "path": "PATH", "Path": "PATH", "str": "TEXT"}
    return f" {kind if '|' in kind else next((word for name, word in words.items() if name in kind), kind.upper())}"


class _Command(TyperCommand):
    """A command that refuses URLs as paths, and repeated flags, of which typer would silently keep the last."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the options with plain words for their values, where typer would show Python types."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                meaning = _RANGE.sub("", record[1]).replace("  []", "")
                if parameter.param_type_name == "argument":
                    name = _TYPE.sub("", record[0])
                    sections["Arguments"].append((name.upper() if name.islower() else name, meaning))
                else:
                    sections["Options"].append((_TYPE.sub(_metavar, record[0]), meaning))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = super().collect_usage_pieces(ctx)
        return [re.sub(r"\{(.*)\}(\.\.\.)?", lambda found: found[1].upper(), piece) for piece in pieces]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        paths = _PATHS - {"out"} if self.name == "cache" else _PATHS
        for name in values.keys() & paths:  # as a `Path`, an address would lose a slash and become a folder here
            for text in values[name] if isinstance(values[name], list | tuple) else [values[name]]:
                if isinstance(text, str) and is_url(text):
                    raise ReeltrainError(f"Cannot use {text}: {URL_REMEDY}.")
        for option, count in Counter(given).items():
            if count == 1 or option.multiple:
                continue
            if not getattr(option, "is_flag", False):
                raise ReeltrainError(f"{option.opts[0]} is given {count} times, and takes one value. Keep one.")
            if set(option.opts) & set(args) and set(option.secondary_opts) & set(args):
                raise ReeltrainError(f"{option.opts[0]} and {option.secondary_opts[0]} are both given. Keep one.")
        return super().parse_args(ctx, args)


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "sample": sample.sample,
    "prepare": prepare,
    "check": check,
    "plan": plan.plan,
    "cache": cache,
    "index": index,
    "eval": evaluate,
    "compare": compare,
    "export": export,
    "score": score,
    "ui": ui,
    "import": plan.import_,
    "demo": demo,
    "doctor": doctor,
}
for name, command in _COMMANDS.items():
    # A flag that should have been a setting then reaches `read_recipe`, which suggests the nearest key.
    settings = {"ignore_unknown_options": name in ("train", "plan")}
    summary = (command.__doc__ or "").partition("\n")[0]  # whole, where typer would cut it off
    app.command(name, cls=_Command, context_settings=settings, short_help=summary)(command)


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
    # The libraries make a million objects that never die. Full collections, which visit them all, can be rare.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    try:
        # Trackers record the command line.
        arguments, sys.argv[1:] = sys.argv[1:], map(redacted, sys.argv[1:])
        app(arguments, prog_name="reeltrain")
    except ReeltrainError as error:
        end_with(redacted(str(error)), error.exit_code)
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
