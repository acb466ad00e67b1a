"""The LoRA step of another trainer, in a process of its own, so that it may have its own environment.

For each line of its input it makes a step, and answers with its seconds. For "memory", it answers with the peak of its
tensors, and for "profile" with a step's kernels.
Latents and text are already encoded and on the device, and every block is recomputed.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from benchmarks.profiles import start_profile
from tests.support.memory import tensor_memory

Network = tuple[nn.Module, Callable[[Tensor, Tensor, Tensor], Tensor]]


def plain_network(work: dict[str, Any], dtype: torch.dtype) -> Network:
    """As diffusers' example scripts train: fp32 adapters, under autocast."""
    import peft
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": work["heads"], "ffn_dim": work["ffn"], "text_dim": work["text_width"]}
    network = WanTransformer3DModel(**sizes, num_layers=work["layers"]).to(dtype)
    network.requires_grad_(False).enable_gradient_checkpointing()
    targets = r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"
    network.add_adapter(peft.LoraConfig(r=work["rank"], lora_alpha=work["rank"], target_modules=targets))
    for weight in network.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data

    def predict(noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        with torch.autocast(noisy.device.type, dtype, enabled=dtype != torch.float32):
            return network(noisy, timestep, text).sample

    return network, predict


def diffsynth_network(work: dict[str, Any], dtype: torch.dtype) -> Network:
    """As DiffSynth's Wan trainer does: its own network and forward function, with everything in one format."""
    if torch.version.cuda is None:  # its data code imports torchvision, whose usual build needs these on a CPU's torch
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import peft
    from diffsynth.models.wan_video_dit import WanModel
    from diffsynth.pipelines.wan_video import model_fn_wan_video

    sizes = {"dim": 128 * work["heads"], "num_heads": work["heads"], "ffn_dim": work["ffn"], "freq_dim": 256}
    sizes |= {"in_dim": 16, "out_dim": 16, "text_dim": work["text_width"], "num_layers": work["layers"]}
    network = WanModel(**sizes, eps=1e-6, patch_size=(1, 2, 2), has_image_input=False)
    targets = ["q", "k", "v", "o", "ffn.0", "ffn.2"]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=work["rank"], lora_alpha=work["rank"], target_modules=targets), network
    )
    network.to(dtype)

    def predict(noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        inputs = {"latents": noisy, "timestep": timestep.to(dtype), "context": text}
        return model_fn_wan_video(network, **inputs, use_gradient_checkpointing=True)

    return network, predict


def trainer(work: dict[str, Any]) -> Callable[[], float]:
    """A function that makes one step, and returns its seconds."""
    device, dtype = torch.device(work["device"]), getattr(torch, work["dtype"])
    with device:
        network, predict = {"plain": plain_network, "diffsynth": diffsynth_network}[work["peer"]](work, dtype)
    for block in network.blocks if work["compiled"] else ():
        block.compile()
    weights = [weight for weight in network.to(device).parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4)
    if device.type == "cuda":  # the weights were made in fp32
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    latents = torch.randn(1, 16, *work["latents"], device=device)
    text = torch.randn(1, work["prompt"], work["text_width"], device=device, dtype=dtype)
    text = nn.functional.pad(text, (0, 0, 0, work["text_length"] - work["prompt"]))

    def step() -> float:
        started = time.perf_counter()
        noise, share = torch.randn_like(latents), torch.rand(1, device=device)
        prediction = predict(((1 - share) * latents + share * noise).to(dtype), share * 1000, text)
        loss = nn.functional.mse_loss(prediction.float(), noise - latents)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - started

    return step


def main() -> None:
    work, answers, step = json.loads(sys.argv[1]), sys.stdout, None
    sys.stdout = sys.stderr  # libraries print
    for line in sys.stdin:
        if line.strip() == "memory":
            step = None
            with tensor_memory(torch.device(work["device"])) as memory:
                step = trainer(work)
                step(), step()
            print(memory.peak, file=answers, flush=True)
        elif line.strip() == "profile":
            device, step = torch.device(work["device"]), step or trainer(work)
            finish = start_profile(device)
            step()
            peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else psutil.Process().memory_info().rss
            print(json.dumps(finish() | {"peak_memory": peak}), file=answers, flush=True)
        else:
            step = step or trainer(work)
            print(json.dumps({"step_seconds": step()}), file=answers, flush=True)


if __name__ == "__main__":
    main()
