"""Keeping a mirror up to date, on a thread that training never waits for."""

import logging
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import INDEX, MIRROR_MARK, partial_name, write_json
from reeltrain.core.progress import count_of
from reeltrain.core.storage import redacted
from reeltrain.core.threads import in_background
from reeltrain.runs.checkpoint import Checkpoint, DamagedCheckpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.mirror import CHECKPOINT, FINAL, Mark, Mirror, checkpoint_name, networks_of, small_files, stamp_of
from reeltrain.runs.store import Store

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 60
_FAILED_PASSES_AT_END = 2
_GROWING = (".jsonl", ".log")

_Save = tuple[str, int]
"""A network's prefix, and a step."""
_Stage = Callable[[str, Path | None], Path]


class Refused(ReeltrainError):
    """The mirror is not this run's to write."""


def read_own(store: Store) -> Mirror:
    """Lists a place that is to be written, unless it holds files and is no mirror."""
    store.require_writable()
    if mark := Mark.of_store(store):
        return Mirror.read(store, mark)
    if other := next((name for name in store.top_names() if name[0] != "." and name != "README.md"), None):
        raise Refused(f"checkpoint.mirror: {store.url} holds {other}, and is no mirror. Name a new folder.")
    return Mirror(store, None, {})


def another_run(store: Store, why: str = "") -> Refused:
    return Refused(f"checkpoint.mirror: {store.url} is the mirror of another run{why}. Name another mirror.")


