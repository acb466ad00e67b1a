"""What the cache saves, at Wan 1.3B's real sizes: python -m benchmarks.cache_speed [--diffsynth PYTHON]

It times filling the cache against stock calls of the VAE and the text encoder, and then a 30-layer step with a warm
cache against the originals' way, which encodes at every step. To spare memory, umT5-XXL's 24 layers share one
layer's weights, on both sides. Loading weights is not timed.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from torch import nn
from transformers import UMT5Config, UMT5EncoderModel

import reeltrain
from benchmarks.work import DEVICE, DIFFSYNTH_HELP, HARDWARE, PRECISION, PROMPT, Work, Worker, peer, spread, write_work
from reeltrain.model.precision import DTYPES
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.training.data import read_data
from tests.support.configs import UMT5_XXL
from tests.support.models import word_tokenizer

WORK = Work(30, 17, 256, 256)
TEXT_PRECISION = "fp32" if PRECISION == "fp32" else "bf16"


def deepened(encoder: nn.Module) -> nn.Module:
    encoder.encoder.block = nn.ModuleList([encoder.encoder.block[0]] * UMT5_XXL["num_layers"])
    return encoder


def stock_encoding(folder: Path) -> Callable[[], float]:
    config = UMT5Config(**UMT5_XXL | {"vocab_size": 40, "num_layers": 1}, feed_forward_proj="gated-gelu")
    text_encoder, vae = UMT5EncoderModel(config).eval(), AutoencoderKLWan().eval()
    for name, part in (("text", text_encoder), ("text", word_tokenizer()), ("vae", vae)):
        part.save_pretrained(folder / name)
    pipeline = WanPipeline(word_tokenizer(), deepened(text_encoder).to(DTYPES[TEXT_PRECISION]), vae, None).to(DEVICE)
    pixels = torch.rand(1, 3, WORK.frames, WORK.height, WORK.width)

    @torch.no_grad()
    def encode() -> float:
        started = time.perf_counter()
        pipeline.encode_prompt(PROMPT, do_classifier_free_guidance=False, max_sequence_length=512)[0].cpu()
        vae.encode(pixels.to(DEVICE)).latent_dist.mode().cpu()
        return time.perf_counter() - started

    return encode


def fill_seconds(keys: list[str], folder: Path) -> float:
    """With decoding the video and writing the entries."""
    own = [f"model.text_encoder={folder / 'text'}", f"model.vae={folder / 'vae'}", f"cache.dir={folder / 'filled'}"]
    recipe = reeltrain.Recipe.load(None, [*keys, *own, f"model.text_encoder_precision={TEXT_PRECISION}"])
    data = read_data(*resolve(recipe), World(DEVICE))
    deepened(data.family.text_encoder.load(DEVICE))
    data.family.autoencoder.load(DEVICE)
    for encoding in data.encodings():
        data.source.cache.key(encoding)  # hashing the encoders' files is part of loading them
    started = time.perf_counter()
    data.source.cache.fill(data.encodings(), recipe.data.workers, World(DEVICE))
    seconds = time.perf_counter() - started
    shutil.rmtree(folder / "filled")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--diffsynth", help=f"{DIFFSYNTH_HELP}; without it, the plain loop is the original")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    kind, python = ("diffsynth", arguments.diffsynth) if arguments.diffsynth else ("plain", sys.executable)
    print(f"{HARDWARE}\n| Stock encoding | Filling | The original's step | Our step |")
    fill_ratios, sample_ratios = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        keys, encode = write_work(folder, WORK), stock_encoding(folder)
        run = [*keys, f"out={folder / 'run'}", "train.compile=false"]
        for _ in range(arguments.rounds):
            stock, filling = encode(), fill_seconds(keys, folder)
            # One after the other, since two such models need more memory than a small machine has.
            theirs = peer(kind, WORK, python).one_step()
            ours = Worker(sys.executable, "stepper", run).one_step()
            print(f"| {stock:.1f} s | {filling:.1f} s | {theirs:.1f} s | {ours:.1f} s |", flush=True)
            fill_ratios.append(stock / filling)
            sample_ratios.append((stock + theirs) / ours)
    print(f"Filling the cache, times as fast: {spread(fill_ratios)}")
    print(f"Samples per second with a warm cache, times as many: {spread(sample_ratios)}")


if __name__ == "__main__":
    main()
