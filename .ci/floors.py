"""Make a virtual environment that holds the oldest version of each dependency that pyproject.toml allows.

The test tools and reeltrain itself are linked from the environment that runs this script. FOLDER/torch-only links to
the oldest torch alone: on PYTHONPATH, it gives the pinned libraries that torch, for models that need their latest.
Usage: python .ci/floors.py FOLDER [EXTRA ...]
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

LINKED = ("pytest", "pytest-xdist", "hypothesis")


def floors(extras: list[str]) -> dict[str, str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = [line for name in extras for line in project["optional-dependencies"][name]]
    found = {}
    for requirement in map(Requirement, project["dependencies"] + optional):
        lowest = [clause.version for clause in requirement.specifier if clause.operator == ">="]
        if not lowest:
            sys.exit(f"pyproject.toml gives {requirement.name} no floor. Write {requirement.name}>=VERSION.")
        if requirement.name not in LINKED and (not requirement.marker or requirement.marker.evaluate()):
            found[requirement.name] = lowest[0]
    return found


def installed_paths(name: str, extras: set[str], leaving_out: set[str]) -> set[Path]:
    """The top-level files and folders of a package and of all that it requires."""
    package = distribution(name)
    tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
    paths = {Path(str(package.locate_file(top))) for top in tops}
    for needed in map(Requirement, package.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *extras})
        if applies and needed.name not in leaving_out:
            paths |= installed_paths(needed.name, needed.extras, leaving_out | {name})
    return paths


def main(folder: Path, extras: list[str]) -> None:
    wanted = floors(extras)
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for path in set().union(*(installed_paths(name, set(), set(wanted)) for name in (*LINKED, "reeltrain"))):
        (packages / path.name).symlink_to(path)
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python"), "install", "--quiet"]
    pins = [f"{name}=={version}" for name, version in wanted.items()]
    subprocess.run([*pip, "--no-compile", *pins], check=True)
    (folder / "torch-only").mkdir()
    for pattern in ("torch", "torch-*.dist-info", "torchgen", "functorch"):
        for path in packages.glob(pattern):
            (folder / "torch-only" / path.name).symlink_to(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
