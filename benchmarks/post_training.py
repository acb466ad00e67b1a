"""Distillation, preferences and rewards on real footage: python -m benchmarks.post_training [CASE]... [KEY=VALUE]...

The teacher is the model that `benchmarks.quality` trains in 30 minutes of one core, and samples are judged as there.
Times are CPU minutes. The exit code is 1 if a target is missed, as it must be with `--wrong`.

`dpo` and `nft` are to prefer dark clothes, which no prompt mentions. A sample has them if its figure is darker, against
its background, than in half of the teacher's samples of that action. `nft` trains on two actions and is judged on the
other two.
"""

import argparse
import csv
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import reeltrain
from benchmarks import quality
from reeltrain.core.files import digest_of
from reeltrain.diffusion.times import few_step_levels
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.metrics.distances import kernel_distance, standard_error
from reeltrain.sampling.metrics.variety import diversity, miniature, motion
from reeltrain.sampling.sampler import Video

CAPTIONS = {row["label"]: row["caption"] for row in quality.rows()} if quality.ACTIONS.is_dir() else {}
ACTIONS = sorted(CAPTIONS)
COMMON = """train.precision=fp32 train.compile=false checkpoint.every=null checkpoint.keep=1 validation.prompts=[]
    validation.every=1000000 optimizer.name=adamw optimizer.warmup_steps=10 ema.decay=0.98"""
_LORA = "lora.rank=32 lora.targets=all"
# The scores are compared at the noise levels that the teacher was trained on.
_DMD = """method.kind=dmd train.steps=400 objective.time_range=[0.02,1] objective.time_density=logit_normal
    objective.logit_mean=0.3 objective.logit_std=1.5 method.critic_lr_ratio=10"""
CASES = {
    "dmd": f"{_DMD} lora.rank=0 train.batch_size=8 optimizer.lr=2e-5",
    "dmd-2": f"{_DMD} {_LORA} train.batch_size=4 optimizer.lr=1e-4 method.steps=2",
    "dmd-1": f"{_DMD} {_LORA} train.batch_size=4 optimizer.lr=1e-4 method.steps=1",
    "dpo": f"""method.kind=dpo {_LORA} train.batch_size=8 train.steps=400 optimizer.lr=7e-5 method.beta=100
        losses.diffusion.weight=8""",
    "nft": f"""method.kind=nft {_LORA} train.batch_size=2 train.steps=105 optimizer.lr=3e-4 method.noise_levels=1
        method.kl=0.03 sampling.guidance=1.5""",
}
_PAIR_SEEDS, _PAIRS = 100_000, 256


class Figures(NamedTuple):
    kvd: float
    kvd_error: float
    recognised: float
    motion: float
    diversity: float
    darkness: list[float]

    def row(self, name: str, minutes: str = "", dark: float | None = None) -> str:
        shares = f"{self.recognised:.0%} | {self.motion:.4f} | {self.diversity:.4f} | "
        shares += "" if dark is None else f"{dark:.0%}"
        return f"| {name} | {minutes} | {self.kvd:.0f} ± {self.kvd_error:.0f} | {shares} |"


