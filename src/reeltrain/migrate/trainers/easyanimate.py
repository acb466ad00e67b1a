"""EasyAnimate's LoRA and full trainers. For V1 to V4, `--config_path` partly describes the network."""

import re
from pathlib import PurePosixPath
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.config import ModelConfig
from reeltrain.migrate.flags import Draft, ForeignScript, Switch, automatic, copied, idle, ruled
from reeltrain.migrate.refusals import require_plain_model
from reeltrain.migrate.settings import read_small_text
from reeltrain.migrate.trainers import common
from reeltrain.migrate.trainers.common import BATCH, WEIGHTING_SCHEMES, inside
from reeltrain.recipe.parsing import parse_yaml

_BUCKETS = "With `--enable_bucket`."
_SIDE_STEP = 128
_STILLS_SHRINK_FROM = 512
_TIMESTEPS = 1000
_EMA_DECAY, _FULL_EMA_DECAY = 0.999, 0.9999
_LORA = "For a LoRA."
_MODULES = ("trainable_modules", "trainable_modules_low_learning_rate")
# In diffusers' names, attn1 also holds the text's layers, which the original calls attn2.
_VIDEO_ATTENTION = ("to_q", "to_k", "to_v", "to_out", "norm_q", "norm_k")
# Each divisor, with the smallest side for which the original also draws side / divisor.
_DIVISORS = {1.25: 768, 1.5: 768, 2.0: 1024, 2.5: 1536, 3.0: 1536}

