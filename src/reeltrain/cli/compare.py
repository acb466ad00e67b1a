"""`compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reeltrain.core.errors import ReeltrainError


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Run folders, finished or not.")],
    out: Annotated[Path, Option(help="The page, which needs no other file.")] = Path("compare.html"),
) -> None:
    """Put the curves, samples and differing settings of several runs on one page."""
    if len(runs) < 2:
        raise ReeltrainError("compare takes two runs or more. One run's page is the report.html in its folder.")
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ReeltrainError(f"--out: cannot write a page to {out}. Name a file that ends in .html.")

    from reeltrain.results.report.comparison import write_comparison

    write_comparison(runs, out)
    print(out)
