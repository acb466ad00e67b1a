"""`doctor`."""

import json
from collections import Counter
from textwrap import fill
from typing import Annotated

import typer

from reeltrain.cli.output import printable
from reeltrain.core.progress import console


def doctor(
    only: Annotated[
        list[str] | None, typer.Option(help="Run only this check or group, such as `attention`. Repeat it for more.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Test this machine on small random models, in a few minutes and with no download."""
    from reeltrain.cli.doctor.examination import examine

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
