"""musubi-tuner, diffusion-pipe and ai-toolkit: what their settings mean, and what is refused."""

import json
import re
from random import Random

import pytest
import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.mistakes import fields_of
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.times import TimeDensity
from reeltrain.families.registry import families
from reeltrain.migrate.flags import FlagStatus, Nested, Switch
from reeltrain.migrate.refusals import unloadable
from reeltrain.migrate.trainers.ai_toolkit import AI_TOOLKIT
from reeltrain.migrate.trainers.diffusion_pipe import DIFFUSION_PIPE
from reeltrain.migrate.trainers.musubi import MUSUBI
from reeltrain.recipe.resolve import resolve_without_model
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import nest
from tests.migrate.setups import assert_has, imported

COMMAND = "python wan_train_network.py --dit wan.safetensors --network_module networks.lora_wan"
HIGH, LOW = "m/wan_high_noise.safetensors", "m/wan_low_noise.safetensors"


def toml(values):
    """Dotted keys, and inline tables."""

    def spelled(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {spelled(entry)}" for key, entry in value.items()) + "}"
        return f"[{', '.join(map(spelled, value))}]" if isinstance(value, list) else json.dumps(value)

    return "\n".join(f"{key} = {spelled(value)}" for key, value in values.items())


def musubi(folder, keys={}, rows=({},), prompts=()):  # noqa: B006
    (folder / "data.toml").write_text(toml({"datasets": [{"video_directory": "clips"} | row for row in rows]}))
    (folder / "prompts.json").write_text(json.dumps(prompts))
    base = {"dit": "wan.safetensors", "network_module": "networks.lora_wan", "dataset_config": "data.toml"}
    return imported(folder, toml(base | ({"sample_prompts": "prompts.json"} if prompts else {}) | keys), "a.toml")


def pipe(folder, keys={}, rows=({},)):  # noqa: B006
    (folder / "data.toml").write_text(toml({"resolutions": [512], "directory": [{"path": "a"} | row for row in rows]}))
    base = {"dataset": "data.toml", "model.type": "wan", "model.ckpt_path": "Wan", "adapter.type": "lora"}
    values = base | {"adapter.rank": 8} | keys
    return imported(folder, toml({key: value for key, value in values.items() if value is not None}), "a.toml")


def toolkit(folder, keys={}, rows=({},), prompts=()):  # noqa: B006
    base = {"type": "sd_trainer", "model.arch": "wan21", "model.name_or_path": "Wan", "network.type": "lora"}
    base |= {"datasets": [{"folder_path": "a"} | row for row in rows], "sample.samples": prompts}
    process = nest({key: value for key, value in (base | keys).items() if value is not None})
    return imported(folder, json.dumps({"job": "extension", "config": {"name": "cat", "process": [process]}}), "a.json")


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        (
            musubi,
            {"lora.rank": 4, "lora.alpha": 1, "optimizer.lr": 2e-6, "train.steps": 1600, "data.frames": 1}
            | {"data.resolution": [544, 960], "data.stride": 1, "objective.time_density": "uniform"},
        ),
        (pipe, {"data.resolution": [512, 512], "data.frames": 1, "objective.time_density": "logit_normal"}),
        (
            toolkit,
            {"lora.rank": 4, "optimizer.lr": 1e-6, "optimizer.eps": 1e-6, "train.steps": 1000, "data.frames": 1}
            | {"data.max_pixels": 512 * 512, "train.precision": "fp32", "objective.time_density": "logit_normal"},
        ),
    ],
)
def test_the_defaults_are_the_originals(tmp_path, setup, expected):
    shared = {"objective.shift": 1, "conditioning.text.dropout": 0, "optimizer.warmup_steps": 0}
    assert_has(setup(tmp_path)[0], expected | shared | {"validation.prompts": []})


def shifted(times, shift):
    return shift * times / (1 + (shift - 1) * times)


def from_table(shares, shift, first=0, last=1000):
    return shifted(torch.linspace(1, 0, 1001), shift)[(first + shares * (last - first)).long()]


