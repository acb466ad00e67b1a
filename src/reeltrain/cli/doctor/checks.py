"""The checks, in running order. Each returns what it measured, and raises `AssertionError` or `Unavailable`."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from reeltrain.cli.doctor import launches, real_size
from reeltrain.cli.doctor.sampled import sampled_gradient
from reeltrain.cli.doctor.testbed import BRIEF, ROUNDING, Testbed, Unavailable, error_of, require_close
from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.model import blocks
from reeltrain.model.attention import attention
from reeltrain.model.compat import attention_kernels, watching_operators
from reeltrain.model.kernels import KERNELS, attention_backend
from reeltrain.model.precision import DTYPES
from reeltrain.model.quantised import require_kernel
from reeltrain.training.contract import figures, require, stored_state, write_waves

_EXACT = ROUNDING["fp32"]
_QUANTISED = {"int8": 0.04, "fp8": 0.12, "nf4": 0.35}


def training(testbed: Testbed) -> str:
    """Checks that full training runs from video files to `final/`, and lowers the loss on the same noise."""
    runs, device = testbed.scratch, f"train.device={testbed.device.type}"
    first = figures(testbed.base.parent)[0][0]
    further = [*BRIEF, f"train.start_from={testbed.base.parent}"]
    run = runs.run("further", *further, device)
    later = figures(run)[0][0]
    detail = f"Six steps took the loss from {first:.3f} to {later:.3f}."
    require(later < 0.9 * first, detail)
    if testbed.device.type == "cpu":
        return detail
    return f"{detail} {require_close(run, runs.run('further-cpu', *further), _EXACT)}"


def precision(name: str, testbed: Testbed) -> str:
    if name == "bf16" and testbed.device.type == "cuda" and testbed.precision != "bf16":
        raise Unavailable("This GPU has no bf16 arithmetic.")
    return testbed.compare(ROUNDING[name], f"train.precision={name}", rounds=name != "fp32")


def tf32(testbed: Testbed) -> str:
    testbed.need_cuda()
    return testbed.compare(ROUNDING["fp16"], "train.tf32=true")  # it has as many digits as fp16


def kernel(name: str, testbed: Testbed) -> str:
    """Checks an attention kernel. Runs fall back to another silently, so it is also called directly and watched."""
    if name != "math" and (name, testbed.device.type) != ("flash", "cpu"):
        testbed.need_cuda()
    format_name = "fp32" if testbed.device.type == "cpu" else testbed.precision
    # The head size of the released models, and a length that fills no kernel's tiles.
    drawn = torch.randn(4, 2, 333, 3, 128, generator=torch.Generator().manual_seed(0)).to(DTYPES[format_name])
    placed = [part.to(testbed.device) for part in drawn]
    try:
        with attention_backend(name, placed[0].device, alone=True):
            _with_gradients(_torch_attention, *placed)
    except ReeltrainError as error:
        raise Unavailable(str(error)) from error
    except RuntimeError as error:
        if not any(words in str(error) for words in ("No available kernel", "No viable backend")):
            raise
        raise Unavailable(f"torch has no {name} kernel for this device in {format_name}.") from error
    operators: set[object] = set()
    with attention_backend(name, placed[0].device), watching_operators(lambda operator, *_: operators.add(operator)):
        found = _with_gradients(attention, *placed)
    fused = [str(operator) for operator in attention_kernels() if operator in operators]
    ran = not fused if name == "math" else any(name.rstrip("3") in operator for operator in fused)
    require(ran, f"train.attention={name} ran {', '.join(fused) or 'the math kernel'}.")
    worst = max(
        map(error_of, found, _with_gradients(_formula, *drawn.double())),
        key=lambda error: np.nan_to_num(error, nan=np.inf),
    )
    detail = f"Relative error {worst:.1e} against the formula, in {format_name}."
    require(worst <= ROUNDING[format_name] / 4, detail)
    changes = [f"train.attention={name}", f"train.precision={format_name}"]
    if name != "math":  # each kernel saves other tensors for its backward pass
        changes += ["train.recompute=offload_attention", "train.slice_tokens=16"]
    return f"{detail} {testbed.compare(ROUNDING[format_name], *changes)}"


def _with_gradients(attend: Callable[..., Tensor], *parts: Tensor) -> list[Tensor]:
    """Returns attention's output and input gradients. `parts` are the query, key, value and output gradient."""
    inputs = [part.detach().requires_grad_() for part in parts[:3]]
    output = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, parts[3].flatten(2))]


def _torch_attention(*parts: Tensor) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in parts)
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def _formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    logits = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), value).flatten(2)


def same_result(*changes: str) -> Callable[[Testbed], str]:
    return lambda testbed: testbed.compare(_EXACT, *changes)


def quantisation(name: str, testbed: Testbed) -> str:
    if name == "nf4":
        _need_bitsandbytes()
    if name == "fp8" and testbed.device.type == "mps":
        raise Unavailable("Apple's GPUs have no fp8 format.")
    return testbed.compare(_QUANTISED[name], f"model.quantize={name}", rounds=True)


def matmul(name: str, testbed: Testbed) -> str:
    try:
        require_kernel(name, testbed.device)
    except ReeltrainError as error:
        raise Unavailable(str(error)) from error
    return testbed.compare(2 * _QUANTISED[name], f"train.matmul={name}", rounds=True)


