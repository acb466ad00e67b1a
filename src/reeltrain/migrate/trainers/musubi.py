"""musubi-tuner's trainers for Wan and HunyuanVideo 1.5."""

import re
from pathlib import Path, PurePosixPath

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, Switch, automatic, copied, each, idle, lacking, refused, ruled
from reeltrain.migrate.refusals import is_hunyuan_15, other_model, require_plain_model, wan_control
from reeltrain.migrate.settings import TRUTHS, as_path, number, read_tree
from reeltrain.migrate.trainers import common, wan
from reeltrain.migrate.trainers.common import CACHE, ENCODERS, HUNYUAN_ENCODERS, RECOMPUTE, SWAPPING, inside
from reeltrain.migrate.trainers.musubi_data import DATASET, PROMPT, put_dataset_config, put_prompt_file
from reeltrain.migrate.trainers.sections import put_intervals
from reeltrain.recipe.trees import Tree

_CACHED = "Else that of a caching command above."
_TIMES = "In thousandths. With `sigma` they count from pure noise, as in the original."
_KERNEL = "torch chooses the attention kernel; `train.attention` names one."
_COMPILING = "`train.compile` compiles each block, with fixed settings."
_KEEPING = "Every LoRA is kept, and the last `checkpoint.keep` checkpoints."
_HUB = "`hub.repo` uploads `final/`, with the login of `hf auth login`."
_HEADER = "The header is reeltrain's own."
_SIGMA = "With `--timestep_sampling sigma`."

_FLAGS = [
    ruled("--config_file", Path, None, "", "A TOML file of these flags. The command outranks it."),
    ruled("--dataset_config", Path, None, "data.path"),
    ruled("--task", str, "t2v-14B", "conditioning.first_frame conditioning.control_video model.expert",
          "Wan's, with Fun control's `-FC`; or HunyuanVideo 1.5's `t2v` and `i2v`."),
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
    ruled("--network_args", list, [], "lora.factor lora.kind",
          "`factor`, `use_dora` and `use_rslora`. Others get a note."),
    ruled("--network_weights", Path, None, "lora.init_from"),
    ruled("--dim_from_weights", Switch, False, "lora.rank lora.alpha", "They are then the file's."),
    lacking("--network_dropout", common.NO_DROPOUT),
    lacking("--scale_weight_norms", "Only gradients are clipped."),
    ruled("--base_weights", list, [], "model.loras"),
    ruled("--base_weights_multiplier", list, [], "model.loras"),
    ruled("--timestep_sampling", str, "sigma", "objective.time_density objective.shift",
          "`sigma`, `uniform`, `sigmoid`, `shift`, `logsnr`, or `flux_shift` at one size."),
    ruled("--discrete_flow_shift", float, 1.0, "objective.shift", "With `shift` or `sigma`. The others have none."),
    ruled("--sigmoid_scale", float, 1.0, "objective.logit_std"),
    ruled("--weighting_scheme", str, "none", "objective.weighting objective.time_density",
          choices=("none", *common.WEIGHTING_SCHEMES)),
    ruled("--logit_mean", float, 0.0, "objective.logit_mean", f"{_SIGMA} Also with `logsnr`. The sign is turned."),
    ruled("--logit_std", float, 1.0, "objective.logit_std", f"{_SIGMA} Also with `logsnr`."),
    ruled("--mode_scale", float, 1.29, "objective.mode_scale", _SIGMA),
    ruled("--min_timestep", int, 0, "objective.time_range", _TIMES),
    ruled("--max_timestep", int, 1000, "objective.time_range", _TIMES),
    ruled("--preserve_distribution_shape", Switch, False, "",
          "A range always cuts the density, and never squeezes it."),
    lacking("--num_timestep_buckets", "`objective.stratify` spreads the times of an update, but not of an epoch."),
    idle("--guidance_scale", "It is the first HunyuanVideo's."),
    refused("--show_timesteps", "The command then draws a chart, and trains nothing."),
    ruled("--optimizer_type", str, "AdamW", "optimizer.name", common.OPTIMIZER_KINDS),
    ruled("--optimizer_args", list, [], common.OPTIMIZER_KEYS),
    ruled("--learning_rate", float, 2e-6, "optimizer.lr"),
    ruled("--max_grad_norm", float, 1.0, "optimizer.clip_norm"),
    ruled("--lr_scheduler", str, "constant", "optimizer.schedule",
          "One that reeltrain lacks is constant, with a note."),
    ruled("--lr_warmup_steps", str, "0", "optimizer.warmup_steps", "A share of the run needs `--max_train_steps`."),
    ruled("--lr_scheduler_num_cycles", int, 1, "optimizer.cycles", "With `cosine_with_restarts`."),
    ruled("--lr_scheduler_power", float, 1.0, "optimizer.power", "With `polynomial`."),
    ruled("--lr_scheduler_min_lr_ratio", float, None, "optimizer.final_lr_ratio", "With `cosine_with_min_lr`."),
    *each(lacking, "--lr_", "decay_steps scheduler_timescale scheduler_type", "See `optimizer.schedule`."),
    lacking("--lr_scheduler_args", "See `optimizer.schedule`.", list),
    ruled("--max_train_steps", int, 1600, "train.steps", "Unless `--max_train_epochs` is given."),
    ruled("--max_train_epochs", int, None, "train.epochs"),
    common.accumulation_flag(),
    copied("--seed", int, None, "train.seed", common.FIXED_SEED),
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
    *each(lacking, "--metadata_", "title author description license tags reso arch", _HEADER),
    lacking("--training_comment", _HEADER),
    lacking("--no_metadata", _HEADER, Switch),
    ruled("--sample_prompts", Path, None, "validation.prompts", "A `.txt`, `.toml` or `.json` file."),
    ruled("--sample_every_n_steps", int, None, "validation.every", "With `--sample_prompts`."),
    ruled("--sample_every_n_epochs", int, None, "validation.every_epochs", "With `--sample_prompts`."),
    automatic("--sample_at_first", "A run samples at its start and at its end.", Switch),
    ruled("--log_with", str, None, "tracking.trackers", choices=("tensorboard", "wandb", "all")),
    ruled("--logging_dir", Path, None, "tracking.dir tracking.trackers", "TensorBoard, without `--log_with`."),
    ruled("--log_tracker_name", str, None, "tracking.project", "With wandb."),
    *each(lacking, "--", "log_prefix log_tracker_config wandb_run_name", common.RUN_NAME),
    automatic("--log_config", "The run folder has `recipe.yaml`.", Switch),
    automatic("--wandb_api_key", "wandb reads its login from the environment."),
    ruled("--huggingface_repo_id", str, None, "hub.repo"),
    ruled("--huggingface_repo_visibility", str, "private", "hub.private"),
    *each(lacking, "--huggingface_", "repo_type path_in_repo token", _HUB),
    *each(lacking, "--", "save_state_to_huggingface resume_from_huggingface async_upload", _HUB, Switch),
]  # fmt: skip