@pytest.mark.parametrize(
    ("flags", "draw"),
    [
        ("--timestep_sampling uniform --discrete_flow_shift 3 --min_timestep 200", lambda u, n: 0.2 + 0.8 * u),
        ("--timestep_sampling sigmoid --sigmoid_scale 1.5 --discrete_flow_shift 3", lambda u, n: (1.5 * n).sigmoid()),
        ("--timestep_sampling shift --discrete_flow_shift 7", lambda u, n: shifted(n.sigmoid(), 7)),
        ("--timestep_sampling logsnr --logit_mean -3 --logit_std 2", lambda u, n: (-(2 * n - 3) / 2).sigmoid()),
        ("--discrete_flow_shift 3 --min_timestep 100 --max_timestep 600", lambda u, n: from_table(u, 3, 100, 600)),
        ("--weighting_scheme logit_normal --logit_mean 1", lambda u, n: from_table((n + 1).sigmoid(), 1)),
    ],
)
def test_times_are_drawn_as_musubi_draws_them(tmp_path, flags, draw):
    density = TimeDensity(ObjectiveConfig(**nest(imported(tmp_path, f"{COMMAND} {flags}")[0])["objective"]))
    shares = torch.linspace(0, 1, 2001)[1:-1]
    deciles = torch.arange(1, 10) / 10
    expected = draw(shares, torch.special.ndtri(shares)).quantile(deciles)
    assert [density.at(share) for share in deciles.tolist()] == pytest.approx(expected.tolist(), abs=0.004)


A14B, CUT = {"task": "t2v-A14B"}, {"timestep_sampling": "uniform"}
RELEASE = {"model.ckpt_path": "m/Wan2.2-I2V-A14B", "model.transformer_path": "m/own.safetensors"}
TWO = {"model.arch": "wan22_14b:t2v", "train.steps": 3000, "save.save_every": 250}
ADAM = {"optimizer_type": "bitsandbytes.optim.Adam8bit", "optimizer_args": "weight_decay=0.1 betas=0.8,0.9 amsgrad=1"}
WARMING = {"lr_scheduler": "cosine", "lr_warmup_steps": "10%"}
HUNYUAN = {"network_module": "networks.lora_hv_1_5", "dit": "720p_i2v/diffusion_pytorch_model.safetensors"}
NO_DROPOUT = {"conditioning.control_video.dropout": 0}


