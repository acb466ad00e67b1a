"""The `doctor` command, which runs the checks in a worker process and replaces it if one crashes or hangs.

This process never imports torch, so a broken installation is one more result, and no CUDA context is inherited.
"""

import faulthandler
import json
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from textwrap import fill
from typing import Annotated, Any, Literal, NamedTuple

import psutil
import typer

from reeltrain.cli.output import printable
from reeltrain.core.errors import ReeltrainError, first_line, suggest
from reeltrain.core.progress import console

SECONDS_FOR_A_CHECK = _SECONDS_TO_START = 600
_START = "start"
_LIBRARIES = "reeltrain torch triton diffusers transformers peft accelerate bitsandbytes safetensors av numpy"
_LONGEST_DETAIL = 400
_SOURCE = Path(__file__).parents[2]
_PATH = re.compile(r"(?<![\w./\\])(?:[A-Za-z]:|~)?(?:[/\\]+[^\s/\\'\",:;()]+){2,}")


class Check(NamedTuple):
    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str
    """What was measured, what went wrong, or what the machine lacks."""
    seconds: float


@dataclass
class Report:
    machine: dict[str, str]
    checks: list[Check] = field(default_factory=list)


def doctor(
    only: Annotated[
        list[str] | None, typer.Option(help="Run only this check or group, such as `attention`. Repeat it for more.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Test this machine on small random models, in a few minutes and with no download."""
    report = examine(only or (), lambda check: console.print(f"{check.name}: {check.result}"))
    counts = Counter(check.result for check in report.checks)
    if as_json:
        print(json.dumps({"machine": report.machine, "checks": [check._asdict() for check in report.checks]}, indent=2))
    else:
        lines = [fill(f"{name}: {value}", 120, subsequent_indent="  ") for name, value in report.machine.items()]
        width = max(len(check.name) for check in report.checks)
        lines += [
            "",
            f"| {'Check':{width}} | Result  | Seconds | Detail |",
            f"|-{'-' * width}-|---------|--------:|---|",
        ]
        for name, result, detail, seconds in report.checks:
            shown = result.upper() if result == "failed" else result
            lines.append(f"| {name:{width}} | {shown:7} | {seconds:7.1f} | {detail.replace('|', '/')} |")
        lines += ["", ", ".join(f"{counts[result]} {result}" for result in ("passed", "failed", "skipped")) + "."]
        print(printable("\n".join(lines)))
    raise typer.Exit(1 if counts["failed"] else 0)


def examine(only: Sequence[str] = (), after_each: Callable[[Check], object] = lambda check: None) -> Report:
    """Runs the checks or groups that `only` names, or all of them if it is empty."""
    report = Report(_software())

    def record(check: Check) -> None:
        report.checks.append(check._replace(detail=without_paths(check.detail)[:_LONGEST_DETAIL]))
        after_each(report.checks[-1])

    with tempfile.TemporaryDirectory(prefix="reeltrain-doctor-", ignore_cleanup_errors=True) as folder:
        while not _supervise(Path(folder), only, report, record):
            pass
    return report


def _software() -> dict[str, str]:
    versions = []
    for library in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    return {"system": platform.platform(), "python": platform.python_version(), "libraries": ", ".join(versions)}


def without_paths(text: str) -> str:
    """Shortens each path to its last part, since folders name people and projects."""
    # These may hold spaces, at which the pattern would stop.
    for folder in sorted({sys.prefix, str(_SOURCE), os.getcwd(), tempfile.gettempdir(), str(Path.home())}, key=len)[
        ::-1
    ]:
        if len(Path(folder).parts) > 1:
            text = re.sub(rf"(?<![\w./\\]){re.escape(folder)}(?!\w)", "/.../...", text)
    return _PATH.sub(lambda path: re.split(r"[/\\]", path[0])[-1], text)


def _supervise(folder: Path, only: Sequence[str], report: Report, record: Callable[[Check], None]) -> bool:
    """Runs a worker on the checks that have no result yet. Returns whether all are now done."""
    messages, sender = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.Process(target=_work, args=(folder, only, [c.name for c in report.checks], sender))
    worker.start()
    sender.close()
    running, started = _START, time.monotonic()
    try:
        while messages.poll(patience := _SECONDS_TO_START if running == _START else SECONDS_FOR_A_CHECK):
            match messages.recv():
                case "machine", hardware:
                    report.machine |= hardware
                case "begun", running:
                    started = time.monotonic()
                case "ended", (result, detail):
                    record(Check(running, result, detail, round(time.monotonic() - started, 1)))
                case "refused", message:
                    raise ReeltrainError(message)
                case "leaving", finished:
                    return finished
        cause = f"It had not ended after {patience} seconds."
    except EOFError:
        worker.join()
        output = (folder / "output.log").read_text(errors="replace")
        fatal = re.search(r"Fatal Python error: (.*)", output)
        cause = f"The process died with exit code {worker.exitcode}{f' ({fatal[1]})' if fatal else ''}."
    finally:
        _end(worker)
    record(Check(running, "failed", cause, round(time.monotonic() - started, 1)))
    return running == _START


def _end(worker: multiprocessing.Process) -> None:
    """Kills the worker, and any ranks and compilers that it has started."""
    if worker.is_alive():
        for child in psutil.Process(worker.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        worker.kill()
    worker.join()


def _work(folder: Path, only: Sequence[str], done: Collection[str], supervisor: Connection) -> None:
    def tell(kind: str, content: Any) -> None:
        supervisor.send((kind, content))

    _isolate(folder)
    try:
        from reeltrain.cli.doctor.checks import CHECKS
        from reeltrain.cli.doctor.testbed import Testbed, Unavailable, hardware

        testbed = Testbed(folder)
        tell("machine", hardware(testbed.device))
    except Exception as error:  # noqa: BLE001  (a broken installation can fail in any way)
        tell("ended", ("failed", _explained(error)))
        return tell("leaving", True)
    known = list(dict.fromkeys(part for name in CHECKS for part in (name.partition("/")[0], name)))
    if unknown := [name for name in only if name not in known]:
        return tell(
            "refused",
            f"--only: there is no check {unknown[0]}.{suggest(unknown[0], known)} There are: {', '.join(CHECKS)}.",
        )
    for name, check in CHECKS.items():
        if name in done or (only and name not in only and name.partition("/")[0] not in only):
            continue
        tell("begun", name)
        try:
            tell("ended", ("passed", check(testbed)))
        except Unavailable as reason:
            tell("ended", ("skipped", str(reason)))
        except Exception as error:  # noqa: BLE001  (it is this check's result)
            tell("ended", ("failed", _explained(error)))
            if testbed.device.type != "cpu":  # after one CUDA error, every later call in the process fails
                return tell("leaving", False)
    return tell("leaving", True)


def _isolate(folder: Path) -> None:
    """Cuts the worker off from the terminal, the Hub, earlier caches and the shell's distributed job."""
    sys.stdout = sys.stderr = output = (folder / "output.log").open("w", buffering=1, errors="replace")
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    faulthandler.enable(output)
    for name in ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        os.environ.pop(name, None)
    os.environ |= {"HF_HUB_OFFLINE": "1", "REELTRAIN_CACHE": str(folder / "cache")}
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # on a busy machine, threads that spin make small runs crawl
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")


def _explained(error: Exception) -> str:
    if isinstance(error, AssertionError | ReeltrainError) and str(error):
        return " ".join(str(error).split("\n")[0].split())
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _SOURCE in Path(frame.filename).parents]
    place = f"{Path(frames[-1].filename).relative_to(_SOURCE).as_posix()}:{frames[-1].lineno}"
    return f"{type(error).__name__} at {place}: {first_line(error)}"