_VERSION = re.compile(r"(?:(?<![a-z\d])|easyanimate)v([1-5])(?!\d)")
_RENAMED = {"sample_size": "data.resolution", "sample_stride": "data.stride", "sample_n_frames": "data.frames"}
V1_FLAGS = [ruled(f"--{word}", int, None, key, f"V1's name for `--video_{word}`.") for word, key in _RENAMED.items()]
_FLAGS = [
    ruled("--pretrained_model_name_or_path", str, None, "model.name", "ModelScope's `PAI/` becomes `alibaba-pai/`."),
    ruled("--config_path", str, None, "model.config", "For V1 to V4, its options of the transformer."),
    copied("--revision", str, None, "model.revision"),
    copied("--variant", str, None, "model.variant"),
    idle("--non_ema_revision"),
    copied("--transformer_path", str, None, "model.transformer"),
    copied("--vae_path", str, None, "model.vae"),
    copied("--tokenizer_max_length", int, 256, "model.text_length", "By default 120 for V1 to V3. V4's is fixed."),
    ruled("--train_data_meta", str, None, "data.path"),
    ruled("--train_data_dir", str, None, "data.root", "By default the working directory."),
    copied("--output_dir", str, "sd-model-finetuned", "out"),
    copied("--max_train_samples", int, None, "data.limit"),
    copied("--video_sample_n_frames", int, 17, "data.frames"),
    copied("--video_sample_stride", int, 4, "data.stride"),
    ruled("--video_sample_size", int, 512, "data.resolution data.resolutions"),
    *V1_FLAGS,
    copied("--image_sample_size", int, 512, "data.image_resolution"),
    ruled("--video_repeat", int, 0, "data.video_repeats", "At least 1, since 0 discarded every video."),
    ruled("--enable_bucket", Switch, False, "data.resolution", "Otherwise videos are cropped to a square."),
    ruled("--random_hw_adapt", Switch, False, "data.resolutions data.image_resolution", _BUCKETS),
    ruled("--training_with_video_token_length", Switch, False, "data.resolutions data.max_clip_pixels",
          "With `--random_hw_adapt`. Each clip draws its own side, and large ones get fewer frames."),
    ruled("--token_sample_size", int, 512, "data.max_clip_pixels", "With `--training_with_video_token_length`."),
    ruled("--random_ratio_crop", Switch, False, "data.random_aspect", _BUCKETS),
    ruled("--random_frame_crop", Switch, False, "data.random_length", f"{_BUCKETS} One clip in ten is cut."),
    copied("--random_flip", Switch, False, "data.flip"),
    automatic("--keep_all_node_same_token_length", "Clips are shared out so that ranks have equal work.", Switch),
    automatic("--image_repeat_in_forward", "A pass is filled with different samples, up to a budget of tokens."),
    copied("--dataloader_num_workers", int, 0, "data.workers"),
    ruled("--train_mode", str, "normal", "conditioning.inpaint", "On for anything but `normal`. `control` is refused."),
    ruled("--rank", int, 128, "lora.rank", f"{_LORA} On every linear layer, as in the original."),
    ruled("--network_alpha", int, 64, "lora.alpha", _LORA),
    ruled("--train_text_encoder", Switch, False, "lora.text_encoder", f"{_LORA} In the original it never learned."),
    ruled("--trainable_modules", list, [], "lora.rank train.weights",
          "The weights themselves are trained: those with such text in their names. `.` is all."),
    ruled("--trainable_modules_low_learning_rate", list, [], "train.weights", "They train at the full rate, not half."),
    ruled("--resume_from_checkpoint", str, None, "lora.init_from model.transformer",
          "The LoRA or the weights of a named checkpoint. reeltrain resumes from its own without being asked."),
    automatic("--save_state", "Every checkpoint holds all that a resume needs.", Switch),
    ruled("--loss_type", str, "sigma", "objective.kind",
          "`sigma` is DDPM with a learned variance. For V4 and later, it gives way to the model's own objective.",
          ("sigma", "ddpm", "flow")),
    ruled("--not_sigma_loss", Switch, False, "objective.kind", "V4's and V5's way to say `--loss_type ddpm`."),
    ruled("--snr_loss", Switch, False, "objective.weighting",
          "`clean_at_low_noise`, with the `sigma` loss of V1 to V3."),
    ruled("--weighting_scheme", str, "none", "objective.time_density objective.weighting", "With a flow loss.",
          (*WEIGHTING_SCHEMES, "none")),
    ruled("--uniform_sampling", Switch, False, "objective.stratify",
          "With DDPM. The flow loss never used these draws."),
    ruled("--train_sampling_steps", int, 1000, "objective.time_range", "With DDPM, it keeps the first of 1,000 steps."),
    copied("--noise_offset", float, 0, "objective.offset_noise"),
    copied("--input_perturbation", float, 0, "objective.input_perturbation"),
    ruled("--noise_share_in_frames", Switch, False, "objective.shared_noise"),
    ruled("--noise_share_in_frames_ratio", float, 0.5, "objective.shared_noise", "With `--noise_share_in_frames`."),
    ruled("--motion_sub_loss", Switch, False, "objective.motion_weight"),
    ruled("--motion_sub_loss_ratio", float, 0.25, "objective.motion_weight", "With `--motion_sub_loss`."),
    ruled("--use_came", Switch, False, "optimizer.name", "`came`, which the `--adam` flags do not reach."),
    ruled("--initial_grad_norm_ratio", int, 5, "optimizer.clip_initial_ratio", "Unless DeepSpeed clips."),
    ruled("--abnormal_norm_clip_start", int, 1000, "optimizer.clip_decay_steps", "Unless DeepSpeed clips."),
    ruled("--use_ema", Switch, False, "ema.decay", f"{_FULL_EMA_DECAY}, or {_EMA_DECAY} for a LoRA."),
    ruled("--train_batch_size", int, 16, "train.batch_size", BATCH),
    copied("--low_vram", Switch, False, "model.offload_encoders"),
    automatic("--vae_mini_batch", "The VAE takes one clip at a time."),
    automatic("--multi_stream", "Clips are decoded ahead, while the model trains.", Switch),
    automatic("--enable_text_encoder_in_dataloader", "Each caption is encoded once, and cached.", Switch),
    automatic("--enable_xformers_memory_efficient_attention", "torch picks a memory-efficient kernel.", Switch),
    automatic("--use_deepspeed", "The launcher's config decides the `parallel` settings.", Switch),
    ruled("--checkpoints_total_limit", int, None, "checkpoint.keep"),
    ruled("--validation_prompts", list, None, "validation.prompts"),
    ruled("--validation_steps", int, 2000, "validation.every", "With `--validation_prompts`."),
    ruled("--validation_epochs", int, 5, "validation.every_epochs", "With `--validation_prompts`."),
    ruled("--tracker_project_name", str, "text2image-fine-tune", "tracking.project", "With W&B or Comet."),
    ruled("--report_model_info", Switch, False, "tracking.layer_norms_every", "At every step."),
    ruled("--push_to_hub", Switch, False, "hub.repo",
          "A private repository, by default named after the output folder."),
    ruled("--hub_model_id", str, None, "hub.repo", "With `--push_to_hub`."),
    automatic("--hub_token", "The login is that of `hf auth login` or `HF_TOKEN`. No token goes into a recipe."),
    *common.shared_flags(flow="a flow loss"),
]  # fmt: skip