@pytest.mark.parametrize(
    ("setup", "keys", "expected", "note"),
    [
        (musubi, A14B | {"dit": LOW, "dit_high_noise": HIGH}, {"model.name": HIGH, "model.expert": "both"}, "whole"),
        (
            musubi,
            {"task": "i2v-A14B", "dit": "a/LOW.safetensors", "dit_high_noise": HIGH},
            {"model.name": "Wan-AI/Wan2.2-I2V-A14B-Diffusers", "conditioning.first_frame.last": 0},
            "are left out",
        ),
        (musubi, A14B | CUT | {"dit": HIGH, "min_timestep": 875}, {"objective.time_range": "absent"}, ""),
        (musubi, A14B | CUT | {"dit": LOW, "min_timestep": 100}, {"objective.time_range": [0.1, 0.875]}, "serves 0 to"),
        (
            musubi,
            A14B | CUT | {"min_timestep": 900},
            {"model.expert": "high", "model.transformer": "wan.safetensors"},
            "",
        ),
        (
            musubi,
            A14B | {"dit": "W/low_noise_model/diffusion_pytorch_model-00001-of-00006.safetensors"},
            {"model.name": "W", "model.expert": "low"},
            "",
        ),
        (
            musubi,
            {"task": "flf2v-14B", "clip": "c.pth"},
            {"conditioning.first_frame.last": 1, "model.image_encoder": "c.pth"},
            "only stills",
        ),
        (musubi, {"task": "t2v-14B-FC"}, NO_DROPOUT | {"conditioning.first_frame": False}, ""),
        (musubi, {"task": "i2v-14B-FC"}, NO_DROPOUT | {"conditioning.first_frame.dropout": 0}, ""),
        (
            lambda folder, keys: musubi(folder, keys, [{"source_fps": 30.0, "target_frames": [9]}]),
            HUNYUAN | {"task": "i2v", "vae": "vae.safetensors", "byt5": "byt5.safetensors"},
            {"model.name": HUNYUAN["dit"], "model.config.task_type": "i2v", "model.vae": "absent", "data.fps": 24},
            "--vae is left out",
        ),
        (musubi, ADAM, {"optimizer.name": "adamw_8bit", "optimizer.betas": [0.8, 0.9]}, "amsgrad has no counterpart"),
        (musubi, {"optimizer_type": "prodigyopt.Prodigy"}, {"optimizer.lr": 1, "optimizer.bias_correction": False}, ""),
        (musubi, {"optimizer_type": "Lion", "learning_rate": 1e-5}, {"optimizer.lr": "absent"}, "Lion has no"),
        (musubi, WARMING, {"optimizer.warmup_steps": 160}, ""),
        (musubi, WARMING | {"max_train_epochs": 3}, {"optimizer.warmup_steps": "absent"}, "depends on the data"),
        (musubi, {"network_args": ["use_dora=True", "use_rslora=True"]}, {"lora.kind": "dora", "lora.alpha": 2}, ""),
        (musubi, {"network_weights": "a.pt", "dim_from_weights": True}, {"lora.rank": "absent"}, ""),
        (pipe, RELEASE | {"model.max_t": 0.9}, {"model.expert": "low", "objective.time_range": "absent"}, ""),
        (
            pipe,
            RELEASE | {"model.min_t": 0.875},
            {"model.expert": "high", "objective.time_range": "absent"},
            "0.9 to 1",
        ),
        (pipe, {"model.ckpt_path": "Wan2.2-TI2V-5B", "model.transformer_path": "a"}, {"model.expert": "absent"}, ""),
        (
            pipe,
            {"adapter.type": None, "adapter.rank": None, "model.transformer_dtype": "float8"},
            {"lora.rank": 0, "model.quantize": "absent"},
            "not quantised",
        ),
        (pipe, {"micro_batch_size_per_gpu": [[512, 4], [1024, 2]]}, {"train.batch_size": 2}, "one size"),
        (toolkit, TWO, {"model.expert": "both", "train.steps": 1500, "checkpoint.every": 125}, "half"),
        (
            toolkit,
            TWO | {"model.model_kwargs.train_high_noise": False},
            {"model.expert": "low", "train.steps": 3000},
            "",
        ),
        (toolkit, {"train.gradient_accumulation_steps": 4}, {"train.steps": 250, "train.batch_size": 4}, "one update"),
        (toolkit, {"network.linear": 32, "network.linear_alpha": 16}, {"lora.alpha": "absent"}, "did nothing"),
        (toolkit, {"trigger_word": "\U0001f431"}, {"data.trigger": "\U0001f431"}, ""),
        (toolkit, {"network.type": None}, {"lora.rank": 0}, ""),
        (toolkit, {"train.timestep_type": "shift"}, {"objective.shift": 3, "objective.time_density": "uniform"}, ""),
        (toolkit, {"model.quantize": True, "model.qtype": "uint4|a/b"}, {"model.quantize": "nf4"}, "recovery adapter"),
        (toolkit, {"training_folder": r"D:\out\[name]s"}, {"out": "D:/out/cats/cat"}, "are of Windows"),
    ],
)
def test_settings_keep_their_meaning(tmp_path, setup, keys, expected, note):
    recipe, notes = setup(tmp_path, keys)
    assert_has(recipe, expected)
    assert note in notes


def entries(recipe, *keys):
    first = {key.removeprefix("data."): value for key, value in recipe.items()}
    return [tuple(entry.get(key) for key in keys) for entry in (first, *recipe.get("data.more", []))]


