"""Import knows which script it reads, and never turns one kind of training into another."""

import json

import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.trainers.diffsynth import DIFFSYNTH as DIFFSYNTH_TRAINER
from tests.migrate.setups import DIFFSYNTH, OPEN_SORA, assert_has, imported

ROWS = "--train_data_meta rows.json --video_sample_size 256 --pretrained_model_name_or_path"
EASY, WAN, PAIR = (f"{ROWS} m/{name}" for name in ("EasyAnimateV5.1-7b-zh", "Wan2.1-T2V-14B", "Wan2.2-I2V-A14B"))
LORA, FULL = f"{DIFFSYNTH} --lora_base_model dit", f"{DIFFSYNTH} --trainable_models dit"
IDS = "train.py --dataset_base_path clips --lora_base_model dit --model_id_with_origin_paths"
SHARDS = "diffusion_pytorch_model*.safetensors"
ABSENT = "absent"


@pytest.mark.parametrize(
    ("command", "expected", "note"),
    [
        (
            f"scripts/train.py {EASY} --trainable_modules . --use_ema --resume_from_checkpoint a/checkpoint-5",
            {
                "lora.rank": 0,
                "train.weights": ["all"],
                "ema.decay": 0.9999,
                "model.transformer": "a/checkpoint-5/transformer",
            },
            "",
        ),
        (
            f"mine.py {EASY} --trainable_modules ff.net --trainable_modules_low_learning_rate norm",
            {"lora.rank": 0, "train.weights": ["*ff.net*", "*norm*"]},
            "gave them half",
        ),
        (f"scripts/train.py {EASY}", {"lora.rank": 0}, "all of them train"),
        (f"train.py {EASY} --rank 8", {"lora.rank": 8}, ""),
        (f"mine.py {EASY}", {"lora.rank": 128}, ""),
        (f"train_lora.py {EASY} --trainable_modules .", {"lora.rank": 128}, "--trainable_modules has no effect"),
        (f"scripts/mine/train_lora_new_vae.py {EASY}", {"lora.rank": 128}, "read as EasyAnimate"),
        (f"train_lora.py {ROWS} PAI/EasyAnimateV5-7b-zh", {"model.name": "alibaba-pai/EasyAnimateV5-7b-zh"}, ""),
        (
            f"train_lora.py {WAN} --uniform_sampling --weighting_scheme logit_normal --target_name attn",
            {
                "model.text_length": 512,
                "model.expert": ABSENT,
                "objective.shift": 5,
                "objective.time_density": "uniform",
                "lora.targets": ["*attn*"],
                "conditioning.first_frame.dropout": ABSENT,
            },
            "read as VideoX-Fun",
        ),
        (
            f"scripts/wan2.2/train.py {PAIR} --trainable_modules . --train_mode i2v",
            {"lora.rank": 0, "model.expert": "low", "conditioning.first_frame.dropout": 0},
            "drew from all",
        ),
        (
            f"scripts/wan2.2/train_lora.py {ROWS} Wan2.2-TI2V-5B --train_mode ti2v --boundary_type full",
            {"model.expert": ABSENT, "conditioning.first_frame.dropout": 0.5},
            "",
        ),
        (
            f"scripts/wan2.1/train_distill_lora.py {WAN} --max_train_steps 1001 --checkpointing_steps 50 "
            "--learning_rate 1e-5 --learning_rate_critic 1e-6 --video_sample_stride 2 --fix_sample_size 64 96",
            {
                "method.kind": "dmd",
                "method.steps": 4,
                "method.guidance": 6,
                "method.critic_updates": 5,
                "method.critic_lr_ratio": 0.1,
                "method.negative_prompt": ABSENT,
                "train.steps": 201,
                "checkpoint.every": 10,
                "lora.rank": 128,
                "data.stride": 1,
                "data.resolution": [64, 96],
                "conditioning.text.dropout": ABSENT,
                "optimizer.clip_initial_ratio": ABSENT,
            },
            "A step here is 5 of the original's",
        ),
        (
            f"train_distill.py {PAIR} --train_mode i2v --resume_from_checkpoint checkpoint-5 --scale_lr",
            {
                "lora.rank": 0,
                "model.transformer": ABSENT,
                "model.expert": "low",
                "method.critic_lr_ratio": 1 / 16,
                "train.epochs": 20,
                "data.stride": 4,
            },
            "--resume_from_checkpoint is left out",
        ),
        (
            f"my_dmd.py {ROWS} model --denoising_step_indices_list 1000 666 333 --noise_offset 0.1",
            {"method.kind": "dmd", "method.steps": 3, "objective.offset_noise": 0},
            "--noise_offset is left out",
        ),
        (f"train_lora.py {WAN} --negative_prompt a", {"method.kind": ABSENT}, "--negative_prompt has no effect"),
        (f"train_lora.py {ROWS} /wan_control/Wan2.1-T2V-14B", {"lora.rank": 128}, ""),
        (
            f"{OPEN_SORA} --enable_lora --rank 16 --pretrained w.safetensors --resume_from_checkpoint checkpoint-5",
            {
                "lora.rank": 16,
                "lora.alpha": 16,
                "model.transformer": "w.safetensors",
                "lora.init_from": "out/checkpoint-5/model_lora/adapter_model.safetensors",
            },
            "",
        ),
        (
            "train_t2v_diffusers_lora.py --data data.txt --model_base 29x720p",
            {"lora.rank": 64, "model.transformer": "29x720p", "train.batch_size": 16, "objective.offset_noise": 0},
            "taken as given",
        ),
        (f"{OPEN_SORA} --tile_overlap_factor 0.0", {"model.vae_tile_overlap": 0, "lora.rank": 0}, ""),
        (
            LORA,
            {
                "out": "./models",
                "data.max_pixels": 1048576,
                "checkpoint.keep": None,
                "checkpoint.every": None,
                "checkpoint.every_epochs": 1,
            },
            "",
        ),
        (f"{LORA} --save_steps 40 --seed 3", {"checkpoint.every": 40, "checkpoint.every_epochs": ABSENT}, ""),
        (
            f"{LORA} --save_epoches 2 --resume_from_checkpoint True",
            {
                "out": "./checkpoints",
                "data.max_pixels": 921600,
                "checkpoint.keep": 5,
                "checkpoint.every": 250,
                "lora.init_from": ABSENT,
            },
            "its default of 10",
        ),
        (f"{LORA} --resume_from_checkpoint a.safetensors", {"lora.init_from": "a.safetensors"}, ""),
        (f"{LORA} --preset_lora_path a.safetensors --preset_lora_model dit", {"model.loras": ["a.safetensors"]}, ""),
        (f"{FULL} --resume_from_checkpoint a.safetensors", {"model.transformer": "a.safetensors"}, ""),
        (
            f"{IDS} 'PAI/Wan2.2-Fun-A14B-InP:low_noise_model/{SHARDS},PAI/Wan2.2-Fun-A14B-InP:Wan2.1_VAE.pth'",
            {"model.name": "alibaba-pai/Wan2.2-Fun-A14B-InP", "model.expert": "low", "model.vae": ABSENT},
            "ModelScope",
        ),
        (
            f"{IDS} 'iic/VACE-Wan2.1-1.3B-Preview:{SHARDS},iic/VACE-Wan2.1-1.3B-Preview:Wan2.1_VAE.pth' "
            "--lora_base_model vace --lora_target_modules q --extra_inputs vace_video,vace_reference_image",
            {
                "model.name": "ali-vilab/VACE-Wan2.1-1.3B-Preview",
                "model.vae": ABSENT,
                "lora.targets": ["vace_blocks.*.q"],
            },
            "ModelScope",
        ),
        (f"{IDS} 'PAI/Wan:{SHARDS}' --local_model_path models", {"model.name": "models/PAI/Wan"}, ""),
        (
            f"{IDS} 'a/Wan:high_noise_model/{SHARDS},a/Wan:low_noise_model/{SHARDS}' --lora_base_model dit2",
            {"model.expert": "low"},
            "",
        ),
        (f"{IDS} 'a/Wan:{SHARDS}' --fp8_models 'a/Wan:{SHARDS}'", {"model.quantize": "fp8"}, ""),
        (f"{LORA} --fp8_models t5.pth", {"model.quantize": ABSENT}, "Only the transformer"),
        (f"{FULL} --fp8_models wan.safetensors", {"model.quantize": ABSENT}, "not quantised"),
        (f"{LORA} --quant_options 'wan.safetensors:torchao_int8_w8a16/head'", {"model.quantize": "int8"}, ""),
        (
            f"{LORA} --quant_options '{json.dumps({'wan.safetensors': {'method': 'bitsandbytes_fp4'}})}'",
            {"model.quantize": "nf4"},
            "bitsandbytes_fp4 becomes",
        ),
        (f"{LORA} --customized_optimizer bitsandbytes.optim.Adam8bit", {"optimizer.name": "adamw_8bit"}, "decoupled"),
        (f"{LORA} --task sft:train", {"data.path": ABSENT}, "clips holds DiffSynth's cached latents"),
    ],
)
def test_what_is_converted(tmp_path, command, expected, note):
    recipe, notes = imported(tmp_path, f"python {command}")
    assert_has(recipe, expected)
    assert note in notes


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (f"scripts/train_control.py {EASY} --trainable_modules .", "control.*going by train_control.py"),
        (f"mine.py {EASY} --train_mode control_ref", "control.*going by --train_mode control_ref"),
        (f"train_lora.py {EASY}-Control", "Control is a model for .*control"),
        (f"scripts/train_reward_lora.py {EASY}", "reward.*method.kind=nft"),
        (f"train_dpo.py {WAN}", "preferences.*method.kind=dpo"),
        (f"mine.py {EASY} --reward_fn HPSReward --backprop", "reward.*going by --reward_fn, --backprop"),
        ("train_reward_lora.py --prompt_path a --video_length 49 --seed 1", "reward"),
        (f"scripts/train_lcm_lora.py {EASY}", "distillation.*method.kind=dmd"),
        (f"mine.py {EASY} --learning_rate_critic 1e-5", "distillation"),
        (f"train_cfg_distill.py {WAN}", "distillation"),
        (f"scripts/wan2.1_self_forcing/train_distill.py {WAN}", "distillation.*method.kind=dmd"),
        (f"train_distill.py {WAN} --num_frame_per_block 3", "going by --num_frame_per_block"),
        (f"train_causal_consistency_distill.py {WAN} --real_guidance_scale 3", "distillation"),
        (f"train_control_distill.py {WAN} --real_guidance_scale 3", "further input"),
        (f"scripts/wan2.2/train_distill.py {PAIR} --dfd", "going by --dfd"),
        (f"train_distill.py {WAN} --generator_transformer_path a", "start from the teacher's"),
        (f"train_distill.py {WAN} --denoising_step_indices_list 1000 757 522", "Give 1000 667 333"),
        (f"train_distill.py {WAN} --denoising_step_indices_list 1000,500", "evenly"),
        (f"train_distill.py {WAN} --gen_update_interval 0", "above 0"),
        (f"mine.py {EASY} --trainable_modules . --rank 4", "both --trainable_modules"),
        ("scripts/train_vae.py -t -b vae.yaml --scale_lr=False", "training of a VAE"),
        ("train_ddp.py --num_frames 25 --ema_decay 0.999 --disc_start 2000", "training of a VAE"),
        (f"scripts/wan2.2/train_s2v_lora.py {WAN}", "audio"),
        (f"scripts/fantasytalking/train.py {WAN}", "VideoX-Fun's trainer for fantasytalking"),
        (f"train_lora.py {ROWS} m/CogVideoX-Fun-V1.1-2b-InP", "another family"),
        (f"scripts/wan2.1_fun/train_lora.py {WAN} --train_mode inpaint", "random masks"),
        ("train_lora.py --pretrained_model_name_or_path m --rank 4 --resolution 512", "no command that starts"),
        (f"{OPEN_SORA} --model OpenSoraInpaint-ROPE-L/122", "is the image-to-video model"),
        ("train_inpaint.py --data a --ae_path vae", "is the image-to-video model"),
        (f"{OPEN_SORA} --model OpenSoraT2V_v1_3-2B/122 --sparse1d", "after v1.2"),
        (f"{OPEN_SORA} --use_lora", "--use_lora speaks of a LoRA"),
        (f"{FULL} --task direct_distill", "distillation, going by --task direct_distill"),
        (f"{FULL} --task direct_distill:data_process", "distillation"),
        (f"{FULL} --task trajectory_imitation", "--task trajectory_imitation is not converted"),
        (f"{FULL} --task sft:data_process", "only encodes the data"),
        (f"{LORA} --extra_inputs input_image,control_video", "going by control_video in --extra_inputs"),
        (f"{LORA} --trainable_models vace", "--trainable_models names vace"),
        (f"{LORA} --customized_optimizer torch.optim.SGD", "SGD has no counterpart"),
        (f"{LORA} --quant_options '{{\"a\": 1}}'", "--quant_options is not"),
        (f"examples/z_image/model_training/{LORA}", "DiffSynth's trainer for z_image"),
        (f"{IDS} 'meituan-longcat/LongCat-Video:dit/{SHARDS}'", "another family"),
        ("train_wan_t2v.py --task train --dit_path a --lora_rank 4", "earlier Wan trainer"),
    ],
)
def test_what_is_refused_and_why(tmp_path, command, reason):
    with pytest.raises(ReeltrainError, match=rf"train\.sh.*{reason}"):
        imported(tmp_path, f"python {command}")


