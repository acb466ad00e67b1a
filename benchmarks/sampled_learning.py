"""Does a LoRA learn as fast with the sampled attention gradient? python -m benchmarks.sampled_learning [KEY=VALUE]...

A small model first learns pairs of frames of six people in ../shared/actions. LoRAs then learn three other people in
clips of 16 frames, which are 4,096 tokens. The sampled run gets a tenth more steps, and is to end with no more
held-out loss than the exact one. Both see the same clips and noise. The rate decays, or the last loss would waver.
"""

import argparse
from pathlib import Path

import numpy as np

import reeltrain
from benchmarks.quality import HELD_OUT, rows, write_manifest
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows

COMMON = """data.stride=2 data.resolution=64 data.window=random cache.variants=4 train.precision=fp32
    train.compile=false checkpoint.every=null validation.prompts=[] validation.every=1000000"""
BASE = """model.name=tiny model.vae=pixels model.config.patch_size=[1,4,4] model.config.num_layers=4
    model.config.num_attention_heads=2 model.config.ffn_dim=256 model.text_length=16 data.frames=2 train.batch_size=2
    train.steps=1200 optimizer.lr=3e-3"""
LORA = """data.frames=16 data.held_out=0.2 lora.rank=8 train.batch_size=1 optimizer.name=adamw optimizer.lr=6e-4
    optimizer.schedule=linear optimizer.warmup_steps=5 ema.decay=0"""


def train(out: Path, *settings: str) -> RunFolder:
    return RunFolder(reeltrain.train(reeltrain.Recipe.load(None, [*COMMON.split(), *settings, f"out={out}"])))


def held_out(run: RunFolder) -> dict[int, float]:
    return {row["step"]: row["loss"] for row in read_rows(run.held_out)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="For the sampled runs")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/sampled"))
    options = parser.parse_args()
    out, steps = options.out, options.steps
    six, three = (
        write_manifest(out / f"{name}.json", [row for row in rows() if (row["person"] in HELD_OUT) == is_new])
        for name, is_new in (("six", False), ("three", True))
    )
    base = train(out / "base", *BASE.split(), *six)
    print("| Seed | Loss at the start | Exact | Sampled, in 1.1 times the steps | Share | Added variance |")
    for seed in options.seeds:
        lora = [f"model.name={base.final}", *LORA.split(), *three, f"train.seed={seed}"]
        exact = held_out(train(out / f"exact-{seed}", *lora, f"train.steps={steps}"))
        sampled = ["train.attention_gradient=sampled", *options.overrides, f"train.steps={steps * 11 // 10}"]
        run = train(out / "-".join(["sampled", *options.overrides, str(seed)]), *lora, *sampled)
        found, chosen = held_out(run), run.newest().index["run"]["attention_shares"]
        print(
            f"| {seed} | {exact[0]:.6f} | {exact[steps]:.6f} | {found[max(found)]:.6f} | "
            f"{np.mean(chosen['shares']):.2f} | {chosen['variance']:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
