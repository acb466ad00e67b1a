"""ai-toolkit's job file, for Wan."""

import re
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, Nested, automatic, copied, each, idle, lacking, refused, ruled
from reeltrain.migrate.refusals import other_model, require_plain_model
from reeltrain.migrate.settings import sections_in
from reeltrain.migrate.trainers import common, wan
from reeltrain.migrate.trainers.ai_toolkit_data import DATASET, SAMPLE, per_expert, put_data, put_samples
from reeltrain.migrate.trainers.common import CACHE, ENCODERS, PRECISIONS, RECOMPUTE, SWAPPING, inside
from reeltrain.recipe.trees import Tree

_HALVED = "Halved for two experts."
_PRESERVING = "With `diff_output_preservation`."
_LOSS = "The loss is the squared error of the velocity."
_OTHER_LOSSES = """
    blank_prompt_preservation inverted_mask_prior do_differential_guidance do_guidance_loss do_cfg min_snr_gamma
    snr_gamma linear_timesteps2
"""
_RANGE = "`objective.time_range` takes the times themselves."

_FLAGS = [
    ruled("name", str, None, "out", "Of `config`. It replaces `[name]` everywhere."),
    ruled("training_folder", Path, None, "out", "With the name inside it."),
    ruled("trigger_word", str, None, "data.trigger"),
    ruled("datasets", Nested, None, "data.path"),
    ruled("sample", Nested, {}, "validation.prompts validation.every", f"`sample_every` is the interval. {_HALVED}"),
    copied("training_seed", int, None, "train.seed", common.FIXED_SEED),
    automatic("device", "`train.device` names another."),
    *each(automatic, "", "performance_log_every sqlite_db_path", common.METRICS),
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
    lacking("network.dropout", common.NO_DROPOUT),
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
    *each(automatic, "train.", "xformers sdp attention_backend",
          "torch chooses the kernel; `train.attention` names one."),
    automatic("train.cache_text_embeddings", CACHE),
    lacking("train.unload_text_encoder", "Captions are still trained. The original used only the trigger word."),
    ruled("train.optimizer", str, "adamw", "optimizer.name", common.OPTIMIZER_KINDS),
    ruled("train.optimizer_params", Nested, {}, common.OPTIMIZER_KEYS, "eps is 1e-6, as in the original."),
    ruled("train.lr", float, 1e-6, "optimizer.lr"),
    ruled("train.unet_lr", float, None, "optimizer.lr"),
    ruled("train.max_grad_norm", float, 1.0, "optimizer.clip_norm"),
    ruled("train.lr_scheduler", str, "constant", "optimizer.schedule", "Constant or cosine; others get a note."),
    ruled("train.lr_scheduler_params.num_warmup_steps", int, 1000, "optimizer.warmup_steps", _HALVED),
    ruled("train.ema_config.use_ema", bool, False, "ema.decay"),
    ruled("train.ema_config.ema_decay", float, 0.999, "ema.decay", "With `use_ema`."),
    lacking("train.noise_scheduler", "Wan is trained as a flow.", default="flowmatch"),
    ruled("train.timestep_type", str, "sigmoid", "objective.time_density objective.shift",
          "`sigmoid`, `linear`, `shift`, or `weighted` without its weights."),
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
    lacking("logging.run_name", common.RUN_NAME),
    *each(automatic, "logging.", "log_every use_ui_logger verbose", common.METRICS),
]  # fmt: skip


_PLAIN_TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer")
# The architectures that convert, with the shift of their training scheduler.
_SHIFTS = {"wan21": 3.0, "wan21_i2v": 3.0, "wan22_5b": 5.0, "wan22_14b": 5.0, "wan22_14b_i2v": 5.0}
_FULL_RANK = 100_000  # no factor of a LoKr is then split further


def _process_of(tree: Tree, notes: list[str]) -> Tree:
    config = tree["config"] if isinstance(tree.get("config"), dict) else {}
    first, *others = sections_in(config.get("process"), "config.process")
    if (kind := first.get("type")) not in _PLAIN_TRAINERS:
        raise ReeltrainError(
            f"the process is of the type {kind}, which is not plain fine-tuning. Only {', '.join(_PLAIN_TRAINERS)} "
            "are converted."
        )
    if others:
        notes.append(f"The job has {len(others) + 1} processes. This is the first; import the others from copies.")
    name = str(config.get("name") or "")
    process: Tree = _named({key: value for key, value in first.items() if key != "type"}, name)
    # An empty section still makes an adapter, with every default.
    if process.get("network") == {}:
        process["network"] = {"type": "lora"}
    model = process.get("model")
    if isinstance(model, dict) and not model.get("arch"):
        model["arch"] = next((key[3:] for key, value in model.items() if key[:3] == "is_" and value == "true"), "sd1")
    # Checked first, since another model's keys could be mistaken for another kind of training.
    if isinstance(model, dict) and (arch := str(model["arch"]).partition(":")[0]) not in _SHIFTS:
        raise _other_model(arch)
    return process | {"name": name}