def test_each_length_and_size_of_each_dataset_is_an_entry(tmp_path):
    rows = [
        {"video_directory": "", "image_jsonl_file": "s.jsonl", "num_repeats": 5, "resolution": 1024, "batch_size": 4},
        {"target_frames": [17, 49], "frame_extraction": "uniform", "frame_sample": 3, "enable_bucket": True},
    ]
    recipe, _ = musubi(tmp_path, rows=rows)
    expected = [("clips", 49, 723, 3), ("clips", 17, 723, 3), ("s.jsonl", 1, [1024, 1024], 5)]
    assert entries(recipe, "path", "frames", "resolution", "repeats") == expected
    assert_has(recipe, {"data.window": "random", "cache.variants": 3, "train.batch_size": 1})

    rows = [{"resolutions": [[832, 480], 256], "enable_ar_bucket": True, "frame_buckets": [1, 65, 33]}]
    recipe, _ = pipe(tmp_path, rows=[*rows, {"size_buckets": [[640, 352, 17]]}])
    assert entries(recipe, "frames", "resolution") == [(65, 632), (65, 256), (17, [352, 640])]
    assert recipe["data.min_frames"] == 17

    rows = [{"is_reg": True, "prior_reg": True}, {"folder_path": ["b", "c"], "num_frames": 33}]
    recipe, _ = toolkit(tmp_path, {"trigger_word": "sks"}, rows)
    assert entries(recipe, "path", "trigger", "prior") == [("b", "sks", None), ("c", "sks", None), ("a", None, True)]


def test_datasets_that_disagree_lose_no_clip(tmp_path):
    rows = [{"frame_extraction": "chunk", "target_frames": [9], "source_fps": 30.0}, {"frame_extraction": "full"}]
    recipe, notes = musubi(tmp_path, rows=rows)
    assert_has(recipe, {"data.window": "first", "data.short_clips": "shorten", "data.fps": 16, "data.stride": "absent"})
    assert notes.count("is one for all datasets") == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "# a comment\n\na cat, 2--3 --w 64 --f 9 --fs 5 --n ugly, blurry --i in\\a.png\nno image --w 64\n"),
        (
            "p.toml",
            "[prompt]\nwidth = 64\nframe_count = 9\ndiscrete_flow_shift = 5\nnegative_prompt = 'ugly, blurry'\n"
            "[[prompt.subset]]\nprompt = 'a cat, 2--3'\nimage_path = 'in/a.png'\n[[prompt.subset]]\nprompt = 'b'",
        ),
    ],
)
def test_a_file_of_sample_prompts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    recipe, notes = musubi(tmp_path, {"task": "i2v-14B", "sample_prompts": name, "sample_every_n_steps": 50})
    expected = {"validation.prompts": [{"prompt": "a cat, 2--3", "image": "in/a.png"}], "validation.every": 50}
    expected |= {"sampling.width": 64, "sampling.height": 256, "sampling.frames": 9, "sampling.shift": 5}
    assert_has(recipe, expected | {"sampling.negative_prompt": "ugly, blurry"})
    assert "without the images that this model needs" in notes


def test_the_command_outranks_its_config_file_and_keeps_secrets(tmp_path):
    (tmp_path / "run.toml").write_text("[a]\nnetwork_dim = 8\nseed = 3\nwandb_api_key = 'hush'")
    recipe, notes = imported(tmp_path, f"{COMMAND} --config_file run --network_dim 16 --huggingface_token hush")
    assert_has(recipe, {"lora.rank": 16, "train.seed": 3})
    assert "hush" not in notes + str(recipe)


def test_pipeline_stages_divide_the_processes(tmp_path):
    pipe(tmp_path, {"pipeline_stages": 2, "gradient_accumulation_steps": 3})
    script = "deepspeed --num_gpus=8 train.py --deepspeed --config a.toml"
    recipe, notes = imported(tmp_path, f"{script} --cache_only\n{script} --resume_from_checkpoint")
    assert recipe["train.batch_size"] == 12
    assert "Line 2 starts train.py, which is read as diffusion-pipe" in notes


BATCH = r"""@echo off
rem python hv_train_network.py
set "MODELS=D:\my models"
set MORE=--network_dim 8 --seed 3
if exist x (
  set MORE=--network_dim 64
)
venv\Scripts\accelerate.exe launch --num_processes 2 src\wan_train_network.py ^
  --dit "%models%\wan.safetensors" %MORE% ^
  --output_dir out\new > log.txt 2>&1
"""
POWERSHELL = r"""<# python hv_train_network.py
#>
$models = "D:\my models" # where they are
$rank = 8
& accelerate launch --num_processes 2 .\wan_train_network.py `
  --dit="$Models\wan.safetensors" --network_dim $rank --seed 3 `
  --output_dir 'out\new' | Tee-Object log.txt
"""
PASTED = r'accelerate launch --num_processes 2 wan_train_network.py --dit "D:\my models\wan.safetensors" '
PASTED += r"--network_dim 8 --seed 3 --output_dir out\new"