_TASKS = ["t2v-1.3B", "t2v-14B", "t2i-14B", "i2v-14B", "flf2v-14B", "t2v-A14B", "i2v-A14B"]
_TASKS += ["t2v-1.3B-FC", "t2v-14B-FC", "i2v-14B-FC"]
_HUNYUAN_TASKS = ["t2v", "i2v"]
MUSUBI_MODELS = "Wan and HunyuanVideo 1.5"
_KINDS = {"lora_wan": "lora", "lora_hv_1_5": "lora", "lokr": "lokr"}
_SCHEDULES = common.SCHEDULES | {"cosine_with_min_lr": "cosine"}


def _recognise(draft: Draft) -> None:
    script, module = PurePosixPath(draft.origin.script).name, (draft["network_module"] or "").rpartition(".")[2]
    names = module, PurePosixPath(draft["dit"] or "").name.lower(), script
    if is_hunyuan := any(map(is_hunyuan_15, names)):
        draft.defaults["task"] = "t2v"
    task, tasks = draft["task"], _HUNYUAN_TASKS if is_hunyuan else _TASKS
    if not (is_hunyuan or any("wan" in name for name in names) or (draft.has("task") and task in _TASKS)):
        sign = draft["network_module"] if module.startswith("lora_") else draft["dit"] or draft["network_module"]
        name = f"{module.removeprefix('lora_')} {names[1]}"
        raise other_model(sign or script or "the lack of a Wan task", name, MUSUBI_MODELS)
    if task not in tasks:
        remedy = "Give its value with --variable" if re.search("[$%]", task) else f"Give one of: {', '.join(tasks)}"
        raise ReeltrainError(f"--task {task} is not converted. {remedy}.")
    usual = "networks.lora_hv_1_5" if is_hunyuan else "networks.lora_wan"
    if not module and "train_network" not in script:
        raise ReeltrainError(
            f"--network_module is not given, so this may be a fork's full fine-tune. Give {usual}, and for a "
            "full fine-tune then replace the recipe's lora keys with lora.rank=0."
        )
    if module and module not in _KINDS:
        raise ReeltrainError(
            f"--network_module {draft['network_module']} is not converted. reeltrain trains LoRA, DoRA and LoKr: give "
            f"{usual} or networks.lokr."
        )
    draft.found |= {"kind": _KINDS.get(module, "lora"), "is_i2v": task.startswith(("i2v", "flf2v"))}
    draft.found |= {"is_hunyuan": is_hunyuan, "has_control": task.endswith("-FC")}


