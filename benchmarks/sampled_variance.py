"""The variance that the sampled attention gradient adds on a released model: python -m benchmarks.sampled_variance

The model is V-JEPA 2 (ViT-L, 24 layers) at 4,096 tokens, on windows of ../shared/clips. The gradient is that of a
LoRA's up matrices at zero, for giving a clean clip's features from a noised one. Shares are chosen as in a run, on two
clips, and judged on others. It takes about an hour of one CPU core, and 12 GB.
"""

import argparse
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel

from reeltrain.data.cache.config import default_folder
from reeltrain.model.attention import attention
from reeltrain.model.sampled.backward import cost
from reeltrain.model.sampled.sampler import AttentionSampler
from reeltrain.model.sampled.shares import Measurement

MODEL = "facebook/vjepa2-vitl-fpc16-256-ssv2"
CLIPS = sorted((Path(__file__).resolve().parents[2] / "shared" / "clips").glob("*.mp4"))
FRAMES, SIDE, TOKENS, RANK = 32, 256, 4096, 16
NOISE_LEVELS = (0.3, 0.6, 0.45, 0.7, 0.2, 0.5)
CHOOSING = 2


def pixels(number: int) -> Tensor:
    """The start of each video, and then the middle of each."""
    with av.open(str(CLIPS[number % len(CLIPS)])) as file:
        frames = [frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24") for frame in file.decode(video=0)]
    start = number // len(CLIPS) * (len(frames) // 2)
    clip = torch.from_numpy(np.stack(frames[start : start + FRAMES])).permute(0, 3, 1, 2) / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return ((clip - mean) / deviation)[None]


def attend(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> tuple[Tensor, None]:
    mixed = attention(*(part.transpose(1, 2) for part in (query, key, value)))
    return mixed.unflatten(2, (query.shape[1], -1)), None


def add_lora(layer: nn.Linear) -> Tensor:
    down, up = torch.randn(layer.in_features, RANK) / layer.in_features**0.5, torch.zeros(RANK, layer.out_features)
    layer.register_forward_hook(lambda _, inputs, output: output + inputs[0] @ down @ up)
    return up.requires_grad_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--judged", type=int, default=3, choices=range(2, 5), help="How many clips judge the shares")
    parser.add_argument("--share", type=float, nargs="+", help="Choose none, and judge these: one, or one a layer")
    options = parser.parse_args()
    torch.manual_seed(0)
    AttentionInterface.register("reeltrain", attend)
    encoder = AutoModel.from_pretrained(MODEL, attn_implementation="reeltrain").encoder.requires_grad_(False).eval()
    ups = [[add_lora(each) for each in layer.modules() if isinstance(each, nn.Linear)] for layer in encoder.layer]
    sampler, losses = AttentionSampler(len(ups), always=bool(options.share)), dict[int, Tensor]()

    @torch.no_grad()
    def features(number: int) -> Tensor:
        if not (file := default_folder() / "benchmarks" / f"vjepa-{number}.safetensors").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file({"features": encoder(pixels(number)).last_hidden_state}, file)
        return load_file(file)["features"]

    def loss(number: int) -> Tensor:
        if number not in losses:
            losses.clear()  # a graph takes 9 GB
            target, clip = features(number), pixels(number)
            noise = torch.randn(clip.shape, generator=torch.Generator().manual_seed(number))
            sampler.begin_pass([(number,)])
            found = encoder(clip.lerp(noise, NOISE_LEVELS[number])).last_hidden_state
            losses[number] = (found - target).square().mean()
        return losses[number]

    def gradient(number: int) -> list[Tensor]:
        found = iter(torch.autograd.grad(loss(number), [up for own in ups for up in own], retain_graph=True))
        return [torch.cat([next(found).flatten() for _ in own]) for own in ups]

    with sampler.installed(encoder.layer):
        shares = np.broadcast_to(options.share or 1.0, len(ups)).tolist()
        if not options.share:
            measurement = Measurement(sampler, gradient, CHOOSING, torch.device("cpu"))
            shares, variance = measurement.choose(lambda share: cost(share, TOKENS, "cpu") < 1)
            print(f"Shares: {shares}\nMean share {np.mean(shares):.3f}; added variance {variance:.3f} where chosen")
        exact, errors = [], []
        for number in range(CHOOSING, CHOOSING + options.judged):
            sampler.shares = [1.0] * len(shares)
            exact.append(torch.cat(gradient(number)).double())
            sampler.shares = shares
            errors.append(float((torch.cat(gradient(number)) - exact[-1]).square().sum()))
            print(f"Clip {number}: squared error {errors[-1]:.4g}, squared norm {exact[-1].square().sum():.4g}")
            if len(exact) > 1:
                added = np.mean(errors) / float(torch.stack(exact).var(0).sum())
                print(f"Added variance on {len(exact)} other clips: {added:.3f} of that between them")


if __name__ == "__main__":
    main()
