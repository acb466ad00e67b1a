"""`checkpoint.mirror` in a run: going on from the mirror at the start, and waiting for it at the end."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import yaml

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import MIRROR_MARK, write_json
from reeltrain.core.section import OnResume
from reeltrain.core.status import phase
from reeltrain.core.storage import StorageError
from reeltrain.core.threads import in_background
from reeltrain.parallel.world import World
from reeltrain.recipe.changes import changes
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import flatten
from reeltrain.runs.checkpoint import Checkpoint, DamagedCheckpoint
from reeltrain.runs.folder import RECIPE, RunFolder
from reeltrain.runs.mirror import CHECKPOINT, FINAL, Mark, Mirror
from reeltrain.runs.store import Store, open_store
from reeltrain.runs.uploading import Uploader, another_run, read_own
from reeltrain.training import resuming
from reeltrain.training.stopping import Stopped, StopRequest

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30
"""How long a run that has its own checkpoint waits for a first answer."""
_OF_AN_EXPERIMENT = ("optimizer.", "losses.", "conditioning.", "ema.", "method.")


class Mirroring:
    """Every rank has one, and only the main rank's talks to the store. With no mirror, it does nothing."""

    def __init__(self, recipe: Recipe, networks: Mapping[str, Recipe], world: World, stop: StopRequest) -> None:
        """`networks` are a pair's recipes, by expert. The run folder gets the mirror's save, if that is later."""
        assert recipe.out, "a run has a folder"
        self._config, self._world, self._stop = recipe.checkpoint, world, stop
        self._folder, self._uploader = RunFolder(recipe.out.absolute()), None
        self._networks = {f"{name}/": own for name, own in networks.items()} or {"": recipe}
        self._is_unproven = False
        """Whether the folder was made from the mirror, and the run has yet to accept it."""
        if self._config.mirror and world.is_main:
            store = open_store(self._config.mirror)
            self._require_apart(store)
            self._uploader = Uploader(store, self._folder.path, self._config.keep, self._catch_up(store))
            logger.info("Each save is copied to %s.", store.url)
        if self._config.mirror:
            world.wait()

    def begin(self) -> Uploader | None:
        """Call it once the run has accepted its folder, its data and its model."""
        self._is_unproven = False
        return self._uploader

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Says where a run came from, if it turns out not to fit the data or the model."""
        try:
            yield
        except ReeltrainError as error:
            if not self._is_unproven or isinstance(error, Stopped):
                raise
            raise ReeltrainError(
                f"{error}\n{self._folder.path} was fetched from {self._config.mirror}, which is unchanged. If that is "
                "the mirror of another run, delete the folder and name another checkpoint.mirror."
            ) from error

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Sends the rest on the way out, unless by a second Ctrl-C."""
        try:
            yield
        except KeyboardInterrupt:
            if self._uploader:
                self._uploader.finish(0)
            raise
        except BaseException as error:
            # A launcher ends all ranks once one has left. After any other error, they may be in a collective.
            self._finish(together=isinstance(error, Stopped))
            raise
        self._finish(together=True)

    def _finish(self, *, together: bool) -> None:
        with self._stop.deferring():
            if self._uploader:
                with phase("Waiting for the mirror"):
                    self._uploader.finish(60 * self._config.mirror_wait_minutes)
            if together and self._config.mirror:
                self._world.wait()

    def _require_apart(self, store: Store) -> None:
        own, other = (Path(os.path.realpath(path)) for path in (self._folder.path, store.url))
        if isinstance(self._config.mirror, Path) and (own.is_relative_to(other) or other.is_relative_to(own)):
            raise ReeltrainError(
                f"checkpoint.mirror: {store.url} and the run folder must not lie in each other. Name another mirror, "
                "or another out."
            )

    def _catch_up(self, store: Store) -> Mirror | None:
        """Returns None if the store does not answer, and the run has checkpoints of its own to go on from."""
        folder = self._folder
        has_saves = any(RunFolder(folder.path / network).steps() for network in self._networks)
        try:
            with phase("Reading the mirror"):
                mirror = in_background(lambda: read_own(store)).result(_PATIENCE_SECONDS if has_saves else None)
            if mirror.mark:
                self._require_same_run(mirror, mirror.mark, has_saves=has_saves)
                self._restore(mirror, mirror.mark)
                self._is_unproven = not has_saves and any(map(mirror.steps, self._networks))
        except (StorageError, TimeoutError) as error:
            problem = str(error) or f"{store.url} does not answer."
            if has_saves:
                logger.warning("%s The run goes on from its own checkpoint.", problem)
                return None
            raise ReeltrainError(
                f"checkpoint.mirror: {problem} It may hold this run's saves, so the run does not start from nothing. "
                "Check the URL, the connection and the credentials."
            ) from None
        return mirror

    def _require_same_run(self, mirror: Mirror, mark: Mark, *, has_saves: bool) -> None:
        """A new machine has only the recipe to go by. The data and the model are compared when the run resumes."""
        own, is_renamed = Mark.of_folder(self._folder.path), mark.name != self._folder.path.name
        if own and own.run == mark.run and not is_renamed:
            return
        has_begun = any(name.endswith(RECIPE) for name in mirror.sizes) and any(map(mirror.steps, mirror.networks))
        if (has_saves and not (own and own.run == mark.run)) or (has_begun and mirror.networks != list(self._networks)):
            raise another_run(mirror.store, f" ({mark.name})")
        network, asked = next(iter(self._networks.items()))
        if checkpoint := next(mirror.indexes(network), None):
            stored, step, keys = checkpoint.index["recipe"], checkpoint.step, None
            settled = resuming.settled_defaults(checkpoint)
        elif text := mirror.store.read(network + RECIPE):
            stored, step, keys, settled = yaml.safe_load(text), 0, flatten(asked.given()), None
        else:
            return
        found = changes(stored, *resolve(resuming.with_autoencoder_of(checkpoint, asked), settled), step)
        if differing := [
            str(change)
            for change in found
            if (keys is None or change.key in keys)
            and not resuming.is_moved(change, stored, asked, checkpoint)
            # What a run may change as it goes tells two runs of different names apart.
            and (change.corrupts or (is_renamed and _is_of_experiment(change.key, change.rule)))
        ]:
            raise another_run(mirror.store, f" ({mark.name}), which differs in {'; '.join(differing[:5])}")

    def _restore(self, mirror: Mirror, mark: Mark) -> None:
        root = self._folder
        if not (behind := [network for network in self._networks if self._is_behind(mirror, network)]):
            return
        root.mark_as_pair() if "" not in self._networks else root.require_usable()
        with root.locked():
            write_json(root.path / MIRROR_MARK, Mark(mark.run).to_json())
            # The logs come first, as when they were sent. A finished run writes its `final/` anew.
            others = tuple(network for network in self._networks if network not in behind)
            for run in (run for run in root.networks.values() if not run.exists):
                run.mark()  # or the pair's samples would count as someone else's files
            names = (n for n in mirror.sizes if not (CHECKPOINT.match(n) or FINAL.match(n) or n.startswith(others)))
            mirror.fetch([name for name in names if name != MIRROR_MARK], root.path)
            for network in behind:
                self._restore_checkpoints(mirror, network)

    def _is_behind(self, mirror: Mirror, network: str) -> bool:
        run, newest = RunFolder(self._folder.path / network), max(mirror.steps(network), default=0)
        if newest and newest == max(run.steps(), default=0):
            return not _is_sound(run, newest)
        return newest > max(run.steps(), default=0)

    def _restore_checkpoints(self, mirror: Mirror, network: str) -> None:
        """Fetches the best checkpoint and the newest sound one. The others stay in the mirror."""
        run = RunFolder(self._folder.path / network)

        def has(step: int) -> bool:
            return _is_sound(run, step) or mirror.fetch_checkpoint(network, step, self._folder.path)

        steps = mirror.steps(network)
        if best := run.best_of(steps):
            has(best.step)
        if (newest := next(filter(has, reversed(mirror.steps(network))), None)) is not None:
            logger.info("Step %d is fetched from %s.", newest, mirror.store.url)
        elif not run.steps():
            raise ReeltrainError(
                f"checkpoint.mirror: every checkpoint in {mirror.store.url} is damaged. Restore one from a copy, or "
                "name another mirror and another out."
            )


def _is_of_experiment(key: str, rule: OnResume) -> bool:
    return rule is OnResume.ALTERS_DATA or (key.startswith(_OF_AN_EXPERIMENT) and key != "optimizer.further_decays")


def _is_sound(run: RunFolder, step: int) -> bool:
    try:
        Checkpoint.open(run.checkpoint_path(step)).verify()
    except DamagedCheckpoint:
        return False
    return True