def _put_data(draft: Draft) -> None:
    file = common.found_file(draft, "dataset_config")
    batch = put_dataset_config(draft, read_tree(file), str(file)) if file else 1
    common.put_update(draft, "batch_size", batch, draft["gradient_accumulation_steps"])
    draft.put("conditioning.text.dropout", 0.0)
    if draft.found["is_i2v"]:
        wan.put_first_frame(draft, last=draft["task"].startswith("flf2v"))
    if draft.found["has_control"]:  # the original never drops the control video or the first frame
        draft.put("conditioning.control_video.dropout", 0.0)
        draft.keys |= (
            {"conditioning.first_frame.dropout": 0.0} if draft.found["is_i2v"] else {"conditioning.first_frame": False}
        )
    elif "data.control_folder" in draft.keys or any("control_folder" in row for row in draft.keys.get("data.more", ())):
        raise ReeltrainError(
            f"control_directory is for Fun control, and --task is {draft['task']}. Give an -FC task, or remove it."
        )


def _put_objective(draft: Draft) -> None:
    method, scheme = draft["timestep_sampling"], draft["weighting_scheme"]
    low, high = draft["min_timestep"] / 1000, draft["max_timestep"] / 1000
    if method == "sigma":
        common.put_flow_times(draft)
        draft.put("objective.shift", shift := draft["discrete_flow_shift"])
        if 0 <= low < high <= 1 and shift > 0:
            low, high = common.shifted_time(high, shift), common.shifted_time(low, shift)
    elif method == "uniform":
        wan.put_density(draft, None)
    elif method in ("sigmoid", "shift", "flux_shift"):
        shift = draft["discrete_flow_shift"] if method == "shift" else 1.0
        shift = wan.flux_shift(draft, draft.found["is_hunyuan"]) if method == "flux_shift" else shift
        wan.put_density(draft, draft["sigmoid_scale"], shift)
    elif method == "logsnr":  # time is the sigmoid of minus half the log-SNR
        wan.put_density(draft, draft["logit_std"] / 2)
        draft.put("objective.logit_mean", 0.0 - draft["logit_mean"] / 2)
    else:
        raise ReeltrainError(f"--timestep_sampling {method} has no counterpart. Give shift, sigmoid or uniform.")
    draft.put("objective.weighting", scheme if scheme in ("sigma_sqrt", "cosmap") else "none")
    draft.found["times"] = low, high
    is_cut = draft["preserve_distribution_shape"] or (low, high) == (0, 1)
    if not is_cut and draft.keys["objective.time_density"] != "uniform":
        draft.note("The range of times cuts their density, as --preserve_distribution_shape does. It is not squeezed.")


def _put_model(draft: Draft) -> None:
    is_i2v, times = draft.found["is_i2v"], draft.found["times"]
    if draft.found["is_hunyuan"]:
        common.put_hunyuan_15(draft, draft["dit"], draft["task"])
        if draft["vae"]:
            draft.note(f"--vae is left out. {HUNYUAN_ENCODERS}")
    else:
        _put_wan(draft, is_i2v, times)
    counted = ", which --timestep_sampling sigma counts from pure noise," * (draft["timestep_sampling"] == "sigma")
    wan.put_times(draft, times, f"--min_timestep and --max_timestep{counted}", is_i2v)
    draft.put("model.quantize", "fp8" if draft["fp8_base"] else None)


