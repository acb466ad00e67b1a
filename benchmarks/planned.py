"""What `plan` predicts for a default LoRA on each current model: python -m benchmarks.planned [MODEL]...

The models are folders of configs with the released sizes, which for the most part are the libraries' defaults.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.pipelines import ltx2

import reeltrain
from reeltrain.core.files import write_json
from reeltrain.planning.choice import GIB
from reeltrain.planning.gpus import find_target
from reeltrain.planning.plan import make_plan
from reeltrain.recipe.resolve import resolve
from tests.support.configs import UMT5_XXL, write_wan_configs
from tests.support.models import word_tokenizer

GEMMA = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "num_attention_heads": 16}
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
BYT5 = {"model_type": "t5", "vocab_size": 1510, "d_model": 1472, "d_ff": 3584, "num_heads": 6, "num_layers": 12}
CLIP_L = {"model_type": "clip_text_model", "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
KANDINSKY = {  # from the configs in kandinskylab/kandinsky-5
    "kandinsky-5-lite": {"model_dim": 1792, "ff_dim": 7168},
    "kandinsky-5-pro": {"model_dim": 4096, "ff_dim": 16384, "time_dim": 1024, "axes_dims": (32, 48, 48)}
    | {"num_text_blocks": 4, "num_visual_blocks": 60},
}


def stock(name: str, **changes: Any) -> dict[str, Any]:
    with torch.device("meta"):
        return json.loads((getattr(diffusers, name, None) or getattr(ltx2, name))(**changes).to_json_string())


def parts_of(model: str) -> dict[str, dict[str, Any]]:
    if model == "ltx-video":
        text = {"model_type": "t5", "feed_forward_proj": "gated-gelu", **UMT5_XXL, "vocab_size": 32128}
        return {
            "transformer": stock("LTXVideoTransformer3DModel"),
            "vae": stock("AutoencoderKLLTXVideo"),
            "text_encoder": text,
        }
    if model == "hunyuan-video-1.5":
        text = {"model_type": "qwen2_5_vl_text", "num_key_value_heads": 4, **QWEN_7B}
        network = stock("HunyuanVideo15Transformer3DModel", task_type="t2v")
        return {
            "transformer": network,
            "vae": stock("AutoencoderKLHunyuanVideo15"),
            "text_encoder": text,
            "text_encoder_2": BYT5,
        }
    if model in KANDINSKY:
        channels = {"in_visual_dim": 16, "out_visual_dim": 16, "visual_cond": True}
        return {
            "transformer": stock("Kandinsky5Transformer3DModel", **channels, **KANDINSKY[model]),
            "vae": stock("AutoencoderKLHunyuanVideo"),
            "text_encoder": {"model_type": "qwen2_5_vl", "text_config": QWEN_7B | {"num_key_value_heads": 4}},
            "text_encoder_2": CLIP_L,
        }
    if model == "ltx-2":
        text = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
        parts = {"vae": "AutoencoderKLLTX2Video", "audio_vae": "AutoencoderKLLTX2Audio", "vocoder": "LTX2Vocoder"}
        parts |= {"transformer": "LTX2VideoTransformer3DModel", "connectors": "LTX2TextConnectors"}
        gemma = text | {"text_config": GEMMA | {"num_key_value_heads": 8}}
        return {role: stock(name) for role, name in parts.items()} | {"text_encoder": gemma}
    return {
        "transformer": stock("MiniMaxH3Transformer3DModel"),
        "vae": stock("AutoencoderKLMiniMaxH3"),
        "audio_vae": stock("AutoencoderKLMiniMaxH3Audio", latents_mean=[0.0] * 32, latents_std=[1.0] * 32),
        "text_encoder": {"model_type": "qwen3_vl", "text_config": QWEN_32B | {"num_key_value_heads": 8}},
    }


def write_configs(folder: Path, model: str) -> Path:
    if model.startswith("wan-"):
        write_wan_configs(folder, model.split("-")[1])
        if model.endswith("vace"):
            config = json.loads((folder / "transformer/config.json").read_text())
            side = {"_class_name": "WanVACETransformer3DModel", "vace_layers": list(range(0, 30, 2))}
            write_json(folder / "transformer/config.json", config | side)
        return folder
    for role, config in parts_of(model).items():
        write_json(folder / role / "config.json", config)
    for role in ("tokenizer", "tokenizer_2"):
        word_tokenizer().save_pretrained(folder / role)
    return folder


SMALLER = "data.max_pixels=399360"
CASES = [
    ("wan-1.3B", "4090", ""),
    ("wan-1.3B", "8GB", ""),
    ("wan-1.3B-vace", "4090", ""),
    ("wan-14B", "4090", ""),
    ("wan-14B", "12GB", "model.quantize=nf4"),
    ("wan-14B", "4090", "model.quantize=fp8 data.max_pixels=921600"),
    ("wan-14B", "4090", "model.quantize=fp8 method.kind=dmd"),
    ("ltx-video", "12GB", ""),
    ("hunyuan-video-1.5", "4090", "data.frames=61"),
    ("kandinsky-5-lite", "4090", ""),
    ("kandinsky-5-lite", "12GB", ""),
    ("kandinsky-5-pro", "4090", "model.quantize=int8"),
    ("ltx-2", "4090", "model.quantize=int8"),
    ("minimax-h3", "4090", f"model.quantize=int8 {SMALLER}"),
    ("minimax-h3", "H100", "model.quantize=int8"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    chosen = parser.parse_args().models
    print("| Model | Clip | Keys | Card | VRAM | RAM | A step | It chooses |")
    for model, card, keys in (case for case in CASES if not chosen or case[0] in chosen):
        with tempfile.TemporaryDirectory() as scratch:
            settings = [f"model.name={write_configs(Path(scratch), model)}", *keys.split()]
            recipe, family = resolve(reeltrain.Recipe.load(None, settings))
            plan = make_plan(recipe, family, find_target(recipe, card, 1))
            sizes = f"{plan.peak / GIB:.1f} GiB{'' if plan.fits else ', too much'} | {plan.host_peak / GIB:.0f} GiB"
            time = f"{plan.seconds_per_step:.0f} s | {plan.memory_plan}"
            print(
                f"| {model} | {plan.largest} | {keys} | {card} | {sizes} | {time} |",
                plan.estimator.trace.note or "",
                flush=True,
            )


if __name__ == "__main__":
    main()