def _recognise(draft: Draft) -> None:
    """Puts the model's version and the YAML file's transformer options in `draft.found`."""
    if re.match(r"train_t2i(?!v)", script := PurePosixPath(draft.origin.script).name):
        raise ReeltrainError(f"{script} trains PixArt as an image model. Only the scripts for videos are converted.")
    for word in filter(draft.has, _RENAMED):
        draft.settings[f"video_{word}"] = draft[word]
    named = draft["config_path"] or ""
    file = draft.origin.find(named) if named else None
    tree = parse_yaml(read_small_text(file), str(file)) if file else {}
    options = (tree.get("transformer_additional_kwargs") or {}) if isinstance(tree, dict) else None
    if not isinstance(options, dict):
        raise ReeltrainError(f"{file} is not one of EasyAnimate's YAML files. Correct --config_path.")
    names = " ".join(PurePosixPath(name or "").name for name in (named, draft["pretrained_model_name_or_path"])).lower()
    told = _VERSION.search(names)
    version = int(told[1]) if told else 1 if "pixart" in names else 5
    if options:  # 3 stands for V1 to V3, which convert alike
        version = {"": 5, "basic": 4}.get(str(options.get("basic_block_type", "")), 3)
    draft.found |= {"version": version, "options": options}


def _is_older(draft: Draft) -> bool:
    return draft.found.get("version", 5) < 5


def _has_sigma_loss(draft: Draft) -> bool:
    return draft.found["version"] < 4


def put_trained(draft: Draft) -> None:
    if name := draft["pretrained_model_name_or_path"]:
        require_plain_model(name)
        draft.put("model.name", common.hub_id(draft, name))
    script = PurePosixPath(draft.origin.script).name
    is_ranked, has_modules = draft.has("rank", "network_alpha"), draft.has(*_MODULES)
    if is_ranked and has_modules and "lora" not in script and script != "train.py":
        raise ReeltrainError(
            f"{script} has both --trainable_modules, for the weights themselves, and a LoRA's rank or alpha. "
            "Remove the one that it does not use."
        )
    # The trainer of the weights fails without its modules, so a renamed script that has none trains a LoRA.
    if "lora" not in script and (has_modules or (script in ("train.py", "train_distill.py") and not is_ranked)):
        _put_weights(draft)
    else:
        _put_lora(draft)


def _put_lora(draft: Draft) -> None:
    draft.copy("lora", rank="rank", alpha="network_alpha", text_encoder="train_text_encoder")
    draft.put("lora.targets", ["all"])
    if checkpoint := common.old_checkpoint(draft, "lora.init_from"):
        is_file = checkpoint.endswith(".safetensors")
        draft.put(
            "lora.init_from", checkpoint if is_file else inside(checkpoint, "lora_diffusion_pytorch_model.safetensors")
        )
    if draft["train_text_encoder"]:
        draft.note("--train_text_encoder now trains it. In the original its LoRA got no gradients.")


def _put_weights(draft: Draft) -> None:
    fast, slow = (draft[word] for word in _MODULES)
    if not fast + slow:
        draft.note("The script trains the weights themselves. --trainable_modules is not given, so all of them train.")
    elif slow and "." not in fast:
        draft.note(f"{', '.join(slow)} train at optimizer.lr. The original gave them half of it.")
    patterns = [pattern for text in fast + slow for pattern in _patterns_for(text, draft)]
    draft.put("lora.rank", 0)
    draft.put("train.weights", ["all"] if "." in fast + slow or not patterns else patterns)
    if checkpoint := common.old_checkpoint(draft, "model.transformer"):
        draft.put("model.transformer", inside(checkpoint, "transformer"))


