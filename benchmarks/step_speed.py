"""One LoRA step of the real `train`, interleaved with a plain diffusers + peft loop on the same work.

The work: Wan 1.3B's width, 4 layers, rank 32 on attention and feed-forward, one 17 x 256 x 256 clip (1,280 tokens),
and a 40-token prompt. It runs on a GPU if there is one. Run it on an idle machine: python -m benchmarks.step_speed
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

import reeltrain
from reeltrain.nn.precision import DTYPES, autocast
from reeltrain.parallel.devices import best_precision, device_name, find_device
from tests.support.clips import write_clip
from tests.support.models import save_wan
from tests.support.runs import metrics

WIDTH = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "freq_dim": 256, "text_dim": 4096}
VARIANTS = {"reeltrain, defaults": [], "reeltrain, every block recomputed": ["train.recompute=all"]}
PLAIN = "diffusers + peft, every block recomputed"


class PlainLoop:
    """As diffusers' example scripts train, but with latents and text already encoded and on the device."""

    def __init__(self, model: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.network = WanTransformer3DModel.from_pretrained(model, subfolder="transformer", torch_dtype=dtype).to(
            device
        )
        self.network.requires_grad_(False).enable_gradient_checkpointing()
        targets = r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"
        self.network.add_adapter(LoraConfig(r=32, lora_alpha=32, target_modules=targets))
        self.weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        for weight in self.weights:
            weight.data = weight.data.float()
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-4)
        self.latents = torch.randn(1, 16, 5, 32, 32, device=device)
        self.text = torch.nn.functional.pad(torch.randn(1, 40, 4096, device=device, dtype=dtype), (0, 0, 0, 472))

    def step_seconds(self) -> float:
        started, dtype = time.perf_counter(), self.text.dtype
        noise, share = torch.randn_like(self.latents), torch.rand(1, device=self.latents.device)
        with autocast(noise.device, dtype):
            noisy = ((1 - share) * self.latents + share * noise).to(dtype)
            prediction = self.network(noisy, share * 1000, self.text).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), noise - self.latents)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="for each variant in each round; the first is not counted")
    parser.add_argument("overrides", nargs="*", help="recipe keys for reeltrain, such as train.compile=true")
    arguments = parser.parse_args()
    device = find_device("auto")
    precision = best_precision(device)
    seconds: dict[str, list[float]] = {name: [] for name in (PLAIN, *VARIANTS)}

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = save_wan(folder / "model", transformer=WIDTH | {"num_layers": 4})
        write_clip(folder / "clips/clip.mp4", "cat " * 39, frames=17, size=(256, 256))
        common = [f"model.name={model}", f"data.path={folder / 'clips'}", f"cache.dir={folder / 'cache'}"]
        common += ["validation.prompts=[]", "conditioning.text.dropout=0", *arguments.overrides]
        plain = PlainLoop(model, device, DTYPES[precision])
        for round_number in range(1, arguments.rounds + 1):
            seconds[PLAIN] += [plain.step_seconds() for _ in range(arguments.steps)][1:]
            for number, (name, overrides) in enumerate(VARIANTS.items()):
                own = [f"out={folder / str(number)}", f"train.steps={round_number * arguments.steps}", *overrides]
                run = reeltrain.train(reeltrain.Recipe.load(None, common + own))
                assert metrics(run, "tokens")[-1] == 1280
                seconds[name] += metrics(run, "step_seconds")[1 - arguments.steps :]
        last_rows = metrics(folder / "0")[1 - arguments.steps :]

    print(f"{device_name(device)}, {torch.get_num_threads()} threads, {precision}, torch {torch.__version__}")
    for name, times in seconds.items():
        ratio = statistics.median(seconds[PLAIN]) / statistics.median(times)
        print(f"{name:<42} {statistics.median(times):6.2f} s ({min(times):.2f} to {max(times):.2f})  {ratio:.2f} x")
    waiting = sum(row["data_seconds"] for row in last_rows) / sum(row["step_seconds"] for row in last_rows)
    print(f"Waiting for data: {waiting:.3%} of a step")


if __name__ == "__main__":
    main()
