"""diffusion-pipe's main config, for Wan, HunyuanVideo 1.5 and LTX-Video."""

from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.configs import counts_in, read_tree
from reeltrain.migrate.flags import (
    Draft,
    ForeignScript,
    Nested,
    Switch,
    automatic,
    copied,
    each,
    idle,
    lacking,
    refused,
    ruled,
)
from reeltrain.migrate.refusals import require_plain_model
from reeltrain.migrate.settings import as_path, number
from reeltrain.migrate.trainers import optimizers, other_models, wan
from reeltrain.migrate.trainers.common import (
    CACHE,
    ENCODERS,
    PRECISIONS,
    SWAPPING,
    accumulation_flag,
    add_tracker,
    found_file,
    put_job,
    put_quantize,
    put_saving,
    put_update,
)
from reeltrain.migrate.trainers.diffusion_pipe_data import DIRECTORY, put_dataset_config
from reeltrain.recipe.trees import Tree

_HUNYUAN = "hunyuan_video_15"
_WINDOWS = {"single_beginning": "first", "single_middle": "random", "multiple_overlapping": "tiled"}
_RECOMPUTING = {"false": "auto", "true": "all", "unsloth": "offload"}
_QUANTISED = {"float8": "fp8", "nf4": "nf4"}
_EVALUATING = "`data.held_out` keeps a share of the clips for the held-out loss."
_EVALUATION_KEYS = """
    eval_datasets eval_every_n_epochs eval_every_n_steps eval_every_n_examples eval_before_first_step
    eval_micro_batch_size_per_gpu image_eval_micro_batch_size_per_gpu eval_gradient_accumulation_steps
    disable_block_swap_for_eval
"""
_RESUMING = "A run resumes from its own checkpoints. To go on from the original's LoRA, name it in `lora.init_from`."

_FLAGS = [
    ruled("--config", Path, None, "", "The main config."),
    lacking("--resume_from_checkpoint", _RESUMING),
    *each(lacking, "--reset_", "dataloader optimizer optimizer_params", _RESUMING, Switch),
    *each(automatic, "--", "regenerate_cache trust_cache cache_only", CACHE, Switch),
    automatic("--i_know_what_i_am_doing", "Any number of resolutions is taken.", Switch),
    *each(automatic, "--", "master_port local_rank", "It is the launcher's."),
    copied("output_dir", Path, None, "out"),
    ruled("dataset", Path, None, "data.path"),
    ruled("video_clip_mode", str, "single_beginning", "data.window", "The middle becomes `random`.", tuple(_WINDOWS)),
    copied("uncond_fraction", float, 0.0, "conditioning.text.dropout"),
    copied("epochs", int, None, "train.epochs"),
    copied("max_steps", int, None, "train.steps"),
    ruled("micro_batch_size_per_gpu", Nested, "1", "train.batch_size", "Of one for each resolution, the smallest."),
    lacking("image_micro_batch_size_per_gpu", "An update has one size, for stills and videos alike."),
    accumulation_flag(""),
    ruled("pipeline_stages", int, 1, "train.batch_size", "It divides the process count."),
    *each(lacking, "partition_", "method split", "Layers are not split between devices.", str, "parameters"),
    ruled("gradient_clipping", float, 1.0, "optimizer.clip_norm"),
    copied("warmup_steps", int, 0, "optimizer.warmup_steps"),
    ruled("lr_scheduler", str, "constant", "optimizer.schedule", choices=("constant", "linear", "cosine")),
    ruled("force_constant_lr", float, None, "optimizer.lr optimizer.schedule"),
    ruled("optimizer", Nested, {}, f"optimizer.name optimizer.lr {optimizers.KEYS}", optimizers.KINDS),
    *each(lacking, "", "pseudo_huber_c huber_delta smooth_l1_beta", "The loss is the squared error."),
    ruled("activation_checkpointing", str, "false", "train.recompute", "`unsloth` is `offload`.", tuple(_RECOMPUTING)),
    automatic("reentrant_activation_checkpointing", "It does not change the result."),
    automatic("blocks_to_swap", SWAPPING),
    ruled("compile", bool, False, "train.compile"),
    *each(automatic, "", "caching_batch_size map_num_proc", CACHE),
    *each(lacking, "", _EVALUATION_KEYS, _EVALUATING),
    ruled("save_every_n_steps", int, None, "checkpoint.every"),
    ruled("save_every_n_examples", int, None, "checkpoint.every", "Divided by the batch size."),
    ruled("save_every_n_epochs", int, None, "checkpoint.every_epochs"),
    ruled("checkpoint_every_n_minutes", float, None, "checkpoint.every_minutes"),
    automatic("checkpoint_every_n_epochs", "Every save can be resumed."),
    lacking("save_dtype", "`export --precision` chooses it."),
    *each(automatic, "", "steps_per_print logging_steps x_axis_examples", "`metrics.jsonl` has every step."),
    ruled("model.type", str, None, "", "`wan`, `hunyuan_video_15` or `ltx-video`. Others are refused."),
    ruled("model.ckpt_path", Path, None, "model.name", "For Wan."),
    ruled("model.transformer_path", Path, None, "model.transformer model.expert", "For Wan."),
    ruled("model.llm_path", Path, None, "model.text_encoder", "For Wan."),
    *each(idle, "model.", "vae_path clip_path", "Wan takes it from `ckpt_path`."),
    ruled("model.diffusion_model", Path, None, "model.name", "For HunyuanVideo 1.5, as text to video."),
    *each(automatic, "model.", "vae text_encoders", other_models.HUNYUAN_ENCODERS),
    ruled("model.merge_adapters", list, [], "model.loras", "For HunyuanVideo 1.5."),
    ruled("model.diffusers_path", Path, None, "model.name", "For LTX-Video."),
    refused("model.single_file_path", "reeltrain loads LTX-Video 0.9 only in diffusers' layout."),
    refused("model.first_frame_conditioning_p", "reeltrain trains LTX-Video only as text to video."),
    ruled("model.dtype", str, None, "train.precision", choices=tuple(PRECISIONS)),
    ruled("model.transformer_dtype", str, "", "model.quantize", "`fp8` for either float8."),
    ruled("model.diffusion_model_dtype", str, "", "model.quantize", "The same, for HunyuanVideo 1.5."),
    *each(automatic, "model.", "text_encoder_fp8 cache_text_embeddings", ENCODERS),
    ruled(
        "model.timestep_sample_method",
        str,
        "logit_normal",
        "objective.time_density",
        choices=("logit_normal", "uniform"),
    ),
    ruled("model.sigmoid_scale", float, 1.0, "objective.logit_std"),
    ruled("model.shift", float, None, "objective.shift", "Not for LTX-Video. Without it there is none."),
    ruled("model.flux_shift", bool, False, "objective.shift", "Not for LTX-Video. At one size."),
    ruled("model.min_t", float, 0.0, "objective.time_range", "For Wan."),
    ruled("model.max_t", float, 1.0, "objective.time_range", "For Wan."),
    ruled("adapter.type", str, None, "lora.kind", "Without `[adapter]`, all weights are trained.", ("lora", "lokr")),
    ruled("adapter.rank", int, None, "lora.rank lora.alpha"),
    ruled("adapter.decompose_factor", int, -1, "lora.factor", "For LoKr."),
    ruled("adapter.init_from_existing", Path, None, "lora.init_from"),
    automatic("adapter.dtype", "Trained weights are kept in fp32."),
    *each(lacking, "adapter.", "dropout rank_dropout", "Adapters are trained without dropout."),
    lacking("adapter.exclude_modules", "`lora.targets` chooses the layers."),
    lacking("adapter.fuse_adapters", "Name frozen LoRAs in `model.loras`."),
    ruled("monitoring.enable_wandb", bool, False, "tracking.trackers"),
    ruled("monitoring.wandb_tracker_name", str, None, "tracking.project"),
    lacking("monitoring.wandb_run_name", "A run is named after its folder."),
    automatic("monitoring.wandb_api_key", "wandb reads its login from the environment."),
]