def _other_model(arch: str) -> ReeltrainError:
    known = {"xl": "sdxl", "v2": "sd2", "v3": "sd3"}.get(arch, arch)
    return other_model(f"the model's arch of {known:.60}", known, f"Wan ({', '.join(_SHIFTS)})")


def _named(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _named(entry, name) for key, entry in value.items()}
    if isinstance(value, list):
        return [_named(entry, name) for entry in value]
    return value.replace("[name]", name) if isinstance(value, str) else value


def _recognise(draft: Draft) -> None:
    if not draft["model.arch"]:
        raise ReeltrainError("the process has no model section. Give one, with name_or_path and arch.")
    if (arch := draft["model.arch"].partition(":")[0]) not in _SHIFTS:
        raise _other_model(arch)
    draft.found["arch"] = arch


def _put_model(draft: Draft) -> None:
    if name := draft["model.name_or_path"]:
        require_plain_model(name)
    draft.put("model.name", name)
    if draft.found["arch"].startswith("wan22_14b"):
        experts = [expert for expert in ("high", "low") if draft[f"model.model_kwargs.train_{expert}_noise"]]
        if not experts:
            raise ReeltrainError("train_high_noise and train_low_noise are both false. Turn one on.")
        draft.put("model.expert", "both" if experts[1:] else experts[0])
        if experts[1:]:
            draft.note("The original's steps went to the experts in turn. Each expert has half of them here.")


def _put_network(draft: Draft) -> None:
    if not any(word.startswith("network.") for word in draft.settings):
        draft.put("lora.rank", 0)
        return
    kind, rank = draft["network.type"].lower(), draft["network.rank" if draft.has("network.rank") else "network.linear"]
    if kind not in ("lora", "locon", "dora", "lokr") or rank < 1:
        raise ReeltrainError(f"the network is a {kind} of rank {rank}. Give lora, dora or lokr, and a rank above 0.")
    draft.put("lora.kind", kind if kind in ("dora", "lokr") else None)
    draft.put("lora.rank", rank)
    alpha = draft["network.linear_alpha"]
    if kind == "lokr":
        draft.keys |= {"lora.rank": _FULL_RANK} if draft["network.lokr_full_rank"] else {"lora.alpha": alpha or 1.0}
        draft.put("lora.factor", None if draft["network.lokr_factor"] == -1 else draft["network.lokr_factor"])
    elif alpha not in (None, rank):
        draft.note(f"network.linear_alpha {alpha:g} did nothing in the original. For Wan it used the rank, as here.")
    if texts := draft["network.network_kwargs.only_if_contains"]:
        parts = [re.sub(r"^transformer(_\d)?\.", "", text) for text in texts]
        draft.put("lora.targets", [f"*{part}*" for part in parts])
    elif not draft["network.transformer_only"]:
        draft.put("lora.targets", ["all"])
    draft.put("lora.init_from", draft["network.pretrained_lora_path"])
    if draft["train.train_text_encoder"] and draft.keys.get("model.expert") == "both":
        draft.note("train_text_encoder is left out, since two experts cannot share one trained text encoder.")
    elif draft["train.train_text_encoder"]:
        draft.put("lora.text_encoder", True)
        draft.put("optimizer.text_encoder_lr", draft["train.text_encoder_lr"] or draft["train.lr"])


def _put_quantize(draft: Draft) -> None:
    if not draft["model.quantize"]:
        return
    named, _, adapter = draft["model.qtype"].partition("|")
    kind = "fp8" if re.search("float8|fp8", named) else "nf4" if re.search(r"[1-4]$", named) else "int8"
    common.put_quantize(draft, kind)
    if "model.quantize" in draft.keys and not re.search("float8|int8|nf4", named):
        draft.note(
            f"The quantisation {named} becomes {kind}" + ", without its accuracy recovery adapter" * bool(adapter) + "."
        )


