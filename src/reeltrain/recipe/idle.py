""" "Idle" keys, which would have no effect. None is ignored silently.

An idle key is an error, or a warning if that depends on the data or if stored runs have it.
"""

from collections.abc import Iterable, Sequence

from reeltrain.conditioning.references import References
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.core.geometry import UNIT, Geometry
from reeltrain.core.plugins import import_named_classes
from reeltrain.core.section import class_name
from reeltrain.data.config import DataConfig, FurtherDataset
from reeltrain.data.dataset import Dataset
from reeltrain.encoders.text import PretrainedText
from reeltrain.families.family import Family
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import with_schedule
from reeltrain.recipe.trees import Tree, flatten, merge

_Rule = tuple[str, object, str]
"""Space-separated keys; whether they are idle; and the rest of the message "KEY has no effect"."""
_MODEL_KEYS = (
    "sampling.modality_guidance",
    "sampling.stg",
    "sampling.stg_blocks",
    "conditioning.control_video.strength",
    "conditioning.text.still_template",
    "conditioning.references.later_frame",
    "conditioning.control_video.downscale",
    "conditioning.control_video.frame_step",
    "model.vocoder",
    "model.connectors",
)


def _idle(recipe: Recipe, *rules: _Rule) -> list[str]:
    idle = ((key, why) for keys, is_idle, why in rules if is_idle for key in keys.split())
    return [f"{key} has no effect{why}" for key, why in idle if recipe.is_changed(key)]


def _refuse_idle(recipe: Recipe, *rules: _Rule) -> None:
    refuse(*((True, message) for message in _idle(recipe, *rules)))


def drop_inapplicable(recipe: Recipe, given: Tree) -> None:
    """Apply each section's `only_with`. A default that does not apply is reset, and a `given` key is refused."""
    for name, section in recipe:
        for key, (deciding, allowed) in getattr(section, "only_with", {}).items():
            if (value := getattr(section, deciding)) in allowed:
                continue
            choices = " or ".join(map(str, allowed))
            why = f" with {name}.{deciding}={value}. Remove it, or set {name}.{deciding} to {choices}."
            _refuse_idle(recipe, (f"{name}.{key}", f"{name}.{key}" in given, why))
            if section.is_changed(key):
                setattr(section, key, type(section).model_fields[key].default)


def refuse_idle_keys(recipe: Recipe) -> None:
    lora, train, objective = recipe.lora, recipe.train, recipe.objective
    built_in = " ".join(
        f"objective.{key}" for key in type(objective).model_fields if key not in ("class", "kind", "options")
    )
    _refuse_idle(
        recipe,
        (
            built_in if objective.is_plugin else "objective.options",
            True,
            f" with objective.kind={objective.kind}. Remove it.",
        ),
        (
            "lora.kind lora.alpha lora.targets lora.text_encoder lora.init_from",
            not lora.rank,
            ": lora.rank is 0. Set a rank, or remove it.",
        ),
        (
            "train.weights",
            lora.rank,
            ": it is for runs with lora.rank=0. To choose the layers of a LoRA, use lora.targets.",
        ),
        (
            "train.attention_share",
            train.attention_gradient == "exact",
            " without train.attention_gradient=sampled. Set that, or remove it.",
        ),
        ("train.start_with_optimizer", not train.start_from, ": it needs train.start_from."),
        (
            "optimizer.text_encoder_lr optimizer.text_encoder_weight_decay",
            not lora.text_encoder,
            " without lora.text_encoder=true. Set that, or remove it.",
        ),
        (
            "optimizer.clip_start_step optimizer.clip_initial_ratio optimizer.clip_damp_spikes",
            recipe.optimizer.clip_norm is None,
            ": optimizer.clip_norm is null. Set a norm, or remove it.",
        ),
        (
            "ema.start_step ema.warmup ema.on_host",
            not recipe.ema.decay,
            ": ema.decay is 0. Set a decay, such as 0.999.",
        ),
        (
            "cache.variants",
            not recipe.cache.latents,
            " with cache.latents=false, which draws anew each epoch. Remove one.",
        ),
        (
            "train.recompute_blocks" + " train.slice_tokens" * (train.slice_tokens != 0),
            train.recompute == "none",
            " with train.recompute=none. Remove one of them.",
        ),
        (
            "model.offload_encoders",
            recipe.cache.latents,
            ": it is for cache.latents=false. With the cache, no encoder stays loaded. Remove it.",
        ),
        ("parallel.keep_gathered", not recipe.parallel.sharded, " without parallel.shard. Remove it, or shard."),
        ("sampling.guidance_rescale", objective.kind != "flow", ": it is for flow objectives. Remove it."),
        ("sampling.shift sampling.sigmas", objective.kind == "ddpm", ": it is for flow objectives. Remove it."),
        ("sampling.shift", recipe.sampling.sigmas, " with sampling.sigmas, which are final. Set one of them to null."),
    )


