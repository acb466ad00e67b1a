"""Jobs whose ranks are real processes, forked from one that has done the slow imports. No launcher watches them."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.support.ranks import ENVIRONMENT, free_port
from tests.support.runs import logged_steps


def _die_at_cache_write(count):
    """An entry is written too quickly to be caught from outside."""
    writes = itertools.count(1)

    def watch(event, arguments):
        if event == "os.rename" and "/cache/" in str(arguments[1]) and next(writes) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def _rank_main(arguments, environment, output, fatal_write):
    from reeltrain.cli.app import main

    if fatal_write:
        _die_at_cache_write(fatal_write)
    os.environ.update(environment)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    sys.argv = ["reeltrain", *arguments]
    main()


def plain_place(rank, ranks):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}


class Job:
    def __init__(self, ranks, overrides, place=plain_place, fatal_writes=None, command="train"):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preloaded"])
        self._outputs = tempfile.TemporaryDirectory()
        common = os.environ | ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.ranks = []
        for rank in range(ranks):
            environment = {name: str(value) for name, value in (common | place(rank, ranks)).items()}
            arguments = (
                [command, *map(str, overrides)],
                environment,
                f"{self._outputs.name}/{rank}",
                (fatal_writes or {}).get(rank),
            )
            self.ranks.append(context.Process(target=_rank_main, args=arguments))
            self.ranks[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        """Whatever still runs gets SIGKILL."""
        for rank in self.ranks:
            rank.kill()
            rank.join()
        self._outputs.cleanup()

    @property
    def running(self):
        return all(rank.is_alive() for rank in self.ranks)

    def output(self, rank=0):
        return Path(self._outputs.name, str(rank)).read_text()

    def wait_for_step(self, run, step):
        while logged_steps(run) < step:
            assert self.running, self.output()
            time.sleep(0.005)

    def exit_codes(self, seconds=240):
        """None for a rank that is still running by then."""
        for rank in self.ranks:
            rank.join(seconds)
        return [rank.exitcode for rank in self.ranks]


def finish(ranks, overrides, **options):
    with Job(ranks, overrides, **options) as job:
        assert job.exit_codes() == [0] * ranks, [job.output(rank) for rank in range(ranks)]