def _of_known_type(tree: Tree, notes: list[str]) -> Tree:
    """Before the keys are read, since another model's may look like those of another kind of training."""
    if isinstance(model := tree.get("model"), dict) and isinstance(kind := model.get("type"), str):
        _require_type(kind)
    return tree


def _require_type(kind: str | None) -> None:
    if not kind:
        raise ReeltrainError("[model] has no type. Give wan, hunyuan_video_15 or ltx-video.")
    if kind != "wan" and "wan" in kind.lower():
        raise ReeltrainError(f"the model's type of {kind} is a fork's, or mistyped. For plain Wan, give wan.")
    if kind not in ("wan", _HUNYUAN, "ltx-video"):
        converted = f"wan, {_HUNYUAN} and ltx-video"
        raise other_models.other_model(f"the model's type of {kind}", kind, converted)


def _put_data(draft: Draft) -> None:
    if file := found_file(draft, "dataset"):
        put_dataset_config(draft, read_tree(file), str(file))
    draft.put("data.window", _WINDOWS[draft["video_clip_mode"]])
    if draft["video_clip_mode"] == "single_middle":
        draft.note("video_clip_mode single_middle becomes random windows, of which the cache keeps four.")


def _put_objective(draft: Draft) -> None:
    shift = 1.0
    if (kind := draft["model.type"]) != "ltx-video":
        shift = draft["model.shift"] or (wan.flux_shift(draft, kind == _HUNYUAN) if draft["model.flux_shift"] else 1.0)
    is_uniform = draft["model.timestep_sample_method"] == "uniform"
    wan.put_density(draft, None if is_uniform else draft["model.sigmoid_scale"], shift)