def refuse_idle_for_model(recipe: Recipe, family: Family, conditionings: Sequence[Conditioning]) -> None:
    name, guides_references = recipe.model.name, any(isinstance(each, References) for each in conditionings)
    unread = f" on {name}. Remove it."
    _refuse_idle(
        recipe,
        *((key, key not in family.reads, unread) for key in _MODEL_KEYS),
        ("model.audio_vae data.audio objective.audio_weight sampling.audio_guidance", not family.audio_encoder, unread),
        ("objective.independent_audio_time", not family.audio_encoder, unread),
        ("model.other_transformer", not family.expert, f": {name} has one transformer. Remove it."),
        ("model.options", not getattr(family.Config, "model_fields", None), ": it is for a plug-in's keys. Remove it."),
        (
            "model.image_encoder",
            all(e.role != "image" for e in family.encoders),
            f": {name} takes no image tokens. Remove it.",
        ),
        (
            "model.vae_tile_overlap",
            "vae_tile_overlap" not in family.autoencoder.extra_keys,
            ": it is for Open-Sora-Plan's VAE, and this is another. Remove it.",
        ),
        (
            "sampling.reference_guidance",
            not guides_references,
            f": {name} sees its references in both passes of guidance. Remove it."
            if recipe.conditioning.references
            else " without conditioning.references. Remove it.",
        ),
    )


def refuse_idle_for_training(recipe: Recipe) -> None:
    """Refuse the keys that only `train` reads, so that a stored run that has them can still be sampled."""
    hub = ("hub.private", not recipe.hub.repo, " without hub.repo. Name a repository, or remove the key.")
    wait = ("checkpoint.mirror_wait_minutes", not recipe.checkpoint.mirror, " without checkpoint.mirror. Remove it.")
    _refuse_idle(recipe, hub, wait, *_tracker_rules(recipe))


def _tracker_rules(recipe: Recipe) -> list[_Rule]:
    trackers, why = recipe.tracking.trackers, " unless tracking.trackers has {}. Add one, or remove the key."
    return [
        ("tracking.project", not {"wandb", "comet"} & set(trackers), why.format("wandb or comet")),
        ("tracking.dir tracking.every", not trackers, why.format("tensorboard or wandb or comet")),
    ]


def adjustments(recipe: Recipe, geometry: Geometry) -> list[str]:
    notes = []
    parts: list[DataConfig | FurtherDataset] = [recipe.data, *recipe.data.more]
    for part in parts:
        key = "data." if part is recipe.data else f"data.more, {part.path}: "
        if part.frames and (frames := geometry.legal_frames(part.frames)) != part.frames:
            notes.append(f"{key}frames={part.frames} is not a length that this model takes; clips get {frames}.")
        if isinstance(part.resolution, tuple) and (size := geometry.legal_size(*part.resolution)) != part.resolution:
            notes.append(
                f"{key}resolution={list(part.resolution)} is not a size that this model takes; clips get {list(size)}."
            )
    return notes


def distillation_note(recipe: Recipe, family: Family) -> str | None:
    is_plain = recipe.method.kind != "dmd" and not class_name(recipe.method)
    if not (family.distilled and family.has_weights and is_plain) or recipe.losses.guidance:
        return None
    return (
        f"{recipe.model.transformer or recipe.model.name} is a distilled checkpoint, and training wears the "
        "distillation off, so that its samples blur. Train on the undistilled model: a LoRA of it works on this one."
    )


