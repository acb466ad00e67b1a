"""The steps of `prepare`. Ranks share the analysis and the captioning, and rank 0 writes the manifest."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.files import PREVIEW_MARK, write_text
from reeltrain.core.progress import count_of, progress
from reeltrain.core.threads import prefetch
from reeltrain.data.cache.config import default_folder
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.manifests.columns import PAIRED_ROLES
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.data.media import read
from reeltrain.data.media.source import MediaError, Source
from reeltrain.data.records import Listing
from reeltrain.data.scan import dataset_memo, recall, remember
from reeltrain.prepare.analysis import Analysis, analyse_all, worker_count
from reeltrain.prepare.captioners import Captioner, approve_address, is_approved, open_captioner
from reeltrain.prepare.captioning import Captions, Request, caption_all
from reeltrain.prepare.exporting import Export
from reeltrain.prepare.history import revising
from reeltrain.prepare.manifest import MANIFEST, MODEL_LABELLED, Row, read_rows
from reeltrain.prepare.merging import update_rows
from reeltrain.prepare.page import write_pages
from reeltrain.prepare.state import State
from reeltrain.prepare.watching import CannotStore

logger = logging.getLogger(__name__)


if TYPE_CHECKING:
    from reeltrain.parallel.world import World


_SECONDS_BETWEEN_WRITES = 10.0


@dataclass
class Preparation:
    raw: Path
    dataset: Path
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Overrides for the dataset's stored `Settings`."""
    recaption: bool = False
    clips: Path | None = None
    device: str = "auto"
    world: "World | None" = None
    """The ranks, or None for one process that does not import torch."""

    def __post_init__(self) -> None:
        self.state = State(self.dataset)
        self.state.settings = replace(self.state.settings, **self.changes)
        self._captions = Captions(self.dataset)
        self.unfinished: list[str] = []
        """Why the same command should be run again."""
        self._rank, self._ranks = (self.world.rank, self.world.size) if self.world else (0, 1)
        self._workers = worker_count(self.world.ranks_on_host if self.world else 1)
        self._problems: list[str] = []
        self._analyses: dict[str, Analysis | None] = {}
        self._signatures: dict[Source, tuple[int, ...]] = {}

    def run(self) -> list[Row]:
        state, is_main = self.state, self._rank == 0
        if is_url(self.changes.get("captioner", "")):
            approve_address(self.changes["captioner"])
        known = read_rows(self.dataset)  # fail early on a broken manifest
        listing = _list_footage(self.raw, state.settings.layout if self.raw.is_dir() else "auto")
        for folder in filter(None, (self.dataset, self.clips)):
            if folder.is_relative_to(self.raw) or (folder is self.clips and folder.is_relative_to(self.dataset)):
                write_text(folder / PREVIEW_MARK, "This folder was made from the footage around it.\n")
        with state.locked() if is_main else nullcontext():
            self._gather(None)  # the other ranks wait until the lock is held
            self._report_listing(listing)
            listed = [record.source for record in listing.records]
            digests, gone = self._survey(listed, known)
            findings = self._analyse({source: digests[source] for source in listed if source in digests})
            by_path: dict[str, str | None] = dict.fromkeys(gone)
            by_path |= {str(state.path_of(source)): each for source, each in digests.items() if isinstance(each, str)}
            present = set(by_path.values())
            if is_main:
                with revising(self.dataset, may_start=True) as revision:
                    update_rows(revision, listing, by_path, findings, state)
                for path in gone & state.digests.keys():
                    if state.digests[path][-1] in present:  # it has only moved
                        del state.digests[path]
                state.save()
                self._share_scans(findings)
            self._gather(None)
            try:
                if state.settings.captioner != "none":
                    self._caption()
                if self.clips:
                    export = Export(self.clips, self.dataset, state.settings.trigger, present)
                    export.run(self._located(self._rows()), self._rank, self._ranks, self._gather, self._failed)
            finally:
                if is_main:
                    write_pages(self.dataset, self._located(self._rows()))
            for problems, unfinished in self._gather([self._problems, self.unfinished])[1:] * is_main:
                self.unfinished += unfinished
                for problem in problems:
                    logger.warning("%s", problem)
        return read_rows(self.dataset)

    def _rows(self) -> list[Row]:
        """Returns the manifest's rows, with whatever the user has saved meanwhile."""
        with revising(self.dataset) as revision:
            return revision.shown

    def _survey(self, listed: list[Source], known: list[Row]) -> tuple[dict[Source, str | MediaError], set[str]]:
        """Returns the content hashes of the listed files and of the dataset's others, and the paths that are gone."""
        sources, gone = list(listed), set()
        for path in {*self.state.digests, *map(self.state.key_of, known)}:
            file = Path((source := self.state.source_of(path)).path)
            if os.path.exists(file):
                sources.append(source)
            elif file.is_relative_to(self.raw) or os.path.isdir(file.parent):  # or its drive may not be mounted now
                gone.add(path)
        return self._identify(sources[: len(listed)] + sorted(sources[len(listed) :], key=str)), gone

    def _gather(self, value: Any) -> list[Any]:
        return self.world.gather(value) if self.world else [value]

    def _failed(self, title: object, error: ReeltrainError) -> None:
        self._problems.append(f"{title}: {error.reason if isinstance(error, MediaError) else error}")
        logger.warning("%s", self._problems[-1])
        if isinstance(error, CannotStore):
            self.unfinished.append("Some results could not be stored. Make room, and run the same command again.")

    def _report_listing(self, listing: Listing) -> None:
        for line in [f"Skipping {skip.path}: {skip.reason}" for skip in listing.skipped] + listing.notes:
            logger.warning("%s", _with_cli_names(line))
        if lost := {role for record in listing.records for role in record.extras or () if role not in PAIRED_ROLES}:
            logger.warning("These columns of the footage's manifest are not carried over: %s.", ", ".join(sorted(lost)))

    def _identify(self, sources: list[Source]) -> dict[Source, str | MediaError]:
        """Returns each file's content hash. Unchanged files are not opened."""
        state, found, unknown = self.state, dict[Source, str | MediaError](), []
        for source in dict.fromkeys(sources):
            try:
                if (path := state.path_of(source)) is None:
                    raise MediaError(
                        source, "A manifest cannot hold its name. Rename it, with no backslash or odd byte."
                    )
                self._signatures[source] = read.signature(source)
            except MediaError as error:
                found[source] = error
                continue
            *signature, digest = state.digests.get(path, [None])
            if tuple(signature) == self._signatures[source]:
                found[source] = str(digest)
            else:
                unknown.append(source)
        own = [source for source in unknown if not self.world or self.world.owns(str(source))]
        results = {
            str(source): [getattr(result, "reason", None), str(result)]
            for source, result in zip(own, _digests(own, self._workers), strict=True)
        }
        results = {name: result for part in self._gather(results) for name, result in part.items()}
        for source in (source for source in unknown if str(source) in results):
            reason, digest = results[str(source)]
            found[source] = MediaError(source, reason) if reason else str(digest)
            if not reason:
                state.digests[str(state.path_of(source))] = [*self._signatures[source], digest]
        return found

    def _analyse(self, digests: dict[Source, str | MediaError]) -> dict[Source, Analysis | str]:
        """Returns each file's analysis, or why it is unreadable. A file whose results cannot be stored is omitted."""
        by_digest = {digest: source for source, digest in reversed(digests.items()) if isinstance(digest, str)}
        missing = {digest: self._signatures[by_digest[digest]][0] for digest in by_digest if not self._analysis(digest)}
        own = _balance(self._gather(missing)[0], self._ranks)[self._rank]
        reasons: dict[str, str] = {}

        def failed(digest: str, error: ReeltrainError) -> None:
            self._failed(by_digest[digest], error)
            reasons.update({digest: error.reason} if isinstance(error, MediaError) else {})

        files = {digest: (by_digest[digest], missing.get(digest, 0)) for digest in own if digest in by_digest}
        analyse_all(files, self.state.analyses, self._workers, failed)
        reasons = {digest: reason for part in self._gather(reasons) for digest, reason in part.items()}
        findings: dict[Source, Analysis | str] = {}
        for source, digest in digests.items():
            if isinstance(digest, MediaError):
                findings[source] = digest.reason
                if self._rank == 0:
                    self._failed(source, digest)
            elif found := reasons.get(digest) or self._analysis(digest):
                findings[source] = found
        return findings

    def _analysis(self, digest: str) -> Analysis | None:
        self._analyses[digest] = self._analyses.get(digest) or self.state.analyses.get(digest)
        return self._analyses[digest]

    def _located(self, rows: list[Row]) -> list[tuple[Row, Source, Analysis | None]]:
        found = {}
        for row in {row.footage: row for row in rows if row.footage}.values():
            found[row.footage] = self._analysis(row.footage) or self.state.analysis_of(row)
        return [(row, self.state.source_of(row.path), found.get(row.footage)) for row in rows]

    def _share_scans(self, findings: Mapping[Source, Analysis | str]) -> None:
        """Stores sizes and lengths in the cache, so that `check` and `train` need not decode the files again."""
        try:
            memo = dataset_memo(CacheFolder(default_folder()), self.dataset)
            for source, found in findings.items():
                if isinstance(found, Analysis) and not recall(memo, source, self._signatures[source]):
                    remember(memo, source, self._signatures[source], found.folder.name, found.info)
        except ReeltrainError as error:
            logger.warning("Training will scan the files again. %s", error)

    def _requests(self, rows: list[Row], model: str, *, redo: bool) -> list[tuple[Row, Request]]:
        settings = self.state.settings

        def is_by_model(row: Row) -> bool:
            is_known = "caption" not in row.edited or row.caption in self._captions.authors
            return is_known and row.caption_by.startswith(MODEL_LABELLED)

        return [
            (row, Request.of(row, source, analysis, settings.instruction, settings.trigger, model))
            for row, source, analysis in self._located(rows)
            if analysis and not row.left_out
            if row.caption in ("", settings.trigger * (row.caption_by == "trigger")) or (redo and is_by_model(row))
        ]

    def _publish(self, model: str) -> None:
        """Writes new captions into the current manifest, which the user may be editing."""
        self._captions.reload()
        with revising(self.dataset) as revision:
            for row, request in self._requests(revision.shown, model, redo=self.recaption):
                if caption := self._captions.get(request.key):
                    row.caption, row.caption_by = caption, f"{MODEL_LABELLED} ({model})"

    def _open_captioner(self) -> Captioner:
        settings = self.state.settings
        if is_url(settings.captioner) and "captioner" not in self.changes and not is_approved(settings.captioner):
            raise ReeltrainError(
                f"This dataset's captioner is {settings.captioner}, which you have not named on this machine. To send "
                "frames and your key there, give it as --captioner."
            )
        local_rank = self.world.local_rank if self.world else 0
        return open_captioner(
            settings.captioner, settings.captioner_model, settings.captioner_frames, self.device, local_rank
        )

    def _caption(self) -> None:
        rows, captions, captioner = self._rows(), self._captions, None
        if not self._gather(bool(self._requests(rows, "", redo=True)))[0]:
            return
        wanted: dict[str, Request] = {}
        try:
            captioner = self._open_captioner()
            wanted = {each.key: each for _, each in self._requests(rows, captioner.name, redo=self.recaption)}
            made = self._requests(rows, captioner.name, redo=True)
            if older := sum(each.key not in wanted and not captions.get(each.key) for _, each in made):
                logger.info(
                    "Keeping %s of another model, instruction or range. --recaption replaces those.",
                    count_of(older, "caption"),
                )
        except ReeltrainError as error:
            self.unfinished.append(str(error))
        keys = self._gather([key for key in wanted if not captions.get(key)])[0]
        own = [wanted[key] for key in keys[self._rank :: self._ranks] if key in wanted]
        try:
            if captioner and own:
                self._describe(own, captioner)
        except ReeltrainError as error:
            self.unfinished.append(str(error))
        self._gather(None)
        if captioner and self._rank == 0:
            self._publish(captioner.name)
        self._gather(None)

    def _describe(self, requests: list[Request], captioner: Captioner) -> None:
        logger.info("Captioning %s with %s.", count_of(len(requests), "clip"), captioner.name)
        captioner.load()
        due, failures = time.monotonic() + _SECONDS_BETWEEN_WRITES, 0
        with progress("Captioning", len(requests)) as advance:
            for request, error in caption_all(requests, captioner, self._captions, self.state.settings.trigger):
                if error:
                    failures += 1
                    self._failed(f"No caption for {request.title}", error)
                advance()
                if self._rank == 0 and (started := time.monotonic()) > due:
                    try:
                        self._publish(captioner.name)
                    except (OSError, ReeltrainError) as refusal:  # a spreadsheet may have it open
                        logger.warning("Cannot update %s now, and will try again: %s", MANIFEST, refusal)
                    due = time.monotonic() + max(_SECONDS_BETWEEN_WRITES, 20 * (time.monotonic() - started))
        if failures == len(requests):
            raise ReeltrainError(f"{captioner.name} captioned nothing. The same command tries again.")


def _list_footage(raw: Path, layout: str) -> Listing:
    try:
        return read_dataset(raw, layout=layout)
    except ReeltrainError as error:
        raise ReeltrainError(_with_cli_names(str(error))) from error


def _with_cli_names(message: str) -> str:
    """Replaces recipe keys in a message with `prepare`'s arguments."""
    message = message.replace("set data.encoding", "save it as UTF-8")
    return message.replace("data.layout=", "--layout ").replace("data.path", "RAW")


def _digests(sources: Sequence[Source], workers: int) -> list[str | MediaError]:
    def digest(source: Source) -> str | MediaError:
        try:
            return read.content_digest(source)
        except MediaError as error:
            return error

    found = []
    with progress("Reading", len(sources)) as advance:
        for result in prefetch(digest, sources, workers):
            found.append(result)
            advance()
    return found


def _balance(sizes: dict[str, int], ranks: int) -> list[list[str]]:
    """Assigns files to ranks, largest first, each to the least loaded."""
    shares: list[list[str]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        rank = loads.index(min(loads))
        shares[rank].append(key)
        loads[rank] += sizes[key] + 1
    return shares
