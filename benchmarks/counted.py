"""One Wan block's forward and backward pass, ours or the peer's, as `counting` sees it."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import reeltrain
from benchmarks.counting import CPU, Counting, Tally, counting
from benchmarks.peers import plain_network
from reeltrain.core.batch import Batch
from reeltrain.core.files import write_json
from reeltrain.families.denoiser import build_denoiser
from reeltrain.model.blocks import set_recomputation, wrap_blocks
from reeltrain.model.compat import map_tensors
from reeltrain.model.precision import autocast
from reeltrain.model.sampled.sampler import AttentionSampler
from reeltrain.recipe.resolve import resolve
from tests.support.configs import write_wan_configs

_DTYPE = torch.bfloat16


def count_peer(sizes: dict[str, Any], *, compiled: bool) -> Tally:
    with counting() as mode:
        with torch.device("meta"):
            network, _ = plain_network(sizes | {"layers": 1}, _DTYPE)
        block = network.blocks[0]
        with mode:
            fake_weights(network)
            text = torch.empty(1, sizes["text_length"], sizes["text_width"], dtype=_DTYPE)
            noisy, time = torch.empty(1, 16, *sizes["latents"], dtype=_DTYPE), torch.empty(1)
            arguments = _inputs_of(block, lambda: network(noisy, time, text))
        if compiled:
            block.compile()
        return _both_passes(mode, lambda *given: network._gradient_checkpointing_func(block, *given), arguments)


def count_ours(sizes: dict[str, Any], keys: Sequence[str]) -> Tally:
    """`keys` must say how the block runs, since no plan is made."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_wan_configs(Path(scratch), "1.3B")
        config = {"_class_name": "WanTransformer3DModel", "num_layers": 1, "text_dim": sizes["text_width"]}
        config |= {"num_attention_heads": sizes["heads"], "ffn_dim": sizes["ffn"]}
        write_json(folder / "transformer/config.json", config)
        keys = [f"model.name={folder}", f"lora.rank={sizes['rank']}", "train.slice_tokens=0", *keys]
        recipe, family = resolve(reeltrain.Recipe.load(None, keys))
        denoiser, train = build_denoiser(family, _DTYPE, recipe.lora, trains=["all"]), recipe.train
    denoiser._quantise(train.matmul)
    with counting() as mode:
        with mode:
            fake_weights(denoiser)
            text = torch.empty(1, sizes["prompt"], sizes["text_width"])
            inputs = {"text": text, "text_mask": torch.empty(text.shape[:2], dtype=torch.bool)}
            batch = Batch(torch.empty(1, 16, *sizes["latents"]), inputs)
            time = torch.empty(1)
            arguments = _inputs_of(denoiser.blocks[0], lambda: denoiser(batch.latents, time, batch))
        wrap_blocks(denoiser.transformer, denoiser.blocks, compiled=train.compile is True)
        set_recomputation(denoiser.blocks, train.recompute, 1, slice_tokens=train.slice_tokens)
        sampler, mode.attention_share = AttentionSampler(1, always=True), train.attention_share
        with sampler.installed(denoiser.blocks):
            sampler.begin_pass([(0,)] if train.attention_gradient == "sampled" else [])
            tally = _both_passes(mode, denoiser.blocks[0], arguments)
    if train.compile is True and not denoiser.blocks[0].is_compiled:
        raise RuntimeError("The block did not compile.")
    return tally


def fake_weights(network: nn.Module) -> None:
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_fake(weight), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _fake(buffer))


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _inputs_of(block: nn.Module, run: Callable[[], object]) -> tuple[Any, ...]:
    calls: list[tuple[Any, ...]] = []
    with block.register_forward_pre_hook(lambda _, given: calls.append(given)), torch.no_grad(), autocast(CPU, _DTYPE):
        run()
    x, *context = map_tensors(_fake, calls[0])
    return x.contiguous().requires_grad_(), *context


def _both_passes(mode: Counting, block: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tally:
    with mode:
        gradient = _fake(arguments[0])
    mode.tally = Tally()
    with autocast(CPU, _DTYPE):
        output = block(*arguments)
    output.backward(gradient)
    return mode.tally