def test_two_stages_become_one_recipe_on_the_clips(tmp_path):
    def encode(name, repeats):
        return (
            f"python train.py --task sft:data_process --dataset_base_path {name} --dataset_metadata_path {name}.csv "
            f"--height 64 --width 96 --num_frames 9 --extra_inputs input_image --dataset_repeat {repeats} "
            f"""--model_paths '["my_vae.pth"]' --output_path ./cache/{name} --learning_rate 1\n"""
        )

    def script(cache):
        train = f"python {LORA} --task sft:train --dataset_base_path {cache} --dataset_repeat 50 --output_path run"
        return encode("cats", 2) + encode("dogs", 1) + train + " --height 32 --width 32"

    recipe, notes = imported(tmp_path, script("cache/cats/"))
    expected = {"data.path": "cats.csv", "data.root": "cats", "data.resolution": [64, 96], "data.frames": 9}
    expected |= {"data.repeats": 100, "model.vae": "my_vae.pth", "conditioning.first_frame.last": 0}
    assert_has(recipe, expected | {"out": "run", "optimizer.lr": 1e-4, "model.name": "wan.safetensors"})
    assert "times" not in notes
    recipe, notes = imported(tmp_path, script("misspelt"))
    assert recipe["data.path"] == "dogs.csv"
    assert "No data_process command writes misspelt" in notes


