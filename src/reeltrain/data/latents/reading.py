"""Loads a dataset of latents as the `Dataset` that its footage would give, or says how the recipe differs."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry
from reeltrain.core.section import OnResume, Section
from reeltrain.data.clips import ClipSampler
from reeltrain.data.config import DataConfig, DatasetConfig
from reeltrain.data.dataset import COLUMNS, Dataset
from reeltrain.data.filter import Filter
from reeltrain.data.history import History
from reeltrain.data.latents.index import Latents, StageRecord
from reeltrain.data.latents.table import ItemTable
from reeltrain.data.selection import apply_limit, built_in_name, keep_filtered
from reeltrain.data.sound import SOUND
from reeltrain.data.table import Items, Part

_FREE = {"held_out", "filter", "limit", "repeats", "video_repeats", "mask_outside", "shuffle_shards"}
"""The keys of `data` that choose among the items or weigh them, and so need no new latents."""
_OF_REFERENCES = {"identities", "required", "face_confidence", "face_side", "face_angle"}


def cut_keys(config: DataConfig) -> dict[str, Any]:
    """Returns the keys of `data` that decide the items and their cuts. The entries of `more` keep their repeats."""

    def altering(section: Section, free: Collection[str]) -> dict[str, Any]:
        values = section.model_dump(mode="json").items()
        return {
            key: value for key, value in values if section.on_resume(key) is OnResume.ALTERS_DATA and key not in free
        }

    return altering(config, _FREE) | {"more": [altering(part, ()) for part in config.more]}


def read_keys(conditioning: ConditioningConfig, roles: Collection[str]) -> dict[str, Any]:
    """Returns what decides the items outside `data`."""
    references = conditioning.references
    return {
        "conditioning.shots": bool(conditioning.shots),
        "conditioning.references": references and references.model_dump(mode="json", include=_OF_REFERENCES),
        "masks (data.mask_outside below 1)": "mask" in roles,
        "control videos": "control" in roles,
        "rejected clips": "rejected" in roles,
        "sound": SOUND in roles,
    }


def differences(data: dict[str, Any], reads: dict[str, Any], record: StageRecord) -> list[str]:
    """Names the keys in which a recipe differs from the one that made a stage's items."""

    def flat(keys: dict[str, Any]) -> dict[str, Any]:
        whole = cut_keys(DataConfig.model_validate(keys))  # a newer key has its default
        parts = whole.pop("more")
        more = {f"more[{n}].{key}": part[key] for n, part in enumerate(parts) for key in part.keys() - _FREE}
        return {f"data.{key}": value for key, value in (whole | {"more": f"{len(parts)} long"} | more).items()}

    here, there = flat(data) | reads, flat(record.data) | record.reads
    return [
        f"{key} is {here[key]!r} here, and was {there[key]!r}" for key in here if here[key] != there.get(key, here[key])
    ]


def load_latents(
    latents: Latents,
    stage: int,
    config: DataConfig,
    geometry: Geometry,
    conditioning: ConditioningConfig,
    roles: Collection[str] | None,
    history: History | None,
    left_out: Collection[str] | None,
) -> Dataset:
    """Returns the stored items of a run's stage, filtered and split. With no `roles` there is no model to check."""
    records, reads = latents.index.stages, {} if roles is None else read_keys(conditioning, roles)
    nearest_first = [records[min(stage, len(records) - 1)], *reversed(records)]
    record = min(nearest_first, key=lambda each: len(differences(cut_keys(config), reads, each)))
    if found := differences(cut_keys(config), reads, record):
        raise ReeltrainError(
            f"data.path: {latents.path} holds latents that were made with other settings:\n  "
            + "\n  ".join(found)
            + "\nUse those settings, or encode the footage again with `reeltrain cache --out`, into another place."
        )
    table = ItemTable(latents.file(str(record.items)), with_columns=COLUMNS in (roles or ()))
    dataset = Dataset(ClipSampler(config, geometry), conditioning, takes_sound=SOUND in (roles or ()))
    chosen = [_Records(table, part) for part in table.parts(config.datasets, Path(str(record.items)).stem)]
    for rows, part in zip(chosen, config.datasets, strict=True):
        dataset.notes += [rows.filter(part)] if part.filter else []
    dataset.notes += apply_limit(chosen, config.limit, config.seed)
    dataset.items, dataset.layouts = Items(rows.part for rows in chosen), ["latents"]
    dataset.split(history or History(), table.groups(), left_out)
    return dataset


class _Records:
    """A part's items as `data.filter` and `data.limit` see them: the windows of one video are one record."""

    def __init__(self, table: ItemTable, part: Part) -> None:
        self._table, self.part = table, part
        self._is_first = table.numbers("is_first")

    def __len__(self) -> int:
        return int(self._is_first[self.part.rows].sum())

    def keep(self, marks: np.ndarray) -> None:
        self.part = self.part.where(marks[np.cumsum(self._is_first[self.part.rows]) - 1])

    def filter(self, config: DatasetConfig) -> str:
        table, condition = self._table, Filter(config.filter or "")
        names = {name: name if name in table.cell_names else built_in_name(name, config) for name in condition.names}
        condition.require([*table.cell_names, *(name for name in names if names[name] != name)], config.path)
        marks = np.concatenate([condition.keeps(cells.__getitem__, count) for cells, count in table.cells(names)])
        return keep_filtered(self, marks[self.part.rows[self._is_first[self.part.rows]]], config, condition)
