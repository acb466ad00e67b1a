"""diffusion-pipe's main and dataset configs, for Wan, HunyuanVideo 1.5 and LTX-Video."""

import math
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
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
from reeltrain.migrate.refusals import CONTROL, other_model, require_plain_model
from reeltrain.migrate.settings import as_path, counts_in, number, read_section, read_tree, sections_in
from reeltrain.migrate.trainers import common, wan
from reeltrain.migrate.trainers.common import CACHE, ENCODERS, PRECISIONS, SWAPPING
from reeltrain.migrate.trainers.sections import Cut, put_datasets
from reeltrain.recipe.trees import Tree

_SHUFFLING = "Captions are trained as they are written."


def _listed(value: Any, name: str) -> list[Any]:
    if not (isinstance(value, list) and value):
        raise ReeltrainError(f"{name} should be a list with one or more entries, such as [512]. Correct it.")
    return value


def _only_aspect(dataset: Draft) -> float | None:
    """Returns width / height if all clips are cropped to one aspect."""
    if not dataset["enable_ar_bucket"]:
        return 1.0
    if not dataset["ar_buckets"] or len(_listed(dataset["ar_buckets"], "ar_buckets")) > 1:
        return None
    [bucket] = dataset["ar_buckets"]
    width, height = (
        counts_in(bucket, "ar_buckets", 2) if isinstance(bucket, list) else (number(str(bucket), whole=False), 1)
    )
    if not width or not 0.01 <= width / height <= 100:
        raise ReeltrainError("ar_buckets is not a list of aspects. Give width / height, or [width, height].")
    return width / height


def _resolution_cuts(dataset: Draft) -> tuple[list[int], list[Cut]]:
    aspect, cuts = _only_aspect(dataset), []
    for resolution in _listed(dataset["resolutions"], "resolutions"):
        sides = counts_in(resolution, "resolutions", 1, 2)
        side = math.sqrt(sides[0] * sides[-1])
        size = (round(side / aspect**0.5), round(side * aspect**0.5)) if aspect else (sides[-1], sides[0])
        cuts.append(Cut(1, size, is_exact=bool(aspect)))
    return counts_in(dataset["frame_buckets"], "frame_buckets"), list(dict.fromkeys(cuts))


def _size_bucket_cuts(dataset: Draft) -> tuple[list[int], list[Cut]]:
    buckets = [counts_in(bucket, "size_buckets", 3) for bucket in _listed(dataset["size_buckets"], "size_buckets")]
    width, height, _ = max(buckets, key=lambda bucket: bucket[2])
    is_one_size = all(bucket[:2] == [width, height] for bucket in buckets)
    if not is_one_size:
        dataset.note(f"Clips keep their aspect, at the area of the longest of size_buckets, {height} x {width}.")
    return [bucket[2] for bucket in buckets], [Cut(1, (height, width), is_one_size)]


def _put_dataset(dataset: Draft) -> None:
    if not dataset["path"]:
        raise ReeltrainError("it names no folder. Give it a path.")
    lengths, cuts = (_size_bucket_cuts if dataset["size_buckets"] else _resolution_cuts)(dataset)
    dataset.found |= {"cuts": [cut._replace(frames=max(lengths)) for cut in cuts], "is_folder": True}
    if videos := sorted({*lengths} - {1}):
        dataset.put("data.min_frames", videos[0])
    if len(videos) > 1:
        dataset.note("A video between two frame buckets keeps as many frames as the model takes, not the lower count.")
    if (repeats := dataset["num_repeats"]) <= 0:
        raise ReeltrainError(f"num_repeats is {repeats:g}. Give 1 or more.")
    dataset.put("data.repeats", whole := max(round(repeats), 1))
    if whole != repeats:
        dataset.note(f"num_repeats {repeats:g} becomes {whole}. To weigh datasets finely, raise the repeats of all.")
    dataset.put("data.trigger", (dataset["caption_prefix"] or "").strip(", \xa0") or None)


