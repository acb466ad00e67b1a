"""Does a LoRA learn a person, and not their actions? python -m benchmarks.identity BASE [KEY=VALUE]...

BASE is a run on the first eight people of ../shared/actions, which is trained for `--minutes` if it is not there. A
LoRA with a trigger word then sees the ninth jump and wave one hand, and is asked for them bending and waving both.

A sample shows the person whose real clip, of any action, has the nearest median frame. Its action is judged as in
`benchmarks.quality`, by a classifier that never saw the ninth person. The drift is the mean difference in grey levels
from the base model's video of the same seed, for prompts without the trigger word.
"""

import argparse
from pathlib import Path

import numpy as np

import reeltrain
from benchmarks import quality
from reeltrain.export.exporting import export_model
from reeltrain.runs.trained import TrainedModel

PERSON, TRIGGER = "person9", "ohwx"
SEEN, UNSEEN = ("jack", "wave1"), ("bend", "wave2")
LORA = f"""data.trigger={TRIGGER} train.steps=300 train.batch_size=8 lora.rank=16 optimizer.lr=2e-3"""
CASES = {"A LoRA": [], "With prior preservation": ["losses.preservation.class_word=someone"]}


def appearance(video: np.ndarray) -> np.ndarray:
    return np.median(video, axis=0).ravel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="For the LoRAs")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("runs/identity"), help="For the LoRAs, and sheets of samples")
    options = parser.parse_args()
    rows, common, base = quality.rows(), quality.COMMON.split(), options.out / "base"
    if not options.base.exists():
        eight = quality.write_manifest(options.out / "eight.json", [row for row in rows if row["person"] != PERSON])
        quality.train_for(options.minutes, [*common, *eight, f"out={options.base}"])
    if not base.exists():
        export_model(TrainedModel.open(options.base), base, "model", "fp32", 1.0)
    ninth = [row for row in rows if row["person"] == PERSON and row["label"] in SEEN]
    data = quality.write_manifest(options.out / "ninth.json", ninth)

    looks = np.stack([appearance(window) for row in rows for window in quality.windows(row)])
    real = quality.real_clips()
    others = real.of(set(real.people) - {PERSON})
    judge, captions = quality.ridge(others.features, others.actions), {row["label"]: row["caption"] for row in rows}
    actions = np.tile(UNSEEN, 8)
    triggered, plain = [f"{TRIGGER}, {captions[action]}" for action in actions], list(captions.values()) * 4
    before = np.stack(quality.generate(reeltrain.load(base), plain, options.out / "base-plain.png")).astype(int)

    def report(name: str, seed: object, source: Path) -> None:
        model = reeltrain.load(source)
        videos = quality.generate(model, triggered, source.with_name(f"{source.name}-triggered.png"))
        is_person = np.array([real.people[np.square(looks - appearance(v)).sum(1).argmin()] == PERSON for v in videos])
        is_action = judge(quality.detector().features(videos)) == actions
        after = np.stack(quality.generate(model, plain, source.with_name(f"{source.name}-plain.png")))
        counts = " | ".join(f"{hits.sum()} of {len(hits)}" for hits in (is_person, is_action, is_person & is_action))
        print(f"| {name} | {seed} | {counts} | {np.abs(after - before).mean():.1f} |", flush=True)

    print("| Model | Seed | The person | The action | Both | Drift |\n|---|---|---|---|---|---|")
    report("The base", "", base)
    for number, (name, keys) in enumerate(CASES.items()):
        for seed in options.seeds:
            out = options.out / f"lora-{number}-{seed}"
            settings = [*common, f"model.name={base}", *data, *LORA.split(), *keys, *options.overrides]
            report(
                name,
                seed,
                reeltrain.train(reeltrain.Recipe.load(None, [*settings, f"train.seed={seed}", f"out={out}"])),
            )


if __name__ == "__main__":
    main()