def _put_objective(draft: Draft) -> None:
    kind, is_bell = draft["train.timestep_type"], draft["train.linear_timesteps"]
    kind = "linear" if is_bell else kind
    if kind not in ("sigmoid", "linear", "shift", "weighted"):
        raise ReeltrainError(f"train.timestep_type {kind} has no counterpart. Give sigmoid, linear, shift or weighted.")
    shift = _SHIFTS[draft.found["arch"]] if kind == "shift" else 1.0
    wan.put_density(draft, 1.0 if kind == "sigmoid" else None, shift)
    draft.put("objective.weighting", "bell" if is_bell else None)
    if kind == "weighted":
        draft.note("timestep_type weighted draws times evenly, as here. Its table of loss weights is left out.")
    draft.put("objective.offset_noise", draft["train.noise_offset"] or None)
    if draft["train.diff_output_preservation"]:
        word, entries = draft["train.diff_output_preservation_class"], draft.keys.get("data.more", [])
        has_trigger = "data.trigger" in draft.keys or any("trigger" in entry for entry in entries)
        if not (word and has_trigger and draft.keys["lora.rank"]):
            raise ReeltrainError(
                "diff_output_preservation needs a network, a trigger_word and a diff_output_preservation_class. Give "
                "all three, or turn it off."
            )
        draft.put("losses.preservation.class_word", word)
        draft.put("losses.preservation.weight", draft["train.diff_output_preservation_multiplier"])


def _put_optimizer(draft: Draft) -> None:
    named, arguments = draft["train.optimizer"], draft["train.optimizer_params"]
    rate = draft["train.unet_lr"] or draft["train.lr"]
    if not isinstance(arguments, dict):
        raise ReeltrainError("train.optimizer_params should be a section. Indent its keys below it.")
    is_prodigy = named.lower().startswith("prodigy")
    if is_prodigy:
        rate = 1.0 if rate < 0.1 else rate
        draft.keys.pop("optimizer.text_encoder_lr", None)
    is_adam = re.fullmatch(r"adamw?(8(bit)?)?", named.lower())
    common.put_named_optimizer(draft, named, rate, ({"eps": 1e-6} if is_adam or is_prodigy else {}) | arguments)
    draft.keys["optimizer.clip_norm"] = draft["train.max_grad_norm"] or None
    scheduler, warmup = draft["train.lr_scheduler"], 0
    if scheduler == "constant_with_warmup":
        warmup = draft["train.lr_scheduler_params.num_warmup_steps"]
    elif scheduler in ("cosine", "cosine_with_restarts"):  # one cycle, as long as the run
        draft.put("optimizer.schedule", "cosine")
    elif scheduler != "constant":
        draft.note(f"train.lr_scheduler {scheduler} has no counterpart, so the rate is constant.")
    draft.put("optimizer.warmup_steps", per_expert(draft, warmup))
    if draft["train.ema_config.use_ema"]:
        draft.keys |= {"ema.decay": draft["train.ema_config.ema_decay"], "ema.warmup": False}


def _put_run(draft: Draft) -> None:
    draft.job.ranks = draft.job.ranks or 1
    if (older := draft["train.gradient_accumulation_steps"]) > 1:
        draft.note(f"With gradient_accumulation_steps, {older} of the original's steps are one update, or step here.")
    common.put_update(
        draft, "train.batch_size", draft["train.batch_size"], draft["train.gradient_accumulation"] * older
    )
    draft.put("train.steps", per_expert(draft, draft["train.steps"]))
    draft.put("train.precision", PRECISIONS[draft["train.dtype"]])
    draft.put("train.recompute", "all" if draft["train.gradient_checkpointing"] else "auto")
    draft.job.compiles |= draft["model.compile"]


def _put_outputs(draft: Draft) -> None:
    draft.put("out", draft["name"] and inside(draft["training_folder"] or "", draft["name"]))
    draft.put("checkpoint.every", per_expert(draft, draft["save.save_every"]) or None)
    draft.put("checkpoint.keep", draft["save.max_step_saves_to_keep"] or None)
    if draft["save.push_to_hub"]:
        draft.copy("hub", repo="save.hf_repo_id", private="save.hf_private")
    if draft["log_dir"]:
        common.add_tracker(draft, "tensorboard")
        draft.put("tracking.dir", draft["log_dir"])
    if draft["logging.use_wandb"]:
        common.add_tracker(draft, "wandb", draft["logging.project_name"])


AI_TOOLKIT = ForeignScript(
    "ai-toolkit",
    "run.py",
    _FLAGS,
    [
        _put_model,
        put_data,
        _put_network,
        _put_quantize,
        _put_objective,
        _put_optimizer,
        _put_run,
        put_samples,
        _put_outputs,
        common.put_job,
    ],
    recognise=_recognise,
    config_signs=frozenset({"config.process"}),
    unwrap=_process_of,
    parts=(DATASET, SAMPLE),
)