def _put_wan(draft: Draft, is_i2v: bool, times: tuple[float, float]) -> None:
    file, high = (name and wan.model_of(name) for name in (draft["dit"], draft["dit_high_noise"]))
    for name in filter(None, (file, high)):
        if not (draft.found["has_control"] and wan_control(name) == "control"):
            require_plain_model(name)
    if file and high:
        wan.put_expert_files(draft, file, high, is_i2v)
        draft.note("Each expert trains for the whole length of the run. The original shared its steps between them.")
    elif high:
        raise ReeltrainError("--dit_high_noise is given without --dit. To train one expert, give it as --dit.")
    elif file and (draft["task"].endswith("A14B") or wan.named_expert(file)):
        expert = wan.named_expert(file, loosely=True) or wan.expert_by_times(times, is_i2v)
        wan.put_expert_file(draft, file, expert, is_i2v)
    else:
        draft.put("model.name", file)
    if (edge := draft["timestep_boundary"]) and edge / (1000 if edge > 1 else 1) != wan.boundary(is_i2v):
        draft.note(f"--timestep_boundary {edge:g} is left out. The experts meet at {wan.boundary(is_i2v)}.")
    has_clip = draft.found["has_control"] or (is_i2v and draft["task"].endswith("-14B"))
    files = {"vae": "vae", "text_encoder": "t5"} | ({"image_encoder": "clip"} if has_clip else {})
    for key, word in files.items():
        earlier = (settings[word] for settings in reversed(draft.origin.encodings) if word in settings)
        draft.put(f"model.{key}", draft[word] or next(earlier, None))


def _pairs(draft: Draft, word: str) -> dict[str, str]:
    """Parses `name=value` arguments, which a config file may join in one string."""
    entries = [entry for text in draft[word] for entry in re.split(r"\s+(?=\w+=)", text.strip()) if entry]
    if wrong := next((entry for entry in entries if "=" not in entry), None):
        raise ReeltrainError(f"--{word} has {wrong!r:.60}. Write each as name=value, with no space in the value.")
    return dict(entry.split("=", 1) for entry in entries)


def _put_lora(draft: Draft) -> None:
    kind, arguments, start = draft.found["kind"], _pairs(draft, "network_args"), draft["network_weights"]
    is_pair = draft.keys.get("model.expert") == "both"
    # Forks have these two.
    is_dora, is_stabilised = (TRUTHS.get(arguments.pop(word, "").lower()) for word in ("use_dora", "use_rslora"))
    if is_dora and kind == "lokr":
        raise ReeltrainError("--network_args use_dora with networks.lokr has no counterpart. Remove one of them.")
    draft.put("lora.kind", "dora" if is_dora else None if kind == "lora" else kind)
    if kind == "lokr" and (factor := arguments.pop("factor", "-1")) != "-1":
        draft.put("lora.factor", number(factor, whole=True) or factor)
    if arguments:
        draft.note(f"--network_args {', '.join(arguments)}: no counterpart, and left out. lora.targets chooses layers.")
    if start and is_pair:
        draft.note(f"{start} is left out: two experts go on from a folder with a LoRA for each, in lora.init_from.")
    draft.put("lora.init_from", None if is_pair else start)
    if not ("lora.init_from" in draft.keys and draft["dim_from_weights"]):
        if (rank := draft["network_dim"]) < 1:
            raise ReeltrainError(f"--network_dim is {rank}. Give 1 or more.")
        draft.put("lora.rank", rank)
        draft.put("lora.alpha", (draft["network_alpha"] or rank) * (rank**0.5 if is_stabilised else 1))
    strengths = [*draft["base_weights_multiplier"], *["1"] * len(draft["base_weights"])]
    frozen = [
        {"file": as_path(file, "--base_weights"), "strength": number(text, whole=False) or text}
        | ({"expert": "both"} if is_pair else {})
        for file, text in zip(draft["base_weights"], strengths, strict=False)
    ]
    draft.put("model.loras", frozen or None)


