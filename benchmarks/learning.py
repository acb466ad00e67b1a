"""Does every family learn, under every objective? python -m benchmarks.learning [CASE]... [KEY=VALUE]...

Each case trains a small model from scratch on the demo's clips, shrunk to 4 x 8 x 8 pixels, so that a patch holds
fewer values than the network is wide. It reports the held-out loss before and after, and how many of 32 fresh
samples show the colour and direction that their prompt or label asks for. Chance is 2 of 32.
"""

import argparse
import json
import tempfile
from pathlib import Path

import reeltrain
from benchmarks.sound import write_architectures
from reeltrain.cli.demo import SCENES, observe, write_clips
from reeltrain.core.files import write_json

COMMON = """model.vae=pixels data.frames=4 data.stride=2 data.window=first data.resolution=8 data.held_out=0.1
    train.batch_size=8 train.steps=1500 train.precision=fp32 optimizer.lr=1.5e-3 optimizer.schedule=cosine
    optimizer.betas=[0.9,0.99] optimizer.warmup_steps=50 ema.decay=0.98 objective.stratify=true checkpoint.every=null
    validation.prompts=[] validation.every=100000 sampling.steps=20 sampling.guidance=3"""
WORDS = "model.text_encoder=words model.text_length=8"
SMALL = """model.config.num_layers=2 model.config.num_attention_heads=4 model.config.patch_size=2
    model.config.attention_head_dim=%d"""
WAN = "model.name=tiny model.config.patch_size=[1,2,2]"
LATTE = """model.name=latte-s/2 model.config.input_size=8 model.config.num_frames=4 model.config.hidden_size=96
    model.config.num_heads=3 model.config.depth=4 model.config.num_classes=32"""
LATTE_1 = f"model.name=FOLDER/latte-1 model.from_scratch=true {WORDS} {SMALL % 24}"
OPEN_SORA = f"""model.name=opensora-s {WORDS} {SMALL % 30} model.config.use_rope=false model.config.sample_size=[8,8]
    model.config.sample_size_t=4"""
EASYANIMATE = f"model.name=easyanimate-tiny {WORDS} {SMALL % 32}"
OLDER = f"model.from_scratch=true {WORDS} model.config.num_attention_heads=2 model.config.attention_head_dim=32"
V2 = f"model.name=FOLDER/v2 {OLDER} model.config.num_layers=2 model.config.sample_size=8"
V4 = f"model.name=FOLDER/v4 {OLDER} model.config.num_layers=3 model.config.text_len=8 model.config.text_len_t5=8"
UDIT = f"""model.name=udit-s {WORDS} model.config.num_attention_heads=2 model.config.depth=[1,1,1,1,1]
    model.config.patch_size=2 model.config.use_rope=false model.config.sample_size=[8,8] model.config.sample_size_t=4"""
CONTROLLED = f"model.from_scratch=true {WORDS} model.config.patch_size=[1,2,2] train.steps=800"
VACE, FUN = (f"model.name=FOLDER/{name} {CONTROLLED}" for name in ("vace", "fun"))
HUNYUAN = f"model.name=FOLDER/hunyuan model.from_scratch=true {WORDS} {SMALL % 32} train.steps=1000"
SOUNDING = f"model.from_scratch=true {WORDS} sampling.shift=1 objective.shift=1 sampling.guidance_rescale=0"
LTX_2 = f"model.name=FOLDER/ltx-2 {SOUNDING} sampling.modality_guidance=1 train.steps=2000"
H3 = f"model.name=FOLDER/minimax-h3 {SOUNDING} data.stride=null data.fps=24 data.window=spread train.steps=2000"
FLOW = "objective.kind=flow objective.time_density=logit_normal objective.logit_mean=1.2 objective.logit_std=1.5"
DDPM = "objective.kind=ddpm objective.time_density=logit_normal objective.logit_mean=0.3 objective.logit_std=1"
# Predicting noise gives almost no weight to the times at which a clip's layout is decided, unless they are drawn more.
HIGH_NOISE = "objective.beta_range=[1e-4,0.012] objective.logit_mean=1 objective.logit_std=0.8"
VARIANCE = "objective.learned_variance=true"
CASES = {
    "wan-flow-velocity": f"{WAN} {FLOW} objective.prediction=velocity",
    "wan-flow-clean": f"{WAN} {FLOW} objective.prediction=clean",
    "wan-ddpm-noise": f"{WAN} {DDPM} objective.prediction=noise {HIGH_NOISE} train.steps=3000",
    "wan-ddpm-velocity": f"{WAN} {DDPM} objective.prediction=velocity",
    "wan-ddpm-clean": f"{WAN} {DDPM} objective.prediction=clean",
    "latte-learned-variance": f"{LATTE} {DDPM} objective.prediction=velocity {VARIANCE} train.steps=4000",
    "latte-1": f"{LATTE_1} {DDPM} objective.prediction=clean",
    "open-sora-plan": f"{OPEN_SORA} {DDPM} objective.prediction=clean",
    "easyanimate": f"{EASYANIMATE} {FLOW} objective.prediction=clean",
    "easyanimate-v1-v3": f"{V2} {DDPM} objective.prediction=clean objective.logit_mean=0.8 train.steps=4000",
    "easyanimate-v4": f"{V4} {DDPM} objective.prediction=clean",
    "udit": f"{UDIT} {DDPM} objective.prediction=clean train.steps=2000",
    "wan-vace": f"{VACE} {FLOW} objective.prediction=clean objective.shift=2 sampling.shift=2",
    "wan-fun-control": f"{FUN} {FLOW} objective.prediction=clean objective.shift=2 conditioning.first_frame=false "
    "train.steps=1500",
    "hunyuan-video-1.5": f"{HUNYUAN} {FLOW} objective.prediction=clean objective.shift=1 sampling.shift=1",
    "ltx-2": f"{LTX_2} {FLOW} objective.prediction=clean",
    "minimax-h3": f"{H3} {FLOW} objective.prediction=clean",
}


