"""HunyuanVideo 1.5 against diffusers' pipelines."""

import json
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file, save_file

import reeltrain
from reeltrain.core.batch import collate
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.denoiser import build_denoiser, load_denoiser
from reeltrain.recipe.changes import upgraded
from reeltrain.recipe.resolve import resolve
from reeltrain.results.trained import TrainedModel
from reeltrain.training.setup import load_data
from tests.families.hunyuan.models import NETWORK, save_hunyuan
from tests.support.batches import assert_target_recovers_the_clip, training_batch
from tests.support.clips import write_clip
from tests.support.runs import settings, stored, train

PROMPT = 'a red cat "EXIT"'
BLOCK = "transformer_blocks.0"


@pytest.fixture(scope="module")
def hunyuan(tmp_path_factory):
    return cache(lambda task: save_hunyuan(tmp_path_factory.mktemp(task), task))


@pytest.fixture(scope="module")
def signs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signs")
    for seed, caption in enumerate([PROMPT, "a dog moving left"]):
        write_clip(folder / f"{seed}.mp4", caption, frames=5, fps=24, seed=seed)
    return folder


@pytest.fixture(scope="module")
def run(hunyuan, signs, tmp_path_factory):
    keys = ["optimizer.lr=0.05", "lora.rank=2", "train.steps=2", "lora.targets=all"]
    return train(hunyuan("t2v"), signs, tmp_path_factory.mktemp("run") / "run", *keys)


def stock_pipeline(folder):
    stock = DiffusionPipeline.from_pretrained(folder)
    stock.set_progress_bar_config(disable=True)
    stock.tokenizer_max_length, stock.tokenizer_2_max_length, stock.vision_num_semantic_tokens = 24, 24, 4  # padding
    return stock


def assert_same_video(source, stock, image=None):
    size = {"height": 32, "width": 32 if image else 48}
    options = {"num_frames": 5, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(2)}
    expected = stock(prompt=PROMPT, **options, **{"image": Image.open(image)} if image else size).frames[0]
    model = reeltrain.load(source, overrides=["train.precision=fp32"])
    frames = model.sample(PROMPT, image=image, seed=2, steps=3, frames=5, **size).frames
    assert np.abs(frames - expected * 255).max() < 0.55
    return frames.astype(int)


def test_text_to_video_equals_the_stock_pipeline_with_and_without_a_lora(hunyuan, run):
    stock = stock_pipeline(hunyuan("t2v"))
    base = assert_same_video(hunyuan("t2v"), stock)
    stock.transformer.load_lora_adapter(run / "final/pytorch_lora_weights.safetensors", prefix="transformer")
    assert np.abs(assert_same_video(run, stock) - base).max() > 2


def test_image_to_video_equals_the_stock_pipeline_with_a_lora_and_merged(hunyuan, signs, tmp_path, command):
    image, stock = write_clip(tmp_path / "first.png", None), stock_pipeline(hunyuan("i2v"))
    base = assert_same_video(hunyuan("i2v"), stock, image)
    run = train(hunyuan("i2v"), signs, tmp_path / "run", "optimizer.lr=0.05", "lora.rank=2", "train.steps=2")
    stock.transformer.load_lora_adapter(run / "final/pytorch_lora_weights.safetensors", prefix="transformer")
    assert np.abs(assert_same_video(run, stock, image) - base).max() > 2
    assert command("export", run, "--format", "model", "--precision", "fp32", "--out", tmp_path / "merged")[0] == 0
    assert_same_video(run, stock_pipeline(tmp_path / "merged"), image)