def _patterns_for(text: str, draft: Draft) -> list[str]:
    """Returns globs for `text`, which the original matches anywhere in a parameter's name."""
    if text.rstrip(".").endswith("attn1") and not _is_older(draft):
        return [f"*{text.rstrip('.')}.{layer}" for layer in _VIDEO_ATTENTION]
    return [f"*{text}*"]


def _put_model(draft: Draft) -> None:
    draft.put("conditioning.inpaint", draft["train_mode"] != "normal")
    _put_older_model(draft)


def _put_older_model(draft: Draft) -> None:
    if not _is_older(draft):
        return
    options = draft.found["options"]
    draft.keys |= {f"model.config.{key}": value for key, value in _typed(options).items()}
    if draft["config_path"] and not options:
        draft.note(f"{draft['config_path']} is not found or sets no network, so the model's own config.json decides.")
    if not draft.keys["conditioning.inpaint"]:
        draft.put("conditioning.clip_image", False)
    if not (draft.has("tokenizer_max_length") and _has_sigma_loss(draft)):
        del draft.keys["model.text_length"]
        draft.note("Captions have the lengths of the release: 120 tokens, or for V4 77 and 256, with special tokens.")
    if "pixart" in draft.keys.get("model.name", "").lower() and "model.transformer" not in draft.keys:
        draft.put("model.partial", True)
        draft.note("No --transformer_path names a motion file, so the motion modules start fresh, as in the original.")
    if options.get("transformer_type") == "HunyuanTransformer3DModel":
        draft.note(
            "V4 runs as its release code does. To go on from weights that the later trainer made, which left out "
            "rotary positions in the first block, set model.config.rotate_first_block=false."
        )


def _typed(options: dict[str, Any]) -> dict[str, Any]:
    nested = {key: ModelConfig(config=value).config for key, value in options.items() if isinstance(value, dict)}
    return ModelConfig(config=options).config | nested


def put_clips(draft: Draft) -> None:
    draft.put("conditioning.text.dropout", 0.1)
    manifest, folder = draft["train_data_meta"], draft["train_data_dir"]
    draft.put("data.path", manifest or folder)
    draft.put("data.root", manifest and (folder or "."))
    if draft["video_repeat"] < 1:
        draft.note("--video_repeat is 0, which discarded every video. It is taken as 1.")
    draft.put("data.video_repeats", max(draft["video_repeat"], 1))
    common.put_random_windows(draft)


def put_sizes(draft: Draft) -> None:
    side = draft["video_sample_size"]
    if not draft["enable_bucket"]:
        draft.put("data.resolution", [side, side])
        return
    sides = {side: 1.0}
    if draft["random_hw_adapt"]:
        sides, stills = _drawn_sides(draft)
        draft.put("data.image_resolution", stills if len(stills) > 1 else min(stills))
    draft.keys |= {"data.resolutions": sides} if len(sides) > 1 else {"data.resolution": min(sides)}
    draft.put("data.random_aspect", 1.0 if draft["random_ratio_crop"] else 0.0)
    draft.put("data.random_length", 0.1 if draft["random_frame_crop"] else 0.0)


def _drawn_sides(draft: Draft) -> tuple[dict[int, float], dict[int, float]]:
    """Returns the weighted resolutions of videos and of stills."""
    video, image = draft["video_sample_size"], draft["image_sample_size"]
    stills = _with_smaller(image, *[video] * (image >= _STILLS_SHRINK_FROM and video < image))
    if not draft["training_with_video_token_length"]:
        return _with_smaller(video), stills
    draft.put("data.max_clip_pixels", draft["video_sample_n_frames"] * draft["token_sample_size"] ** 2)
    return dict.fromkeys([*range(video, min(image, 1 << 14), _SIDE_STEP), image], 1.0), stills