@pytest.mark.parametrize(
    ("name", "text"), [("a.bat", BATCH), ("a.txt", BATCH), ("a.ps1", POWERSHELL), ("a.sh", PASTED)], ids=range(4)
)
def test_scripts_of_windows(tmp_path, name, text):
    recipe, notes = imported(tmp_path, text.replace("\n", "\r\n"), name)
    expected = {"model.name": "D:/my models/wan.safetensors", "out": "out/new", "lora.rank": 8, "train.seed": 3}
    assert_has(recipe, expected | {"train.batch_size": 2})
    assert "belongs to no flag" not in notes
    assert ("may change MORE" in notes) == (text is BATCH)


@pytest.mark.parametrize(
    ("setup", "keys", "message"),
    [
        (musubi, {"dit": "Wan2.1-Fun-14B-Control.safetensors"}, "further input.*recipes/wan-fun-control.yaml"),
        (musubi, {"task": "t2v-14B-FC", "dit": "Wan2.1-Fun-14B-Control-Camera.safetensors"}, "further input"),
        (lambda folder, row: musubi(folder, rows=[{}, row]), {"control_directory": "depth"}, "Give an -FC task"),
        (musubi, HUNYUAN | {"task": "t2v-14B"}, "Give one of: t2v, i2v"),
        (musubi, {"dit": "a.pt", "network_module": "networks.lora_minimax_h3"}, "from recipes/minimax-h3.yaml"),
        (musubi, {"dit": "Wan2.1-VACE-14B.safetensors"}, "further input"),
        (musubi, {"dit": "a.pt", "network_module": "networks.lora_framepack"}, "FramePack, which reeltrain does not"),
        (musubi, {"network_module": "networks.loha"}, "LoRA, DoRA and LoKr"),
        (musubi, {"network_module": ""}, "full fine-tune"),
        (musubi, {"teacher_model": "a"}, "distillation"),
        (musubi, A14B | CUT | {"dit": HIGH, "max_timestep": 875}, "name the other expert"),
        (musubi, A14B | {"dit": HIGH, "min_timestep": 875}, "counts from pure noise"),
        (musubi, A14B | {"dit": HIGH, "dit_high_noise": LOW}, "against their names"),
        (musubi, {"output_dir": "C:\new"}, "backslash was read as an escape"),
        (pipe, {"model.type": "hunyuan-video"}, "HunyuanVideo, which reeltrain does not load"),
        (pipe, {"model.type": "novel"}, "another model, going by"),
        (pipe, {"adapter.rank": None}, "lacks a type or a rank"),
        (pipe, {"dataset": "a.toml"}, r"\[\[directory\]\] of"),
        (toolkit, {"type": "concept_slider"}, "not plain fine-tuning"),
        (toolkit, {"model.arch": None, "model.is_flux": True}, "an image model"),
        (toolkit, {"model.arch": "ltx2.3", "train.audio_loss_multiplier": 2}, "carried over.*recipes/ltx-2.yaml"),
        (pipe, {"model.type": "minimax_h3", "model.audio_weight": 2}, "carried over.*recipes/minimax-h3.yaml"),
        (toolkit, {"train.diff_output_preservation": True}, "needs a network, a trigger_word"),
        (toolkit, {"datasets": [{"folder_path": "a", "resolution": "big"}]}, "dataset 1: resolution cannot be"),
    ],
)
def test_refusals(tmp_path, setup, keys, message):
    with pytest.raises(ReeltrainError, match=message):
        setup(tmp_path, keys)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "python hv_train.py --dit wan.pt --dataset_config a.toml", "HunyuanVideo, which"),
        ("a.sh", "python -m musubi_tuner.qwen_image_train_network --dit a", "an image model"),
        ("a.sh", "python wan_generate_video.py --dit wan.pt --task t2v-14B", "no command that starts"),
        ("a.sh", "python wan_cache_latents.py --dataset_config a.toml", "only fills a cache"),
        ("a.sh", "python wan_train_network.py --config_file lost.toml", "lost.toml is not found"),
        ("a.sh", "python train.py --config lost.toml", "lost.toml is not found"),
        ("a.sh", "python run.py config/cat.yml", "Import that file"),
        ("a.toml", r'dit = "C:\models"', "write paths with /"),
        ("a.toml", "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'a'", "sd-scripts"),
        ("a.toml", "[project]\nname = 'a'", "none of the keys"),
    ],
)
def test_files_that_are_refused(tmp_path, name, text, message):
    with pytest.raises(ReeltrainError, match=message):
        imported(tmp_path, text, name)


