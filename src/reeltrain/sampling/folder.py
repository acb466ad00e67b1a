"""A folder of videos from one model, with a plan that tells which are still missing."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import (
    PREVIEW_MARK,
    SAMPLES_MARK,
    digest_of,
    file_digest,
    read_json,
    recover,
    require_version,
    write_json,
    write_text,
)
from reeltrain.core.progress import count_of
from reeltrain.data.cache.cache import Cache
from reeltrain.data.cache.config import default_folder
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.families.loras import digest_of_loras, frozen_loras
from reeltrain.results.trained import TrainedModel

logger = logging.getLogger(__name__)

VERSION = 1
PLAN = SAMPLES_MARK
MANIFEST = "metadata.jsonl"
_OF_ENCODERS = ("vae", "audio_vae", "text_encoder", "tokenizer", "image_encoder")

Row = dict[str, Any]
"""Describes one video. Its `id` covers all that the video depends on, apart from the model."""


class SampleFolder:
    """A resumable output folder. The plan is written first and videos atomically, so a file that exists is done."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: list[Row] = []

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise ReeltrainError(f"--out: {self.path} is a file. Name a folder for the videos.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".sampling.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise ReeltrainError(
                f"Another process is sampling into {self.path}. Stop it, or name another --out."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def plan(self, model: Row, asked: Sequence[Row]) -> list[str]:
        """Writes the plan, and returns each row's file name. An existing video keeps its name."""
        present = set(os.listdir(self.path))
        made = self._made(model, present)
        by_id, by_name = {row["id"]: row for row in made}, {row["file_name"]: row for row in made}
        new = [row for row in asked if row["id"] not in by_id]
        for row in new:
            if (name := row["file_name"]) in present:
                reason = _difference(by_name[name], row) if name in by_name else "is not one of its samples"
                raise ReeltrainError(f"{self.path / name} {reason}. Name another --out, or delete the file.")
        if others := sum(name.endswith(".mp4") for name in present - by_name.keys()):
            logger.warning("%s also holds %s that %s will not list.", self.path, count_of(others, "video"), MANIFEST)
        if earlier := len(by_id.keys() - {row["id"] for row in asked}):
            logger.warning("%s keeps %s of earlier prompts or seeds.", self.path, count_of(earlier, "video"))
        recover(self.path)
        self._rows = sorted([*made, *new], key=lambda row: row["file_name"])
        plan = {"format": "reeltrain-samples", "version": VERSION, "model": model, "videos": self._rows}
        write_json(self.path / PLAN, plan)
        self.write_manifest()
        return [by_id.get(row["id"], row)["file_name"] for row in asked]

    def _made(self, model: Row, present: set[str]) -> list[Row]:
        if PLAN not in present:
            if MANIFEST in present:
                raise ReeltrainError(f"--out: {self.path} has a {MANIFEST} of its own. Name another folder.")
            return []
        plan = read_json(self.path / PLAN)
        require_version(self.path / PLAN, plan.get("version"), VERSION)
        try:
            made = [row for row in plan["videos"] if row["file_name"] in present and row["id"]]
            earlier = plan["model"]
            key = "networks" if "networks" in earlier else "id"  # 0.1.0 stored no more
            is_same, source, step = earlier[key] == model[key], earlier["source"], earlier["step"]
            changed = [
                name for name, was in earlier.get("made_with", {}).items() if model["made_with"].get(name) != was
            ]
        except (AttributeError, KeyError, TypeError):
            raise ReeltrainError(f"{self.path / PLAN} is damaged. Restore it, or name another --out.") from None
        if made and not is_same:
            raise ReeltrainError(
                f"The videos in {self.path} are of other weights or LoRAs, those of {source}"
                f"{f' at step {step}' if step else ''}. To go on, name that model or checkpoint as before. "
                "Otherwise name another --out."
            )
        if made and changed:
            self._set_aside(made, present, changed)
            return []
        return made

    def _set_aside(self, made: list[Row], present: set[str], changed: list[str]) -> None:
        """Moves the videos to a subfolder that no reader of datasets enters. A kill loses none."""
        aside = self.path / next(name for number in count(1) if (name := f"earlier-{number}") not in present)
        write_text(aside / PREVIEW_MARK, "These videos were made with other encoders or another precision.\n")
        write_json(aside / PLAN, read_json(self.path / PLAN))
        write_text(aside / MANIFEST, _manifest_of(made))
        for row in made:
            os.replace(self.path / row["file_name"], aside / row["file_name"])
            present.discard(row["file_name"])
        logger.warning(
            "The %s changed, so the videos are made again. The old ones are in %s.", " and the ".join(changed), aside
        )

    def write_manifest(self) -> None:
        """List the videos that exist, from all ranks."""
        present = set(os.listdir(self.path))
        write_text(self.path / MANIFEST, _manifest_of(row for row in self._rows if row["file_name"] in present))


def _manifest_of(rows: Iterable[Row]) -> str:
    return "".join(json.dumps({**row, "version": VERSION}) + "\n" for row in rows)


def _difference(old: Row, new: Row) -> str:
    before, after = (row | row.get("settings", {}) for row in (old, new))
    for key in [key for key in after if key not in ("id", "settings", "conditions")]:
        if before.get(key) != after[key]:
            return f"was made with {key}={before.get(key)!r:.60}, not {after[key]!r:.60}"
    return "was made from other input files or settings"


def describe_model(trained: TrainedModel, source: str, ema: bool | None, dtype: torch.dtype) -> Row:
    """Returns the plan's entry for the model. Its hashes cover the weights, not their paths.

    `networks` covers what was trained and its base, and `made_with` the rest. `id` is the one that 0.1.0 reads.
    """
    parts, networks = [], []
    for part in trained.networks:
        recipe, start = part.recipe, part.recipe.lora.init_from
        cache = Cache(CacheFolder(recipe.cache.dir if recipe.cache.dir.is_dir() else default_folder()))
        where = {"name", "transformer", "revision", "loras", "vae_tiling", "offload_encoders"}
        weights = [
            cache.digest_of_files(part.family.weight_files()),
            part.trained_digest or (file_digest(start) if start and start.is_file() else None),
            digest_of_loras([*frozen_loras(part.family), *part.added]),
        ]
        keys = recipe.model.model_dump(mode="json", exclude=where, exclude_defaults=True)
        beside = [digest_of_loras(part.beside)] if part.is_study else []
        # A base model opens with the latest `conventions`, which the ids in stored folders do not have.
        parts.append([*weights, {key: value for key, value in keys.items() if key != "conventions"}, *beside])
        networks.append(
            [*weights, *beside, {key: value for key, value in keys.items() if not key.startswith(_OF_ENCODERS)}]
        )
    made_with = {"precision": str(dtype).removeprefix("torch.")} | {
        "VAE" if encoder.role == "latents" else f"{encoder.role} encoder": digest_of(
            encoder.settings(), cache.digest_of_files(encoder.files())
        )
        for encoder in trained.family.with_tiling(False).encoders
    }
    loras = list(dict.fromkeys(str(lora) for part in trained.networks for lora in part.added))
    hashes = {"id": digest_of(parts), "networks": digest_of(networks), "made_with": made_with}
    return {"source": source, "step": trained.step, "ema": ema, "loras": loras, **hashes}
