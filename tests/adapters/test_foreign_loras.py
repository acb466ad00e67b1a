"""Reading other people's files. peft and diffusers write and merge those that they can."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from reeltrain import ReeltrainError
from tests.support.loras import Q, exported, plain_lora, plus, random, weights_of, write
from tests.support.runs import train

TARGETS = ["to_q", "to_out.0", "ffn.net.2"]
LORA = partial(peft.LoraConfig, r=4, lora_alpha=16, target_modules=TARGETS)
PATTERNS = {"rank_pattern": {"to_q": 2}, "alpha_pattern": {r"^blocks\.1\.attn\d\.to_q": 3, "net.2": 1}}
PEFT = {
    "alpha": LORA,
    "patterns": partial(LORA, **PATTERNS),
    "rslora": partial(LORA, use_rslora=True),
    "dora": partial(LORA, use_dora=True),
    "patch embedding": partial(LORA, target_modules=["patch_embedding", "to_q"]),
    "dora on the patch embedding": partial(LORA, target_modules=["patch_embedding"], use_dora=True),
    "bias of the lora": partial(LORA, lora_bias=True),
    "trained biases": partial(LORA, bias="lora_only"),
    "whole layers": partial(LORA, modules_to_save=["proj_out"]),
    "lokr": partial(peft.LoKrConfig, r=2, alpha=6, target_modules=TARGETS),
    "lokr of whole matrices": partial(peft.LoKrConfig, r=8, alpha=6, target_modules=TARGETS),
    "lokr of two products": partial(peft.LoKrConfig, r=1, alpha=6, decompose_both=True, target_modules=TARGETS),
    "loha": partial(peft.LoHaConfig, r=3, alpha=6, target_modules=TARGETS, **PATTERNS),
}
STEM = "diffusion_model.blocks.0.self_attn.q"


@pytest.fixture
def merged(command, wan, tmp_path):
    return lambda file: exported(command, tmp_path, wan, "--lora", file)


@pytest.fixture
def refusal(command, wan, tmp_path):
    def refuse(file):
        code, _, errors = command(
            "export", wan, "--lora", file, "--format", "original", "--out", tmp_path / "o.safetensors"
        )
        assert code == 1
        return " ".join(errors.split())

    return refuse


def as_if_trained(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.3)
    return model


def saved_by_peft(wan, folder, config):
    model = as_if_trained(peft.get_peft_model(WanTransformer3DModel.from_pretrained(wan / "transformer"), config))
    model.save_pretrained(folder)
    return dict(model.merge_and_unload().state_dict())


@pytest.mark.parametrize("name", PEFT)
def test_what_peft_saved_merges_as_in_peft(command, wan, merged, tmp_path, name):
    expected = saved_by_peft(wan, tmp_path / "peft", PEFT[name]())
    assert_close(merged(tmp_path / "peft/adapter_model.safetensors"), expected)
    # So does its conversion, of the folder as a whole.
    for format_name in ("comfyui", "kohya"):
        file = tmp_path / f"{format_name}.safetensors"
        assert command("export", wan, "--lora", tmp_path / "peft", "--format", format_name, "--out", file)[0] == 0
        assert_close(merged(file), expected)


@pytest.mark.parametrize("writer", ["model", "pipeline"])
@pytest.mark.parametrize("name", ["alpha", "patterns", "rslora", "dora"])
def test_what_diffusers_saved_merges_as_in_diffusers(wan, merged, tmp_path, name, writer):
    model, config = WanTransformer3DModel.from_pretrained(wan / "transformer"), PEFT[name]()
    model.add_adapter(config)
    as_if_trained(model)
    if writer == "model":
        model.save_lora_adapter(tmp_path / "lora")
    else:
        weights = peft.get_peft_model_state_dict(model)
        WanPipeline.save_lora_weights(tmp_path / "lora", weights, transformer_lora_adapter_metadata=config.to_dict())
    model.fuse_lora()
    model.unload_lora()
    assert_close(merged(tmp_path / "lora/pytorch_lora_weights.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize("name", ["patterns", "lokr of two products"])
def test_training_continues_a_peft_folder_at_its_strength(command, wan, clips, tmp_path, name):
    expected = saved_by_peft(wan, tmp_path / "peft", PEFT[name]())
    run = train(
        wan, clips, tmp_path / "run", f"lora.init_from={tmp_path / 'peft'}", "optimizer.lr=1e-12", "train.steps=1"
    )
    assert_close(exported(command, tmp_path, run), expected)


def test_what_cannot_be_continued_is_pointed_to_model_loras(wan, clips, tmp_path):
    saved_by_peft(wan, tmp_path / "peft", PEFT["loha"]())
    with pytest.raises(ReeltrainError, match=r"\(loha\).*model\.loras"):
        train(wan, clips, tmp_path / "run", f"lora.init_from={tmp_path / 'peft'}")


def test_a_config_counts_only_for_its_own_file(command, wan, merged, refusal, tmp_path):
    expected = saved_by_peft(wan, tmp_path / "peft", LORA())
    renamed = (tmp_path / "peft/adapter_model.safetensors").rename(tmp_path / "peft/cat.safetensors")
    delta = plain_lora(tmp_path / "peft/other.safetensors")
    assert_close(merged(renamed), expected)
    assert_close(merged(tmp_path / "peft/other.safetensors"), plus(weights_of(wan), {Q: delta}))
    alone = shutil.copy(renamed, tmp_path)
    assert "adapter_config.json" in command("export", wan, "--lora", alone, "--out", tmp_path / "o.safetensors")[2]
    for changes, said in (
        ({"r": 8}, "rank 8"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"lora_alpha": []}, "alpha"),
    ):
        (tmp_path / "peft/adapter_config.json").write_text(json.dumps({"r": 4} | changes))
        assert said in refusal(renamed)


@pytest.mark.parametrize(
    ("more", "header"),
    [({f"{STEM}.alpha": torch.tensor(6)}, None), ({}, {"lora_config": '{"r": 2, "lora_alpha": 6}'})],
    ids=["kohya", "finetrainers"],
)
def test_alpha_among_the_tensors_or_in_another_header(wan, merged, tmp_path, more, header):
    delta = plain_lora(tmp_path / "a.safetensors", more=more, header=header)
    assert_close(merged(tmp_path / "a.safetensors"), plus(weights_of(wan), {Q: 3 * delta}))


@pytest.mark.parametrize(
    "stem",
    [
        "model.diffusion_model.blocks.0.self_attn.q",
        "transformer.blocks.0.self_attn.q",
        "base_model.model.blocks.0.self_attn.q",
        "base_model.model.transformer.blocks.0.attn1.to_q",
        "unet.blocks.0.attn1.to_q",
        "lycoris_blocks_0_attn1_to_q",
        "lora_transformer_blocks_0_attn1_to_q",
        "_orig_mod.blocks.0._checkpoint_wrapped_module.self_attn.q",
        "student.net.blocks.0.self_attn.q",
    ],
)
def test_other_tools_prefixes(wan, merged, tmp_path, stem):
    delta = plain_lora(tmp_path / "a.safetensors", stem)
    assert_close(merged(tmp_path / "a.safetensors"), plus(weights_of(wan), {Q: delta}))


def test_a_few_step_lora_for_the_image_model_loads_on_the_text_model(command, wan, tmp_path):
    names = {
        "blocks.0.self_attn.q.diff_b": "blocks.0.attn1.to_q.bias",
        "blocks.0.self_attn.norm_q.diff": "blocks.0.attn1.norm_q.weight",
        "blocks.1.norm3.diff": "blocks.1.norm2.weight",
        "blocks.1.norm3.diff_b": "blocks.1.norm2.bias",
        "blocks.0.diff_m": "blocks.0.scale_shift_table",
        "blocks.1.modulation.diff": "blocks.1.scale_shift_table",
        "head.diff_m": "scale_shift_table",
        "head.head.diff": "proj_out.weight",
        "patch_embedding.diff_b": "patch_embedding.bias",
    }
    base, file = weights_of(wan), tmp_path / "lightx2v.safetensors"
    deltas = {name: random(*base[name].shape, seed=seed) for seed, name in enumerate(names.values())}
    more = {key: deltas[name] for key, name in names.items()} | {"patch_embedding.diff": random(24, 36, 1, 2, 2)}
    more |= {f"blocks.{n}.cross_attn.k_img.lora_down.weight": random(2, 24) for n in range(2)}
    more |= {f"blocks.{n}.cross_attn.k_img.lora_up.weight": random(24, 2) for n in range(2)}
    deltas[Q] = plain_lora(file, more={f"diffusion_model.{key}": tensor for key, tensor in more.items()})
    halved = plus(base, {name: delta / 2 for name, delta in deltas.items()})
    assert_close(exported(command, tmp_path, wan, "--lora", f"{file}:0.5"), halved)

    converted = tmp_path / "converted.safetensors"
    errors = " ".join(command("export", wan, "--lora", file, "--out", converted)[2].split())
    assert "4 of the 16 keys" in errors
    assert "k_img" in errors
    assert "patch_embedding.diff of" in errors
    assert_close(load_file(converted)["diffusion_model.head.modulation.diff"], deltas["scale_shift_table"])
    assert_close(exported(command, tmp_path, wan, "--lora", f"{converted}:0.5"), halved)
    code, _, errors = command("export", wan, "--lora", file, "--format", "diffusers", "--out", converted)
    assert (code, "no diff adapters" in errors) == (1, True)


def test_a_norm_goes_by_the_naming_of_its_file(wan, merged, tmp_path):
    # diffusers' norm3 has no weight, and the original code's norm3 is diffusers' norm2.
    more = {f"lycoris_blocks_0_norm{number}.w_norm": random(24, seed=number) for number in (2, 3)}
    delta = plain_lora(tmp_path / "a.safetensors", "lycoris_blocks_0_attn1_to_q", more=more)
    expected = plus(weights_of(wan), {Q: delta, "blocks.0.norm2.weight": random(24, seed=2)})
    assert_close(merged(tmp_path / "a.safetensors"), expected)


def lycoris_cases():
    """For the patch embedding [24, 16, 1, 2, 2] and a square layer: the parts of a file, and what they add."""
    a, b, c, d = random(24, 2), random(2, 24, seed=1), random(24, 2, seed=2), random(2, 24, seed=3)
    small, large, core = random(4, 4), random(6, 6, seed=1), random(2, 2, 1, 2, 2)
    lokr, alpha = {"lokr_w1_a": a[:4], "lokr_w1_b": b[:, :4], "lokr_w2": large}, {"alpha": torch.tensor(6.0)}
    yield Q, {"lora_down.weight": b, "lora_up.weight": a} | alpha, 3 * a @ b
    yield Q, {"lokr_w1": small, "lokr_w2": large, "alpha": torch.tensor(1e10)}, torch.kron(small, large)
    yield Q, lokr | alpha, 3 * torch.kron(a[:4] @ b[:, :4], large)
    yield Q, {"hada_w1_a": a, "hada_w1_b": b, "hada_w2_a": c, "hada_w2_b": d} | alpha, 3 * (a @ b) * (c @ d)
    tucker = {"lokr_w1": small, "lokr_w2_a": b[:, :6], "lokr_w2_b": d[:, :4], "lokr_t2": core}
    rebuilt = torch.einsum("ijthw,io,jc->octhw", core, b[:, :6], d[:, :4]).contiguous()
    yield "patch_embedding.weight", tucker | alpha, 3 * torch.kron(small[..., None, None, None], rebuilt)
    ends = {"lora_down.weight": b[:, :16, None, None, None], "lora_up.weight": a[..., None, None, None]}
    rebuilt = torch.einsum("ijthw,oi,jc->octhw", core, a, b[:, :16])
    yield "patch_embedding.weight", ends | {"lora_mid.weight": core}, rebuilt


@pytest.mark.parametrize("axis", [None, 0, 1], ids=["plain", "rows", "columns"])
@pytest.mark.parametrize(("name", "parts", "delta"), list(lycoris_cases()), ids=range(6))
def test_lycoris_forms_with_dora_on_either_axis(command, wan, tmp_path, name, parts, delta, axis):
    base = weights_of(wan)[name]
    adapted = base + delta
    if axis is not None:
        norms = torch.linalg.vector_norm(adapted, dim=[n for n in range(base.ndim) if n != axis], keepdim=True)
        parts = parts | {"dora_scale": 1 + random(*norms.shape)}
        adapted = adapted * parts["dora_scale"] / norms
    stem = "lycoris_" + name.removesuffix(".weight").replace(".", "_")
    file = write(tmp_path / "a.safetensors", {f"{stem}.{part}": tensor for part, tensor in parts.items()})
    assert command("export", wan, "--lora", file, "--out", tmp_path / "b.safetensors")[0] == 0
    for lora in (file, tmp_path / "b.safetensors"):
        assert_close(exported(command, tmp_path, wan, "--lora", f"{lora}:0.5")[name], (base + adapted) / 2)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({f"{STEM}.oft_blocks": random(3, 8, 8)}, "ending in oft_blocks"),
        ({f"{STEM}.a1.weight": random(2, 24)}, "ending in a1.weight"),
        ({f"{STEM}.lora_B.weight": random(24, 3)}, "no whole adapter"),
        ({"diffusion_model.blocks.1.ffn.0.lora_A.weight": random(2, 24)}, "no whole adapter"),
        ({f"{STEM}.lora_A.second.weight": random(2, 24)}, "two adapters"),
        ({f"{STEM}.diff": random(24, 24)}, "twice"),
        ({f"{STEM}.dora_scale": random(5, 1)}, "should hold 24"),
        ({f"{STEM}.lora_B.weight": torch.full((24, 2), torch.nan)}, "NaN"),
        ({f"{STEM}.lora_B.weight": torch.ones(24, 2, dtype=torch.int8)}, "quantised"),
    ],
)
def test_what_is_not_understood_is_named_without_blaming_the_base_model(refusal, tmp_path, more, said):
    plain_lora(tmp_path / "a.safetensors", more=more)
    message = refusal(tmp_path / "a.safetensors")
    assert said in message
    assert "own base model" not in message


def test_a_file_that_is_no_lora_or_for_another_family_is_refused(wan, refusal, tmp_path):
    assert "model.transformer" in refusal(wan / "transformer/diffusion_pytorch_model.safetensors")
    for stem in ("lora_unet_double_blocks_0_img_attn_proj", "vace_blocks.0.self_attn.q", "decoder.3.proj_out"):
        plain_lora(tmp_path / "a.safetensors", stem)
        assert "none of its keys" in refusal(tmp_path / "a.safetensors")
