"""Tells whether a model's encoders are those that made a dataset of latents, without downloading their weights."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import xxhash
from pydantic import BaseModel

from reeltrain.core.encoder import Encoder
from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import digest_of
from reeltrain.model.weights.hub import HubFile
from reeltrain.model.weights.location import without_downloads

logger = logging.getLogger(__name__)

_SAMPLES, _SAMPLE_BYTES = 8, 16 << 10
_names: WeakKeyDictionary[Encoder, str] = WeakKeyDictionary()


class EncoderRecord(BaseModel):
    role: str
    settings: dict[str, Any]
    files: list[str]
    """The hash of each file."""
    samples: list[str]
    """The hash of parts of each file, which a few requests to the hub can check."""

    @property
    def name(self) -> str:
        return _name(self.role, self.settings)

    @property
    def digest(self) -> str:
        """Hash of the weights, as a checkpoint records it."""
        return digest_of(self.files)


def _name(role: str, settings: dict[str, Any]) -> str:
    return digest_of(role, json.dumps(settings, sort_keys=True))


def _settings(encoder: Encoder) -> dict[str, Any]:
    with without_downloads():
        return json.loads(json.dumps(encoder.settings()))


def name_of(encoder: Encoder) -> str:
    """Hash of an encoder's role and settings, which its configs alone decide."""
    if encoder not in _names:
        _names[encoder] = _name(encoder.role, _settings(encoder))
    return _names[encoder]


def record_of(encoder: Encoder, digest: Callable[[Path], str]) -> EncoderRecord:
    files = encoder.files()
    samples = [_sample(file) for file in files]
    return EncoderRecord(role=encoder.role, settings=_settings(encoder), files=[*map(digest, files)], samples=samples)


def has_weights(encoder: Encoder) -> bool:
    """Whether the weights are on disk, or the model is on the hub."""
    with without_downloads() as absent:
        encoder.files()
    return all(absent.values())


def require_same(
    encoder: Encoder, records: Sequence[EncoderRecord], digest: Callable[[Path], str], dataset: str, model: str
) -> None:
    """Refuses an encoder that differs from the dataset's one of its role, in its settings or in any file at hand."""
    if not (of_role := [record for record in records if record.role == encoder.role]):
        return
    record = next((each for each in of_role if each.name == name_of(encoder)), None)
    if record is None:
        how = f"its settings ({', '.join(_differences(_settings(encoder), of_role[0].settings)[:3])})"
    elif (file := _other_file(encoder, record, digest, dataset)) is not None:
        how = f"its files ({file})"
    else:
        return
    raise ReeltrainError(
        f"model.name: this model's {encoder.role} encoder differs in {how} from the one that made {dataset}, which "
        f"was that of {model}. Use that model and its settings, or encode the footage again into another --out."
    )


def _other_file(encoder: Encoder, record: EncoderRecord, digest: Callable[[Path], str], dataset: str) -> Path | None:
    with without_downloads() as absent:
        files = encoder.files()
    unchecked = []
    for file in files:
        if file not in absent:
            if digest(file) not in record.files:
                return file
        elif (on_hub := absent[file]) is None:
            unchecked.append(f"{file} is absent")
        else:
            try:
                if _sample(on_hub) not in record.samples:
                    return file
            except ReeltrainError as error:
                unchecked.append(first_line(error).partition(". ")[0])
    if unchecked:
        logger.warning(
            "The %s encoder has the settings that made %s, but its weights cannot be compared: %s.",
            *(encoder.role, dataset, unchecked[0]),
        )
    return None


def _sample(file: Path | HubFile) -> str:
    def read(start: int) -> tuple[bytes, int]:
        if isinstance(file, HubFile):
            return file.read_part(start, _SAMPLE_BYTES)
        with open(file, "rb") as content:
            content.seek(start)
            return content.read(_SAMPLE_BYTES), file.stat().st_size

    first, size = read(0)
    starts = sorted({max(size - _SAMPLE_BYTES, 0) * number // _SAMPLES for number in range(1, _SAMPLES + 1)} - {0})
    return xxhash.xxh3_128_hexdigest(b"".join([b"%d" % size, first, *(read(start)[0] for start in starts)]))


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    found = []
    for key in sorted(ours.keys() | theirs.keys()):
        here, there = ours.get(key), theirs.get(key)
        if isinstance(here, dict) and isinstance(there, dict):
            found += _differences(here, there)
        elif here != there:
            found.append(f"{key} is {here!s:.40} here and {there!s:.40} there")
    return found