_DIRECTORY = ForeignScript(
    "diffusion-pipe's datasets",
    "",
    [
        copied("path", Path, None, "data.path"),
        copied("mask_path", Path, None, "data.mask_folder"),
        ruled("num_repeats", float, 1.0, "data.repeats", "Rounded."),
        ruled("caption_prefix", str, None, "data.trigger", "It is followed by a comma, and never added twice."),
        ruled("resolutions", Nested, None, "data.resolution", "An entry for each."),
        ruled("enable_ar_bucket", bool, False, "data.resolution", "Without it, clips are cropped to squares."),
        ruled(
            "ar_buckets", Nested, None, "data.resolution", "One aspect is kept. Of several, each clip keeps its own."
        ),
        *each(automatic, "", "min_ar max_ar num_ar_buckets", "Each clip gets the bucket that crops it least."),
        ruled("frame_buckets", list, [1], "data.frames data.min_frames", "The longest and the shortest for videos."),
        ruled("size_buckets", Nested, None, "data.resolution data.frames data.min_frames"),
        *each(lacking, "", "shuffle_tags cache_shuffle_num cache_shuffle_delimiter", _SHUFFLING),
        lacking("subsample_ratio", "`data.limit` takes a count of clips.", default=1),
        lacking("default_mask_file", "A clip without a mask is learned whole."),
        *each(
            automatic, "", "online_captions shuffle_metadata", "`captions.json` is read, and each epoch is shuffled."
        ),
        lacking("skip_empty_caption", "A clip without a caption is skipped, unless there is a trigger.", default=True),
        refused("control_path", f"It is for {CONTROL}."),
    ],
    [_put_dataset],
)


def _put_dataset_config(draft: Draft, tree: Any, where: str) -> None:
    rows = sections_in(tree.pop("directory", None) if isinstance(tree, dict) else None, f"[[directory]] of {where}")
    datasets = [
        read_section(draft, _DIRECTORY, tree | row, f"{where}, directory {at}") for at, row in enumerate(rows, 1)
    ]
    put_datasets(draft, datasets)


def _put_data_only(draft: Draft) -> None:
    draft.note("This is a dataset config, so the recipe has only the data. Import the main config for the rest.")
    _put_dataset_config(draft, draft["file"], "the file")


DIFFUSION_PIPE_DATASETS = ForeignScript(
    "diffusion-pipe",
    "",
    [ruled("file", Nested, None, "data.path")],
    [_put_data_only],
    config_signs=frozenset({"directory"}),
    unwrap=lambda tree, notes: {"file": tree},
)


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
    common.accumulation_flag(""),
    ruled("pipeline_stages", int, 1, "train.batch_size", "It divides the process count."),
    *each(lacking, "partition_", "method split", "Layers are not split between devices.", str, "parameters"),
    ruled("gradient_clipping", float, 1.0, "optimizer.clip_norm"),
    copied("warmup_steps", int, 0, "optimizer.warmup_steps"),
    ruled("lr_scheduler", str, "constant", "optimizer.schedule", choices=("constant", "linear", "cosine")),
    ruled("force_constant_lr", float, None, "optimizer.lr optimizer.schedule"),
    ruled("optimizer", Nested, {}, f"optimizer.name optimizer.lr {common.OPTIMIZER_KEYS}", common.OPTIMIZER_KINDS),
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
    *each(automatic, "", "steps_per_print logging_steps x_axis_examples", common.METRICS),
    ruled("model.type", str, None, "", "`wan`, `hunyuan_video_15` or `ltx-video`. Others are refused."),
    ruled("model.ckpt_path", Path, None, "model.name", "For Wan."),
    ruled("model.transformer_path", Path, None, "model.transformer model.expert", "For Wan."),
    ruled("model.llm_path", Path, None, "model.text_encoder", "For Wan."),
    *each(idle, "model.", "vae_path clip_path", "Wan takes it from `ckpt_path`."),
    ruled("model.diffusion_model", Path, None, "model.name", "For HunyuanVideo 1.5, as text to video."),
    *each(automatic, "model.", "vae text_encoders", common.HUNYUAN_ENCODERS),
    ruled("model.merge_adapters", list, [], "model.loras", "For HunyuanVideo 1.5."),
    ruled("model.diffusers_path", Path, None, "model.name", "For LTX-Video."),
    refused("model.single_file_path", "reeltrain loads LTX-Video 0.9 only in diffusers' layout."),
    refused("model.first_frame_conditioning_p", "reeltrain trains LTX-Video only as text to video."),
    ruled("model.dtype", str, None, "train.precision", choices=tuple(PRECISIONS)),
    ruled("model.transformer_dtype", str, "", "model.quantize", "`fp8` for either float8."),
    ruled("model.diffusion_model_dtype", str, "", "model.quantize", "The same, for HunyuanVideo 1.5."),
    *each(automatic, "model.", "text_encoder_fp8 cache_text_embeddings", ENCODERS),
    ruled("model.timestep_sample_method", str, "logit_normal", "objective.time_density",
          choices=("logit_normal", "uniform")),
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
    *each(lacking, "adapter.", "dropout rank_dropout", common.NO_DROPOUT),
    lacking("adapter.exclude_modules", "`lora.targets` chooses the layers."),
    lacking("adapter.fuse_adapters", "Name frozen LoRAs in `model.loras`."),
    ruled("monitoring.enable_wandb", bool, False, "tracking.trackers"),
    ruled("monitoring.wandb_tracker_name", str, None, "tracking.project"),
    lacking("monitoring.wandb_run_name", common.RUN_NAME),
    automatic("monitoring.wandb_api_key", "wandb reads its login from the environment."),
]  # fmt: skip


