"""`plan`'s peak of tensors against a real run's, for every family: python -m benchmarks.plan_accuracy

The real figure is the allocator's own, as torch's profiler or CUDA reports it. It also times the plan of Wan 14B.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import reeltrain
from benchmarks.work import DEVICE, HARDWARE
from reeltrain.planning.gpus import find_target
from reeltrain.planning.plan import make_plan
from reeltrain.recipe.resolve import resolve
from tests.support.clips import write_clip
from tests.support.configs import write_wan_configs
from tests.support.memory import tensor_memory

COMMON = """model.vae=pixels data.frames=8 data.stride=1 data.resolution=48 train.steps=2 validation.prompts=[]
    ema.decay=0.9 optimizer.lr=1e-4 checkpoint.background=false"""
TEXT = "model.text_encoder=words model.text_length=16 model.config.patch_size=4"
SIZE = "model.config.num_layers=6 model.config.num_attention_heads=4 model.config.attention_head_dim=%d"
FAMILIES = {
    "Wan": f"model.name=tiny {TEXT} {SIZE % 64} model.config.ffn_dim=1024 model.config.patch_size=[1,4,4]",
    "Latte": "model.name=latte-s/4 model.config.input_size=48 model.config.num_frames=8 model.config.depth=6",
    "Latte-1": f"model.name=FOLDER/latte-1 model.from_scratch=true {TEXT} {SIZE % 64}",
    "Open-Sora-Plan": f"model.name=opensora-s {TEXT} {SIZE % 60}",
    "EasyAnimate": f"model.name=easyanimate-tiny {TEXT} {SIZE % 64}",
}
SETTINGS = {
    "full, none": "train.recompute=none",
    "full, all, 2 passes": "train.recompute=all train.batch_size=2 train.micro_batch_tokens=1",
    "LoRA, keep_attention": "train.recompute=keep_attention",
    "LoRA, all, int8": "train.recompute=all model.quantize=int8",
}


def error_of_plan(keys: list[str]) -> str:
    recipe, family = resolve(reeltrain.Recipe.load(None, keys))
    planned = sum(make_plan(recipe, family, find_target(recipe, None, None)).stages()["training"].values())
    with tensor_memory(DEVICE) as measured:
        reeltrain.train(reeltrain.Recipe.load(None, keys))
    return f"{planned / measured.peak - 1:+.1%} of {measured.peak / 2**20:.0f} MiB"


def main() -> None:
    print(f"{HARDWARE}\n| Family | {' | '.join(SETTINGS)} |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_clip(folder / "0.mp4", None, frames=8, size=(64, 64), fps=8)
        (folder / "clips.csv").write_text(f"path,caption,label\n0.mp4,{'cat ' * 20},0\n")
        (folder / "latte-1").mkdir()
        config = {"_class_name": "LatteTransformer3DModel", "norm_type": "ada_norm_single", "attention_bias": True}
        config |= {"sample_size": 48, "video_length": 8, "norm_elementwise_affine": False, "activation_fn": "gelu"}
        (folder / "latte-1/config.json").write_text(json.dumps(config))
        common = [
            *COMMON.split(),
            f"data.path={folder / 'clips.csv'}",
            f"cache.dir={folder / 'cache'}",
            "train.batch_size=1",
        ]
        for name, scratch_model in FAMILIES.items():
            errors = []
            for number, (title, keys) in enumerate(SETTINGS.items()):
                trained = [f"model.name={folder / name / '0/final'}", "lora.rank=16"]
                model = trained if "LoRA" in title else scratch_model.replace("FOLDER", scratch).split()
                errors.append(error_of_plan([*common, *model, *keys.split(), f"out={folder / name / str(number)}"]))
            print(f"| {name} | {' | '.join(errors)} |", flush=True)

        started, model = time.monotonic(), write_wan_configs(folder / "14B", "14B")
        arguments = ["plan", "--model", str(model), "--device", "4090", "data.resolution=512"]
        subprocess.run([sys.executable, "-m", "reeltrain", *arguments], check=True)
        print(f"The plan of Wan 14B took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