def optimizer_8bit(testbed: Testbed) -> str:
    """Compares 8-bit AdamW with AdamW in full training, since only tensors of 4,096 values get 8-bit state."""
    _need_bitsandbytes()
    further = ["train.steps=3", "optimizer.lr=1e-4", f"train.start_from={testbed.base.parent}"]
    rounded = testbed.scratch.run("8bit", *further, "optimizer.name=adamw_8bit", f"train.device={testbed.device.type}")
    start, found, expected = (
        torch.cat(
            [tensor.flatten() for name, tensor in sorted(stored_state(run).items()) if name.startswith("weights/")]
        )
        for run in (testbed.base.parent, rounded, testbed.scratch.run("32bit", *further))
    )
    error = error_of(found - start, expected - start)
    detail = f"Relative error {error:.1e} in three updates, against AdamW; limit 0.1."
    require(0 < error <= 0.1, detail)
    return detail


def _need_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise Unavailable("It needs a package: pip install bitsandbytes")


def resume(testbed: Testbed) -> str:
    # A GPU's fused attention kernels add up their gradients in an order that varies.
    testbed.lora_runs("resume", "train.attention=math", "ema.decay=0.5").check_resume()
    return "Losses, weights, their average and the optimizer's state equal an unbroken run's, bit for bit."


def sampling(testbed: Testbed) -> str:
    """Checks sampling as a large model needs it: with swapped blocks, in the device's preferred precision."""
    expected = testbed.lora.video(testbed.plain, "train.device=cpu")
    found = testbed.lora.video(testbed.plain, "train.precision=auto", "train.swap_blocks=4")
    difference = np.abs(found - expected).mean()
    detail = f"Pixels differ by {difference:.2f} of 255 on average, in {testbed.precision}; limit 2."
    require(expected.std() > 0 and difference <= 2, detail)
    return detail


def compiling(testbed: Testbed) -> str:
    """Checks that the blocks compile whole, once for clips of all lengths, and train the same LoRA as eager ones."""
    try:
        torch.compile(lambda x: x.cos() * 2)(torch.ones(8, device=testbed.device))
    except RuntimeError as error:
        cause = first_line(getattr(error, "inner_exception", error))
        raise Unavailable(f"torch.compile has no working compiler here, so runs are eager: {cause}") from error
    # A graph takes half a minute on a CPU. One clip at a time needs only one, and five steps see all five clips.
    changes = [*BRIEF, "train.batch_size=1", "train.steps=5", "data.frames=17"]
    if testbed.device.type == "cpu":
        changes += ["model.config.num_layers=1", "model.partial=true"]
    runs = testbed.lora_runs("compile", *changes)
    longest = runs.folder / "data/longest.mp4"  # the warm-up takes the extremes, so the others' length is new to it
    write_waves(longest, (17, 32, 32), 0)
    longest.with_suffix(".txt").write_text("a cat")
    format_name = "fp32" if testbed.device.type == "cpu" else testbed.precision
    warnings = BufferingHandler(sys.maxsize)  # a run only warns of a graph break or a recompilation
    blocks.logger.addHandler(warnings)
    try:
        run = runs.run("compiled", "train.compile=true", f"train.precision={format_name}")
    finally:
        blocks.logger.removeHandler(warnings)
    require(not warnings.buffer, " ".join(record.getMessage() for record in warnings.buffer[:1]))
    generated = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("*/*.py")
    require(any("_backward" in file.read_text("utf-8") for file in generated), "No block was compiled.")
    return require_close(run, runs.run("eager", "train.device=cpu"), ROUNDING[format_name])


def two_ranks(name: str, layout: str, testbed: Testbed) -> str:
    """Compares two ranks with one. Without a GPU, the two processes share the CPU."""
    kind = testbed.device.type
    if kind != "cpu" and torch.accelerator.device_count() < 2:
        raise Unavailable("It needs two GPUs.")
    if (
        sys.platform == "win32"
        or not distributed.is_available()
        or (kind == "cuda" and not distributed.is_nccl_available())
    ):
        raise Unavailable("This build of torch cannot run several ranks.")
    testbed.lora.compare_two_ranks(name, layout)
    return f"Two {name} on {'the CPU' if kind == 'cpu' else 'two GPUs'} give the losses and gradient norms of one."


CHECKS: dict[str, Callable[[Testbed], str]] = {
    "training": training,
    **{f"precision/{name}": partial(precision, name) for name in DTYPES},
    "precision/tf32": tf32,
    **{f"attention/{name}": partial(kernel, name) for name in KERNELS},
    "attention/sampled": sampled_gradient,
    **{f"recompute/{name}": same_result(f"train.recompute={name}") for name in ("keep_attention", "all")},
    "recompute/slices": same_result("train.recompute=all", "train.slice_tokens=16"),
    "offload/activations": same_result("train.recompute=offload"),
    "offload/attention": same_result("train.recompute=offload_attention", "train.slice_tokens=16"),
    "offload/optimizer": same_result("parallel.offload_optimizer=true"),
    "swap/blocks": same_result("train.swap_blocks=4"),
    "swap/recomputed": same_result("train.swap_blocks=3", "train.recompute=offload"),
    **{f"quantize/{name}": partial(quantisation, name) for name in _QUANTISED},
    **{f"matmul/{name}": partial(matmul, name) for name in ("int8", "fp8")},
    "optimizer/adamw_8bit": optimizer_8bit,
    "resume": resume,
    "sampling": sampling,
    "compile": compiling,
    "slices/compiled": launches.compiled_slices,
    "graphs/eager": launches.replays,
    "graphs/compiled": partial(launches.replays, compiled=True),
    "graphs/still": launches.still,
    "ranks/ddp": partial(two_ranks, "replicas", "parallel.shard=1"),
    "ranks/fsdp": partial(two_ranks, "shards", "parallel.shard=2"),
    "wan-1.3b/swap": real_size.swapping,
    "wan-1.3b/memory": real_size.memory,
    "wan-1.3b/speed": real_size.speed,
}
