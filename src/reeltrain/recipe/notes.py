"""Warnings about a recipe that runs, but not quite as it reads."""

from collections.abc import Sequence

from reeltrain.core.geometry import UNIT, Geometry
from reeltrain.data.config import DataConfig, FurtherDataset
from reeltrain.data.dataset import Dataset
from reeltrain.encoders.text import PretrainedText
from reeltrain.families.family import Family
from reeltrain.recipe.checks import is_changed
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import Stage


def idle_ranks(recipe: Recipe, ranks: int) -> str | None:
    if (idle := ranks - recipe.train.batch_size * recipe.parallel.sequence) <= 0:
        return None
    return (
        f"train.batch_size={recipe.train.batch_size} counts over all devices, and leaves {idle} of {ranks} without a "
        "sample. Raise it, or set parallel.sequence."
    )


def adjustments(recipe: Recipe, geometry: Geometry) -> list[str]:
    """Where the model's geometry rounds what the recipe asks for."""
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


def notes_on(stages: Sequence[Stage], recipe: Recipe, family: Family | None) -> list[str]:
    """All that `check` and `train` warn of. A key is idle only if it is so in every stage."""
    notes = [stage.dataset.notes + adjustments(stage.recipe, stage.dataset.clip_sampler.geometry) for stage in stages]
    idle = [idle_keys(stage.recipe, family, stage.dataset) for stage in stages]
    found = [note for own in notes for note in own] + [note for note in idle[-1] if all(note in own for own in idle)]
    last = recipe.train.steps or 0
    if recipe.stages and last < max(sum(stage.steps or 0 for stage in recipe.stages), stages[-1].after + 1):
        found.append(f"train.steps ends the run at step {last:,}, before its stages end. Raise it, or remove it.")
    return list(dict.fromkeys(found))


def idle_keys(recipe: Recipe, family: Family | None, dataset: Dataset) -> list[str]:
    """Keys that do nothing with this model and data. They are not errors, since recipes that have them did run."""
    model, data, train, optimizer = recipe.model, recipe.data, recipe.train, recipe.optimizer
    items = dataset.items + dataset.held_out + dataset.pool
    has_stills, has_videos = any(item.length == 1 for item in items), any(item.length > 1 for item in items)
    of_epochs = train.epochs and -(-train.epochs * dataset.epoch_size // train.batch_size)
    last = min(filter(None, (train.steps, of_epochs)), default=0)
    ends = f"the run ends at step {last:,}"
    rules: list[tuple[str, object, str]] = [
        ("data.image_resolution", not has_stills, "the data has no stills"),
        ("data.video_repeats", not has_videos, "the data has no videos"),
        ("data.mask_outside", data.mask_outside < 1 and not any(item.paired for item in items), "no clip has a mask"),
        (
            "cache.variants",
            (recipe.cache.variants or 1) > dataset.useful_variants == 1,
            "nothing about a clip is drawn at random. Set data.window, data.crop or data.flip",
        ),
        (
            "optimizer.clip_decay_steps",
            not is_changed(optimizer, "clip_initial_ratio", "clip_damp_spikes"),
            "it needs optimizer.clip_initial_ratio or clip_damp_spikes",
        ),
        ("optimizer.clip_start_step", optimizer.clip_start_step >= last, ends),
        ("ema.start_step", recipe.ema.start_step >= last, ends),
        ("train.epochs", train.steps and of_epochs and of_epochs > last, f"{ends}, by train.steps"),
        ("tracking.project", not {"wandb", "comet"} & set(recipe.tracking.trackers), "neither wandb nor comet is on"),
        *((f"tracking.{key}", not recipe.tracking.trackers, "no tracker is on") for key in ("dir", "every")),
    ]
    if family:
        has_vae = family.autoencoder.stride != UNIT and not family.autoencoder.pads
        has_text = isinstance(family.text_encoder, PretrainedText)
        by_frame = "vae_frames_per_pass" in family.autoencoder.extra_keys
        rules += [
            ("model.vae_frames_per_pass", not by_frame, "this VAE takes whole clips"),
            *((f"model.{key}", not has_vae, "the model has no VAE") for key in ("vae_precision", "vae_tiling")),
            ("model.vae_tile_overlap", model.vae_tiling is False, "model.vae_tiling is false"),
            ("model.text_encoder_precision", not has_text, "the model has no pretrained text encoder"),
            *(
                (f"data.{key}", not family.text_encoder, "the model takes no text")
                for key in ("trigger", "clean_captions")
            ),
        ]
    notes = [
        f"{key} has no effect: {why}."
        for key, is_idle, why in rules
        if is_idle and is_changed(getattr(recipe, key.partition(".")[0]), key.partition(".")[2])
    ]
    decayed = max([optimizer.decay_steps or last, *(end for _, end in optimizer.further_decays)])
    if decayed < last and not optimizer.final_lr_ratio:
        notes.append(f"The learning rate is 0 after step {decayed:,}. Raise optimizer.decay_steps or final_lr_ratio.")
    if train.steps and last < train.steps:
        notes.append(f"train.steps has no effect: {ends}, by train.epochs. Raise that, or set it to null.")
    return notes
