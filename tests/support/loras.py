"""LoRA files as other tools write them, and the weights that reeltrain makes of them."""

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from reeltrain.families.wan.loading import from_original

Q = "blocks.0.attn1.to_q.weight"


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 4


def write(file, tensors, header=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, file, header)
    return file


def plain_lora(file, stem="diffusion_model.blocks.0.self_attn.q", *, rank=2, seed=0, header=None, more=None):
    """Writes a LoRA for one square layer, and returns what it adds to the weight."""
    down, up = random(rank, 24, seed=seed), random(24, rank, seed=seed + 100)
    write(file, {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up} | (more or {}), header)
    return up @ down


def speed_up(file, seed=0):
    """Has every kind of key that LightX2V's files have, on layers with and without the run's adapter."""
    sizes = {
        "blocks.0.self_attn.q.diff_b": (24,),
        "blocks.1.self_attn.norm_k.diff": (24,),
        "blocks.1.diff_m": (1, 6, 24),
        "blocks.1.ffn.0.diff": (40, 24),
        "patch_embedding.diff": (24, 16, 1, 2, 2),
        "head.head.lora_down.weight": (2, 24),
        "head.head.lora_up.weight": (64, 2),
    }
    more = {f"diffusion_model.{key}": random(*size, seed=seed + n) for n, (key, size) in enumerate(sizes.items())}
    plain_lora(file, seed=seed, more=more)
    return file


def header_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def weights_of(model, folder="transformer"):
    return load_file(model / folder / "diffusion_pytorch_model.safetensors")


def plus(weights, deltas):
    return weights | {name: weights[name] + delta for name, delta in deltas.items()}


def exported(command, folder, source, *arguments):
    """The weights that `export` merges, under diffusers' names."""
    file = folder / "exported.safetensors"
    code, _, errors = command("export", source, *arguments, "--format", "original", "--out", file)
    assert code == 0, errors
    return {from_original(name): weight.clone() for name, weight in load_file(file).items()}
