from pathlib import Path
from typing import Annotated

from typer import Option

from reeltrain.cli.arguments import Overrides


def demo(overrides: Overrides = None, out: Annotated[Path, Option(help="The run folder.")] = Path("runs/demo")) -> None:
    """Train a small text-to-video model from nothing, in a few minutes, and show the result."""
    from reeltrain.demo.run import run_demo

    result = run_demo(out, overrides or ())
    print(f"{result.right} of {result.total} fresh samples show the prompted colour and direction.")
    print(f"Watch them in {result.gif}, or make your own:")
    print(f'  reeltrain sample {out} --prompt "a red square moving left" --out red.gif')
