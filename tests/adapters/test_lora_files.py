import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from safetensors import safe_open

import reeltrain
from reeltrain import ReeltrainError
from reeltrain.families.wan.loading import from_original, to_original
from tests.support.models import save_wan, wan_transformer
from tests.support.runs import metrics, stored, train

OPTIONS = ["lora.rank=8", "lora.alpha=2", "optimizer.lr=0.05"]
FINAL = "final/pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module")
def run(wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("lora"), *OPTIONS)


def video(source, **options):
    model = reeltrain.load(source, overrides=["train.precision=fp32"], **options)
    return model.sample("a cat", steps=2, frames=5, height=32, width=32).frames.astype(int)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "diffusers",
            ["transformer.blocks.1.attn2.to_out.0.lora_A.weight", "transformer.blocks.0.ffn.net.2.lora_B.weight"],
        ),
        (
            "comfyui",
            ["diffusion_model.blocks.1.cross_attn.o.lora_A.weight", "diffusion_model.blocks.0.ffn.2.lora_B.weight"],
        ),
        ("kohya", ["lora_unet_blocks_1_cross_attn_o.lora_down.weight", "lora_unet_blocks_0_ffn_2.alpha"]),
        ("diffsynth", ["blocks.1.cross_attn.o.lora_A.default.weight", "blocks.0.self_attn.q.lora_B.default.weight"]),
        ("easyanimate", ["lora_unet__blocks_1_cross_attn_o.lora_up.weight", "lora_unet__blocks_0_ffn_0.alpha"]),
    ],
)
def test_each_format_has_its_tools_keys_and_reads_back_at_the_trained_strength(command, wan, run, tmp_path, name, keys):
    file = tmp_path / "lora.safetensors"
    assert command("export", run, "--format", name, "--out", file)[0] == 0
    with safe_open(file, "pt") as opened:
        assert set(keys) <= set(opened.keys())
        assert opened.metadata()["reeltrain.base_model"] == "small-wan"
    assert np.abs(video(wan, lora=file) - video(run)).max() <= 1 < np.abs(video(wan) - video(run)).max()


def test_diffusers_reads_the_kohya_file_at_the_same_strength(command, wan, run, tmp_path):
    command("export", run, "--format", "kohya", "--out", tmp_path / "kohya.safetensors")
    command("export", run, "--format", "model", "--out", tmp_path / "merged")
    stock = WanPipeline.from_pretrained(wan)
    stock.load_lora_weights(tmp_path / "kohya.safetensors")
    stock.fuse_lora()
    stock.unload_lora_weights()
    torch.testing.assert_close(
        stock.transformer.state_dict(), WanPipeline.from_pretrained(tmp_path / "merged").transformer.state_dict()
    )


def test_a_lora_for_another_size_gets_one_message_that_names_both_models(run, tmp_path):
    wider = save_wan(tmp_path / "wider-wan", transformer={"num_attention_heads": 3})
    with pytest.raises(ReeltrainError, match=r"^[^\n]*made for small-wan, and does not fit \S*wider-wan[^\n]*$"):
        video(wider, lora=run / FINAL)


def test_names_map_both_ways_for_image_models():
    names = list(wan_transformer(image_dim=8, added_kv_proj_dim=24).state_dict())
    assert [from_original(to_original(name)) for name in names] == names
    assert to_original("blocks.1.attn2.add_k_proj.weight") == "blocks.1.cross_attn.k_img.weight"


@pytest.mark.parametrize("rank", [[], ["lora.rank=12", "lora.alpha=3"]])
def test_training_continues_from_a_lora_file(wan, clips, run, tmp_path, rank):
    again = train(
        wan, clips, tmp_path, f"lora.init_from={run / 'loras/step-4.safetensors'}", "optimizer.lr=1e-12", *rank
    )
    assert np.abs(video(again) - video(run)).max() <= 1
    assert {len(weight) for name, weight in stored(again).items() if "lora_A" in name} == {12 if rank else 8}


def test_targets_take_diffusers_and_original_names(wan, clips, tmp_path):
    run = train(wan, clips, tmp_path, "lora.targets=[self_attn.q, blocks.1.*.to_v, proj_out]")
    layers = {name.removeprefix("transformer.").rpartition(".lora_")[0] for name in stored(run)}
    assert layers == {
        "blocks.0.attn1.to_q",
        "blocks.1.attn1.to_q",
        "blocks.1.attn1.to_v",
        "blocks.1.attn2.to_v",
        "proj_out",
    }


def test_the_text_encoders_lora_learns_at_its_own_rate(wan, clips, run, tmp_path):
    options = [*OPTIONS, "lora.text_encoder=true", "optimizer.text_encoder_lr=0.002", "optimizer.eps=1e-15"]
    tuned = train(wan, clips, tmp_path, *options, "train.steps=1")
    assert metrics(tuned, "loss")[0] == pytest.approx(metrics(run, "loss")[0], rel=1e-5)
    # Adam's first step moves every weight by its learning rate.
    moved = {name: weight.abs().max().item() for name, weight in stored(tuned).items() if "lora_B" in name}
    for part, rate in (("text_encoder", 0.002), ("transformer", 0.05)):
        assert max(size for name, size in moved.items() if name.startswith(part)) == pytest.approx(rate, rel=1e-3)
    train(wan, clips, tuned, *options, "train.steps=3")
    assert np.abs(video(tuned) - video(wan, lora=tuned / FINAL)).max() <= 1
