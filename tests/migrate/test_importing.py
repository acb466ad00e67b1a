import json
import subprocess
import sys

import pytest
import yaml

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.importing import import_file
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import flatten
from tests.migrate.setups import DIFFSYNTH, EASYANIMATE, OPEN_SORA, SAMPLES, assert_has, imported

A14B = "Wan-AI/Wan2.2-T2V-A14B"
EXPERT = (
    f"train.py --model_id_with_origin_paths '{A14B}:{{}}_noise_model/diffusion_pytorch_model*,{A14B}:Wan2.1_VAE.pth'"
)
WAN_FILES = [
    ["w/diffusion_pytorch_model-00001-of-00002.safetensors", "w/diffusion_pytorch_model-00002-of-00002.safetensors"],
    "t/umt5_xxl.safetensors",
    "v/Wan2.1_VAE.pth",
    "models_clip_open.pth",
]
SIDES = "--enable_bucket --random_hw_adapt --image_sample_size 1024"


def test_the_recipe_goes_to_stdout_and_notes_to_stderr_without_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "reeltrain", "import", SAMPLES / "easyanimate.sh"]
    done = subprocess.run(arguments, capture_output=True)
    recipe, errors = yaml.safe_load(done.stdout), done.stderr.decode()
    assert (recipe["out"], recipe["data"]["root"], recipe["optimizer"]["eps"]) == ("runs/café", "clips/", 1e-10)
    assert "Note: --video_repeat is 0" in errors
    assert "torch" not in {line.rpartition("|")[2].strip() for line in errors.splitlines()}


def test_nothing_is_executed_and_no_token_is_shown(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.sh").write_text(
        "touch a; export HF_TOKEN=hf_one; N=`touch b`\n"
        f"python {EASYANIMATE} --output_dir out/$(touch c) --rank $N --hub_token $HF_TOKEN --api_key=hf_two --seed $S"
    )
    code, out, err = command("import", "run.sh", "--variable", "S=5")
    assert code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["run.sh"]
    assert "hf_" not in out + err
    recipe = yaml.safe_load(out)
    assert (recipe["out"], recipe["lora"]["rank"], recipe["train"]["seed"]) == ("out/$(touch c)", 128, 5)
    assert "--rank is `touch b`, which cannot be worked out" in err
    assert "--api_key is not a known setting" in err


def test_prompts_stay_text(tmp_path, command):
    prompts = ["no", "null", "007", "a: b #c", "--- 猫 \x1b[31m"]
    (tmp_path / "run.sh").write_text(
        f"python {EASYANIMATE} --validation_prompts '" + "' '".join(prompts) + "'", "utf-8"
    )
    (tmp_path / "recipe.yaml").write_text(command("import", tmp_path / "run.sh")[1], "utf-8")
    assert [prompt.prompt for prompt in Recipe.load(tmp_path / "recipe.yaml").validation.prompts] == prompts