def _check_model_type(tree: Tree, notes: list[str]) -> Tree:
    """Runs first, since another model's keys could be mistaken for another kind of training."""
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
        raise other_model(f"the model's type of {kind}", kind, converted)


def _put_data(draft: Draft) -> None:
    if file := common.found_file(draft, "dataset"):
        _put_dataset_config(draft, read_tree(file), str(file))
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
        common.put_hunyuan_15(draft, draft["model.diffusion_model"], "t2v")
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
    common.put_quantize(draft, next((kind for mark, kind in _QUANTISED.items() if stored.startswith(mark)), None))


def _put_optimizer(draft: Draft) -> None:
    if not isinstance(draft["optimizer"], dict):
        raise ReeltrainError("optimizer should be a section. Write [optimizer] above its type and lr.")
    arguments = dict(draft["optimizer"])
    named, text = str(arguments.pop("type", "adamw")), arguments.pop("lr", None)
    rate = number(str(text), whole=False)
    if text and rate is None:
        raise ReeltrainError(f"the optimizer's lr cannot be {text!r:.60}. Give a number, such as 1e-4.")
    forced = draft["force_constant_lr"]
    common.put_named_optimizer(draft, named, forced or rate, arguments)
    draft.keys["optimizer.clip_norm"] = draft["gradient_clipping"] or None
    draft.keys |= {"optimizer.warmup_steps": 0} if forced else {"optimizer.schedule": draft["lr_scheduler"]}


def _put_run(draft: Draft) -> None:
    word, stages = "micro_batch_size_per_gpu", max(draft["pipeline_stages"], 1)
    listed = draft[word] if isinstance(draft[word], list) and draft[word] else [draft[word]]
    sizes = {counts_in(entry, word, 1, 2)[-1] for entry in listed}
    if len(sizes) > 1:
        draft.note(f"An update has one size here, so of the resolutions' batch sizes {min(sizes)} is taken.")
    common.put_update(draft, word, min(sizes), draft["gradient_accumulation_steps"], stages, "pipeline_stages")
    if stages > 1:
        draft.job.ranks = (draft.job.ranks or stages) // stages
        draft.note(f"The model is not split into {stages} stages. `reeltrain plan RECIPE` says what makes it fit.")
    draft.put("train.precision", PRECISIONS.get(draft["model.dtype"]))
    draft.put("train.recompute", _RECOMPUTING[draft["activation_checkpointing"]])
    draft.job.compiles |= draft["compile"]


def _put_outputs(draft: Draft) -> None:
    examples = draft["save_every_n_examples"]
    steps = max(examples // draft.keys["train.batch_size"], 1) if examples else draft["save_every_n_steps"]
    common.put_saving(draft, steps, draft["save_every_n_epochs"])
    draft.put("checkpoint.every_minutes", draft["checkpoint_every_n_minutes"] or None)
    draft.put("validation.prompts", [])
    if draft["monitoring.enable_wandb"]:
        common.add_tracker(draft, "wandb", draft["monitoring.wandb_tracker_name"])


DIFFUSION_PIPE = ForeignScript(
    "diffusion-pipe",
    "train.py",
    _FLAGS,
    [_put_data, _put_objective, _put_model, _put_adapter, _put_optimizer, _put_run, _put_outputs, common.put_job],
    recognise=lambda draft: _require_type(draft["model.type"]),
    config_flag="config",
    config_signs=frozenset({"model.type", "micro_batch_size_per_gpu", "pipeline_stages"}),
    unwrap=_check_model_type,
    parts=(_DIRECTORY,),
)
