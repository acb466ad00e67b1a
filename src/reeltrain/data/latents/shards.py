"""Safetensors shards of encoded entries, and the sorted table that finds an entry's bytes.

Each tensor of a shard is one entry: a small safetensors file as uint8, named `KEY-DIGEST`, so one request reads it.
A shard is named after its content, and so is never replaced, whoever else writes at the same time.
"""

import json
import logging
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import xxhash

from reeltrain.core.encoder import EncodeRequest, Tensors
from reeltrain.data import remote

logger = logging.getLogger(__name__)

SUFFIX = ".safetensors"
PLACE = np.dtype([("key", "S16"), ("digest", "S16"), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u8")])
"""A row of the table of keys."""
_HASH_BYTES, _LENGTH_BYTES = 16, 8


def entry_key(encoder_name: str, request: EncodeRequest) -> bytes:
    return xxhash.xxh3_128_digest((encoder_name + request.key).encode(errors="surrogatepass"))


def entry_bytes(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})


def shard_bytes(entries: Mapping[bytes, bytes]) -> bytes:
    return safetensors.numpy.save(
        {
            f"{key.hex()}-{xxhash.xxh3_128_hexdigest(entry)}": np.frombuffer(entry, np.uint8)
            for key, entry in entries.items()
        }
    )


def places_in(start: bytes) -> np.ndarray:
    """Returns the places of a shard's entries, given its bytes up to the end of its header or further."""
    end = _header_end(start)
    rows = [
        (*map(bytes.fromhex, name.split("-")), 0, end + first, last - first)
        for name, tensor in json.loads(start[_LENGTH_BYTES:end]).items()
        for first, last in [tensor["data_offsets"]]
    ]
    return np.array(rows, PLACE)


def _header_end(start: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")


def read_places(shard: remote.Stored) -> np.ndarray | None:
    """Reads a shard's header. None if the shard is not whole, as after a broken copy."""
    if shard.size > _LENGTH_BYTES and (end := _header_end(remote.read_range(shard, 0, _LENGTH_BYTES))) < shard.size:
        try:
            places = places_in(remote.read_range(shard, 0, end))
        except (ValueError, KeyError, TypeError, AttributeError):
            places = np.empty(0, PLACE)
        if len(places) and end + int(places["size"].sum()) == shard.size:
            return places
    logger.warning("%s is not a whole shard. Its entries are encoded again.", shard.path)
    return None


def key_table(shards: Iterable[np.ndarray]) -> np.ndarray:
    """Joins the places of all shards, which it numbers. Of an entry that two jobs made, the first is kept."""
    parts = list(shards)
    table = np.concatenate([np.empty(0, PLACE), *parts])
    table["shard"] = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return table[np.unique(table["key"], return_index=True)[1]]


class Entries:
    """Finds and reads the entries of a dataset. The table stays on disk, and is searched by bisection."""

    def __init__(self, table: Path, shards: Sequence[str]) -> None:
        self.table = np.asarray(np.load(table, mmap_mode="r", allow_pickle=False))
        self._keys, self._shards = self.table["key"], shards

    def find(self, key: bytes) -> int | None:
        key = key.rstrip(b"\0")  # as NumPy returns it
        row = bisect_left(self._keys, key)
        return row if row < len(self._keys) and self._keys[row] == key else None

    def read(self, row: int) -> Tensors:
        _, digest, shard, offset, size = self.table[row].item()
        file = remote.Stored(self._shards[shard], 0, "")  # the digest pins it
        return safetensors.torch.load(remote.read_range(file, offset, size, digest.ljust(_HASH_BYTES, b"\0").hex()))
