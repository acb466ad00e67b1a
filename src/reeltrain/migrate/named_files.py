"""Finding the configs that a script names, which it did from a working directory that is not known."""

import os
from pathlib import Path


class NamedFiles:
    def __init__(self, script: Path, folder: str, notes: list[str]) -> None:
        """`folder` is where the script's `cd` leads."""
        self._script, self._folder, self._notes = script.absolute(), os.path.expanduser(folder), notes

    def find(self, name: str, *beside: Path) -> Path | None:
        path = Path(os.path.expanduser(name))
        starts = [Path(), *self._script.parents, *(file.parent for file in beside)]
        places = [start / folder / path for folder in (self._folder, "") for start in starts]
        # A project that was moved keeps its inner layout.
        places += [
            file.parent.joinpath(*path.parts[skipped:])
            for skipped in range(1, len(path.parts))
            for file in (self._script, *beside)
        ]
        found = next((place for place in places if os.path.isfile(place)), None)
        if found and found != path:
            self._notes.append(f"{name} is read from {found}.")
        return found