def test_no_model_that_is_called_unloadable_has_a_family():
    assert [family.name for family in families() if unloadable(family.name)] == []


# Each table, with how a key gets into it, and the settings under which its keys may matter.
SAMPLING = {"model.arch": "wan21_i2v", "sample.num_frames": 5, "sample.ctrl_img": "a.png"}
TABLES = {
    MUSUBI.title: (
        lambda folder, keys: musubi(folder, keys, prompts=["a"]),
        [
            {"task": "i2v-14B", "timestep_sampling": "shift", "lr_scheduler": "polynomial", "base_weights": ["a"]},
            {"weighting_scheme": "logit_normal", "lr_scheduler": "cosine_with_restarts", "network_weights": "a"},
            {"weighting_scheme": "mode", "lr_scheduler": "cosine_with_min_lr", "gradient_checkpointing": True},
            {"log_with": "wandb", "huggingface_repo_id": "a/b", "network_module": "networks.lokr"},
        ],
    ),
    MUSUBI.parts[0].title: (
        lambda folder, keys: musubi(folder, {"task": "t2v-14B-FC"}, [keys]),
        [
            {"frame_extraction": "uniform", "enable_bucket": True},
            {"frame_extraction": "full"},
            {"video_directory": "", "image_jsonl_file": "a"},
        ],
    ),
    MUSUBI.parts[1].title: (
        lambda folder, keys: musubi(
            folder,
            {"task": "i2v-14B-FC" if "control_video_path" in keys else "flf2v-14B"},
            prompts=[{"image_path": "a", "end_image_path": "b"} | keys],
        ),
        [],
    ),
    DIFFUSION_PIPE.title: (
        pipe,
        [
            {"model.type": "ltx-video"},
            {"model.type": "hunyuan_video_15"},
            {"adapter.type": "lokr", "monitoring.enable_wandb": True},
        ],
    ),
    DIFFUSION_PIPE.parts[0].title: (lambda folder, keys: pipe(folder, rows=[keys]), [{"enable_ar_bucket": True}]),
    AI_TOOLKIT.title: (
        lambda folder, keys: toolkit(folder, keys, prompts=["a"]),
        [
            {"model.arch": "wan22_14b", "model.quantize": True, "train.lr_scheduler": "constant_with_warmup"},
            {"network.type": "lokr", "network.lokr_full_rank": False, "train.train_text_encoder": True},
            {"save.push_to_hub": True, "logging.use_wandb": True, "train.ema_config.use_ema": True},
            {"save.hf_repo_id": "a/b", "network.type": "lokr"},
            {"train.diff_output_preservation": True},
        ],
    ),
    AI_TOOLKIT.parts[0].title: (
        lambda folder, keys: toolkit(folder, {"model.arch": "wan22_5b", "trigger_word": "a"}, [keys, {}]),
        [{"num_frames": 5, "mask_path": "a", "is_reg": True}, {"num_frames": 5, "shrink_video_to_frames": False}],
    ),
    AI_TOOLKIT.parts[1].title: (lambda folder, keys: toolkit(folder, SAMPLING, prompts=[{"prompt": "a"} | keys]), []),
}
ALWAYS = {AI_TOOLKIT.title: {"trigger_word": "a", "train.diff_output_preservation_class": "b"}}
VALUES = {
    "task": "i2v-14B",
    "network_module": "networks.lokr",
    "network_args": ["factor=4"],
    "optimizer_args": ["eps=1e-4"],
    "base_weights_multiplier": [0.5],
    "timestep_sampling": "shift",
    "lr_warmup_steps": 7,
    "lr_scheduler": "cosine",
    "huggingface_repo_visibility": "public",
    "optimizer_type": "came",
    "optimizer": {"type": "came", "lr": 0.5},
    "micro_batch_size_per_gpu": 3,
    "model.transformer_dtype": "float8",
    "model.diffusion_model_dtype": "float8",
    "resolutions": [64],
    "num_repeats": 3,
    "ar_buckets": [1.5],
    "size_buckets": [[64, 32, 5]],
    "model.arch": "wan21_i2v",
    "network.type": "dora",
    "train.optimizer": "came",
    "train.optimizer_params": {"weight_decay": 0.5},
    "train.lr_scheduler": "cosine",
    "train.timestep_type": "shift",
    "train.train_unet": False,
    "skip_empty_caption": False,
    "dit": "other_wan.safetensors",
}
# These name other files or sections, which the tests above fill.
ELSEWHERE = ("dataset_config", "sample_prompts", "dataset", "datasets", "sample", "name", "pipeline_stages")


