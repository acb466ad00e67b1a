"""Every private API of torch, peft and diffusers that reeltrain uses.

They are looked up at call time, so a library that drops one breaks a single feature, and not the import.
"""

import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from reeltrain.core.errors import first_line

_ATTENTION_KERNELS = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)


@cache
def attention_kernels() -> tuple[object, ...]:
    """Returns the aten operators that `scaled_dot_product_attention` becomes."""
    found = (getattr(torch.ops.aten, f"_scaled_dot_product_{name}", None) for name in _ATTENTION_KERNELS)
    return tuple(operator.default for operator in found if operator is not None)


def attention_with_sums(inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
    """Returns fused attention [B, heads, N, head size], and each query's log-sum-exp [B, heads, N]."""
    aten, (query, key, value) = torch.ops.aten, inputs
    if query.is_cpu:
        found = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
    elif _prefers_cudnn(query, key, value):
        found = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, scale=scale)
    else:
        found = aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)
    return found[0], found[1].reshape(query.shape[:3])


def attention_gradients(
    gradient: Tensor, inputs: Sequence[Tensor], output: Tensor, sums: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward pass of `attention_with_sums`. `inputs` are its query, key and value."""
    aten, parts, sums = torch.ops.aten, (gradient, *inputs, output), sums.contiguous()
    if gradient.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*parts, sums, 0.0, False, scale=scale)
    # No lengths of a packed batch, no dropout and no causal mask. The generator's state is not read.
    plain = None, None, inputs[0].shape[2], inputs[1].shape[2], 0.0, False
    if _prefers_cudnn(*inputs):
        seed = gradient.new_zeros((), dtype=torch.int64)
        backward = aten._scaled_dot_product_cudnn_attention_backward
        return backward(*parts, sums[..., None], seed, seed, None, *plain, scale=scale)
    state = gradient.new_empty(2, dtype=torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward(*parts, sums, *plain, state, state[0], scale=scale)


def _prefers_cudnn(*inputs: Tensor) -> bool:
    """Whether torch would take cuDNN's kernel for a pass with gradients, in the order that the run has set."""
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(*(part.detach().requires_grad_() for part in inputs))  # type: ignore[arg-type]
    return choice == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns the tensors in nested tuples, lists and dictionaries."""
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    from torch.utils._pytree import tree_map_only

    return tree_map_only(Tensor, change, tree)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Converts a module's tensors as `module.to` does, but with any function. FSDP sees the new tensors."""
    module._apply(convert)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def fake_tensors() -> AbstractContextManager[object]:
    """Returns a context in which new tensors have shapes and a device, but no data."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def watching_operators(
    watch: Callable[[Any, Sequence[Any], dict[str, Any], Any], None],
) -> AbstractContextManager[object]:
    """Calls `watch(operator, arguments, options, result)` after each operator, in the backward pass too."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            watch(func, args, kwargs or {}, result)
            return result

    return Watching()


def compile_for_any_shape(variants: int) -> None:
    """Configures Dynamo to make graphs that hold for every size, and up to `variants` of them per function."""
    import torch.fx.experimental._config as shapes

    dynamo = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, variants)
    dynamo.specialize_float = True  # a norm's epsilon and a LoRA's scale are constants
    dynamo.optimize_ddp = False  # it would cut a block's graph into pieces
    shapes.use_duck_shape = False  # two sizes that happen to be equal at first need not stay so


def compiler_is_disabled() -> bool:
    return bool(torch._dynamo.config.disable) or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def compiled_graphs() -> int:
    """Returns the number of graphs that Dynamo has made in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compiler_errors() -> tuple[type[Exception], ...]:
    """Returns the errors with which `torch.compile` gives up on a function."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def compiler_failure(error: BaseException) -> str:
    """Returns the root cause of one of the `compiler_errors`, with the line that was being traced."""
    place = ""
    while True:
        if stack := getattr(error, "real_stack", None):
            place = f", at {os.path.basename(stack[-1].filename)}:{stack[-1].lineno}"
        if (cause := getattr(error, "inner_exception", error.__cause__)) is None:
            return first_line(error) + place
        error = cause


def without_views(tree: Any) -> Any:
    """Returns `tree` with a copy of each tensor that requires a gradient and is a view."""
    return map_tensors(lambda x: x.clone() if x.requires_grad and x._base is not None else x, tree)


def configure_allocator(settings: str) -> None:
    """Applies `PYTORCH_ALLOC_CONF` settings, even after torch has read that variable."""
    torch._C._accelerator_setAllocatorSettings(settings)


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Tells the allocator that a capture is over, which `CUDAGraph.capture_end` skips if it fails."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def lacks_vnni(device: torch.device) -> bool:
    """Whether this is an x86 CPU that sums pairs of int8 products in 16 bits, which limits one factor to 7."""
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and not torch.cpu._is_vnni_supported()


def int8_product(rows: Tensor, columns: Tensor) -> Tensor:
    if not lacks_vnni(rows.device):
        return torch._int_mm(rows, columns)
    # Without VNNI, torch's kernel is a plain loop, 25 times slower than fp32. oneDNN's takes unsigned rows.
    weight, ones = torch.ops.onednn.qlinear_prepack(columns.T, None), torch.ones(columns.shape[1])
    factors = ((rows + 64).view(torch.uint8), 1.0, 64, weight, ones, torch.zeros_like(ones, dtype=torch.long))
    return torch.ops.onednn.qlinear_pointwise(*factors, None, 1.0, 0, torch.float32, "none", [], "").int()


def fp8_product(rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies fp8 matrices with per-tensor scales, the only kind that every fp8 GPU supports."""
    one = torch.ones((), device=rows.device)
    return torch._scaled_mm(rows, columns, one, one, out_dtype=dtype)


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def zero_all(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def lerp_all(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    torch._foreach_lerp_(tensors, ends, share)


@cache
def import_bitsandbytes_quietly() -> None:
    """Imports bitsandbytes without network access. Call this before diffusers or peft import it.

    On a CPU with AVX-512 BF16, that import asks the hub for a 4-bit inference kernel, which nothing here uses, and
    warns if it gets none. Hiding the `kernels` package prevents that.
    """
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    backend, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], backend.disabled = None, True  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        backend.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def use_lora_layer(config: Any, layer_class: type) -> None:
    """Makes a `peft.LoraConfig` wrap linear layers in this class."""
    config._register_custom_module({nn.Linear: layer_class})


def fp32_layers(network_class: Any) -> Sequence[str]:
    """Returns the name fragments of the layers that a diffusers model keeps in fp32."""
    return getattr(network_class, "_keep_in_fp32_modules", None) or ()


def mllm_system_message(pipeline_class: Any) -> str:
    """Returns the system message that a diffusers pipeline gives its multimodal text encoder."""
    return inspect.signature(pipeline_class._get_mllm_prompt_embeds).parameters["system_message"].default


def clear_frame_cache(vae: Any) -> None:
    """Drops the frames that a diffusers VAE's causal convolutions keep between chunks."""
    vae._clear_conv_cache()


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Adds a ready-made summary to torch's TensorBoard `SummaryWriter`."""
    writer._get_file_writer().add_summary(summary, step)
