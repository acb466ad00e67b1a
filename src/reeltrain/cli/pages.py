"""The commands that make web pages: `ui` and `compare`."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reeltrain.core.errors import ReeltrainError, is_url

_PACKAGES = ("flask", "waitress")


def ui(
    folder: Annotated[Path, Argument(help="Where footage, datasets, recipes and runs are kept.")] = Path("."),
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8642,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A further name in the browser's address, such as a proxy's.")
    ] = None,
    read: Annotated[
        list[Path] | None,
        Option(metavar="FOLDER", help="A further folder that may be read, such as ComfyUI's models. Repeat it."),
    ] = None,
    max_upload: Annotated[float, Option(metavar="GIB", help="The largest file that the page takes.")] = 20,
) -> None:
    """Prepare data, train and sample from a web page."""
    if not all(map(find_spec, _PACKAGES)):
        raise ReeltrainError(f"The web page needs packages: pip install {' '.join(_PACKAGES)}")
    if not 0 < max_upload < math.inf:
        raise ReeltrainError(f"--max-upload cannot be {max_upload:g}. Give a positive number of GiB.")
    folder, readable = folder.expanduser(), [path.expanduser() for path in read or ()]
    if missing := next((path for path in readable if not path.is_dir()), None):
        raise ReeltrainError(f"--read: {missing} is not a folder. Name one that exists.")
    if folder.is_file():
        raise ReeltrainError(f"{folder} is a file. Name a folder for the page's datasets and runs.")
    folder.mkdir(parents=True, exist_ok=True)

    from reeltrain.ui.server import serve
    from reeltrain.ui.workspace import Workspace

    workspace = Workspace(folder.resolve(), tuple(path.resolve() for path in readable))
    serve(workspace, host, port, allow_host or [], int(max_upload * 2**30))


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN RUN...", help="Run folders or their mirrors, finished or not.")],
    out: Annotated[Path, Option(help="The page, which needs no other file.")] = Path("compare.html"),
) -> None:
    """Put the curves, samples and differing settings of several runs on one page."""
    if len(runs) < 2:
        raise ReeltrainError("compare takes two runs or more. One run's page is the report.html in its folder.")
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ReeltrainError(f"--out: cannot write a page to {out}. Name a file that ends in .html.")

    from reeltrain.data.cache.config import fetched_runs
    from reeltrain.recipe.overwriting import require_replaceable
    from reeltrain.results.report.comparison import write_comparison
    from reeltrain.runs.fetching import fetch_logs

    require_replaceable("--out", out, ())
    write_comparison([fetch_logs(run, fetched_runs()) if is_url(run) else Path(run) for run in runs], out)
    print(out)
