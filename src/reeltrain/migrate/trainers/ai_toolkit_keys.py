"""The keys of an ai-toolkit job, below `config.process`."""

from pathlib import Path

from reeltrain.migrate.flags import Nested, automatic, copied, each, idle, lacking, refused, ruled
from reeltrain.migrate.trainers import optimizers
from reeltrain.migrate.trainers.common import CACHE, ENCODERS, PRECISIONS, RECOMPUTE, SWAPPING

_HALVED = "Halved for two experts."
_PRESERVING = "With `diff_output_preservation`."
_LOSS = "The loss is the squared error of the velocity."
_OTHER_LOSSES = """
    blank_prompt_preservation inverted_mask_prior do_differential_guidance do_guidance_loss do_cfg min_snr_gamma
    snr_gamma linear_timesteps2
"""
_RANGE = "`objective.time_range` takes the times themselves."

FLAGS = [
    ruled("name", str, None, "out", "Of `config`. It replaces `[name]` everywhere."),
    ruled("training_folder", Path, None, "out", "With the name inside it."),
    ruled("trigger_word", str, None, "data.trigger"),
    ruled("datasets", Nested, None, "data.path"),
    ruled("sample", Nested, {}, "validation.prompts validation.every", f"`sample_every` is the interval. {_HALVED}"),
    copied("training_seed", int, None, "train.seed", "Without it the seed is 0, not random."),
    automatic("device", "`train.device` names another."),
    *each(automatic, "", "performance_log_every sqlite_db_path", "`metrics.jsonl` has every step."),
    *each(refused, "", "adapter embedding decorator slider", "It trains something other than the model or a LoRA."),
    ruled("model.arch", str, None, "conditioning.first_frame model.expert", "Other models than Wan are refused."),
    ruled("model.name_or_path", Path, None, "model.name"),
    lacking("model.extras_name_or_path", "Name its parts in `model.vae` and `model.text_encoder`."),
    ruled("model.model_kwargs.train_high_noise", bool, True, "model.expert"),
    ruled("model.model_kwargs.train_low_noise", bool, True, "model.expert"),
    ruled("model.quantize", bool, False, "model.quantize"),
    ruled("model.qtype", str, "qfloat8", "model.quantize", "The nearest of `fp8`, `int8` and `nf4`."),
    *each(automatic, "model.", "quantize_te qtype_te layer_offloading_text_encoder_percent", ENCODERS),
    *each(automatic, "model.", "low_vram layer_offloading auto_memory layer_offloading_transformer_percent", SWAPPING),
    ruled("model.compile", bool, False, "train.compile"),
    *each(lacking, "model.", "lora_path assistant_lora_path", "Name frozen LoRAs in `model.loras`."),
    ruled("network.type", str, "lora", "lora.kind", "Without `network`, all weights are trained."),
    *each(ruled, "network.", "linear rank", int, 4, "lora.rank"),
    ruled("network.linear_alpha", float, None, "lora.alpha", "Only for LoKr. For a LoRA the original used the rank."),
    *each(idle, "network.", "conv conv_alpha", "Wan's blocks have no convolutions."),
    ruled("network.lokr_full_rank", bool, True, "lora.rank", "For LoKr: a rank so high that no factor is split."),
    ruled("network.lokr_factor", int, -1, "lora.factor", "For LoKr."),
    ruled("network.transformer_only", bool, True, "lora.targets"),
    ruled("network.network_kwargs.only_if_contains", list, [], "lora.targets"),
    lacking("network.network_kwargs.ignore_if_contains", "List the other layers in `lora.targets`."),
    lacking("network.dropout", "Adapters are trained without dropout."),
    ruled("network.pretrained_lora_path", Path, None, "lora.init_from"),
    automatic("network.split_multistage_loras", "Each expert has its own file."),
    ruled("train.steps", int, 1000, "train.steps", _HALVED),
    ruled("train.batch_size", int, 1, "train.batch_size"),
    ruled("train.gradient_accumulation", int, 1, "train.batch_size"),
    ruled("train.gradient_accumulation_steps", int, 1, "train.batch_size train.steps", "It divides counts of steps."),
    automatic("train.switch_boundary_every", "The experts take turns at each save."),
    lacking("train.start_step", "A run resumes from its own checkpoints."),
    refused("train.train_unet", "Without it only the text encoder is trained.", default=True),
    ruled("train.train_text_encoder", bool, False, "lora.text_encoder"),
    ruled("train.text_encoder_lr", float, None, "optimizer.text_encoder_lr"),
    ruled("train.dtype", str, "fp32", "train.precision", choices=tuple(PRECISIONS)),
    ruled("train.gradient_checkpointing", bool, True, "train.recompute", RECOMPUTE),
    *each(
        automatic, "train.", "xformers sdp attention_backend", "torch chooses the kernel; `train.attention` names one."
    ),
    automatic("train.cache_text_embeddings", CACHE),
    lacking("train.unload_text_encoder", "Captions are still trained. The original used only the trigger word."),
    ruled("train.optimizer", str, "adamw", "optimizer.name", optimizers.KINDS),
    ruled("train.optimizer_params", Nested, {}, optimizers.KEYS, "eps is 1e-6, as in the original."),
    ruled("train.lr", float, 1e-6, "optimizer.lr"),
    ruled("train.unet_lr", float, None, "optimizer.lr"),
    ruled("train.max_grad_norm", float, 1.0, "optimizer.clip_norm"),
    ruled("train.lr_scheduler", str, "constant", "optimizer.schedule", "Constant or cosine; others get a note."),
    ruled("train.lr_scheduler_params.num_warmup_steps", int, 1000, "optimizer.warmup_steps", _HALVED),
    ruled("train.ema_config.use_ema", bool, False, "ema.decay"),
    ruled("train.ema_config.ema_decay", float, 0.999, "ema.decay", "With `use_ema`."),
    lacking("train.noise_scheduler", "Wan is trained as a flow.", default="flowmatch"),
    ruled(
        "train.timestep_type",
        str,
        "sigmoid",
        "objective.time_density objective.shift",
        "`sigmoid`, `linear`, `shift`, or `weighted` without its weights.",
    ),
    ruled("train.linear_timesteps", bool, False, "objective.weighting", "`bell`, on even times."),
    lacking("train.content_or_style", "`objective.shift` moves times towards noise or away.", default="balanced"),
    lacking("train.min_denoising_steps", _RANGE),
    lacking("train.max_denoising_steps", _RANGE, default=999),
    ruled("train.noise_offset", float, 0.0, "objective.offset_noise"),
    lacking("train.loss_type", _LOSS, default="mse"),
    *each(lacking, "train.", _OTHER_LOSSES, _LOSS),
    idle("train.bypass_guidance_embedding", "Wan has none."),
    ruled("train.diff_output_preservation", bool, False, "losses.preservation"),
    ruled("train.diff_output_preservation_class", str, None, "losses.preservation.class_word", _PRESERVING),
    ruled("train.diff_output_preservation_multiplier", float, 1.0, "losses.preservation.weight", _PRESERVING),
    ruled("train.disable_sampling", bool, False, "validation.prompts"),
    lacking("train.skip_first_sample", "A run samples at its start."),
    automatic("train.force_first_sample", "A run samples at its start."),
    ruled("save.save_every", int, 1000, "checkpoint.every", _HALVED),
    ruled("save.max_step_saves_to_keep", int, 5, "checkpoint.keep", "Every LoRA is kept."),
    *each(lacking, "save.", "dtype save_format", "`export` chooses it."),
    ruled("save.push_to_hub", bool, False, "hub.repo"),
    ruled("save.hf_repo_id", str, None, "hub.repo", "With `push_to_hub`."),
    ruled("save.hf_private", bool, False, "hub.private", "With `push_to_hub`."),
    ruled("log_dir", Path, None, "tracking.dir tracking.trackers", "TensorBoard."),
    ruled("logging.use_wandb", bool, False, "tracking.trackers"),
    ruled("logging.project_name", str, "ai-toolkit", "tracking.project", "With `use_wandb`."),
    lacking("logging.run_name", "A run is named after its folder."),
    *each(automatic, "logging.", "log_every use_ui_logger verbose", "`metrics.jsonl` has every step."),
]
