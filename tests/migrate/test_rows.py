"""Every flag has the fate that its table gives it."""

import ast
import csv
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.mistakes import fields_of
from reeltrain.methods.config import DmdConfig
from reeltrain.methods.optim.optimizers import require_usable
from reeltrain.migrate import trainers
from reeltrain.migrate.flags import FlagStatus, Switch
from reeltrain.migrate.trainers import multiview
from reeltrain.recipe.resolve import resolve_without_model
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import nest
from reeltrain.results.report.trackers import require_trackers
from tests.migrate.setups import SAMPLES, imported
from tests.support.runs import shared

TRAINERS = OPEN_SORA, EASYANIMATE, LATTE, DIFFSYNTH, VIDEOX_FUN = trainers.TRAINERS[:5]
KEYS = {*dict(fields_of(Recipe)), *(f"method.{key}" for key in DmdConfig.model_fields)}
FLAGS = [
    pytest.param(trainer, flag, id=f"{trainer.title} {flag.name}")
    for trainer in TRAINERS
    for flag in trainer.flags
    if flag.keys or flag.status is not FlagStatus.MAPPED  # the others choose what is read
    if not (trainer.parent and flag in trainer.parent.flags)
]
# The settings under which a flag may matter. The first are always there.
CONTEXTS = {
    "Open-Sora-Plan": [
        {"data": "data.txt", "max_height": 64},
        {"reflow": True, "lr_scheduler": "cosine", "use_ema": True, "use_image_num": 2, "optimizer": "prodigy"},
        {"reflow": True, "weighting_scheme": "mode", "sp_size": 2, "report_to": "tensorboard"},
        {"enable_lora": True},
    ],
    "EasyAnimate": [
        {"train_data_meta": "rows.json"},
        {"loss_type": "ddpm", "enable_bucket": True, "video_sample_size": 768, "lr_scheduler": "linear"},
        {"loss_type": "flow", "weighting_scheme": "logit_normal", "validation_prompts": ["a cat"], "push_to_hub": True},
        {"loss_type": "flow", "weighting_scheme": "mode", "noise_share_in_frames": True, "motion_sub_loss": True},
        {"enable_bucket": True, "random_hw_adapt": True, "video_sample_size": 256},
        {
            "enable_bucket": True,
            "random_hw_adapt": True,
            "training_with_video_token_length": True,
            "video_sample_size": 256,
        },
        {"report_to": "wandb"},
        {"pretrained_model_name_or_path": "EasyAnimateV3"},
    ],
    "Latte": [
        {"data_path": "videos"},
        {"dataset": "ucf101_img", "use_image_num": 2, "frame_data_txt": "stills.txt", "extras": 2},
        {"dataset": "ffs_img"},
    ],
    "DiffSynth": [
        {"dataset_base_path": "clips", "model_paths": '["wan.pth"]'},
        {"ref_num": 3, "split_rope": True, "debug_infer": True, "height": 64, "width": 64},
        {"ref_num": 3, "split2": True, "lora_base_model": "dit"},
        {"ref_num": 3},
        {"enable_wandb_log": True, "dataset_metadata_path": "rows.csv"},
        {"model_paths": ""},
        {"model_paths": "", "model_id_with_origin_paths": "Wan:wan.pth"},
    ],
    "VideoX-Fun": [
        {"train_data_meta": "rows.json", "pretrained_model_name_or_path": "Wan2.2-T2V-A14B"},
        {"enable_bucket": True, "target_name": "q,k"},
        {"gen_update_interval": 2},
    ],
}
VALUES = {
    "boundary_type": "high",
    "customized_optimizer": "came_pytorch.CAME",
    "denoising_step_indices_list": [1000, 500],
    "fix_sample_size": [64, 96],
    "fp8_models": "wan.pth",
    "quant_options": "wan.pth:bitsandbytes_nf4",
    "task": "sft",
    "EasyAnimate config_path": SAMPLES / "motion_v1.yaml",
    "VideoX-Fun config_path": "shifted.yaml",
    "VideoX-Fun pretrained_model_name_or_path": "Wan2.1-T2V-14B",
    "VideoX-Fun train_mode": "i2v",
    "ae": "CausalVAEModel_D4_2x8x8",
    "dataset": "sky",
    "debug_infer_indices": [3, 4],
    "drop_short_ratio": 0,
    "dynamic_ref_weights": [1, 2, 3, 4],
    "extra_inputs": "input_image",
    "extras": 2,
    "image_size": 64,
    "lora_base_model": "dit",
    "loss_type": "flow",
    "max_height": 96,
    "max_width": 96,
    "model_id_with_origin_paths": "Wan-AI/Wan2.1-T2V-1.3B:diffusion_pytorch_model*.safetensors",
    "model_paths": '["wan.safetensors"]',
    "optimizer": "prodigy",
    "report_to": "wandb",
    "speed_factor": 1.5,
    "sp_size": 2,
    "token_sample_size": 384,
    "trainable_models": "dit",
    "video_sample_size": 384,
    "Open-Sora-Plan model": "OpenSoraT2V-S/122",
    "Latte model": "Latte-S/4",
}


def unusual_value(trainer, flag):
    by_kind = {Switch: True, bool: not flag.default, int: 7, float: 0.3, list: ["a b", "c"], str: "other"}
    fallback = flag.choices[-1 - (flag.choices[-1] == flag.default)] if flag.choices else by_kind[flag.kind]
    return VALUES.get(f"{trainer.title} {flag.word}", VALUES.get(flag.word, fallback))