def write_older_architectures(folder: Path) -> None:
    """Configs with no weights, of EasyAnimate's two older networks."""
    pixart = {"_class_name": "Transformer3DModel", "norm_type": "ada_norm_single", "basic_block_type": "motionmodule"}
    write_json(folder / "v2/config.json", pixart | {"motion_module_kwargs": {"num_attention_heads": 2}})
    write_json(folder / "v4/config.json", {"_class_name": "HunyuanTransformer3DModel", "pooled_projection_dim": 32})


def write_control_architectures(folder: Path) -> None:
    """Configs with no weights, of the size of `tiny`."""
    sizes = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 512, "freq_dim": 32}
    write_json(folder / "vace/config.json", {"_class_name": "WanVACETransformer3DModel", "vace_layers": [0], **sizes})
    channels = {"in_channels": 52, "out_channels": 16}
    write_json(folder / "fun/config.json", {"_class_name": "WanTransformer3DModel", **channels, **sizes})


def write_inputs(folder: Path) -> None:
    """The demo's clips, with a label for each scene, and the bare architectures of Latte-1 and others."""
    write_clips(folder, takes=8)
    rows = [
        f"{'-'.join(scene)}-{take}.mp4,{scene.caption},{label}"
        for label, scene in enumerate(SCENES)
        for take in range(8)
    ]
    (folder / "clips.csv").write_text("\n".join(["path,caption,label", *rows]))
    config = {"_class_name": "LatteTransformer3DModel", "norm_type": "ada_norm_single", "attention_bias": True}
    config |= {"sample_size": 8, "video_length": 4, "norm_elementwise_affine": False, "activation_fn": "gelu"}
    (folder / "latte-1").mkdir(exist_ok=True)
    (folder / "latte-1/config.json").write_text(json.dumps(config))
    hunyuan = {"_class_name": "HunyuanVideo15Transformer3DModel", "task_type": "t2v", "num_refiner_layers": 1}
    write_json(folder / "hunyuan/config.json", hunyuan | {"rope_axes_dim": [8, 12, 12], "rope_theta": 16.0})
    write_older_architectures(folder)
    write_control_architectures(folder)
    write_architectures(folder)


def run_case(name: str, folder: Path, overrides: list[str]) -> str:
    keys = [key.replace("FOLDER", str(folder)) for key in f"{COMMON} {CASES[name]}".split()]
    places = [f"data.path={folder / 'clips.csv'}", f"cache.dir={folder / 'cache'}", f"out={folder / name}"]
    recipe = reeltrain.Recipe.load(None, keys + places + overrides)
    run = reeltrain.train(recipe)
    first, *_, last = (json.loads(line)["loss"] for line in (run / "held_out.jsonl").read_text().splitlines())
    model, right = reeltrain.load(run), 0
    for label, scene in enumerate(SCENES):
        request = {"label": label} if "num_classes" in CASES[name] else {"prompt": scene.caption}
        frames = model.sample(**request, seed=1000 + label).frames.repeat(4, axis=1).repeat(4, axis=2)
        right += observe(frames) == (scene.colour, scene.direction)
    return f"| {name} | {first:.3f} | {last:.4f} | {right} of 32 | {recipe.train.steps:,} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"recipe keys, and cases out of: {', '.join(CASES)}")
    words = parser.parse_args().words
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        print("| Case | Held-out loss before | After | Right | Steps |\n|---|---|---|---|---|")
        for name in [word for word in words if "=" not in word] or CASES:
            print(run_case(name, Path(scratch), [word for word in words if "=" in word]), flush=True)


if __name__ == "__main__":
    main()
