"""Killing a run at a random moment, resuming it, and comparing it with an unbroken one."""

import time

from tests.support.jobs import Job, finish
from tests.support.runs import assert_same_run, settings

STEPS = 8
MOMENTS = ("any time", "cache write", "save", "pruning")
_KEYS = [f"train.steps={STEPS}", "train.batch_size=3", "ema.decay=0.9", "lora.rank=4", "optimizer.lr=1e-2"]
_KEYS += ["checkpoint.every=1", "checkpoint.keep=1"]


def in_flight(folder):
    """What the files show to be under way. A checkpoint that is being pruned has a hidden name, like a new one."""
    hidden = list(folder.glob("run/checkpoints/.partial-*"))
    try:
        complete = [path.stat().st_mtime_ns for path in folder.glob("run/checkpoints/step-*/index.json")]
        written = [file.stat().st_mtime_ns for path in hidden for file in path.iterdir()]
    except FileNotFoundError:
        return None
    if len(complete) > 1 or (complete and written and min(written) < complete[0]):
        return "pruning"
    return "save" if hidden else "cache write" if any(folder.glob("cache/**/.partial-*")) else None


class Drill:
    def __init__(self, model, data, folder, ranks):
        self._model, self._data, self._ranks = model, data, ranks
        finish(ranks, self._keys(folder / "warm-up"))
        started = time.monotonic()
        finish(ranks, self._keys(folder / "unbroken"))
        self._unbroken, self._seconds = folder / "unbroken/run", time.monotonic() - started

    def kill_and_resume(self, folder, moment, random):
        """Return what the kill interrupted, or None if the run ended first."""
        victim = random.randrange(self._ranks)
        fatal_write = {victim: random.randint(1, 10 // self._ranks)} if moment == "cache write" else {}
        with Job(self._ranks, self._keys(folder), fatal_writes=fatal_write) as job:
            if moment == "any time":
                time.sleep(random.uniform(0, self._seconds))
            elif moment == "cache write":
                job.ranks[victim].join()
            else:
                job.wait_for_step(folder / "run", random.randrange(1, STEPS))
                while job.running and in_flight(folder) != moment:
                    pass
                time.sleep(random.uniform(0, 0.01) * (moment == "save"))
            job.ranks[victim].kill()
            # Until the ranks have met, only a launcher can tell a dead one from a late one.
            have_met = (folder / "cache").exists()
            codes = job.exit_codes(60 if have_met else 1)
            assert not (have_met and None in codes), "a rank went on waiting for the one that died"
            interrupted = in_flight(folder) or "other work"
        finish(self._ranks, self._keys(folder))
        assert_same_run(folder / "run", self._unbroken)
        files = [f"loras/step-{step}.safetensors" for step in range(1, STEPS + 1)]
        assert all((folder / "run" / name).exists() for name in [*files, "final/pytorch_lora_weights.safetensors"])
        assert [path.name for path in (folder / "run/checkpoints").iterdir()] == [f"step-{STEPS:08d}"]
        return interrupted if any(codes) else None

    def _keys(self, folder):
        layout = [f"parallel.shard={self._ranks}", f"cache.dir={folder / 'cache'}"]
        return settings(self._model, self._data, folder / "run", *_KEYS, *layout)