@torch.no_grad()
def test_a_batch_of_both_tasks_gives_what_the_stock_network_gives_each_alone(hunyuan, signs, tmp_path):
    keys = settings(
        hunyuan("i2v"), signs, tmp_path, "conditioning.text.dropout=0", "conditioning.first_frame.dropout=0.5"
    )
    data, stock = load_data(*resolve(reeltrain.Recipe.load(None, keys))), stock_pipeline(hunyuan("i2v"))
    batches = [
        next(b for step in range(20) if ("image_tokens" in (b := training_batch(data, item, step)).inputs) == item)
        for item in (0, 1)
    ]
    joined, time = collate(batches), torch.tensor([0.3, 0.8])
    ours = load_denoiser(data.family, torch.float32, torch.device("cpu"))(joined.latents, time, joined)
    for item, batch in enumerate(batches):
        example = data.dataset.example(data.dataset.items[item], 0)
        first = Image.fromarray(((example.clip.load()[:, 0] + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
        condition = stock.prepare_cond_latents_and_mask(batch.latents, first, 1, 32, 32, torch.float32, "cpu")
        inputs = torch.cat([batch.latents, item * torch.cat(condition, dim=1)], dim=1)
        text, mask, *glyphs = stock.encode_prompt(example.captions[0])
        image = item * stock.encode_image(first, 1, "cpu", torch.float32)
        expected = stock.transformer(inputs, 1000 * time[[item]], text, mask, None, *glyphs, image).sample
        torch.testing.assert_close(ours[[item]], expected)
    posterior = stock.vae.encode(example.clip.load()[None]).latent_dist
    cached = data.source.cache.get(data.builder.clip_encodings(example)[0])
    torch.testing.assert_close([cached["mean"], cached["std"]], [0.7 * posterior.mean[0], 0.7 * posterior.std[0]])
    assert_target_recovers_the_clip(data, stock.scheduler)


def merged(source, **options):
    return {
        name.removeprefix("transformer."): w for name, w in TrainedModel.open(source, **options).merged()[1].items()
    }


def test_comfyuis_lora_has_fused_projections_and_is_read_back(hunyuan, run, tmp_path, command):
    base, trained, keys = merged(hunyuan("t2v")), merged(run), load_file(file := run / "loras/step-2.safetensors")
    swapped = (trained["norm_out.linear.weight"] - base["norm_out.linear.weight"]).roll(16, 0)
    for theirs, ours in {
        "double_blocks.0.img_attn.qkv": [f"{BLOCK}.attn.to_{part}" for part in "qkv"],
        "double_blocks.1.txt_attn.qkv": [f"transformer_blocks.1.attn.add_{part}_proj" for part in "qkv"],
        "double_blocks.0.txt_attn.proj": [f"{BLOCK}.attn.to_add_out"],
        "double_blocks.0.img_mlp.2": [f"{BLOCK}.ff.net.2"],
        "double_blocks.0.txt_mod.lin": [f"{BLOCK}.norm1_context.linear"],
        "time_in.in_layer": ["time_embed.timestep_embedder.linear_1"],
        "final_layer.adaLN_modulation.1": [],
    }.items():
        expected = torch.cat([trained[f"{name}.weight"] - base[f"{name}.weight"] for name in ours] or [swapped])
        down, up = (keys[f"diffusion_model.{theirs}.lora_{part}.weight"] for part in "AB")
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(up @ down, expected)
    torch.testing.assert_close(merged(hunyuan("t2v"), lora=file), trained)
    as_adapter = TrainedModel.open(run, step=2).load(torch.device("cpu"), torch.float32)  # at the run's own rank
    assert as_adapter.has_adapters
    assert (
        command("export", run, "--format", "kohya", "--precision", "fp32", "--out", tmp_path / "a.safetensors")[0] == 0
    )
    assert "lora_unet_double_blocks_0_img_attn_q.lora_down.weight" in load_file(tmp_path / "a.safetensors")
    torch.testing.assert_close(merged(hunyuan("t2v"), lora=tmp_path / "a.safetensors"), trained)


@pytest.mark.parametrize(("kind", "targets"), [("lokr", "projections"), ("dora", "[to_k, to_v, norm_out.linear]")])
def test_a_lokr_or_a_dora_is_fused_exactly(kind, targets, hunyuan, signs, tmp_path):
    keys = [f"lora.kind={kind}", f"lora.targets={targets}", "lora.rank=1", "train.steps=2", "optimizer.lr=0.05"]
    run, base = train(hunyuan("t2v"), signs, tmp_path / "run", *keys), merged(hunyuan("t2v"))
    trained, tensors = merged(run), load_file(file := run / "loras/step-2.safetensors")
    before, after = (torch.cat([own[f"{BLOCK}.attn.to_{part}.weight"] for part in "qkv"]) for own in (base, trained))
    stem = "diffusion_model.double_blocks.0.img_attn.qkv"
    found = before + tensors[f"{stem}.lora_B.weight"] @ tensors[f"{stem}.lora_A.weight"]
    if kind == "dora":  # as ComfyUI applies it
        found *= tensors[f"{stem}.dora_scale"] / before.norm(dim=1, keepdim=True)
    else:
        assert "lora_unet_double_blocks_0_img_attn_q.lokr_w1" in load_file(next((run / "final").glob("*.safetensors")))
        continued = {"model": {"name": str(hunyuan("t2v"))}, "lora": {"init_from": str(run)}}
        recipe, family = resolve(reeltrain.Recipe.from_dict(continued))
        start = build_denoiser(family, torch.float32, recipe.lora, trains=["all"]).initial_weights(0)
        torch.testing.assert_close({name: start[name] for name in stored(run)}, stored(run))
    assert (after - before).abs().max() > 1e-3
    torch.testing.assert_close(found, after)
    from_loras = TrainedModel.open(run, step=2).load(torch.device("cpu"), torch.float32)  # as in a grid
    layer, x = from_loras.transformer.get_submodule(f"{BLOCK}.attn.to_k"), torch.eye(after.shape[1])
    torch.testing.assert_close((layer(x) - layer(x * 0)).T, trained[f"{BLOCK}.attn.to_k.weight"])
    torch.testing.assert_close(merged(hunyuan("t2v"), lora=file), trained)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hunyuanvideo1.5_720p_i2v_fp16.safetensors", ("i2v", 960, 7, 6, None)),
        ("720p_t2v_distilled/diffusion_pytorch_model.safetensors", ("t2v", 960, 9, 1, None)),
        ("720p_t2v/", ("t2v", 960, 9, 6, None)),
        ("hy1.5_t2v_480p_lightx2v_4step.safetensors", ("t2v", 640, 5, 1, 4)),
        ("finetune.safetensors", ("t2v", 32, 7, 4, None)),
    ],
)
def test_a_files_name_and_folder_outrank_the_pipeline(name, expected, hunyuan, tmp_path, command):
    file = tmp_path / (f"{name}diffusion_pytorch_model.safetensors" if name.endswith("/") else name)
    file.parent.mkdir(exist_ok=True)
    assert command("export", hunyuan("t2v"), "--format", "original", "--precision", "fp32", "--out", file)[0] == 0
    if name.endswith("/"):
        tencents = {
            "_class_name": "HunyuanVideo_1_5_DiffusionTransformer",
            "in_channels": 4,
            "rope_dim_list": [2, 2, 4],
        }
        file.with_name("config.json").write_text(
            json.dumps(tencents | {"ideal_task": "t2v", "ideal_resolution": "720p"})
        )
    model = {"name": str(hunyuan("t2v")), "transformer": str(tmp_path / name)}
    siglip = {"image_encoder": str(hunyuan("i2v"))} if "i2v" in name else {}
    recipe, family = resolve(reeltrain.Recipe.from_dict({"model": model | siglip}))
    config, sampling = family.network_config, recipe.sampling
    found = config["task_type"], config["target_size"], family.scheduler_config()["shift"], sampling.guidance
    assert (*found, sampling.sigmas and len(sampling.sigmas)) == expected
    assert family.distilled == (sampling.guidance == 1)
    torch.testing.assert_close(dict(family.pretrained_weights()), merged(hunyuan("t2v")))
    if siglip:  # a run of the first release, which has no model.conventions, stays what it was
        settled = upgraded({"model": model, "conditioning": {"references": None}})
        assert resolve(reeltrain.Recipe.from_dict({"model": model}), settled)[1].network_config["task_type"] == "t2v"


def test_a_stills_caption_takes_tencents_template_for_images(hunyuan, tmp_path):
    write_clip(tmp_path / "still.png", "a red cat")
    stock, texts = stock_pipeline(hunyuan("t2v")), {}
    for key in ("true", "false"):
        keys = ["conditioning.text.dropout=0", *["conditioning.text.still_template=false"] * (key == "false")]
        recipe = reeltrain.Recipe.load(None, settings(hunyuan("t2v"), tmp_path, tmp_path / key, *keys))
        texts[key] = training_batch(load_data(*resolve(recipe))).inputs["text"]
    message = "You are a helpful assistant. Describe the image by detailing the following aspects: \
        1. The main content and theme of the image. \
        2. The color, shape, size, texture, quantity, text, and spatial relationships of the objects. \
        3. The background environment, light, style and atmosphere."
    encode = partial(stock._get_mllm_prompt_embeds, stock.text_encoder, stock.tokenizer, "a red cat", "cpu")
    of_clip, of_still = (text[mask.bool()] for text, mask in (encode(), encode(system_message=message, crop_start=0)))
    torch.testing.assert_close(texts["false"][0], of_clip)
    torch.testing.assert_close(texts["true"][0], of_still[-len(of_clip) :])


def test_a_single_file_loads_with_its_projections_fused_or_apart(hunyuan, tmp_path, command):
    folder, file = hunyuan("t2v"), tmp_path / "hunyuanvideo1.5_720p_t2v.safetensors"
    assert command("export", folder, "--format", "original", "--precision", "fp32", "--out", file)[0] == 0
    own, tensors = merged(folder), load_file(file)
    assert tensors["double_blocks.0.img_attn_qkv.bias"][16:32].equal(own[f"{BLOCK}.attn.to_k.bias"])
    assert tensors["final_layer.adaLN_modulation.1.bias"][:16].equal(own["norm_out.linear.bias"][16:])
    for name in [name for name in tensors if "txt_attn_qkv" in name]:
        parts = zip("qkv", tensors.pop(name).chunk(3), strict=True)
        tensors |= {name.replace("qkv", part): rows.clone() for part, rows in parts}
    save_file(tensors, file)
    keys = [f"model.{role}={folder}" for role in ("vae", "text_encoder", "text_encoder_2")]
    keys += [f"model.config.{key}={json.dumps(value)}" for key, value in NETWORK.items() if key != "target_size"]
    recipe, family = resolve(reeltrain.Recipe.load(None, [f"model.name={file}", *keys]))
    assert (recipe.data.max_pixels, family.scheduler_config()["shift"], family.image_encoder) == (960**2, 9, None)
    torch.testing.assert_close(dict(family.pretrained_weights()), own)


@pytest.mark.parametrize("change", [{"use_meanflow": True}, {"in_channels": 14}])
def test_other_variants_are_refused(hunyuan, change, tmp_path):
    shutil.copytree(hunyuan("t2v"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = tmp_path / "model/transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ReeltrainError, match="Name a t2v or an i2v model"):
        reeltrain.load(tmp_path / "model")


def test_a_second_transformer_is_refused(hunyuan):
    model = {"name": str(hunyuan("t2v")), "other_transformer": str(hunyuan("t2v"))}
    with pytest.raises(ReeltrainError, match=r"model\.other_transformer has no effect"):
        resolve(reeltrain.Recipe.from_dict({"model": model}))