def _put_model(draft: Draft) -> None:
    if draft["model.type"] == _HUNYUAN:
        other_models.put_hunyuan_15(draft, draft["model.diffusion_model"], "t2v")
        draft.put("model.loras", [as_path(file, "merge_adapters") for file in draft["model.merge_adapters"]] or None)
        return
    if draft["model.type"] != "wan":
        draft.put("model.name", draft["model.diffusers_path"])
        return
    root, own = draft["model.ckpt_path"], draft["model.transformer_path"]
    times, is_i2v = (draft["model.min_t"], draft["model.max_t"]), wan.takes_images(root, own)
    for name in filter(None, (root, own)):
        require_plain_model(name)
    draft.put("model.name", root or own)
    draft.put("model.transformer", root and own)
    draft.put("model.text_encoder", draft["model.llm_path"])
    if own and wan.has_two_experts(root):
        draft.put("model.expert", wan.named_expert(own, loosely=True) or wan.expert_by_times(times, is_i2v))
    else:
        draft.put("model.expert", wan.named_expert(own or root or ""))
    wan.put_times(draft, times, "min_t and max_t", is_i2v)
    draft.put("data.fps", 24 if "skyreels" in Path(root or "").name.lower() else None)


def _put_adapter(draft: Draft) -> None:
    kind, rank = draft["adapter.type"], draft["adapter.rank"]
    if any(word.startswith("adapter.") for word in draft.settings) and not (kind and rank and rank > 0):
        raise ReeltrainError("[adapter] lacks a type or a rank above 0. Give both, or remove it to train all weights.")
    draft.put("lora.rank", rank or 0)
    if kind == "lokr":
        draft.put("lora.kind", kind)
        draft.put("lora.factor", None if draft["adapter.decompose_factor"] == -1 else draft["adapter.decompose_factor"])
    draft.put("lora.init_from", draft["adapter.init_from_existing"])
    stored = draft["model.diffusion_model_dtype" if draft["model.type"] == _HUNYUAN else "model.transformer_dtype"]
    put_quantize(draft, next((kind for mark, kind in _QUANTISED.items() if stored.startswith(mark)), None))


def _put_optimizer(draft: Draft) -> None:
    if not isinstance(draft["optimizer"], dict):
        raise ReeltrainError("optimizer should be a section. Write [optimizer] above its type and lr.")
    arguments = dict(draft["optimizer"])
    named, text = str(arguments.pop("type", "adamw")), arguments.pop("lr", None)
    rate = number(str(text), whole=False)
    if text and rate is None:
        raise ReeltrainError(f"the optimizer's lr cannot be {text!r:.60}. Give a number, such as 1e-4.")
    forced = draft["force_constant_lr"]
    optimizers.put_optimizer(draft, named, forced or rate, arguments)
    draft.keys["optimizer.clip_norm"] = draft["gradient_clipping"] or None
    draft.keys |= {"optimizer.warmup_steps": 0} if forced else {"optimizer.schedule": draft["lr_scheduler"]}


def _put_run(draft: Draft) -> None:
    word, stages = "micro_batch_size_per_gpu", max(draft["pipeline_stages"], 1)
    listed = draft[word] if isinstance(draft[word], list) and draft[word] else [draft[word]]
    sizes = {counts_in(entry, word, 1, 2)[-1] for entry in listed}
    if len(sizes) > 1:
        draft.note(f"An update has one size here, so of the resolutions' batch sizes {min(sizes)} is taken.")
    put_update(draft, word, min(sizes), draft["gradient_accumulation_steps"], stages, "pipeline_stages")
    if stages > 1:
        draft.job.ranks = (draft.job.ranks or stages) // stages
        draft.note(f"The model is not split into {stages} stages. `reeltrain plan RECIPE` says what makes it fit.")
    draft.put("train.precision", PRECISIONS.get(draft["model.dtype"]))
    draft.put("train.recompute", _RECOMPUTING[draft["activation_checkpointing"]])
    draft.job.compiles |= draft["compile"]


def _put_outputs(draft: Draft) -> None:
    examples = draft["save_every_n_examples"]
    steps = max(examples // draft.keys["train.batch_size"], 1) if examples else draft["save_every_n_steps"]
    put_saving(draft, steps, draft["save_every_n_epochs"])
    draft.put("checkpoint.every_minutes", draft["checkpoint_every_n_minutes"] or None)
    draft.put("validation.prompts", [])
    if draft["monitoring.enable_wandb"]:
        add_tracker(draft, "wandb")
        draft.put("tracking.project", draft["monitoring.wandb_tracker_name"])


DIFFUSION_PIPE = ForeignScript(
    "diffusion-pipe",
    "train.py",
    _FLAGS,
    [_put_data, _put_objective, _put_model, _put_adapter, _put_optimizer, _put_run, _put_outputs, put_job],
    recognise=lambda draft: _require_type(draft["model.type"]),
    config_flag="config",
    telling_keys=frozenset({"model.type", "micro_batch_size_per_gpu", "pipeline_stages"}),
    unwrap=_of_known_type,
    parts=(DIRECTORY,),
)
