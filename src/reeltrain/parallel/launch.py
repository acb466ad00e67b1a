"""Joining the job that torchrun, `accelerate launch` or SLURM's srun has started, and ending one that hangs."""

import faulthandler
import logging
import os
import re
import secrets
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch import distributed

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.devices import find_device
from reeltrain.parallel.world import World

logger = logging.getLogger(__name__)


PATIENCE = timedelta(days=30)
"""The timeout of groups that wait for slow work. A dying rank still ends the wait, by closing its sockets."""
_TIMEOUT_MARGIN = timedelta(minutes=1)  # lets our own watchdog, which writes the stacks, go first
_LOST_PEER = re.compile("(closed|reset) by (remote )?peer|broken pipe|remote process exited", re.IGNORECASE)


def place_in_job() -> World:
    """Returns this process's ranks from the launcher's environment, without joining the job."""
    env = os.environ
    if "WORLD_SIZE" in env and "RANK" in env:
        return World(
            rank=int(env["RANK"]),
            size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            ranks_on_host=int(env.get("LOCAL_WORLD_SIZE", 1)),
        )
    # The step's count, not the job's: a plain command in a batch script is one process however many were reserved.
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        on_host = -(-size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
        return World(
            rank=int(env["SLURM_PROCID"]), size=size, local_rank=int(env["SLURM_LOCALID"]), ranks_on_host=on_host
        )
    return World()


def collective_timeout(config: ParallelConfig) -> timedelta:
    return timedelta(minutes=config.timeout_minutes) + _TIMEOUT_MARGIN


@contextmanager
def join(config: ParallelConfig, device_name: str) -> Iterator[World]:
    place = place_in_job()
    for key in ("shard", "sequence"):
        if place.size % (group := getattr(config, key)):
            raise ReeltrainError(
                f"parallel.{key}={group} does not divide the number of processes, which is {place.size}. Lower it, or "
                f"start a multiple of it: torchrun --nproc-per-node {group} -m reeltrain train ..."
            )
    device = find_device(device_name, place.local_rank)
    if place.size == 1:
        with _group_of_one() if config.sharded else nullcontext():
            yield World(device)
        return
    backend, timeout = choose_backend(config, device), collective_timeout(config)
    store = _store(place)
    distributed.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout)
    try:
        sequence_group = distributed.new_subgroups(config.sequence, timeout=timeout)[0] if config.sequence > 1 else None
        control = distributed.new_group(backend="gloo", timeout=PATIENCE)
        # NCCL takes its buffers at a group's first use, which should come before free memory is measured.
        for members in dict.fromkeys([None, sequence_group]):
            distributed.all_reduce(torch.zeros(1, device=device), group=members)
        world = replace(place, device=device, sequence=config.sequence, sequence_group=sequence_group, control=control)
        with _heartbeat(store, world, 60 * config.timeout_minutes):
            yield world
    except RuntimeError as error:  # an orderly shutdown would wait for ranks that are stuck in a collective
        if _LOST_PEER.search(str(error)):
            raise ReeltrainError(
                "Another rank has failed or was killed, so this one stops too. An error of its own is in its output "
                "and in the run's logs/ folder. The same command resumes from the last checkpoint."
            ) from error
        raise
    distributed.destroy_process_group()


