"""Copying files between ranks whose machines share no disk. Where they share one, nothing is sent."""

import os
from collections import deque
from collections.abc import Collection
from itertools import chain, islice
from pathlib import Path

import torch
from torch import distributed

from reeltrain.core.files import atomic_file
from reeltrain.parallel.world import World

_CHUNK_BYTES = 32 << 20


def speaks_for_disk(world: World, folder: Path) -> bool:
    """Whether this is the first rank of its machine to use this folder. It is a collective."""
    places = world.gather([world.rank - world.local_rank, os.path.abspath(folder)])
    return places.index(places[world.rank]) == world.rank


def copy_missing(world: World, folder: Path, offered: Collection[Path], *, receives: bool) -> bool:
    """Gives each rank that `receives` the `offered` files that its own `folder` lacks, in order. It is a collective.

    Returns whether this rank got any. A failure is raised on all ranks.
    """
    if world.size == 1:
        return False
    offers = world.gather(world.together(lambda: {f.relative_to(folder).as_posix(): _stamp(f) for f in offered}))
    lacking = [
        (sender, name)
        for sender, files in enumerate(offers if receives else ())
        for name, stamp in files.items()
        if not ((folder / name).is_file() and _stamp(folder / name) == stamp)
    ]
    failures: list[OSError] = []
    for receiver, wanted in enumerate(world.gather(lacking)):
        for sender, name in wanted:
            if world.rank == sender != receiver:
                _send(world, folder / name, offers[sender][name], receiver, failures)
            elif world.rank == receiver != sender:
                _receive(world, folder / name, offers[sender][name], sender, failures)

    def report() -> None:
        if failures:
            raise failures[0]

    world.together(report)
    return bool(lacking)


def _stamp(file: Path) -> list[int]:
    stat = file.stat()
    return [stat.st_size, stat.st_mtime_ns]


def _chunks(size: int) -> list[int]:
    return [min(_CHUNK_BYTES, size - start) for start in range(0, size, _CHUNK_BYTES)]


def _send(world: World, file: Path, stamp: list[int], receiver: int, failures: list[OSError]) -> None:
    """Sends all the bytes that the receiver waits for, whatever happens, and then whether they are good."""
    for number, size in enumerate(_chunks(stamp[0])):
        chunk = torch.empty(size, dtype=torch.uint8)
        try:
            with open(file, "rb") as stream:
                stream.seek(number * _CHUNK_BYTES)
                if stream.readinto(chunk.numpy().data) < size:
                    raise OSError(f"{file} has changed")
        except OSError as error:
            failures.append(error)
        distributed.send(chunk, receiver, world.control)
    distributed.send(torch.tensor([len(failures)]), receiver, world.control)


def _receive(world: World, file: Path, stamp: list[int], sender: int, failures: list[OSError]) -> None:
    def received(tensor: torch.Tensor) -> torch.Tensor:
        distributed.recv(tensor, sender, world.control)
        return tensor

    sizes = _chunks(stamp[0])
    messages = map(received, chain((torch.empty(size, dtype=torch.uint8) for size in sizes), [torch.tensor([0])]))
    try:
        with atomic_file(file) as partial:
            with open(partial, "wb") as stream:
                for chunk in islice(messages, len(sizes)):
                    stream.write(chunk.numpy().data)
            if next(messages):
                raise OSError(f"rank {sender} cannot read its {file.name}")
            os.utime(partial, ns=(stamp[1], stamp[1]))
    except OSError as error:
        failures.append(error)
        deque(messages, maxlen=0)  # the sender waits until all are taken