def idle_keys(recipe: Recipe, family: Family | None, dataset: Dataset) -> list[str]:
    model, data, train, optimizer = recipe.model, recipe.data, recipe.train, recipe.optimizer
    items = dataset.sample
    has_stills, has_videos = any(item.length == 1 for item in items), any(item.length > 1 for item in items)
    of_epochs = train.epochs and -(-train.epochs * dataset.epoch_size // train.batch_size)
    last = min(filter(None, (train.steps, of_epochs)), default=0)
    ends = f"the run ends at step {last:,}"
    rules: list[_Rule] = [
        ("data.image_resolution", not has_stills, ": the data has no stills."),
        (
            "data.shuffle_shards",
            data.shuffle_shards and all(len(own.source.ends) < 2 for own in dataset.items.parts),
            ": the data is not in several shards.",
        ),
        ("data.video_repeats", not has_videos, ": the data has no videos."),
        (
            "data.mask_outside",
            data.mask_outside < 1 and not any(item.paired for item in items),
            ": no clip has a mask.",
        ),
        (
            "cache.variants",
            (recipe.cache.variants or 1) > dataset.useful_variants == 1,
            ": nothing about a clip is drawn at random. Set data.window, data.crop or data.flip.",
        ),
        (
            "optimizer.clip_decay_steps",
            not optimizer.is_changed("clip_initial_ratio", "clip_damp_spikes"),
            ": it needs optimizer.clip_initial_ratio or clip_damp_spikes.",
        ),
        (
            "validation.loras validation.guidance validation.scheduler validation.sigmas",
            not recipe.validation.has_previews,
            ": validation.prompts is [], so there are no previews.",
        ),
        ("optimizer.clip_start_step", optimizer.clip_start_step >= last, f": {ends}."),
        ("ema.start_step", recipe.ema.start_step >= last, f": {ends}."),
        ("train.epochs", train.steps and of_epochs and of_epochs > last, f": {ends}, by train.steps."),
        *_tracker_rules(recipe),
    ]
    if family:
        vae, has_text = family.autoencoder, isinstance(family.text_encoder, PretrainedText)
        rules += [
            ("model.vae_frames_per_pass", "vae_frames_per_pass" not in vae.extra_keys, ": this VAE takes whole clips."),
            ("model.vae_precision model.vae_tiling", vae.stride == UNIT or vae.pads, ": the model has no VAE."),
            ("model.vae_tile_overlap", model.vae_tiling is False, ": model.vae_tiling is false."),
            ("model.text_encoder_precision", not has_text, ": the model has no pretrained text encoder."),
            ("data.trigger data.clean_captions", not family.text_encoder, ": the model takes no text."),
        ]
    notes = _idle(recipe, *rules)
    decayed = max([optimizer.decay_steps or last, *(end for _, end in optimizer.further_decays)])
    if decayed < last and not optimizer.final_lr_ratio:
        notes.append(f"The learning rate is 0 after step {decayed:,}. Raise optimizer.decay_steps or final_lr_ratio.")
    if train.steps and last < train.steps:
        notes.append(f"train.steps has no effect: {ends}, by train.epochs. Raise that, or set it to null.")
    return notes


_DESCRIBING = ("model.", "objective.", "conditioning.")
_READ = {
    "sample": (
        *_DESCRIBING,
        "sampling.",
        "train.device",
        "train.precision",
        "train.swap_blocks",
        "train.micro_batch_tokens",
        "data.fps",
        "data.stride",
    ),
    "eval": (*_DESCRIBING, "data.", "cache.", "train.device", "train.precision"),
    "export": (*_DESCRIBING, "sampling."),
}
_ONLY_FOR_RUNNING = ("model.quantize", "model.vae_", "model.text_encoder_precision", "model.offload_encoders")
_INSTEAD = {"data.frames": "--frames", "data.resolution": "--height and --width", "train.seed": "--seed"}


def read_overrides(arguments: Iterable[str], command: str) -> Tree:
    """Parse a command's `key=value` arguments. Refuse a key that it would ignore, or that misreads weights."""
    overrides = merge(*map(parse_override, arguments))
    Recipe.from_dict(overrides)  # a key that does not exist gets its own message
    for key in flatten(overrides):
        if key.startswith("lora."):
            raise ReeltrainError(f"{key} is fixed once a LoRA is trained. Remove it; --lora-strength scales a LoRA.")
        if not key.startswith(_READ[command]) or (command == "export" and key.startswith(_ONLY_FOR_RUNNING)):
            remedy = f"Use {_INSTEAD[key]}" if command == "sample" and key in _INSTEAD else "Remove it"
            raise ReeltrainError(f"{key} has no effect on `{command}`. {remedy}.")
    import_named_classes(overrides)
    return with_schedule(overrides)


def idle_ranks(recipe: Recipe, ranks: int) -> str | None:
    if (idle := ranks - recipe.train.batch_size * recipe.parallel.sequence) <= 0:
        return None
    return (
        f"train.batch_size={recipe.train.batch_size} counts over all devices, and leaves {idle} of {ranks} without a "
        "sample. Raise it, or set parallel.sequence."
    )