def test_a_refused_command_does_not_hide_the_others(tmp_path):
    script = f"python train_vae.py --epochs 1\npython {FULL} --task direct_distill\npython {LORA}"
    with pytest.raises(ReeltrainError, match=r"line 2: .*distillation.*--command"):
        imported(tmp_path, script)
    assert imported(tmp_path, script, command=2)[0]["lora.rank"] == 32


def test_every_flag_of_diffsynths_wan_trainer_is_known():
    names = """
        dataset_base_path dataset_metadata_path dataset_repeat dataset_num_workers data_file_keys height width
        max_pixels num_frames model_paths model_id_with_origin_paths extra_inputs fp8_models offload_models
        resume_from_checkpoint quant_options learning_rate num_epochs trainable_models find_unused_parameters
        weight_decay task customized_optimizer output_path remove_prefix_in_ckpt save_steps lora_base_model
        lora_target_modules lora_rank lora_checkpoint preset_lora_path preset_lora_model use_gradient_checkpointing
        use_gradient_checkpointing_offload gradient_accumulation_steps template_model_id_or_path
        enable_lora_hot_loading enable_model_cpu_offload enable_optimizer_cpu_offload cpu_offload_split_threshold
        enable_tensorboard_log enable_swanlab_log swanlab_project enable_wandb_log wandb_project enable_csv_log
        tokenizer_path audio_processor_path max_timestep_boundary min_timestep_boundary initialize_model_on_cpu
        framewise_decoding
    """
    flags = {f"--{name}" for name in names.split()}
    assert len(flags) == 52
    assert flags <= DIFFSYNTH_TRAINER.options.keys()
