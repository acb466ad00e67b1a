"""What is remembered of each scanned file, so that it is decoded once."""

from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from reeltrain.core.files import digest_of
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.cache.memo import Memo
from reeltrain.data.media.read import DECODER_VERSION
from reeltrain.data.media.source import MediaInfo, Source


class Media(NamedTuple):
    info: MediaInfo
    digest: str
    stamp: int
    """Of the file's size and times, when it was scanned."""


def dataset_memo(cache: CacheFolder, dataset: Path) -> Memo:
    return Memo(cache.memos / digest_of(str(dataset), DECODER_VERSION))


def remember(memo: Memo, source: Source, signature: tuple[int, ...], digest: str, info: MediaInfo) -> None:
    memo.put(str(source), signature, [digest, *astuple(info)])


def recall(memo: Memo, source: Source, signature: tuple[int, ...]) -> Media | None:
    if (known := memo.get(str(source), signature)) is None:
        return None
    digest, width, height, frames, fps, constant_rate, notes = known
    return Media(MediaInfo(width, height, frames, fps, constant_rate, tuple(notes)), digest, hash(signature))