@contextmanager
def _heartbeat(store: distributed.Store, world: World, seconds: float) -> Iterator[None]:
    """Ends the job if a machine is cut off. That closes no socket, so a wait for slow work would never end.

    The first rank of each machine counts in the store, and watches the count of another.
    """
    firsts = [] if world.ranks_on_host == world.size else world.gather(world.local_rank == 0)
    ring = [rank for rank, is_first in enumerate(firsts) if is_first]
    if len(ring) < 2 or world.rank not in ring:
        yield
        return
    watched, pause = ring[ring.index(world.rank) - 1], min(seconds / 10, 10)
    ended, silent_pauses = threading.Event(), 0

    def beat() -> None:
        nonlocal silent_pauses
        last = None
        while not ended.wait(pause):
            with suppress(RuntimeError):  # a store that is out of reach is silence too
                store.add(f"beats/{world.rank}", 1)
                if last != (last := store.add(f"beats/{watched}", 0)):
                    silent_pauses = 0

    def watch() -> None:
        nonlocal silent_pauses
        while not ended.wait(pause):  # pauses are counted, so that a suspended job does not look silent
            if (silent_pauses := silent_pauses + 1) * pause > seconds + _GRACE_SECONDS:
                logger.error("The machine of rank %d has not answered for parallel.timeout_minutes.", watched)
                os._exit(1)

    threads = [threading.Thread(target=each, name="reeltrain-heartbeat", daemon=True) for each in (beat, watch)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        threads[0].join(_GRACE_SECONDS)


@contextmanager
def _group_of_one() -> Iterator[None]:
    """FSDP offloads only within a process group. One rank sends nothing, so it needs no NCCL, which Windows lacks."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            store = distributed.FileStore(os.path.join(folder, "store"), 1)
            distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        except RuntimeError as error:
            raise ReeltrainError(
                f"parallel.offload_optimizer needs torch's gloo backend, which does not start ({first_line(error)}). "
                "Set GLOO_SOCKET_IFNAME to a network interface, or save VRAM with optimizer.name=adamw_8bit instead."
            ) from error
        try:
            yield
        finally:
            distributed.destroy_process_group()


def choose_backend(config: ParallelConfig, device: torch.device) -> str:
    if device.type == "cpu":
        return "gloo"
    if device.type != "cuda" or distributed.is_nccl_available():
        return f"cpu:gloo,{device.type}:{distributed.get_default_backend_for_device(device)}"
    if config.sharded or config.sequence > 1:
        raise ReeltrainError(
            "On several GPUs, parallel.shard, parallel.sequence and parallel.offload_optimizer need NCCL, which this "
            "build of torch lacks, as all do on Windows. Remove those keys, use one GPU, or run under WSL 2."
        )
    logger.warning("This build of torch has no NCCL, so the GPUs exchange gradients through gloo, which is slower.")
    return "gloo"


def _store(place: World) -> distributed.Store:
    store = _job_store(place)
    return distributed.PrefixStore(f"reeltrain/{agree_on_attempt(store, place)}", store)


def agree_on_attempt(store: distributed.Store, place: World) -> str:
    """Returns a fresh key prefix for this attempt, since the store outlives restarts and holds stale addresses.

    torchrun's restart count will not do: a node whose workers did not fail restarts without counting.
    """
    nonce = secrets.token_hex(8)
    if place.rank:
        store.set(f"reeltrain/asking/{place.rank}", nonce)
        attempt = store.get(f"reeltrain/answer/{nonce}").decode()
        store.set(f"reeltrain/{attempt}/heard/{place.rank}", "")
        return attempt
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]  # not in torch's stubs
    for rank in range(1, place.size):
        while not store.check([f"reeltrain/{nonce}/heard/{rank}"]):  # the question may be an earlier attempt's
            if time.monotonic() > deadline:
                raise ReeltrainError(f"Rank {rank} has not joined the job. Look at its output.")
            store.set(f"reeltrain/answer/{store.get(f'reeltrain/asking/{rank}').decode()}", nonce)
            time.sleep(0.002)
    return nonce


@cache
def _job_store(place: World) -> distributed.Store:
    if "MASTER_ADDR" not in os.environ and "SLURM_STEP_NODELIST" in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        hosts = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        os.environ["MASTER_ADDR"] = hosts[0]
    if "SLURM_JOB_ID" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000))
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ReeltrainError("WORLD_SIZE is set, but MASTER_ADDR or MASTER_PORT is not. Start the job with torchrun.")
    return next(distributed.rendezvous("env://", place.rank, place.size))[0]


_GRACE_SECONDS = 5.0  # lets the other ranks write their stacks before the launcher ends them


class Watchdog:
    """Ends a hung job, after writing every thread's stack. It is off without a `log`, as for a single process."""

    def __init__(self, minutes: float, log: Path | None) -> None:
        self._seconds = 60 * minutes
        self._deadline: float | None = None
        if log is not None:
            threading.Thread(target=self._watch, args=(log,), name="reeltrain-watchdog", daemon=True).start()

    @contextmanager
    def expecting_progress(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self._seconds
        try:
            yield
        finally:
            self._deadline = None

    def _watch(self, log: Path) -> None:
        while (deadline := self._deadline) is None or time.monotonic() < deadline:
            time.sleep(min(self._seconds / 10, 1.0))
        logger.error(
            "No progress for %g minutes, so the job has hung. Each rank's stack is in %s. If steps really take this "
            "long, raise parallel.timeout_minutes.",
            self._seconds / 60,
            log.parent,
        )
        with open(log, "a", encoding="utf-8") as file:
            faulthandler.dump_traceback(file)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)  # the main thread is stuck where no exception can reach it
