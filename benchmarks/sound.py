"""Is sound learned, and in step with the picture? python -m benchmarks.sound [ltx-2] [minimax-h3] [KEY=VALUE]...

Each clip has one of four colours with a tone of its own, and at one of four moments a flash with a beep. All have the
same caption, so a sample's sound can match its picture only through the network. A small model trains from scratch.
Its audio VAE has random weights and so cannot decode: a sample's sound is that of the clip with the nearest latents.
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import torch

import reeltrain
from reeltrain.core.batch import Batch
from reeltrain.core.example import Example
from reeltrain.core.files import write_json
from reeltrain.data.media.write import Sound, write_video
from reeltrain.parallel.world import ALONE
from reeltrain.recipe.resolve import resolve
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.pipeline import Pipeline, request_maker
from reeltrain.sampling.requests import Request
from reeltrain.training.data import TrainingData
from reeltrain.training.setup import load_data
from tests.families.ltx2.models import audio_parts
from tests.families.minimax.models import audio_vae

FPS, FRAMES, RATE, SAMPLES = 24, 12, 16_000, 64
COLOURS = {280: (200, 30, 30), 520: (30, 200, 30), 800: (30, 30, 200), 1120: (200, 200, 30)}
"""By the pitch of their tone."""
SCENES = list(product(COLOURS, (1, 4, 7, 10)))
KEYS = f"""model.from_scratch=true model.vae=pixels model.text_encoder=words model.text_length=8 data.frames={FRAMES}
    data.resolution=2 train.batch_size=8 train.steps=1500 train.precision=fp32 optimizer.lr=2e-3
    optimizer.schedule=cosine optimizer.betas=[0.9,0.99] optimizer.warmup_steps=50 ema.decay=0.98 checkpoint.every=null
    objective.prediction=clean objective.time_density=uniform objective.shift=8 objective.stratify=true
    validation.prompts=[] sampling.steps=30 sampling.shift=12 sampling.guidance=1 sampling.audio_guidance=1
    sampling.guidance_rescale=0 sampling.modality_guidance=1"""
LTX = {"_class_name": "LTX2VideoTransformer3DModel", "num_layers": 2, "num_attention_heads": 4, "rope_theta": 12.0}
LTX |= {"pos_embed_max_pos": 1, "audio_pos_embed_max_pos": 1}
LTX |= {"attention_head_dim": 24, "cross_attention_dim": 96, "base_height": 32, "base_width": 32}
LTX |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 32}
H3 = {"_class_name": "MiniMaxH3Transformer3DModel", "num_layers": 2, "num_refiner_layers": 0, "hidden_size": 96}
H3 |= {"num_attention_heads": 3, "attention_head_dim": 32, "ffn_dim": 192, "rope_freq_dim": 4, "rope_theta": 100.0}
H3 |= {"freq_dim": 32, "time_embed_hidden_dim": 32, "time_embed_dim": 32}


def write_architectures(folder: Path) -> None:
    """Transformers with no weights, beside audio VAEs with random ones."""
    torch.manual_seed(0)
    for name, config, parts in (("ltx-2", LTX, audio_parts(32)), ("minimax-h3", H3, {"audio_vae": audio_vae(8)})):
        write_json(folder / name / "transformer/config.json", config)
        for role, part in parts.items():
            part.save_pretrained(folder / name / role)


def write_clips(folder: Path) -> None:
    times = np.arange(FRAMES * RATE // FPS) / RATE
    for number, (pitch, flash) in enumerate(SCENES):
        frames = np.full((FRAMES, 16, 16, 3), COLOURS[pitch], np.uint8)
        frames[flash : flash + 2] = 255
        beep = np.sin(2 * np.pi * 1600 * times) * (np.abs(times * FPS - flash - 1) < 1)
        wave = (0.4 * np.sin(2 * np.pi * pitch * times) + 0.5 * beep).astype(np.float32)
        write_video(folder / f"{number:02}.mp4", frames, FPS, Sound(np.stack([wave, wave]), RATE))
        (folder / f"{number:02}.txt").write_text("a clip")


def encoded(data: TrainingData) -> list[torch.Tensor]:
    """The latents of each scene's picture, and those of its sound."""
    requests = [list(data.builder.encodings(data.dataset.example(item, 0)))[-2:] for item in data.dataset.items]
    return [
        torch.stack([data.source.cache.get(one)["mean"] for one in stream]) for stream in zip(*requests, strict=True)
    ]


def standardise(folder: Path, latents: torch.Tensor) -> None:
    """Give the audio VAE the statistics of this data, as a released one has those of its own."""
    import diffusers

    vae = diffusers.AutoModel.from_pretrained(str(folder))
    if "latents_mean" in vae.config:
        old, axes = [torch.tensor(vae.config[f"latents_{key}"]) for key in ("mean", "std")], (0, 1, 2, 4)
    else:
        old, axes = [vae.latents_mean, vae.latents_std], (0, 2, 4)
    new = {
        "latents_mean": old[0] + old[1] * latents.mean(axes).flatten(),
        "latents_std": old[1] * latents.std(axes).flatten(),
    }
    if "latents_mean" in vae.config:
        write_json(
            folder / "config.json", json.loads(vae.to_json_string()) | {key: v.tolist() for key, v in new.items()}
        )
    else:
        vae.load_state_dict({key: value.clone() for key, value in vae.state_dict().items()} | new, assign=True)
        vae.save_pretrained(folder)


def run_case(name: str, folder: Path, overrides: list[str]) -> str:
    places = [f"model.name={folder / name}", f"data.path={folder / 'clips'}", f"cache.dir={folder / 'cache'}"]
    recipe = reeltrain.Recipe.load(None, [*KEYS.split(), *places, f"out={folder / name}-run", *overrides])
    standardise(folder / name / "audio_vae", encoded(load_data(*resolve(recipe)))[1])
    model, data = TrainedModel.open(reeltrain.train(recipe)), load_data(*resolve(recipe))
    pipeline, network = Pipeline(model), model.load(ALONE.device, torch.float32)

    def build(request: Request, example: Example) -> Batch:
        return data.builder.build(example, data.source.cache.get, None)

    clips, pairs = encoded(data), []
    for seed in range(SAMPLES):
        request = request_maker(model).of_keywords({"prompt": "a clip", "seed": seed})
        sample = pipeline.denoise([request], build, lambda _: network)
        pairs.append(
            [SCENES[(own - one).flatten(1).norm(dim=1).argmin()] for own, one in zip(clips, sample, strict=True)]
        )
    tones, beeps = (sum(seen[part] == heard[part] for seen, heard in pairs) for part in (0, 1))
    return f"| {name} | {tones} | {beeps} | {len({seen for seen, _ in pairs})} | {recipe.train.steps:,} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="recipe keys, and the families to run")
    words = parser.parse_args().words
    with tempfile.TemporaryDirectory() as scratch:
        write_architectures(Path(scratch))
        write_clips(Path(scratch) / "clips")
        print(f"| Of {SAMPLES} samples | The colour's tone | The beep with the flash | Scenes, of 16 | Steps |")
        for name in [word for word in words if "=" not in word] or ["ltx-2", "minimax-h3"]:
            print(run_case(name, Path(scratch), [word for word in words if "=" in word]), flush=True)


if __name__ == "__main__":
    main()
