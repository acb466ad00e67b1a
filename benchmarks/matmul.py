"""What 8-bit arithmetic does to a LoRA's gradients: python -m benchmarks.matmul

Random weights have no outliers, so it takes a released transformer, DINOv2-small, on frames of a real video. The loss
is the squared error of its tokens against those of a later frame. Errors are relative to fp32, over all LoRA weights.
"""

import copy
from pathlib import Path

import peft
import torch
from torch import Tensor, nn
from transformers import AutoModel

from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from reeltrain.model.compat import convert_tensors
from reeltrain.model.quantised import EightBitLinear, QuantisedLinear, placing
from reeltrain.parallel.devices import find_device

VIDEO = Path(__file__).resolve().parents[2] / "shared" / "clips" / "bikes.mp4"
SIDE = 112


def converted(model: nn.Module, kind: type[QuantisedLinear], format_name: str, *, rotates: bool = True) -> nn.Module:
    model = copy.deepcopy(model)
    for adapted in model.modules():
        if isinstance(adapted, peft.tuners.lora.Linear):
            layer, weight = kind(adapted.base_layer, format_name), adapted.base_layer.weight
            if not rotates:
                layer.rotates = False
            convert_tensors(layer, placing(weight.device))
            layer.fill(weight)
            adapted.base_layer = layer
    return model


def gradients(model: nn.Module, frames: Tensor, wanted: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    with torch.autocast(frames.device.type, dtype, enabled=dtype != torch.float32):
        loss = (model(frames).last_hidden_state - wanted).square().mean()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])


def main() -> None:
    source, device = Source(str(VIDEO)), find_device("auto")
    pixels = read.read_frames(source, read.probe(source), [0, 4, 100, 104], (SIDE, SIDE))
    frames = (torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    model = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False).to(device)
    wanted, frames = model(frames[1::2]).last_hidden_state, frames[::2]
    torch.manual_seed(0)
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=32, lora_alpha=32, target_modules=layers), model)
    exact = gradients(model, frames, wanted)
    cases = {
        "train.precision=bf16": (model, frames, wanted, torch.bfloat16),
        **{f"model.quantize={n}": (converted(model, QuantisedLinear, n), frames, wanted) for n in ("int8", "fp8")},
        **{f"train.matmul={n}": (converted(model, EightBitLinear, n), frames, wanted) for n in ("int8", "fp8")},
        "int8 without the rotation": (converted(model, EightBitLinear, "int8", rotates=False), frames, wanted),
    }
    print("| Setting | Relative error | Cosine |\n|---|---|---|")
    for name, arguments in cases.items():
        found = gradients(*arguments)
        error, cosine = (found - exact).norm() / exact.norm(), torch.cosine_similarity(found, exact, dim=0)
        print(f"| {name} | {error:.1%} | {cosine:.4f} |", flush=True)


if __name__ == "__main__":
    main()
