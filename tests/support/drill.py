"""Killing or disturbing a run at a random moment, resuming it, and comparing it with an unbroken one."""

import shutil
import signal
import time
from contextlib import suppress

import psutil

from reeltrain.runs.folder import RunFolder
from tests.support.jobs import Job, finish
from tests.support.runs import assert_same_run, logged_steps, settings

STEPS = 8
MOMENTS = ("any time", "cache write", "save", "pruning")
FAULTS = ("full disk", "hang-up", "moved run", "deleted cache", "lost index", "replaced clip")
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

    def disturb_and_resume(self, folder, fault, random):
        """Return the fault, or None if the run ended first."""
        run, data = folder / "run", shutil.copytree(self._data, folder / "clips")
        keys = [*self._keys(folder), f"data.path={data}", "checkpoint.keep=2"]
        with Job(self._ranks, keys) as job:
            if fault == "replaced clip":
                struck = self._replace_a_clip(job, folder, random)
            else:
                job.wait_for_step(run, random.randrange(3, STEPS - 2))
                time.sleep(random.uniform(0, 0.02))
                struck = self._strike(job, run, fault, random)
            codes = job.exit_codes(120)
            output = "".join(map(job.output, range(self._ranks)))
        assert "Traceback" not in output, output
        if fault == "hang-up":
            assert set(codes) in ({129}, {0}), output
            assert RunFolder(run).steps()[-1] == logged_steps(run)
        elif fault == "lost index":
            steps = RunFolder(run).steps()
            struck = struck and len(steps) > 1
            if struck:
                (RunFolder(run).checkpoint_path(steps[-1]) / "index.json").unlink()
        elif fault != "replaced clip":
            assert codes == [0] * self._ranks, output
        finish(self._ranks, keys)
        assert_same_run(run, self._unbroken)
        assert (run / "final/pytorch_lora_weights.safetensors").exists()
        return fault if struck else None

    def _strike(self, job, run, fault, random):
        """With the ranks frozen, so that the fault lands where it was aimed."""
        ranks = [psutil.Process(rank.pid) for rank in job.ranks]
        for rank in ranks:
            rank.suspend()
        struck = logged_steps(run) < STEPS - 1
        if struck and fault == "full disk":
            for rank in ranks:
                rank.rlimit(psutil.RLIMIT_FSIZE, (random.choice([0, 1000, 5000]), psutil.RLIM_INFINITY))
        elif struck and fault in ("hang-up", "lost index"):
            for rank in ranks:
                rank.send_signal(signal.SIGHUP if fault == "hang-up" else signal.SIGKILL)
        elif struck:
            moved = run if fault == "moved run" else run.parent / "cache"
            moved.rename(run.parent / "elsewhere")
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.resume()
        if struck and fault == "full disk":
            time.sleep(random.uniform(0.02, 0.1))
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        return struck

    def _replace_a_clip(self, job, folder, random):
        """While the cache fills. A new run on the clip that was there before must not get the other's latents."""
        clip, other = random.sample(["0.mp4", "1.mp4"], 2)
        while job.running and not any(folder.glob("cache/*/entries/text/*")):
            time.sleep(0.001)
        shutil.copy(self._data / other, folder / "new.mp4").replace(folder / "clips" / clip)
        struck = len(list(folder.glob("cache/*/entries/latents/*/*"))) < 5
        assert job.exit_codes() == [0] * self._ranks, job.output()
        shutil.copy(self._data / clip, folder / "clips" / clip)
        shutil.rmtree(folder / "run")
        return struck

    def _keys(self, folder):
        layout = [f"parallel.shard={self._ranks}", f"cache.dir={folder / 'cache'}"]
        return settings(self._model, self._data, folder / "run", *_KEYS, *layout)
