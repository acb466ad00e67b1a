"""Runs each frozen encoder once for each input."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
import xxhash

from reeltrain.core.encoder import Encoder, EncodeRequest, Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.core.progress import count_of, progress
from reeltrain.core.threads import prefetch, side_by_side
from reeltrain.data.cache.folder import CacheFolder, Memo, read_entry, write_entry
from reeltrain.data.media.read import DECODER_VERSION
from reeltrain.data.media.source import MediaError
from reeltrain.data.remote import concurrently
from reeltrain.encoders.placing import on_device
from reeltrain.parallel.world import World

logger = logging.getLogger(__name__)

_Key = TypeVar("_Key")
_KEPT_IN_MEMORY_BYTES = 256 << 20
_FILES_AT_ONCE = 8  # one core hashes more slowly than a fast disk reads
_IN_WORDS = {"latents": ("clip", "VAE"), "text": ("caption", "text encoder"), "audio": ("soundtrack", "audio VAE")}


class Stored(Protocol):
    """Entries that were made elsewhere: a dataset of latents."""

    def has(self, request: EncodeRequest) -> bool: ...

    def get(self, request: EncodeRequest) -> Tensors | None: ...

    def digest_of(self, encoder: Encoder) -> str | None: ...


class Cache:
    def __init__(self, folder: CacheFolder, memory_limit: float = math.inf, stored: Sequence[Stored] = ()) -> None:
        self.folder = folder
        self.stored = stored
        """They are asked before the folder, whose keys need the encoders' weights."""
        self.memory_limit = memory_limit
        self.needed: set[str] = set()
        """The keys of everything that `fill` was asked for."""
        self.undecodable: set[str] = set()
        """The `EncodeRequest.key` of each input that does not decode, and for which a run takes a stand-in."""
        self._digests = Memo(folder.memos / "models")
        self._identities: dict[Encoder, str] = {}
        self._in_memory: dict[tuple[Encoder, str], Tensors] = {}
        self._room = _KEPT_IN_MEMORY_BYTES
        self._rebuilding = threading.Lock()

    def digest_of_files(self, files: Iterable[Path]) -> str:
        return digest_of(side_by_side(self._digests.digest, files, _FILES_AT_ONCE))

    def digest_of_file(self, file: Path) -> str:
        return self._digests.digest(file)

    def stored_digest(self, encoder: Encoder) -> str | None:
        """Returns the hash of the weights that made the stored entries, which need not be here."""
        return next(filter(None, (stored.digest_of(encoder) for stored in self.stored)), None)

    def reload_digests(self) -> None:
        """Loads the hashes that another rank has computed."""
        self._digests.reload()

    def key(self, encoding: EncodeRequest) -> str:
        encoder = encoding.encoder
        if encoder not in self._identities:
            decoder = [] if encoder.role == "text" else [DECODER_VERSION]
            self._identities[encoder] = digest_of(encoder.settings(), self.digest_of_files(encoder.files()), *decoder)
        return xxhash.xxh3_128_hexdigest((self._identities[encoder] + encoding.key).encode(errors="surrogatepass"))

    def has(self, encoding: EncodeRequest) -> bool:
        return self.is_stored(encoding) or self.folder.entry(encoding.encoder.role, self.key(encoding)).exists()

    def is_stored(self, encoding: EncodeRequest) -> bool:
        return any(stored.has(encoding) for stored in self.stored)

    def fill(self, encodings: Iterable[EncodeRequest], workers: int, world: World) -> dict[str, MediaError]:
        """Encode what is missing, with one encoder in memory at a time. Returns the errors, by `EncodeRequest.key`."""
        missing: dict[Encoder, dict[str, EncodeRequest]] = defaultdict(dict)
        seen = set()
        for encoding in filterfalse(self.is_stored, encodings):
            if (key := self.key(encoding)) not in seen and not self.has(encoding):
                missing[encoding.encoder][key] = encoding
            seen.add(key)
        self.needed |= seen
        if world.size > 1:
            for encoder, wanted in missing.items():
                self._encode_all(encoder, {key: wanted[key] for key in wanted if world.owns(key)}, world, workers)
            # What is still missing after this did not decode, or belongs to a machine with a cache of its own.
            world.wait()
        errors: dict[str, MediaError] = {}
        for encoder, wanted in missing.items():
            errors |= self._encode_all(encoder, wanted, world, workers)
        return errors

    def get(self, encoding: EncodeRequest) -> Tensors:
        """Returns the cached tensors, which callers must not change. A damaged or lost entry is encoded again."""
        if (name := (encoding.encoder, encoding.key)) in self._in_memory:
            return self._in_memory[name]
        if not (tensors := next(filter(None, (stored.get(encoding) for stored in self.stored)), None)):
            path = self.folder.entry(encoding.encoder.role, self.key(encoding))
            tensors = read_entry(path) or self._rebuild(encoding, path)
        if (size := sum(tensor.nbytes for tensor in tensors.values())) <= self._room:
            self._room -= size
            self._in_memory[name] = tensors
        return tensors

    def read_ahead(self, encodings: Iterable[EncodeRequest]) -> Callable[[EncodeRequest], Tensors]:
        """Returns `get`, having fetched the stored entries among these all at once: a step waits for one request."""
        if not self.stored:
            return self.get
        wanted = {(each.encoder, each.key): each for each in encodings if self.is_stored(each)}
        ready = dict(zip(wanted, concurrently(self.get, wanted.values()), strict=True))
        return lambda encoding: ready.get((encoding.encoder, encoding.key)) or self.get(encoding)

    def encode_each(
        self, encoder: Encoder, wanted: Mapping[_Key, EncodeRequest], workers: int
    ) -> Iterator[tuple[_Key, Tensors | MediaError | None]]:
        """Yields each key with its tensors or its error, or with None if it is cached. The encoder must be loaded."""

        def load(key: _Key) -> Any:
            try:
                # Another run may be filling the same cache.
                return None if self.has(wanted[key]) else wanted[key].load()
            except MediaError as error:
                return error

        for key, value in zip(wanted, prefetch(load, wanted, workers), strict=True):
            yield key, value if value is None or isinstance(value, MediaError) else encode_finite(encoder, value)

    def _encode_all(
        self, encoder: Encoder, wanted: dict[str, EncodeRequest], world: World, workers: int
    ) -> dict[str, MediaError]:
        if not (wanted := {key: encoding for key, encoding in wanted.items() if not self.has(encoding)}):
            return {}
        announce(encoder, len(wanted), str(self.folder.root))
        errors = {}
        with (
            on_device(encoder, world.device, self.memory_limit),
            progress(f"Caching {encoder.role}", len(wanted)) as advance,
        ):
            for key, result in self.encode_each(encoder, wanted, workers):
                if isinstance(result, MediaError):
                    errors[wanted[key].key] = result
                elif result is not None:
                    self._store(self.folder.entry(encoder.role, key), result)
                advance()
        return errors

    def _rebuild(self, encoding: EncodeRequest, path: Path) -> Tensors:
        encoder = encoding.encoder
        with self._rebuilding:
            if tensors := read_entry(path):
                return tensors
            logger.warning("The cache entry %s is damaged or gone. Encoding it again.", path)
            # The device may be full with the run, and a slow repair is better than a lost run.
            with on_device(encoder, torch.device("cpu")):
                tensors = encode_finite(encoder, encoding.load())
            try:
                self._store(path, tensors)
            except ReeltrainError as error:
                logger.warning("%s Training goes on.", error)
            return tensors

    def _store(self, path: Path, tensors: Tensors) -> None:
        try:
            write_entry(path, tensors)
        except OSError as error:
            raise self.folder.unwritable(error) from error


def announce(encoder: Encoder, count: int, place: str) -> None:
    thing, tool = _IN_WORDS.get(encoder.role, ("input", f"{encoder.role} encoder"))
    logger.info("Encoding %s with the %s, into %s.", count_of(count, thing), tool, place)


def encode_finite(encoder: Encoder, value: Any) -> Tensors:
    tensors = encoder.encode(value)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ReeltrainError(
            f"The encoder of {encoder.role} gave NaN or infinity. "
            "Set model.vae_precision and model.text_encoder_precision to fp32, and check the model's files."
        )
    return tensors
