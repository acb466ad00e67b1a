"""The flags of musubi-tuner's wan_ and hv_1_5_train_network.py, which are also the keys of a `--config_file`."""

from pathlib import Path

from reeltrain.migrate.flags import Switch, automatic, copied, each, idle, lacking, refused, ruled
from reeltrain.migrate.trainers import optimizers
from reeltrain.migrate.trainers.common import CACHE, ENCODERS, RECOMPUTE, SWAPPING, WEIGHTING_SCHEMES, accumulation_flag
from reeltrain.migrate.trainers.other_models import HUNYUAN_ENCODERS

_CACHED = "Else that of a caching command above."
_TIMES = "In thousandths. With `sigma` they count from pure noise, as in the original."
_KERNEL = "torch chooses the attention kernel; `train.attention` names one."
_COMPILING = "`train.compile` compiles each block, with fixed settings."
_KEEPING = "Every LoRA is kept, and the last `checkpoint.keep` checkpoints."
_HUB = "`hub.repo` uploads `final/`, with the login of `hf auth login`."
_SIGMA = "With `--timestep_sampling sigma`."

FLAGS = [
    ruled("--config_file", Path, None, "", "A TOML file of these flags. The command outranks it."),
    ruled("--dataset_config", Path, None, "data.path"),
    ruled(
        "--task",
        str,
        "t2v-14B",
        "conditioning.first_frame conditioning.control_video model.expert",
        "Wan's, with Fun control's `-FC`; or HunyuanVideo 1.5's `t2v` and `i2v`.",
    ),
    ruled("--dit", Path, None, "model.name model.transformer model.expert"),
    ruled("--dit_high_noise", Path, None, "model.name model.expert", "`both`."),
    ruled("--timestep_boundary", float, None, "", "The model's own is used."),
    ruled("--vae", Path, None, "model.vae", f"For Wan. {_CACHED}"),
    ruled("--t5", Path, None, "model.text_encoder", _CACHED),
    ruled("--clip", Path, None, "model.image_encoder", f"For Wan 2.1 image to video and Fun control. {_CACHED}"),
    *each(automatic, "--", "text_encoder byt5 image_encoder", HUNYUAN_ENCODERS),
    automatic("--dit_dtype", "`train.precision` decides it."),
    automatic("--vae_sample_size", "`model.vae_tiling` tiles what does not fit whole."),
    automatic("--vae_dtype", "The VAE runs once, in `model.vae_precision`."),
    ruled("--fp8_base", Switch, False, "model.quantize", "`fp8`."),
    automatic("--fp8_scaled", "fp8 weights always have scales.", Switch),
    *each(automatic, "--", "fp8_t5 fp8_vl vae_cache_cpu vae_enable_patch_conv", ENCODERS, Switch),
    refused("--one_frame", "It is for one-frame training, which edits images.", Switch),
    ruled("--network_module", str, None, "lora.kind", "`networks.lora_wan`, `.lora_hv_1_5` or `.lokr`."),
    ruled("--network_dim", int, 4, "lora.rank"),
    ruled("--network_alpha", float, 1.0, "lora.alpha", "Its default of 1 is kept, though reeltrain's is the rank."),
    ruled(
        "--network_args", list, [], "lora.factor lora.kind", "`factor`, `use_dora` and `use_rslora`. Others get a note."
    ),
    ruled("--network_weights", Path, None, "lora.init_from"),
    ruled("--dim_from_weights", Switch, False, "lora.rank lora.alpha", "They are then the file's."),
    lacking("--network_dropout", "Adapters are trained without dropout."),
    lacking("--scale_weight_norms", "Only gradients are clipped."),
    ruled("--base_weights", list, [], "model.loras"),
    ruled("--base_weights_multiplier", list, [], "model.loras"),
    ruled(
        "--timestep_sampling",
        str,
        "sigma",
        "objective.time_density objective.shift",
        "`sigma`, `uniform`, `sigmoid`, `shift`, `logsnr`, or `flux_shift` at one size.",
    ),
    ruled("--discrete_flow_shift", float, 1.0, "objective.shift", "With `shift` or `sigma`. The others have none."),
    ruled("--sigmoid_scale", float, 1.0, "objective.logit_std"),
    ruled(
        "--weighting_scheme",
        str,
        "none",
        "objective.weighting objective.time_density",
        choices=("none", *WEIGHTING_SCHEMES),
    ),
    ruled("--logit_mean", float, 0.0, "objective.logit_mean", f"{_SIGMA} Also with `logsnr`. The sign is turned."),
    ruled("--logit_std", float, 1.0, "objective.logit_std", f"{_SIGMA} Also with `logsnr`."),
    ruled("--mode_scale", float, 1.29, "objective.mode_scale", _SIGMA),
    ruled("--min_timestep", int, 0, "objective.time_range", _TIMES),
    ruled("--max_timestep", int, 1000, "objective.time_range", _TIMES),
    ruled(
        "--preserve_distribution_shape", Switch, False, "", "A range always cuts the density, and never squeezes it."
    ),
    lacking("--num_timestep_buckets", "`objective.stratify` spreads the times of an update, but not of an epoch."),
    idle("--guidance_scale", "It is the first HunyuanVideo's."),
    refused("--show_timesteps", "The command then draws a chart, and trains nothing."),
    ruled("--optimizer_type", str, "AdamW", "optimizer.name", optimizers.KINDS),
    ruled("--optimizer_args", list, [], optimizers.KEYS),
    ruled("--learning_rate", float, 2e-6, "optimizer.lr"),
    ruled("--max_grad_norm", float, 1.0, "optimizer.clip_norm"),
    ruled(
        "--lr_scheduler", str, "constant", "optimizer.schedule", "One that reeltrain lacks is constant, with a note."
    ),
    ruled("--lr_warmup_steps", str, "0", "optimizer.warmup_steps", "A share of the run needs `--max_train_steps`."),
    ruled("--lr_scheduler_num_cycles", int, 1, "optimizer.cycles", "With `cosine_with_restarts`."),
    ruled("--lr_scheduler_power", float, 1.0, "optimizer.power", "With `polynomial`."),
    ruled("--lr_scheduler_min_lr_ratio", float, None, "optimizer.final_lr_ratio", "With `cosine_with_min_lr`."),
    *each(lacking, "--lr_", "decay_steps scheduler_timescale scheduler_type", "See `optimizer.schedule`."),
    lacking("--lr_scheduler_args", "See `optimizer.schedule`.", list),
    ruled("--max_train_steps", int, 1600, "train.steps", "Unless `--max_train_epochs` is given."),
    ruled("--max_train_epochs", int, None, "train.epochs"),
    accumulation_flag(),
    copied("--seed", int, None, "train.seed", "Without it the seed is 0, not random."),
    ruled("--mixed_precision", str, None, "train.precision", "Else the launcher's.", ("no", "fp16", "bf16")),
    ruled("--gradient_checkpointing", Switch, False, "train.recompute", RECOMPUTE),
    ruled("--gradient_checkpointing_cpu_offload", Switch, False, "train.recompute", "`offload`."),
    automatic("--blocks_to_swap", SWAPPING),
    *each(automatic, "--", "use_pinned_memory_for_block_swap img_in_txt_in_offloading", SWAPPING, Switch),
    automatic("--offload_inactive_dit", "The experts take turns, and only one is on the device.", Switch),
    automatic("--force_v2_1_time_embedding", "Time is embedded once for a clip wherever that is exact.", Switch),
    automatic("--disable_numpy_memmap", "Weights are read one tensor at a time, into their place.", Switch),
    *each(automatic, "--", "sdpa flash_attn flash3 sage_attn xformers split_attn", _KERNEL, Switch),
    ruled("--compile", Switch, False, "train.compile"),
    *each(automatic, "--compile_", "backend mode dynamic cache_size_limit", _COMPILING),
    *each(automatic, "--dynamo_", "backend mode", _COMPILING),
    *each(automatic, "--", "compile_fullgraph dynamo_fullgraph dynamo_dynamic", _COMPILING, Switch),
    automatic("--cuda_allow_tf32", "`train.tf32` is on.", Switch),
    lacking("--cuda_cudnn_benchmark", "The transformer has one convolution.", Switch),
    automatic("--max_data_loader_n_workers", CACHE),
    automatic("--persistent_data_loader_workers", CACHE, Switch),
    ruled("--ddp_timeout", int, None, "parallel.timeout_minutes"),
    *each(lacking, "--ddp_", "gradient_as_bucket_view static_graph", "It does not change the result.", Switch),
    ruled("--output_dir", Path, None, "out", "With `--output_name` inside it."),
    ruled("--output_name", str, None, "out"),
    lacking("--resume", "Its optimizer state cannot be read. To go on from its LoRA, name that in `lora.init_from`."),
    ruled("--save_every_n_steps", int, None, "checkpoint.every"),
    ruled("--save_every_n_epochs", int, None, "checkpoint.every_epochs"),
    *each(lacking, "--save_last_n_", "epochs epochs_state steps steps_state", _KEEPING),
    *each(automatic, "--", "save_state save_state_on_train_end", "Every save can be resumed.", Switch),
    lacking("--save_precision", "`export --precision` chooses it."),
    *each(lacking, "--metadata_", "title author description license tags reso arch", "The header is reeltrain's own."),
    lacking("--training_comment", "The header is reeltrain's own."),
    lacking("--no_metadata", "The header is reeltrain's own.", Switch),
    ruled("--sample_prompts", Path, None, "validation.prompts", "A `.txt`, `.toml` or `.json` file."),
    ruled("--sample_every_n_steps", int, None, "validation.every", "With `--sample_prompts`."),
    ruled("--sample_every_n_epochs", int, None, "validation.every_epochs", "With `--sample_prompts`."),
    automatic("--sample_at_first", "A run samples at its start and at its end.", Switch),
    ruled("--log_with", str, None, "tracking.trackers", choices=("tensorboard", "wandb", "all")),
    ruled("--logging_dir", Path, None, "tracking.dir tracking.trackers", "TensorBoard, without `--log_with`."),
    ruled("--log_tracker_name", str, None, "tracking.project", "With wandb."),
    *each(lacking, "--", "log_prefix log_tracker_config wandb_run_name", "A run is named after its folder."),
    automatic("--log_config", "The run folder has `recipe.yaml`.", Switch),
    automatic("--wandb_api_key", "wandb reads its login from the environment."),
    ruled("--huggingface_repo_id", str, None, "hub.repo"),
    ruled("--huggingface_repo_visibility", str, "private", "hub.private"),
    *each(lacking, "--huggingface_", "repo_type path_in_repo token", _HUB),
    *each(lacking, "--", "save_state_to_huggingface resume_from_huggingface async_upload", _HUB, Switch),
]
