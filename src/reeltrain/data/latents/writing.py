"""Writes a dataset of latents, a chunk of requests at a time, together with any other ranks and jobs.

No store need have locks. Each job takes its chunks in an order of its own, and looks for a chunk's shard just before it
encodes it. At worst two jobs encode the same chunk, and then each writes a whole shard under a name of its own.
"""

import glob
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import xxhash

from reeltrain.core.encoder import Encoder, EncodeRequest
from reeltrain.core.errors import ReeltrainError, first_line, is_url
from reeltrain.core.files import digest_of, file_digest, partial_name
from reeltrain.core.progress import progress
from reeltrain.data import remote
from reeltrain.data.cache.cache import Cache, announce
from reeltrain.data.latents import shards
from reeltrain.data.latents.identity import EncoderRecord, name_of, record_of
from reeltrain.data.media.read import DECODER_VERSION
from reeltrain.data.media.source import MediaError
from reeltrain.encoders.placing import on_device
from reeltrain.parallel.world import World

SHARD_BYTES = 512 << 20
"""About how many bytes of clips' latents make a chunk. A shard ends at twice this, whatever its chunk holds."""

Chunk = Callable[[], Iterable[EncodeRequest]]


def files_in(folder: str) -> list[remote.Stored]:
    """Lists the files below a folder or a URL, without the hidden ones that are being written."""
    if is_url(folder):
        return remote.files_below(folder)
    paths = glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
    return [remote.stat(path) for path in sorted(paths) if os.path.isfile(path)]


class Writer:
    def __init__(self, out: str, cache: Cache, world: World, workers: int) -> None:
        self.out, self._cache, self._world, self._workers = out, cache, world, workers
        self.records: dict[str, EncoderRecord] = {}
        """The encoders that it has met, by name."""
        self.encoders: list[Encoder] = []
        self.places: dict[str, np.ndarray | None] = {}
        """The shards that it knows of, by name. None for one that is not whole."""
        self._keys: set[bytes] = set()
        self._listed: set[str] = set()

    def record(self, encoder: Encoder) -> EncoderRecord:
        if (name := name_of(encoder)) not in self.records:
            self.records[name] = record_of(encoder, self._cache.digest_of_file)
            self.encoders.append(encoder)
        return self.records[name]

    def fill(self, chunks: Sequence[Chunk]) -> dict[str, MediaError]:
        """Encodes what this rank's chunks lack, with one encoder in memory at a time. Returns as `Cache.fill` does."""
        own = list(chunks[self._world.rank :: self._world.size])
        random.SystemRandom().shuffle(own)
        work: dict[Encoder, list[tuple[Chunk, int]]] = defaultdict(list)
        with progress("Looking for what is missing", len(own)) as advance:
            for chunk in own:
                for encoder, wanted in _by_encoder(chunk).items():
                    if (folder := self._folder(encoder)) not in self._listed:
                        self._listed.add(folder)
                        self.adopt(folder)
                    if missing := self._missing(wanted):
                        work[encoder].append((chunk, len(missing)))
                advance()
        errors: dict[str, MediaError] = {}
        for encoder in sorted(work, key=lambda encoder: encoder.role):
            errors |= self._encode(encoder, work[encoder])
        return errors

    def adopt(self, folder: str) -> None:
        """Takes note of the shards that any job has finished in a folder of the dataset."""
        files = {file.path[len(self.out) + 1 :].replace(os.sep, "/"): file for file in files_in(f"{self.out}/{folder}")}
        new = [name for name in files if name not in self.places and re.search(r"/[0-9a-f]{32}\.safetensors$", name)]
        headers = remote.concurrently(shards.read_places, [files[name] for name in new])
        for name, places in zip(new, headers, strict=True):
            self._note(name, places)

    def put(self, write: Callable[[Path], object], name: str) -> str:
        """Stores the file that `write` makes, and returns its name, in which `{}` becomes the hash of its content."""
        file = partial_name(self._cache.folder.base / name.rpartition("/")[2])
        try:
            try:
                write(file)
            except OSError as error:
                raise self._cache.folder.unwritable(error) from error
            remote.write_file(file, f"{self.out}/{(name := name.format(file_digest(file)))}")
        except OSError as error:
            cause = "there is no such bucket" if isinstance(error, FileNotFoundError) else first_line(error)
            raise ReeltrainError(
                f"--out: cannot write to {self.out} ({error.strerror or cause}). Mend that, and run the same command "
                "again: the finished shards are kept."
            ) from error
        finally:
            file.unlink(missing_ok=True)
        return name

    def _folder(self, encoder: Encoder) -> str:
        """Shards of other weights, or of another decoder, are in another folder, and so are never taken for these."""
        record = self.record(encoder)
        maker = digest_of(record.name, record.digest, record.role != "text" and DECODER_VERSION)
        return f"shards/{re.sub('[^a-zA-Z0-9-]', '_', record.role)}-{maker[:16]}"

    def _note(self, name: str, places: np.ndarray | None) -> None:
        self.places[name] = places
        self._keys.update(() if places is None else places["key"].tolist())

    def _missing(self, wanted: dict[bytes, EncodeRequest]) -> dict[bytes, EncodeRequest]:
        failed = self._cache.undecodable
        return {
            key: one for key, one in wanted.items() if key.rstrip(b"\0") not in self._keys and one.key not in failed
        }

    def _encode(self, encoder: Encoder, work: list[tuple[Chunk, int]]) -> dict[str, MediaError]:
        cache, errors, total = self._cache, dict[str, MediaError](), sum(count for _, count in work)
        announce(encoder, total, self.out)
        with ExitStack() as loaded, progress(f"Encoding {encoder.role}", total) as advance:
            is_loaded = False
            for chunk, count in work:
                wanted = _by_encoder(chunk)[encoder]
                folder = f"{self._folder(encoder)}/{xxhash.xxh3_64_hexdigest(b''.join(wanted))}"
                self.adopt(folder)
                missing, entries, size = self._missing(wanted), dict[bytes, bytes](), 0
                if not is_loaded and (is_loaded := not all(map(cache.has, missing.values()))):
                    loaded.enter_context(on_device(encoder, self._world.device, cache.memory_limit))
                for key, result in cache.encode_each(encoder, missing, self._workers):
                    if isinstance(result, MediaError):
                        errors[missing[key].key] = result
                    else:
                        entries[key] = shards.entry_bytes(result or cache.get(missing[key]))
                        size += len(entries[key])
                    if size >= 2 * SHARD_BYTES:
                        self._write(folder, entries)
                        entries, size = {}, 0
                    advance()
                self._write(folder, entries)
                for _ in range(count - len(missing)):
                    advance()
        return errors

    def _write(self, folder: str, entries: dict[bytes, bytes]) -> None:
        if entries:
            content = shards.shard_bytes(entries)
            name = self.put(lambda file: file.write_bytes(content), f"{folder}/{{}}{shards.SUFFIX}")
            self._note(name, shards.places_in(content))


def _by_encoder(chunk: Chunk) -> dict[Encoder, dict[bytes, EncodeRequest]]:
    requests: dict[Encoder, dict[bytes, EncodeRequest]] = defaultdict(dict)
    for request in chunk():
        requests[request.encoder][shards.entry_key(name_of(request.encoder), request)] = request
    return requests
