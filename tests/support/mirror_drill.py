"""Taking a run's machine away at a random moment, and going on from its mirror on a new one."""

import re
import shutil
import time
from typing import NamedTuple

from reeltrain.runs.folder import RunFolder
from tests.support.jobs import Job, finish, plain_place
from tests.support.runs import assert_same_run, logged_steps, settings
from tests.support.stores import OFFLINE, Bucket, proxying

STEPS = 12
_KEYS = [f"train.steps={STEPS}", "train.batch_size=2", "ema.decay=0.9", "lora.rank=4", "optimizer.lr=1e-2"]
_KEYS += ["checkpoint.every=2", "checkpoint.keep=2"]
_FAULTS = {"drop": 0.05, "refuse": 0.05, "jitter": 0.02}
_MOST_REQUESTS = 90
"""About as many as a whole run makes."""


class Loss(NamedTuple):
    trained: int
    mirrored: int


def mirrored_steps(bucket):
    return [int(found[1]) for key in bucket.keys("run/") if (found := re.search(r"step-(\d+)/index\.json", key))]


class MirrorDrill:
    """Each machine is a folder with its own copy of the model and the clips, its cache and its run."""

    def __init__(self, model, data, folder, endpoint):
        self._model, self._data, self._endpoint = model, data, endpoint
        finish(1, self._rent(folder / "unbroken"))
        self._unbroken = folder / "unbroken/run"

    def trial(self, folder, random):
        """Loses one machine or two, and finishes on another. Returns the losses."""
        bucket, losses = Bucket(self._endpoint), []
        for number in range(random.choice([1, 1, 2]) + 1)[::-1]:
            machine, first = folder / f"machine-{number}", max(mirrored_steps(bucket), default=0)
            keys = [*self._rent(machine), f"checkpoint.mirror={bucket.url}/run"]
            with proxying(self._endpoint, **_FAULTS, seed=random.random(), status=random.choice([503, 403])) as store:
                place = OFFLINE | {"AWS_ENDPOINT_URL": store.url}
                with Job(1, keys, lambda *ranks, place=place: plain_place(*ranks) | place) as job:
                    if number:
                        trained = self._take_away(job, machine, store, random)
                    else:
                        assert job.exit_codes() == [0], job.output()
                    output = job.output()
            # Leaving the proxy does not wait for the requests that it has taken.
            time.sleep(0.2 * bool(number))
            mirrored = max(mirrored_steps(bucket), default=0)
            assert mirrored >= first, "a mirrored save was lost"
            losses += [Loss(trained, mirrored)] if number else []
        resumed = re.search(r"Resuming from step (\d+)", output)
        assert (int(resumed[1]) if resumed else 0) >= first, output
        assert "Traceback" not in output, output
        assert_same_run(machine / "run", self._unbroken)
        assert sorted(RunFolder(machine / "run").lora_files()) == list(range(2, STEPS + 1, 2))
        assert mirrored_steps(bucket)[-1] == STEPS, output
        assert len(mirrored_steps(bucket)) <= 2
        for name in ("metrics.jsonl", "final/pytorch_lora_weights.safetensors"):
            assert bucket.read(f"run/{name}") == (machine / "run" / name).read_bytes(), name
        for key in bucket.keys("run/"):
            bucket.delete(key)
        return losses

    def _take_away(self, job, machine, store, random):
        """Half of the time the folders go first, under the live process."""
        fatal = random.randrange(_MOST_REQUESTS)
        while job.running and len(store.requests) < fatal:
            time.sleep(0.005)
        time.sleep(random.uniform(0, 0.05))
        trained = logged_steps(machine / "run")
        if random.random() < 0.5:
            shutil.rmtree(machine, ignore_errors=True)
            time.sleep(random.uniform(0, 0.5))
        job.ranks[0].kill()
        job.ranks[0].join()
        shutil.rmtree(machine, ignore_errors=True)
        return trained

    def _rent(self, machine):
        copies = {"model": self._model, "clips": self._data}
        model, data = (
            shutil.copytree(path, machine / name, copy_function=shutil.copy) for name, path in copies.items()
        )
        return settings(model, data, machine / "run", *_KEYS, f"cache.dir={machine / 'cache'}")