def unusual(flag):
    by_kind = {Switch: True, bool: not flag.default, int: 7, float: 0.3, list: [64]}
    other = flag.choices[-1 - (flag.choices[-1] == flag.default)] if flag.choices else by_kind.get(flag.kind, "other")
    return VALUES.get(flag.word, other)


TESTED = [table for trainer in (MUSUBI, DIFFUSION_PIPE, AI_TOOLKIT) for table in (trainer, *trainer.parts)]


@pytest.mark.parametrize("table", TESTED, ids=lambda table: table.title)
def test_every_key_has_the_fate_that_its_table_gives(tmp_path, table):
    (setup, contexts), known, ignored = TABLES[table.title], dict(fields_of(Recipe)), []
    contexts = [ALWAYS.get(table.title, {}) | context for context in [{}, *contexts]]
    befores = [setup(tmp_path, context)[0] for context in contexts]
    unmapped = [flag for flag in table.flags if flag.status not in (FlagStatus.MAPPED, FlagStatus.REFUSED)]
    after, notes = setup(tmp_path, contexts[0] | {flag.word: unusual(flag) for flag in unmapped})
    assert after == befores[0]
    assert [flag.name for flag in unmapped if flag.explanation not in notes] == []
    for flag in table.flags:
        assert known.keys() >= {*flag.keys}, flag.name
        change = {flag.word: unusual(flag)}
        if flag.status is FlagStatus.REFUSED:
            with pytest.raises(ReeltrainError, match=re.escape(flag.explanation)):
                setup(tmp_path, change)
        elif flag.keys and flag.word not in ELSEWHERE:
            for context, before in zip(contexts, befores, strict=True):
                after = setup(tmp_path, context | change)[0]
                changed = {key for key in before | after if before.get(key, "absent") != after.get(key, "absent")}
                if any(key.startswith((*flag.keys, "data.more")) or flag.keys[0].startswith(key) for key in changed):
                    break
            else:
                ignored.append(flag.name)
    assert ignored == []


@pytest.mark.parametrize("table", TESTED, ids=lambda table: table.title)
def test_any_mix_of_keys_gives_a_sound_recipe_and_any_nonsense_an_error(tmp_path, table):
    (setup, contexts), random, sound = TABLES[table.title], Random(0), 0
    flags = [flag for flag in table.flags if flag.status is FlagStatus.MAPPED and flag.word not in ELSEWHERE]
    nested = [flag for flag in table.flags if flag.kind in (Nested, list)]
    for turn in range(30):
        keys = ALWAYS.get(table.title, {}) | random.choice([{}, *contexts])
        keys |= {flag.word: unusual(flag) for flag in random.sample(flags, min(len(flags) // 2, 12))}
        if is_nonsense := turn % 2:
            nonsense = [0, -1, "x", [], [[]], [0], [[1, 2]], {"a": 1}, [{"a": 1}], 1e300]
            keys[random.choice(nested if turn % 4 == 1 and nested else flags).word] = random.choice(nonsense)
        try:
            recipe = setup(tmp_path, keys)[0]
        except ReeltrainError:
            continue
        if not is_nonsense:
            resolve_without_model(Recipe.from_dict(nest({"lora.rank": 8} | recipe)))  # a LoRA file may give it
            sound += 1
    assert sound >= 8