class Uploader:
    """Each pass sends the newest save, so a store that is slower than the saves misses some, and no queue grows."""

    def __init__(self, store: Store, folder: Path, keep: int | None, mirror: Mirror | None) -> None:
        self.store, self._path, self._keep = store, folder, keep
        self._mirror = mirror
        """None while the store has never answered."""
        self._writer, self._is_claimed = secrets.token_hex(8), False
        self._changed = threading.Condition()
        self._asked = self._done = self._failures = 0
        self._is_ended = False
        self._checked = set[_Save]()
        """The checkpoints that this process has sent, or found equal or damaged."""
        self._saved: dict[str, int] = {}
        self._sent = {name: max(mirror.steps(name), default=0) for name in mirror.networks} if mirror else {}
        self._problem = ""

    @property
    def lag(self) -> int:
        """How many steps the mirror's newest save is behind the folder's."""
        return max([0, *(step - self._sent.get(name, 0) for name, step in self._saved.items())])

    @property
    def note(self) -> str:
        return f", mirror {count_of(self.lag, 'step')} behind" if self.lag else ""

    def update(self) -> None:
        """Asks for a pass, and returns at once."""
        with suppress(OSError, ReeltrainError):  # the pass reports it
            networks = networks_of(RunFolder(self._path))
            self._saved = {name: max(run.steps(), default=0) for name, run in networks.items()}
        with self._changed:
            self._asked += 1
            if self._asked == 1:
                in_background(self._work)
            self._changed.notify_all()

    def finish(self, seconds: float) -> None:
        """Waits for a last pass, for at most `seconds`, and less if the store keeps failing."""
        if not self._asked:
            return
        try:
            self.update()
            limit = self._failures + _FAILED_PASSES_AT_END

            def is_over() -> bool:
                return self._done == self._asked or self._is_ended or self._failures >= limit

            with self._changed:
                if not self._changed.wait_for(is_over, first := min(seconds, 2)):
                    logger.info("Waiting up to %g minutes for the mirror%s.", seconds / 60, self.note)
                    self._changed.wait_for(is_over, seconds - first)
        finally:
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._is_ended = True
            self._changed.notify_all()
        if self._done != self._asked:
            step = min(self._sent.values(), default=0)
            logger.error(
                "The mirror %s is not up to date: it has %s. %s Keep %s until the same command has sent the rest.",
                self.store.url,
                f"step {step}" if step else "no save",
                self._problem or "The time of checkpoint.mirror_wait_minutes is up.",
                self._path,
            )

    def _work(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_ended or self._done != self._asked)
                asked = self._asked
            if self._is_ended:
                return
            try:
                is_whole, pause, self._problem = self._pass(), 0.0, ""
            except Exception as error:  # noqa: BLE001  (nothing that the mirror meets may end the run)
                if pause or not isinstance(error, FileNotFoundError):  # the run prunes and replaces files meanwhile
                    self._report(error, is_first=not self._problem)
                is_whole, pause = False, min(2 * pause + 0.25, _LONGEST_PAUSE_SECONDS)
            with self._changed:
                self._done, self._failures = asked if is_whole else self._done, self._failures + bool(pause)
                self._changed.notify_all()
                if self._asked == asked and not self._is_ended:
                    self._changed.wait(pause)

    def _report(self, error: Exception, *, is_first: bool) -> None:
        if self._is_ended:
            return
        self._problem = redacted(str(error) if isinstance(error, ReeltrainError) else f"{first_line(error)}.")
        if isinstance(error, Refused):
            logger.error("%s Training goes on without a mirror.", self._problem)
            self._is_ended = True
        elif is_first:
            logger.warning("%s Training goes on%s, and the upload is tried again.", self._problem, self.note)

    def _pass(self) -> bool:
        """Returns whether the mirror now has everything."""
        root = RunFolder(self._path)
        networks = networks_of(root)
        with self._staging() as stage:
            mirror = self._claim(stage)
            due, older = self._due(networks, mirror)
            # The checkpoints are taken first, so that the logs reach at least to their steps.
            staged = {save: files for save in due or older[:1] if (files := self._staged(save, mirror, stage))}
            kept = self._kept(networks, mirror, staged)
            small = small_files(root)
            whole = [name for name in networks if {name + root.recipe.name, name + root.metrics.name} <= small.keys()]
            if lost := [network for network, _ in staged if network not in whole]:
                raise ReeltrainError(f"{self._path / lost[0]} has lost its recipe or its metrics.")

            files = {name: file for own in staged.values() for name, file in own.items()}
            files |= {name: stage(name, file) for name, file in small.items() if not self._has(mirror, name, file)}
            indexes = [f"{checkpoint_name(*save)}/{INDEX}" for save in staged]
            final = [name for name in files if FINAL.match(name)]
            self._delete(mirror, [name for name in indexes if name in mirror.sizes])
            self._put(mirror, {name: file for name, file in files.items() if name not in {*indexes, *final}})
            if staged:
                self._require_own()
                self._put(mirror, {name: files[name] for name in indexes})
                self._checked |= staged.keys()
                mirror.damaged -= {checkpoint_name(*save) for save in staged}
            self._note_sent(mirror)

            # That a file is missing here is no reason to delete it there: the disk may be failing.
            found = filter(None, map(CHECKPOINT.fullmatch, mirror.sizes))
            outdated = [name[0] for name in found if name["network"] in whole and name["folder"] not in kept]
            if due and staged:  # the run has gone on, so it is not finished
                outdated += [name for name in mirror.sizes if FINAL.match(name) and name not in small]
            self._delete(mirror, outdated)
            self._put(mirror, {name: files[name] for name in final})
            if files or outdated:
                self._require_own()
                self._put_mark(mirror, stage)
        return len(older) <= (not due)

    @contextmanager
    def _staging(self) -> Iterator[_Stage]:
        """Yields a function that holds a file as it is now, although the run may prune it, replace it or add to it."""
        folder = partial_name(self._path / "mirror")

        def stage(name: str, file: Path | None) -> Path:
            copy = folder / f"{secrets.token_hex(6)}-{Path(name).name}"
            if file and name.endswith(_GROWING):
                shutil.copy2(file, copy)
            elif file:
                try:
                    os.link(file, copy)
                except OSError:  # some drives have no links
                    shutil.copy2(file, copy)
            return copy

        folder.mkdir()
        try:
            yield stage
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _claim(self, stage: _Stage) -> Mirror:
        if self._is_claimed and self._mirror:
            self._require_own()
            if self._problem:  # a request that failed may have arrived
                self._mirror.sizes = Mirror.read(self.store, self._mirror.mark).sizes
            if self._mirror.mark and not (self._path / MIRROR_MARK).exists():  # the folder was made anew
                write_json(self._path / MIRROR_MARK, Mark(self._mirror.mark.run).to_json())
            return self._mirror
        own = Mark.of_folder(self._path)
        if self._mirror is None:
            mirror = read_own(self.store)
            if mirror.mark and (own is None or own.run != mirror.mark.run):
                raise another_run(self.store)
            if any(max(mirror.steps(name), default=0) > step for name, step in self._saved.items()):
                raise Refused(f"{self.store.url} has a later save than {self._path}. Start again, to go on from it.")
            self._mirror = mirror
        mirror, found = self._mirror, Mark.of_store(self.store)
        if found and found.writer not in (self._writer, mirror.mark and mirror.mark.writer):
            raise self._taken_over()
        run = mirror.mark or own or Mark(secrets.token_hex(16))
        write_json(self._path / MIRROR_MARK, Mark(run.run).to_json())
        mirror.mark = Mark(run.run, self._path.name, run.writer, run.files if mirror.mark else {})
        self.store.create()
        self._put_mark(mirror, stage)
        self._is_claimed = True
        return mirror

    def _require_own(self) -> None:
        if (mark := Mark.of_store(self.store)) is None:
            self._mirror, self._is_claimed, self._checked, self._sent = None, False, set(), {}
            raise ReeltrainError(f"The mirror {self.store.url} has been deleted.")
        if mark.writer != self._writer:
            raise self._taken_over()

    def _taken_over(self) -> Refused:
        return Refused(f"Another process has taken over the mirror {self.store.url}.")

    def _due(self, networks: Mapping[str, RunFolder], mirror: Mirror) -> tuple[list[_Save], list[_Save]]:
        """Returns the checkpoints still to be sent: the best and the newest ones, and the others from new to old."""
        due, older = list[_Save](), list[_Save]()
        for network, run in networks.items():
            steps = run.steps()
            first = dict.fromkeys(filter(None, [run.best_step(), *steps[-1:]]))
            doomed = run.prunable({*steps, *mirror.steps(network)}, self._keep)
            due += ((network, step) for step in first)
            older += ((network, step) for step in steps[::-1] if step not in {*first, *doomed})
        return [save for save in due if save not in self._checked], [s for s in older if s not in self._checked]

    def _kept(self, networks: Mapping[str, RunFolder], mirror: Mirror, staged: Iterable[_Save]) -> set[str]:
        """Returns the checkpoints that pruning leaves, once the staged ones have arrived."""
        kept = set()
        for network, run in networks.items():
            steps = {*mirror.steps(network), *(step for own, step in staged if own == network)}
            kept |= {checkpoint_name(network, step) for step in steps - set(run.prunable(steps, self._keep))}
        return kept

    def _staged(self, save: _Save, mirror: Mirror, stage: _Stage) -> dict[str, Path]:
        """Holds a checkpoint's index and its unsent files. Returns nothing if the mirror has it, or it is damaged."""
        name = checkpoint_name(*save)
        index, folder, is_trusted = f"{name}/{INDEX}", stage("checkpoint", None), name not in mirror.damaged
        content = (self._path / index).read_bytes()
        try:
            checkpoint = Checkpoint.parse(folder, content)
            sizes = {f"{name}/{file}": entry["bytes"] for file, entry in checkpoint.index["files"].items()}
            is_there = is_trusted and index in mirror.sizes and sizes.items() <= mirror.sizes.items()
            if is_there and self.store.read(index) == content:
                self._checked.add(save)
                return {}
            folder.mkdir()
            files = {each: stage(each, self._path / each).rename(folder / Path(each).name) for each in [*sizes, index]}
            checkpoint.verify()
        except (DamagedCheckpoint, FileNotFoundError):
            if not (self._path / index).exists():  # it was pruned, so there is a newer one
                raise
            logger.warning("%s is damaged, and is not mirrored.", self._path / name)
            self._checked.add(save)
            return {}
        return {
            each: file
            for each, file in files.items()
            if each == index or not (is_trusted and self._has(mirror, each, file))
        }

    def _has(self, mirror: Mirror, name: str, file: Path) -> bool:
        stamp = stamp_of(file)
        return bool(mirror.mark and mirror.mark.files.get(name) == stamp and mirror.sizes.get(name) == stamp[0])

    def _note_sent(self, mirror: Mirror) -> None:
        sent = {name: max(mirror.steps(name), default=0) for name in mirror.networks}
        news, self._sent = [step for name, step in sent.items() if step > self._sent.get(name, 0)], sent
        if news:
            logger.info("Step %d is in %s%s.", max(news), self.store.url, self.note)

    def _put(self, mirror: Mirror, files: Mapping[str, Path]) -> None:
        def done(name: str) -> None:
            assert mirror.mark, "a mirror is claimed before it is written"
            mirror.mark.files[name] = stamp = stamp_of(files[name])
            mirror.sizes[name] = stamp[0]
            self._require_running()

        self._require_running()
        self.store.put(files, done)

    def _put_mark(self, mirror: Mirror, stage: _Stage) -> None:
        assert mirror.mark, "a mirror is claimed before it is written"
        write_json(file := stage(MIRROR_MARK, None), mirror.mark.to_json() | {"writer": self._writer})
        self.store.put({MIRROR_MARK: file})

    def _delete(self, mirror: Mirror, names: list[str]) -> None:
        """Indexes go first, so that half a checkpoint never counts."""
        indexes = [name for name in names if name.endswith(f"/{INDEX}")]
        for batch in (indexes, [name for name in names if name not in indexes]):
            self._require_running()
            self.store.delete(batch)
            for name in batch:
                del mirror.sizes[name]
                if mirror.mark:
                    mirror.mark.files.pop(name, None)

    def _require_running(self) -> None:
        if self._is_ended:
            raise ReeltrainError("The wait for the mirror is over.")
