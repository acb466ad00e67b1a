"""Installing a module as a package with entry points, for this process and those that it starts."""

import importlib
import os
import sys
from contextlib import contextmanager

import pytest


@contextmanager
def installed(folder, name, code, **groups):
    """Each group maps the names of its entry points to those of their classes."""
    (folder / f"{name}.py").write_text(code)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    sections = (
        f"[reeltrain.{group}]\n" + "".join(f"{key} = {name}:{value}\n" for key, value in entries.items())
        for group, entries in groups.items()
    )
    (info / "entry_points.txt").write_text("".join(sections))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        try:
            yield
        finally:
            sys.modules.pop(name, None)
    importlib.invalidate_caches()