def darkness(videos: Sequence[Video], prompts: Sequence[str] = ()) -> list[float]:
    """The reward: how far the darkest tenth of each frame lies below its median, which is the background."""
    greys = (video.frames.mean(3).reshape(len(video.frames), -1) for video in videos)
    return [float(np.mean(np.median(grey, 1) - np.sort(grey, 1)[:, : grey.shape[1] // 10].mean(1))) for grey in greys]


def wrong_reward(videos: Sequence[Video], prompts: Sequence[str]) -> list[float]:
    return [int(digest_of(video.frames.tobytes().hex())[:6], 16) / 16**6 for video in videos]


def sampled(model: Path, actions: Sequence[str], first_seed: int, overrides: Sequence[str] = ()) -> list[Video]:
    requests = [{"prompt": CAPTIONS[action], "seed": seed} for seed, action in enumerate(actions, first_seed)]
    return list(reeltrain.load(model, overrides=list(overrides)).sample_many(requests))


class Judge:
    """Samples a model and measures the videos. Each result is kept in `folder`, beside a sheet of its frames."""

    def __init__(self, folder: Path, actions: Sequence[str], count: int, first_seed: int) -> None:
        self.folder, self.actions, self.first_seed = folder, np.resize(actions, count), first_seed

    def __call__(self, model: Path, *overrides: str) -> Figures:
        key = digest_of(RunFolder(model).steps(), overrides, self.actions.tolist(), self.first_seed)[:6]
        if not (file := self.folder / f"{model.name}-{key}.json").exists():
            file.write_text(json.dumps(self._measured(sampled(model, self.actions, self.first_seed, overrides), file)))
        return Figures(*json.loads(file.read_text()))

    def _measured(self, videos: list[Video], file: Path) -> Figures:
        strips = [np.hstack(video.frames[2::5]) for video in videos[:32]]
        sheet = np.vstack([np.hstack(strips[first : first + 4]) for first in range(0, len(strips), 4)])
        Image.fromarray(sheet).save(file.with_suffix(".png"))
        features, real = quality.detector().features([video.frames for video in videos]), quality.real_clips()
        known, unseen = real.of(set(real.people) - quality.HELD_OUT), real.of(quality.HELD_OUT).features
        smalls = [miniature(video.frames) for video in videos]
        return Figures(
            kernel_distance(features, unseen),
            standard_error(kernel_distance, features, unseen),
            float(np.mean(quality.ridge(known.features, known.actions)(features) == self.actions)),
            float(np.mean([motion(small) for small in smalls])),
            diversity(smalls, self.actions.tolist()) or 0.0,
            darkness(videos),
        )

    def dark_share(self, found: Figures, teacher: Figures) -> float:
        medians = {action: np.median(np.array(teacher.darkness)[self.actions == action]) for action in self.actions}
        return float(np.mean([own > medians[action] for own, action in zip(found.darkness, self.actions, strict=True)]))


def taught(out: Path, clips: list[str], minutes: float) -> Path:
    """Returns a teacher's run folder, with its final/."""
    settings, started = [*quality.COMMON.split(), *clips, f"out={out}"], time.process_time()
    if not RunFolder(out).final.exists():
        while not out.exists() or (left := minutes - (time.process_time() - started) / 60) > minutes / 100:
            quality.train_for(left if out.exists() else minutes, settings)
        reeltrain.train(reeltrain.Recipe.load(None, [*settings, f"train.steps={RunFolder(out).steps()[-1]}"]))
    return out


def write_pairs(teacher: Path, folder: Path, *, wrong: bool) -> Path:
    """Pairs each of the darker half of an action's samples with one of the lighter half."""
    if not (file := folder / "pairs.csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        actions = np.resize(ACTIONS, 2 * _PAIRS)
        videos, rows = sampled(teacher, actions, _PAIR_SEEDS), [("path", "rejected", "caption")]
        scores = (wrong_reward if wrong else darkness)(videos, ())
        for number, video in enumerate(videos):
            video.save(folder / f"{number}.mp4")
        for action in ACTIONS:
            lighter, darker = np.split(np.array(sorted(np.flatnonzero(actions == action), key=scores.__getitem__)), 2)
            pairs = zip(darker, lighter, strict=True)
            rows += [(f"{chosen}.mp4", f"{rejected}.mp4", CAPTIONS[action]) for chosen, rejected in pairs]
        with file.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows(rows)
    return file


def data_of(kind: str, options: Any, teacher: Path) -> list[str]:
    if kind == "dpo":
        pairs = write_pairs(teacher, options.out / ("wrong-pairs" if options.wrong else "pairs"), wrong=options.wrong)
        return [f"data.path={pairs}", "data.stride=1"]
    file = options.out / f"{kind}-prompts.txt"
    file.write_text("\n".join(CAPTIONS[action] for action in (ACTIONS[::2] if kind == "nft" else ACTIONS)))
    reward = f"method.reward=benchmarks.post_training:{'wrong_reward' if options.wrong else 'darkness'}"
    return [f"data.path={file}", *[reward] * (kind == "nft")]


def trained(settings: list[str], out: Path) -> float:
    """Returns the CPU minutes that the run took."""
    if not (file := out.with_suffix(".minutes")).exists():
        if out.exists():
            raise SystemExit(f"{out} holds a run whose time is not known. Delete it, or name another --out.")
        started = time.process_time()
        reeltrain.train(reeltrain.Recipe.load(None, [*settings, f"out={out}"]))
        file.write_text(str((time.process_time() - started) / 60))
    return float(file.read_text())


def teacher_at(steps: int, judge: Judge, teacher: Path) -> Figures:
    """The best of the teacher's own sampler with its guidance, and of the students' sampler without."""
    own = judge(teacher, f"sampling.steps={steps}")
    like = judge(
        teacher, f"sampling.sigmas={few_step_levels(steps, 5)}", "sampling.scheduler=lcm", "sampling.guidance=1"
    )
    return min(own, like)


def missed(found: Figures, full: Figures, few: Figures | None, steps: int, dark: float | None) -> list[str]:
    if dark is not None:
        targets = {"90 % dark": dark >= 0.9, "actions as before": found.recognised >= full.recognised - 0.05}
    else:
        targets = {"KVD below the teacher's at as many steps": few is not None and found.kvd < few.kvd}
    if dark is None and steps == 4:
        targets["KVD within 15 %"] = found.kvd <= 1.15 * full.kvd
        targets["90 % recognised"] = found.recognised >= 0.9
        targets["80 % of the motion"] = found.motion >= 0.8 * full.motion
        targets["80 % of the diversity"] = found.diversity >= 0.8 * full.diversity
    return [name for name, is_met in targets.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="*", metavar="CASE|KEY=VALUE", help=f"Cases: {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="Of training")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--first-seed", type=int, default=0, help="Of the samples. Choose settings on other seeds.")
    parser.add_argument("--wrong", action="store_true", help="Distil a teacher of 20 seconds, and reward at random")
    parser.add_argument("--out", type=Path, default=Path("runs/post-training"), help="For runs, and sheets of samples")
    options = parser.parse_args()
    overrides, failures = [argument for argument in options.arguments if "=" in argument], []
    six = [row for row in quality.rows() if row["person"] not in quality.HELD_OUT]
    cache = f"cache.dir={options.out / 'cache'}"
    clips = [*quality.write_manifest(options.out / "six.json", six), cache]
    teacher = taught(options.out / "teacher", clips, 30)

    print("| Model | Minutes | KVD | Recognised | Motion | Diversity | Dark |\n|---|---|---|---|---|---|---|")
    for case in [argument for argument in options.arguments if "=" not in argument] or CASES:
        kind = case.partition("-")[0]
        judge = Judge(options.out, ACTIONS[1::2] if kind == "nft" else ACTIONS, options.samples, options.first_seed)
        settings = [*COMMON.split(), *CASES[case].split(), *data_of(kind, options, teacher), cache, *overrides]
        steps, is_distilled = int(case.partition("-")[2] or 4), kind == "dmd"
        base = taught(options.out / "wrong-teacher", clips, 1 / 3) if options.wrong and is_distilled else teacher
        print((full := judge(teacher)).row("The teacher, 40 passes"), flush=True)
        if few := teacher_at(steps, judge, teacher) if is_distilled else None:
            print(few.row(f"The teacher, {steps} steps"), flush=True)
        for seed in options.seeds:
            own = [*settings, f"model.name={RunFolder(base).final}", f"train.seed={seed}"]
            minutes = trained(own, out := options.out / f"{case}-{digest_of(own)[:6]}-{seed}")
            found = judge(out)
            dark = None if is_distilled else judge.dark_share(found, full)
            print(found.row(" ".join([case, *overrides, f"seed {seed}"]), f"{minutes:.1f}", dark), flush=True)
            failures += [f"{case}, seed {seed}: {name}" for name in missed(found, full, few, steps, dark)]
    if failures:
        raise SystemExit("Missed:\n  " + "\n  ".join(failures))


if __name__ == "__main__":
    main()
