"""A pretend CUDA device: tensors that are on `cuda:0` to all of torch, while the CPU's kernels do the work.

It follows CUDA's autocast rules, refuses mixed devices, warns of host syncs, counts allocated bytes, and refuses memory
that a side stream has written until that stream is waited for. It says nothing about real kernels, Triton or NCCL.
As a pytest plug-in, it installs itself before anything else imports torch.
"""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

LIBRARY_VARIABLE = "REELTRAIN_TEST_PRETEND_CUDA"
PRETEND = LIBRARY_VARIABLE in os.environ
SOURCE = Path(__file__).with_suffix(".cpp")
_MEMORY = 24 << 30


def why_unavailable():
    import torch

    if sys.platform != "linux":
        return "the pretend CUDA is built only on Linux"
    if torch.backends.cuda.is_built():
        return "the pretend CUDA needs a CPU build of torch, since this one has a CUDA backend already"
    return None if shutil.which("c++") else "the pretend CUDA needs a C++ compiler"


def build(library):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    options = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-w",
        f"-I{torch}/include",
        f"-L{torch}/lib",
        f"-Wl,-rpath,{torch}/lib",
    ]
    subprocess.run(["c++", SOURCE, *options, "-ltorch_cpu", "-lc10", "-o", library], check=True)


def install(library):
    assert "torch" not in sys.modules, "torch looks for a CUDA backend once, as it is imported"
    backend = ctypes.CDLL(library)

    import torch

    if importlib.util.find_spec("bitsandbytes"):  # told of a GPU, it would load its own CUDA kernels
        importlib.import_module("bitsandbytes")
    backend.register_kernels()
    _answer_for_the_driver(torch.cuda, backend)
    _fuse_attention(torch)
    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        if not backend.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size)):
            raise RuntimeError("resize_ did not wait for another stream's write")
        return storage

    torch.UntypedStorage.resize_ = resize


def _answer_for_the_driver(cuda, backend):
    allocated, peak = (ctypes.c_int64.in_dll(backend, name) for name in ("allocated_bytes", "peak_bytes"))
    warns = ctypes.c_int.in_dll(backend, "warns_of_syncs")
    card = SimpleNamespace(name="Pretend RTX 4090", total_memory=_MEMORY, major=8, minor=9, multi_processor_count=128)
    constants = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    } | dict.fromkeys(["_lazy_init", "empty_cache", "set_device", "synchronize"])
    for name, answer in constants.items():
        setattr(cuda, name, lambda *_, answer=answer, **__: answer)
    cuda.memory_allocated = cuda.memory_reserved = lambda device=None: allocated.value
    cuda.max_memory_allocated = lambda device=None: peak.value
    cuda.mem_get_info = lambda device=None: (_MEMORY - allocated.value, _MEMORY)
    cuda.reset_peak_memory_stats = lambda device=None: setattr(peak, "value", allocated.value)
    cuda.set_sync_debug_mode = lambda mode: setattr(warns, "value", mode == "warn")


def _fuse_attention(torch):
    """With no CUDA kernels to choose from, torch would take the unfused form, whose memory is that of no GPU."""
    aten = torch.ops.aten

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        plain = query.ndim == 4 and query.shape[-1] == value.shape[-1] and query.shape[:2] == key.shape[:2]
        plain &= all(part.stride(-1) == 1 for part in (query, key, value))
        plain &= attn_mask is None or (attn_mask.ndim == 4 and not attn_mask.requires_grad)
        options = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        if plain and torch.backends.cuda.flash_sdp_enabled():
            return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)[0]
        if not torch.backends.cuda.math_sdp_enabled():
            raise RuntimeError("No available kernel. Aborting execution.")
        return aten._scaled_dot_product_attention_math(query, key, value, **options, enable_gqa=enable_gqa)[0]

    def flash(query, key, value, *_, scale=None):
        if query.dtype == torch.float32:
            raise RuntimeError("FlashAttention only supports fp16 and bf16")
        found = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
        return *found, None, None, query.shape[2], key.shape[2], None, None, None

    def flash_backward(*arguments, scale=None):
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments[:6], 0.0, False, scale=scale)

    _fuse_attention.library = torch.library.Library("aten", "IMPL")
    _fuse_attention.library.impl("_scaled_dot_product_flash_attention", flash, "CUDA")
    _fuse_attention.library.impl("_scaled_dot_product_flash_attention_backward", flash_backward, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _fuse_attention.library.impl("scaled_dot_product_attention", attend, key)


if PRETEND:
    install(os.environ[LIBRARY_VARIABLE])
