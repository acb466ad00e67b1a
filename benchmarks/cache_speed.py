"""What the cache saves, at Wan 1.3B's real sizes: python -m benchmarks.cache_speed [--diffsynth PYTHON]

It times filling the cache against stock calls of the VAE and the text encoder, and then a 30-layer step with a warm
cache against the originals' way, which encodes at every step. To spare memory, umT5-XXL's 24 layers share one
layer's weights, on both sides. Loading weights is not timed.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from torch import nn
from transformers import UMT5Config, UMT5EncoderModel

import reeltrain
from benchmarks.work import DEVICE, DIFFSYNTH_HELP, HARDWARE, PRECISION, PROMPT, peer, spread, write_work
from reeltrain.nn.precision import DTYPES
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.training.preparation import prepare
from tests.support.configs import UMT5_XXL
from tests.support.models import word_tokenizer
from tests.support.runs import metrics

SIZE, LAYERS = (256, 256), 30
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
    pixels = torch.rand(1, 3, 17, *SIZE)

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
    prepared = prepare(*resolve(recipe), World(DEVICE))
    deepened(prepared.family.text_encoder.load(DEVICE))
    prepared.family.autoencoder.load(DEVICE)
    for encoding in prepared.encodings():
        prepared.supply.cache.key(encoding)  # hashing the encoders' files is part of loading them
    started = time.perf_counter()
    prepared.fill_cache(World(DEVICE))
    seconds = time.perf_counter() - started
    shutil.rmtree(folder / "filled")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--diffsynth", help=f"{DIFFSYNTH_HELP}; without it, the plain loop is the original")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    seconds: dict[str, list[float]] = {name: [] for name in ("stock encoding", "filling", "peer's step", "our step")}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        keys, encode = write_work(folder, LAYERS, SIZE), stock_encoding(folder)
        original = (
            peer("diffsynth", LAYERS, SIZE, arguments.diffsynth) if arguments.diffsynth else peer("plain", LAYERS, SIZE)
        )
        for number in range(1, arguments.rounds + 1):
            seconds["stock encoding"].append(encode())
            seconds["filling"].append(fill_seconds(keys, folder))
            seconds["peer's step"] += [original.ask("step")["step_seconds"]]
            run = reeltrain.train(
                reeltrain.Recipe.load(None, [*keys, f"out={folder / 'run'}", f"train.steps={number}"])
            )
            seconds["our step"].append(metrics(run, "step_seconds")[-1])
    print(HARDWARE, *(f"{name}: {spread(times)}" for name, times in seconds.items()), sep="\n")
    stock, filling, theirs, ours = map(statistics.median, seconds.values())
    print(f"Filling the cache: {stock / filling:.2f} times as fast")
    print(f"Samples per second with a warm cache: {(stock + theirs) / ours:.2f} times as many")


if __name__ == "__main__":
    main()
