"""Reading a run at a URL: the files that a command needs are copied into a run folder of their own."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import INDEX, RUN_MARKS, digest_of
from reeltrain.core.storage import public
from reeltrain.runs.checkpoint import Checkpoint, DamagedCheckpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.mirror import Mark, Mirror, checkpoint_name
from reeltrain.runs.store import open_store

_PARTS = re.compile(r"(?P<root>.+?://.+?)(?:/(?P<expert>high|low))?(?:/(?P<part>best|final|checkpoints/step-\d+))?")
_SAMPLED = ("weights", "ema")


def fetch_model(url: str, cache: Path, steps: Collection[int] | None = (), *, from_loras: bool = True) -> Path:
    """Returns what stands on disk for a mirror, its `best`, its `final` or one of its checkpoints.

    Only weights are fetched: those that the URL names, and those of `steps`, where None is all.
    """
    with _copy_of(url, cache) as (mirror, root, inside):
        part = inside.removeprefix("high").removeprefix("low").strip("/")
        for network in (name for name in mirror.networks if name.startswith(inside.removesuffix(part))):
            run = RunFolder(root / network)
            if part == "final":
                continue
            mirror.fetch([network + log.name for log in (run.held_out, run.scores) if part == "best"], root)
            _fetch_named(mirror, network, root, part)
            loras = {name: step for name in mirror.sizes if (step := _lora_step(name, network)) and from_loras}
            for step in {*mirror.steps(network), *loras.values()} if steps is None else steps:
                if names := [name for name in loras if loras[name] == step]:
                    mirror.fetch(names, root)
                elif step in mirror.steps(network):
                    _fetch_weights(mirror, network, step, root)
                else:
                    known = ", ".join(map(str, sorted({*mirror.steps(network), *loras.values()})))
                    raise ReeltrainError(f"{mirror.store.url} has no step {step}, and only these: {known}.")
        if part == "final":
            # The stamps are sent last, so that half an upload does not count.
            sent = mirror.mark.files if mirror.mark else mirror.sizes
            if not (names := [name for name in sent if name.startswith(f"{inside}/") and name in mirror.sizes]):
                raise ReeltrainError(f"{mirror.store.url} has no {inside}/ yet. Leave that out, for its last save.")
            mirror.fetch(names, root)
        return root / inside


def fetch_logs(url: str, cache: Path) -> Path:
    """Returns a run folder with a mirror's recipe, curves and samples."""
    with _copy_of(url, cache) as (mirror, root, inside):
        runs = [RunFolder(root / network) for network in mirror.networks]
        logs = {log for run in runs for log in (run.metrics, run.held_out, run.scores)}
        mirror.fetch([name for name in mirror.sizes if root / name in logs or "samples/" in name], root)
        return root / inside


@contextmanager
def _copy_of(url: str, cache: Path) -> Iterator[tuple[Mirror, Path, str]]:
    """Yields the mirror, its copy with the marks and recipes, and the part of it that the URL names."""
    url = public(url).rstrip("/")
    parts = _PARTS.fullmatch(url)
    # A run may itself be called `best` or `low`.
    for base in dict.fromkeys(
        [parts["root"], url.rpartition("/")[0], url] if parts and parts["root"] != url else [url]
    ):
        store = open_store(base)
        if (mark := Mark.of_store(store)) or any(map(store.read, RUN_MARKS)):
            break
    else:
        raise ReeltrainError(f"There is no run at {url}. Give the URL that a run has as checkpoint.mirror.")
    mirror = Mirror.read(store, mark)
    if not any(name in mirror.sizes for name in RUN_MARKS):
        raise ReeltrainError(f"{base} lists no run. Wait for its first save, or check the right to list it.")
    home = cache / digest_of(base, mark and mark.run)
    root = home / re.sub(r"[^\w.-]|^\.", "_", base.rpartition("/")[2])
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"):
        _forget_pruned(mirror, root)
        names = [network + name for network in {"", *mirror.networks} for name in (*RUN_MARKS, "recipe.yaml")]
        mirror.fetch(names, root)
        yield mirror, root, url.removeprefix(base).lstrip("/")


def _forget_pruned(mirror: Mirror, root: Path) -> None:
    for file in [file for file in root.rglob("*") if file.is_file()]:
        if (name := file.relative_to(root).as_posix()) not in mirror.sizes and "/." not in name:
            file.unlink()


def _lora_step(name: str, network: str) -> int | None:
    found = re.fullmatch(rf"{network}(?:loras|unfused)/step-(\d+)\w*\.safetensors", name)
    return found and int(found[1])


def _fetch_named(mirror: Mirror, network: str, root: Path, part: str) -> None:
    """Fetches the checkpoint that `part` names, or else the newest sound one."""
    steps = mirror.steps(network)[::-1]
    if part == "best":
        best = RunFolder(root / network).best_of(steps)
        steps = [best.step] if best else []
    elif part:
        steps = [step for step in steps if checkpoint_name("", step) == part]
    if not any(_fetch_weights(mirror, network, step, root) for step in steps) and (part or network != "low/"):
        known = ", ".join(f"step-{step:08d}" for step in mirror.steps(network)) or "none"
        raise ReeltrainError(f"{mirror.store.url}/{network}{part} names no sound checkpoint. That run has: {known}.")


def _fetch_weights(mirror: Mirror, network: str, step: int, root: Path) -> bool:
    path = root / (name := checkpoint_name(network, step))
    try:
        (checkpoint := Checkpoint.open(path)).verify(*_SAMPLED)
        if (checkpoint.path / INDEX).read_bytes() == mirror.store.read(f"{name}/{INDEX}"):
            return True
    except DamagedCheckpoint:
        pass
    shutil.rmtree(path, ignore_errors=True)
    return mirror.fetch_checkpoint(network, step, root, *_SAMPLED)