def _with_smaller(side: int, *more: int) -> dict[int, float]:
    smaller = {*(int(side / divisor) for divisor, least in _DIVISORS.items() if side >= least), *more}
    return {side: 0.75} | {other: round(0.25 / len(smaller), 4) for other in sorted(smaller, reverse=True)}


def _put_objective(draft: Draft) -> None:
    kind = "ddpm" if not draft.has("loss_type") and draft["not_sigma_loss"] else draft["loss_type"]
    if _has_sigma_loss(draft) and kind != "flow":
        draft.keys |= {"objective.kind": "ddpm", "objective.learned_variance": kind == "sigma"}
        draft.put("objective.weighting", "clean_at_low_noise" if kind == "sigma" and draft["snr_loss"] else None)
    elif kind == "sigma":
        draft.note("--loss_type is sigma, the loss of V1 to V3. The model's own is used: flow for V5.1, else DDPM.")
    else:
        draft.put("objective.kind", kind)
    # Where the model decides, only what suits both kinds is carried over.
    if kind == "flow":
        common.put_flow_times(draft)
    else:
        draft.copy("objective", stratify="uniform_sampling")
    if kind == "ddpm":
        common.put_prediction(draft, None)
        draft.put("objective.time_range", [0.0, draft["train_sampling_steps"] / _TIMESTEPS])


def put_noise(draft: Draft) -> None:
    draft.put("objective.shared_noise", draft["noise_share_in_frames_ratio"] if draft["noise_share_in_frames"] else 0.0)
    draft.put("objective.motion_weight", draft["motion_sub_loss_ratio"] if draft["motion_sub_loss"] else 0.0)


def put_optimizer(draft: Draft) -> None:
    if not draft["use_8bit_adam"] and draft["use_came"]:
        draft.keys |= {"optimizer.name": "came", "optimizer.weight_decay": 0.0}
    else:
        common.put_adam(draft, "adamw_8bit" if draft["use_8bit_adam"] else "adamw")
    if not draft.job.clip_norm:
        draft.copy("optimizer", clip_initial_ratio="initial_grad_norm_ratio")
        draft.put("optimizer.clip_decay_steps", max(draft["abnormal_norm_clip_start"], 1))
        draft.put("optimizer.clip_damp_spikes", True)
    is_lora = draft.keys["lora.rank"] > 0
    draft.put("ema.decay", (_EMA_DECAY if is_lora else _FULL_EMA_DECAY) if draft["use_ema"] else 0.0)
    if draft["use_ema"] and is_lora:
        draft.note("--use_ema now keeps an average, which samples and final/ use. The original never read its own.")
    common.put_batch(draft, "train_batch_size")


def put_outputs(draft: Draft) -> None:
    draft.put("validation.prompts", draft["validation_prompts"] or [])
    if draft["validation_prompts"]:
        draft.copy("validation", every="validation_steps", every_epochs="validation_epochs")
    if common.put_trackers(draft) in ("wandb", "comet"):
        draft.copy("tracking", project="tracker_project_name")
    draft.put("tracking.layer_norms_every", 1 if draft["report_model_info"] else None)
    if draft["push_to_hub"]:
        draft.put("hub.repo", repo := draft["hub_model_id"] or PurePosixPath(draft["output_dir"]).name)
        draft.note(f"--push_to_hub: the finished model is uploaded to {repo}, privately. Remove hub.repo to keep it.")


EASYANIMATE = ForeignScript(
    "EasyAnimate",
    "train_lora.py",
    _FLAGS,
    [
        put_trained,
        _put_model,
        put_clips,
        put_sizes,
        _put_objective,
        put_noise,
        put_optimizer,
        common.put_schedule,
        common.put_run,
        put_outputs,
        common.put_job,
    ],
    signs=frozenset(
        {
            "--train_data_meta",
            "--config_path",
            "--video_sample_size",
            "--video_sample_n_frames",
            "--video_sample_stride",
            "--image_sample_size",
            "--trainable_modules",
        }
    ),
    recognise=_recognise,
)