def import_settings(folder, trainer, values):
    """Flags go on the command line, and keys in the YAML file."""
    flags, keys = [], []
    for word, value in values.items():
        flag = trainer.by_word[word]
        if not flag.name.startswith("--"):
            keys.append(f"{word}: {value}")
        else:
            listed = [] if flag.kind is Switch else value if flag.kind is list else [value]
            flags += [flag.name, *(f"'{entry}'" for entry in listed)]
    if keys:
        (folder / "keys.yaml").write_text("\n".join([*keys, "train_args:" * (trainer is DIFFSYNTH)]))
        flags += [f"--{trainer.config_flag}", (folder / "keys.yaml").as_posix()]
    (folder / "shifted.yaml").write_text("scheduler_kwargs: {shift: 12}")
    script = "train.py" if any(word.startswith("trainable_modules") for word in values) else trainer.script
    return imported(folder, " ".join(["accelerate launch --num_processes 2 --use_deepspeed", script, *flags]))


def require_trainable(keys):
    """The checks that a run makes before it opens the model."""
    recipe = resolve_without_model(Recipe.from_dict(nest(keys)))
    require_usable(recipe.optimizer, sharded=recipe.parallel.sharded)
    require_trackers(recipe.tracking)


def test_every_row_of_the_reference_has_its_flag():
    tables = dict(zip(("open-sora-plan", "easyanimate", "latte", "diffsynth-multiview"), TRAINERS[:4], strict=True))
    kinds = {"str": str, "int": int, "float": float, "bool": bool, "str+": list, "switch": Switch}
    with shared("reference/flags.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert len(rows) > 250
    for row in rows:
        flag = tables[row["script"]].by_word[row["flag"].lstrip("-")]
        assert flag.name == row["flag"]
        is_forks = row["script"] == "diffsynth-multiview"
        if flag.status is FlagStatus.MAPPED and not (is_forks and flag.word == "resume_from_checkpoint"):
            assert flag.kind is kinds.get(row["type"], flag.kind), row
            if row["default"]:
                default = {"1280 * 720": "921600", "args.seed": "None"}.get(row["default"], row["default"])
                assert (multiview.DEFAULTS if is_forks else {}).get(flag.word, flag.default) == ast.literal_eval(
                    default
                ), row
            assert not row["choices"] or list(flag.choices) == ast.literal_eval(row["choices"]), row


@pytest.mark.parametrize(("trainer", "flag"), FLAGS)
def test_a_flag_changes_its_keys_or_is_explained(tmp_path, trainer, flag):
    assert all(key in KEYS or key.startswith("model.config.") for key in flag.keys)
    base, *contexts = CONTEXTS[trainer.title]
    if flag.status is FlagStatus.REFUSED:
        with pytest.raises(ReeltrainError, match=f"{flag.name} is refused"):
            import_settings(tmp_path, trainer, base | {flag.word: unusual_value(trainer, flag)})
        return
    if trainer is VIDEOX_FUN and flag.status is FlagStatus.LACKING:  # by itself, it would turn distillation on
        base = base | contexts[-1]
    for context in [{}, *contexts] if flag.status is FlagStatus.MAPPED else [contexts[0]]:
        before, _ = import_settings(tmp_path, trainer, base | context)
        after, notes = import_settings(tmp_path, trainer, base | context | {flag.word: unusual_value(trainer, flag)})
        require_trainable(after)
        if flag.status is not FlagStatus.MAPPED:
            assert after == before
            assert flag.explanation in notes
            return
        changed = {key for key in before | after if before.get(key, "absent") != after.get(key, "absent")}
        if any(key.startswith(flag.keys) for key in changed):
            return
    pytest.fail(f"{flag.name} changes none of {flag.keys}")


@pytest.mark.parametrize("trainer", TRAINERS, ids=lambda trainer: trainer.title)
@settings(max_examples=40)
@given(st.randoms(use_true_random=False))
def test_any_mix_of_flags_gives_a_recipe_that_training_accepts(trainer, random):
    base, *contexts = CONTEXTS[trainer.title]
    flags = [
        flag
        for flag in trainer.flags
        if flag.word not in (trainer.config_flag, "min_timestep_boundary", "ref_num")
        and flag.status is not FlagStatus.REFUSED
    ]
    values = {flag.word: unusual_value(trainer, flag) for flag in random.sample(flags, 15)}
    with tempfile.TemporaryDirectory() as folder:
        recipe, _ = import_settings(Path(folder), trainer, base | random.choice(contexts) | values)
    require_trainable(recipe)


@pytest.mark.parametrize("trainer", trainers.TRAINERS, ids=lambda trainer: trainer.title)
def test_explain_names_every_flag_and_only_keys_that_exist(trainer, command):
    code, text, _ = command("import", "--explain", trainer.title.lower())
    assert code == 0
    words = set(text.replace(",", " ").split())
    assert {flag.name for table in (trainer, *trainer.parts) for flag in table.flags} <= words
    notes = " ".join(flag.text for flag in trainer.flags)
    for key in re.findall(r"`([a-z]+\.[a-z_0-9.]+)[`=]", notes):
        assert key in KEYS or key.split(".")[0] not in KEYS or key.startswith(("model.config.", "data.columns."))


def test_explain_sorts_the_flags_by_what_becomes_of_them(command):
    carried, _, rest = command("import", "--explain", "musubi")[1].partition("Not needed")
    assert "  --network_dim -> lora.rank" in carried
    assert "--training_comment" in rest.partition("no counterpart:")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--explain kohya", "is no trainer. Give Open-Sora-Plan, "),
        ("--explain diff", "is no trainer"),
        ("train.sh --explain latte", "takes no file"),
        ("", "Name a launch script"),
    ],
)
def test_explain_refuses_what_it_cannot_answer(arguments, message, command):
    code, text, errors = command("import", *arguments.split())
    assert (code, text) == (1, "")
    assert message in errors