@pytest.mark.parametrize("name", ["easyanimate.sh", "latte.yaml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, name, encoding):
    text = (SAMPLES / name).read_text(encoding="utf-8").replace("\\\n", "\\ \n")
    (tmp_path / "saved.txt").write_text(text, encoding=encoding, newline="\r\n")
    assert import_file(tmp_path / "saved.txt") == import_file(SAMPLES / name)


@pytest.mark.parametrize(
    ("command", "expected", "note"),
    [
        (
            f"{OPEN_SORA} --learning=3e-5 --num_frames 5 --num_frames=29",
            {"optimizer.lr": 3e-5, "data.frames": 29},
            "read as --learning_rate",
        ),
        (f"{OPEN_SORA} --lerning_rate 1", {"optimizer.lr": 1e-4}, "Did you mean --learning_rate?"),
        (f"{OPEN_SORA} --cfg 0.2 0.3", {"conditioning.text.dropout": 0.2}, "'0.3' belongs to no flag"),
        (f"{OPEN_SORA} \\\n # --cfg 0 \\\n --seed 1", {"train.seed": "absent"}, "from line 3 on are left out"),
        (f'{OPEN_SORA} --use_ema $MORE "$@"', {"ema.decay": 0.999}, "$MORE is not set"),
        (f"{OPEN_SORA} --reflow --logit_mean -1.5", {"objective.logit_mean": 1.5}, "changes its sign"),
        (
            f"{OPEN_SORA} --reflow --prediction_type sample",
            {"objective.prediction": "velocity"},
            "--prediction_type has no effect",
        ),
        (
            f"{OPEN_SORA} --lr_warmup_steps 9",
            {"optimizer.warmup_steps": 0, "objective.weighting": "none"},
            "constant_with_warmup",
        ),
        (
            f"{OPEN_SORA} --optimizer Prodigy --prodigy_decouple False",
            {"optimizer.lr": 1.0, "optimizer.decouple": False},
            "any word for true",
        ),
        (
            f"{OPEN_SORA} --resume_from_checkpoint checkpoint-5",
            {"model.transformer": "out/checkpoint-5/model", "model.text_encoder": "google/mt5-xxl"},
            "start anew",
        ),
        (
            EASYANIMATE,
            {
                "data.video_repeats": 1,
                "train.batch_size": 16,
                "train.epochs": 100,
                "data.root": ".",
                "objective.kind": "absent",
            },
            "discarded every video",
        ),
        (
            f"{EASYANIMATE} {SIDES} --video_sample_size 1024",
            {"data.resolutions": {1024: 0.75, 819: 0.0833, 682: 0.0833, 512: 0.0833}},
            "",
        ),
        (
            f"{EASYANIMATE} {SIDES} --video_sample_size 256 --training_with_video_token_length",
            {"data.resolutions": dict.fromkeys(range(256, 1025, 128), 1), "data.max_clip_pixels": 17 * 512**2},
            "",
        ),
        (
            f"{EASYANIMATE} --pretrained_model_name_or_path m/EasyAnimateV4-XL-2-InP --tokenizer_max_length 256",
            {"model.text_length": "absent", "conditioning.clip_image": False, "objective.learned_variance": "absent"},
            "77 and 256",
        ),
        (
            f"{EASYANIMATE} --pretrained_model_name_or_path m/PixArt-XL-2-512x512 --not_sigma_loss",
            {"model.partial": True, "objective.learned_variance": False},
            "start fresh",
        ),
        (
            f"{EASYANIMATE} --pretrained_model_name_or_path m/mine-v2 --config_path easyanimate_video_v5_magvit.yaml",
            {"model.text_length": 256, "objective.learned_variance": "absent"},
            "",
        ),
        (
            f"{DIFFSYNTH} --lora_base_model dit",
            {"data.stride": 1, "conditioning.references.views": "absent", "optimizer.clip_norm": None},
            "",
        ),
        (
            f"{DIFFSYNTH} --split_rope True --split1 False --split3 True",
            {"conditioning.references.positions": "stacked_aside", "lora.rank": 0},
            "--split1 False is off",
        ),
        (f"{DIFFSYNTH} --max_timestep_boundary 0.5", {"objective.time_range": [0.833333, 1.0]}, ""),
        (
            EXPERT.format("high") + " --max_timestep_boundary 0.417",
            {"model.name": A14B, "model.expert": "high", "model.vae": "absent", "objective.time_range": [0.875, 1.0]},
            "Nothing gives data.path",
        ),
        (
            EXPERT.format("low") + " --min_timestep_boundary 0.358",
            {"model.expert": "low", "objective.time_range": [0.0, 0.9]},
            "",
        ),
        (
            f"train.py --model_paths '{json.dumps(WAN_FILES)}'",
            {"model.name": "w", "model.text_encoder": "t/umt5_xxl.safetensors", "model.vae": "v/Wan2.1_VAE.pth"},
            "models_clip_open.pth is left out",
        ),
    ],
)
def test_flags(tmp_path, command, expected, note):
    recipe, notes = imported(tmp_path, f"python {command}")
    assert_has(recipe, expected)
    assert note in notes


def test_one_of_several_training_commands_is_chosen(tmp_path):
    script = f"python prepare.py --data x\npython {EXPERT.format('high')}\npython {EXPERT.format('low')}\n"
    script += "python sample_t2v.py --ae x --num_frames 5"
    recipe, notes = imported(tmp_path, script)
    assert recipe["model.expert"] == "high"
    assert "trains 2 times (lines 2, 3)" in notes
    assert imported(tmp_path, script, command=2)[0]["model.expert"] == "low"
    with pytest.raises(ReeltrainError, match="--command is 3"):
        imported(tmp_path, script, command=3)


def test_a_script_and_its_yaml_file_are_read_together(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/views.yaml").write_bytes((SAMPLES / "multiview.yaml").read_bytes())
    script = f"cd project\npython {DIFFSYNTH} --train_yaml views.yaml --num_frames 81 --num_epochs 9"
    recipe, notes = imported(tmp_path, script)
    expected = {"data.path": "faces.jsonl", "data.frames": 5, "train.epochs": 9, "validation.seed": 7}
    assert_has(recipe, expected | {"sampling.guidance": 4.0, "sampling.reference_guidance": 2.5})
    assert "views.yaml outranks --num_frames" in notes
    assert "changes to project" in notes
    assert "--train_yaml has no effect" not in notes


def test_a_script_that_names_a_latte_file_gives_the_process_count(tmp_path):
    recipe, _ = imported(tmp_path, f"torchrun --nproc_per_node=8 train.py --config '{SAMPLES / 'latte.yaml'}'")
    assert recipe == flatten(import_file(SAMPLES / "latte.yaml", ranks=8).recipe)
    expected = {"model.name": "latte-s/2", "model.vae": "models/sd-vae-ft-mse", "model.config.input_size": 4}
    assert_has(recipe, expected | {"train.batch_size": 8, "data.path": "classes/", "data.flip": True})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "echo hello", "no command that starts a known trainer"),
        ("a.sh", "python train_other.py --rank 4 --prompt a --fps 8", "no command that starts a known trainer"),
        ("a.py", "import argparse", "not a shell script"),
        ("a.sh", f"\npython {OPEN_SORA} --adam 1", "line 2: --adam could be any of"),
        ("a.sh", f"python {OPEN_SORA} --num_frames many", "--num_frames cannot be 'many'. Give a whole number"),
        ("a.sh", f"python {OPEN_SORA} --seed", "--seed has no value"),
        ("a.sh", f"python {OPEN_SORA} --cfg 2", "Correct --cfg"),
        ("a.sh", f"python {OPEN_SORA} --model UDiTT2V-L/222", "temporal patch of 2"),
        ("a.sh", f"python {OPEN_SORA} --model UDiTT2V-L/122 --use_image_num 4", "Remove --use_image_num"),
        ("a.sh", "python train_t2i_lora.py --train_data_meta a.json", "as an image model"),
        ("a.sh", f"python {DIFFSYNTH} --trainable_models dit,vae", "--trainable_models names vae"),
        ("a.sh", "python train.py --model_paths wan.safetensors", "not a JSON list"),
        ("a.sh", "python train.py --config lost.yaml", "lost.yaml is not found"),
        ("a.yaml", "distributed_type: DEEPSPEED", "--launch-config"),
        ("a.yaml", "model: {name: tiny}", "none of the keys"),
        ("a.yaml", "data_path: x\nextras: 78", "latte-1-lora"),
        ("a.yaml", "data_path: [x, y]", "data_path holds a list"),
    ],
)
def test_mistakes_are_named(tmp_path, name, text, message):
    with pytest.raises(ReeltrainError, match=message):
        imported(tmp_path, text, name)
