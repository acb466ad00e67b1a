"""Does a LoRA learn a person, and not their actions? python -m benchmarks.identity BASE [KEY=VALUE]...

BASE is a run on the first eight people of ../shared/actions, which is trained for `--minutes` if it is not there. Half
of its captions say who is seen, as those of a real base model do. A LoRA with a trigger word then sees the ninth jump
and wave one hand, and is asked for them bending and waving both.

A sample shows the person whose real clip, of any action, has the nearest median frame. Its action is judged as in
`benchmarks.quality`, by a classifier that never saw the ninth person. The drift is the mean difference in grey levels
from the base model's video of the same seed, for prompts without the trigger word.
"""

import argparse
from pathlib import Path

import numpy as np

import reeltrain
from benchmarks import quality
from reeltrain.results.export.model import export_model
from reeltrain.results.trained import TrainedModel

PERSON, TRIGGER = "person9", "ohwx"
MINUTES = 12
SEEN, UNSEEN = ("jack", "wave1"), ("bend", "wave2")
BASE = "model.vae=dct model.config.num_layers=4 model.config.num_attention_heads=4 model.config.ffn_dim=512"
LORA = f"data.trigger={TRIGGER} train.steps=300 train.batch_size=8 lora.rank=16 optimizer.lr=2e-3"
# One latent frame shows who it is, and too little of what they do to overwrite the base model's actions.
SHORT = "data.frames=4 lora.rank=2 train.steps=150"
CASES = {
    "Whole clips, rank 16": "",
    "4 frames, rank 2": SHORT,
    "With prior preservation": f"{SHORT} losses.preservation.class_word=someone losses.preservation.weight=0.3",
}


def appearance(video: np.ndarray) -> np.ndarray:
    return np.median(video, axis=0).ravel()


def lora_keys(run: Path, minutes: float, out: Path) -> list[str]:
    """Of a LoRA on the ninth person, over an export of `run` in `out`/base."""
    rows, common = quality.rows(), quality.COMMON.split()
    if not run.exists():
        eight = [row | {"caption": [row["caption"], f"{row['person']}, {row['caption']}"]} for row in rows]
        data = quality.write_manifest(out / "eight.json", [row for row in eight if row["person"] != PERSON])
        quality.train_for(minutes, [*common, *BASE.split(), *data, f"out={run}"])
    if not (out / "base").exists():
        export_model(TrainedModel.open(run), out / "base", "model", "fp32", 1.0)
    ninth = [row for row in rows if row["person"] == PERSON and row["label"] in SEEN]
    return [*common, f"model.name={out / 'base'}", *quality.write_manifest(out / "ninth.json", ninth), *LORA.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="For the LoRAs")
    parser.add_argument("--minutes", type=float, default=MINUTES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("runs/identity"), help="For the LoRAs, and sheets of samples")
    options = parser.parse_args()
    rows, base = quality.rows(), options.out / "base"
    common = lora_keys(options.base, options.minutes, options.out)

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
        both = ((is_person & is_action)[actions == action] for action in UNSEEN)
        counts = " | ".join(f"{hits.sum()} of {len(hits)}" for hits in (is_person, is_action, *both))
        print(f"| {name} | {seed} | {counts} | {np.abs(after - before).mean():.1f} |", flush=True)

    print("| Model | Seed | The person | The action | Both, bending | Both, waving | Drift |\n" + "|---" * 7 + "|")
    report("The base", "", base)
    for number, (name, keys) in enumerate(CASES.items()):
        for seed in options.seeds:
            out = options.out / f"lora-{number}-{seed}"
            recipe = reeltrain.Recipe.load(
                None, [*common, *keys.split(), *options.overrides, f"train.seed={seed}", f"out={out}"]
            )
            report(name, seed, reeltrain.train(recipe))


if __name__ == "__main__":
    main()