def _put_optimizer(draft: Draft) -> None:
    named = draft["optimizer_type"]
    is_prodigy = named.lower().endswith("prodigy")
    rate = draft.given_or("learning_rate", 1.0, "would stall Prodigy") if is_prodigy else draft["learning_rate"]
    common.put_named_optimizer(draft, named, rate, _pairs(draft, "optimizer_args"))
    draft.keys["optimizer.clip_norm"] = draft["max_grad_norm"] or None
    scheduler = draft["lr_scheduler"]
    if scheduler not in _SCHEDULES:
        draft.note(f"--lr_scheduler {scheduler} has no counterpart, so the rate is constant after the warm-up.")
    draft.put("optimizer.schedule", _SCHEDULES.get(scheduler, "constant"))
    draft.put("optimizer.warmup_steps", 0 if scheduler == "constant" else _warmup(draft))
    if scheduler == "cosine_with_restarts":
        draft.copy("optimizer", cycles="lr_scheduler_num_cycles")
    elif scheduler == "polynomial":
        draft.copy("optimizer", power="lr_scheduler_power")
    elif scheduler == "cosine_with_min_lr":
        draft.copy("optimizer", final_lr_ratio="lr_scheduler_min_lr_ratio")


def _warmup(draft: Draft) -> int | None:
    text = draft["lr_warmup_steps"]
    amount = number(text.removesuffix("%"), whole=False)
    if amount is None:
        raise ReeltrainError(f"--lr_warmup_steps cannot be {text!r}. Give a count of steps, or a share such as 0.05.")
    if not (text.endswith("%") or 0 < amount < 1):
        return int(amount)
    if "train.steps" in draft.keys:
        return int(amount / (100 if text.endswith("%") else 1) * draft.keys["train.steps"])
    draft.note(f"--lr_warmup_steps {text} is a share of a length that depends on the data. Set optimizer.warmup_steps.")
    return None


def _put_run(draft: Draft) -> None:
    epochs = draft["max_train_epochs"]
    draft.keys |= {"train.epochs": epochs} if epochs else {"train.steps": draft["max_train_steps"]}
    precision = draft["mixed_precision"] or draft.job.precision
    draft.put("train.precision", "fp32" if precision == "no" else precision)
    common.put_recompute(draft)
    if draft["gradient_checkpointing"] and draft["gradient_checkpointing_cpu_offload"]:
        draft.put("train.recompute", "offload")
    draft.job.compiles |= draft["compile"]
    draft.put("parallel.timeout_minutes", draft["ddp_timeout"] or None)


def _put_outputs(draft: Draft) -> None:
    folder, name = draft["output_dir"], draft["output_name"]
    draft.put("out", inside(folder or "", name) if name else folder)
    common.put_saving(draft, draft["save_every_n_steps"], draft["save_every_n_epochs"])
    draft.put("validation.prompts", [])
    if file := common.found_file(draft, "sample_prompts"):
        put_prompt_file(draft, file)
        put_intervals(draft, draft["sample_every_n_steps"], draft["sample_every_n_epochs"])
    named = draft["log_with"] or (draft["logging_dir"] and "tensorboard")
    for tracker in ("tensorboard", "wandb"):
        if named in (tracker, "all"):
            common.add_tracker(draft, tracker, draft["log_tracker_name"] if tracker == "wandb" else None)
    draft.put("tracking.dir", draft["logging_dir"])
    if repo := draft["huggingface_repo_id"]:
        draft.keys |= {"hub.repo": repo, "hub.private": draft["huggingface_repo_visibility"] != "public"}


def _without_sections(tree: Tree, notes: list[str]) -> Tree:
    """Flattens the config, whose section names mean nothing."""
    sections = [value if isinstance(value, dict) else {key: value} for key, value in tree.items()]
    return {key: value for section in sections for key, value in section.items()}


MUSUBI = ForeignScript(
    "musubi-tuner",
    "wan_train_network.py",
    _FLAGS,
    [_put_data, _put_objective, _put_model, _put_lora, _put_run, _put_optimizer, _put_outputs, common.put_job],
    recognise=_recognise,
    config_flag="config_file",
    config_gives_defaults=True,
    config_suffix=".toml",
    model_flag="dit",
    has_cache_scripts=True,
    config_signs=frozenset(at + key for at in ("", "*.") for key in ("dit", "dataset_config", "network_module")),
    unwrap=_without_sections,
    parts=(DATASET, PROMPT),
)
