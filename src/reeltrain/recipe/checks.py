"""Combinations of keys that cannot work."""

from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.families.family import Family
from reeltrain.families.registry import models_that_take
from reeltrain.recipe.idle import refuse_idle_for_model, refuse_idle_keys
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import conditionings

_HIGHEST_RANK = 8192


def check_keys(recipe: Recipe) -> None:
    data, lora, train = recipe.data, recipe.lora, recipe.train
    swaps = train.swap_blocks not in ("auto", 0)
    refuse_idle_keys(recipe)
    recipe.objective.refuse_conflicts()
    _check_preservation(recipe)
    _check_score(recipe)
    refuse(
        (
            data.fps and data.stride,
            "data.fps and data.stride both set the frame rate. Keep one, and set the other to null.",
        ),
        (data.resolution and data.resolutions, "data.resolution and data.resolutions both set the size. Keep one."),
        (
            lora.rank > _HIGHEST_RANK and lora.kind != "lokr",
            f"lora.rank is {lora.rank:,}, and at most {_HIGHEST_RANK:,} is taken. Lower it.",
        ),
        (
            any(part.frames and data.min_frames > part.frames > 1 for part in data.more),
            "data.min_frames is above the frames of a dataset in data.more. Lower it.",
        ),
        (
            recipe.method.kind != "dpo"
            and not recipe.losses.diffusion.weight
            and not {*recipe.losses.active} - {"diffusion", "guidance"},
            "losses.diffusion.weight is 0, and no other loss is on, so nothing would be learned. Add one.",
        ),
        (data.min_frames > data.frames, "data.min_frames is above data.frames. Lower it."),
        (not (train.steps or train.epochs), "The run has no length. Set train.steps or train.epochs."),
        (lora.init_from and train.start_from, "lora.init_from and train.start_from both set the start. Keep one."),
        (
            train.recompute == "offload_attention" and train.slice_tokens == 0,
            "train.recompute=offload_attention works in slices. Remove train.slice_tokens=0.",
        ),
        (
            train.matmul != "auto" and recipe.model.quantize not in (None, train.matmul),
            f"train.matmul={train.matmul} stores the frozen weights in that format, and "
            f"model.quantize={recipe.model.quantize} in another. Remove one of them.",
        ),
        (
            lora.text_encoder and recipe.model.text_encoder_precision == "int8",
            "lora.text_encoder cannot train an int8 encoder. Set model.text_encoder_precision=bf16.",
        ),
        *(
            (
                used and recipe.parallel.sharded,
                f"{key} cannot be combined with parallel.shard or parallel.offload_optimizer, which place the weights "
                "themselves. Remove one of them.",
            )
            for key, used in (
                ("model.quantize", recipe.model.quantize),
                ("train.matmul", train.matmul != "auto"),
                ("train.swap_blocks", swaps),
                ("ema.on_host", recipe.ema.on_host),
            )
        ),
    )


def _check_score(recipe: Recipe) -> None:
    validation, score = recipe.validation, recipe.validation.score
    refuse(
        (
            validation.best != "loss" and not score,
            f"validation.best={validation.best} needs that figure. Set validation.score=true.",
        ),
        (
            validation.best != "loss" and recipe.model.expert == "both",
            "With model.expert=both, a score is that of the pair, and each expert has its own best checkpoint. "
            "Set validation.best=loss.",
        ),
        (
            score and score.every and score.every % validation.every,
            f"validation.score.every must be a multiple of validation.every, which is {validation.every}. Change one.",
        ),
    )


def _check_preservation(recipe: Recipe) -> None:
    config, datasets = recipe.losses.preservation, recipe.data.datasets
    has_prior = any(part.prior for part in datasets)
    if config is None:
        refuse(
            (has_prior, "A dataset is marked prior, but losses.preservation is off. Turn it on, or remove the mark.")
        )
        return
    refuse(
        (
            not (config.class_word or has_prior),
            "losses.preservation has nothing to hold to the base model. Set losses.preservation.class_word, such as "
            "'a man', or add a dataset to data.more with prior: true.",
        ),
        (
            config.class_word and not any(part.trigger for part in datasets),
            "losses.preservation.class_word takes the place of the trigger word, and there is none. Set data.trigger.",
        ),
        (
            all(part.prior for part in datasets),
            "Every dataset is marked prior, so nothing would be learned. Mark only those in data.more.",
        ),
        (recipe.conditioning.stills, "losses.preservation cannot be combined with conditioning.stills. Remove one."),
    )


def check_against_family(recipe: Recipe, family: Family) -> None:
    name, geometry, objective = recipe.model.name, family.geometry, recipe.objective
    (low, high), preservation = family.time_range, recipe.losses.preservation
    sizes = {recipe.data.resolution, *(part.resolution for part in recipe.data.more)}
    if family.autoencoder.pads and (
        not geometry.pads or {"first_frame", "references", "shots", "control_video"} & {*recipe.conditioning.active}
    ):
        raise ReeltrainError(
            "model.vae=dct is for Wan's network, without conditions on frames. Set model.vae=pixels, or name a VAE."
        )
    _check_conditions(recipe, family)
    _check_sound(recipe, family)
    refuse(
        (
            recipe.lora.rank and not family.has_weights,
            f"lora.rank is {recipe.lora.rank}, but {name} starts from random weights, which a LoRA cannot make "
            "useful. Set lora.rank=0, or name a pretrained model.",
        ),
        (
            preservation and not recipe.lora.rank,
            "losses.preservation holds a LoRA to its base model, and this run has none. Set lora.rank, or remove it.",
        ),
        (
            preservation and preservation.class_word and not recipe.conditioning.text,
            f"losses.preservation.class_word: {name} takes no text. Use a dataset with prior: true instead.",
        ),
        (
            recipe.lora.text_encoder and not getattr(family.text_encoder, "can_be_trained", False),
            f"lora.text_encoder: {name} has no text encoder that can be trained. Remove the key.",
        ),
        (
            objective.learned_variance and family.output_channels != 2 * geometry.channels,
            f"objective.learned_variance needs {2 * geometry.channels} output channels, and {name} has "
            f"{family.output_channels}. From scratch, set them in model.config; otherwise remove the key.",
        ),
        (
            not objective.is_plugin and (objective.time_range[0] < low or objective.time_range[1] > high),
            f"objective.time_range reaches outside [{low}, {high}], the times that this expert serves. Narrow it.",
        ),
        (
            recipe.parallel.sequence > 1 and not family.splits_tokens,
            f"parallel.sequence: the {family.name} family cannot split a clip between ranks. Use parallel.shard.",
        ),
        (
            objective.kind == "flow" and recipe.sampling.scheduler in ("ddim", "ddpm", "euler_ancestral"),
            f"sampling.scheduler={recipe.sampling.scheduler} cannot follow a flow. Use auto, euler, unipc or dpm.",
        ),
        (
            objective.kind == "ddpm" and recipe.sampling.scheduler == "lcm",
            "sampling.scheduler=lcm is for flow objectives. Use auto.",
        ),
        (
            recipe.sampling.sigmas and recipe.sampling.scheduler == "dpm",
            "sampling.scheduler=dpm cannot follow sampling.sigmas. Use auto, euler, lcm or unipc, or set them to null.",
        ),
        (
            isinstance(recipe.sampling.guidance, tuple) and not family.expert,
            f"sampling.guidance has a value for each of two experts, and {name} has one. Give one number.",
        ),
        (
            objective.prediction == "clean" and recipe.sampling.scheduler == "euler_ancestral",
            "sampling.scheduler=euler_ancestral cannot follow objective.prediction=clean. Use auto.",
        ),
        (
            recipe.losses.guidance and not recipe.conditioning.text,
            f"losses.guidance: {name} takes no text, and so has no guidance to keep. Remove the key.",
        ),
        (
            geometry.fixed_size and sizes - {None, geometry.fixed_size, geometry.fixed_size[0]},
            f"data.resolution: {name} has learned positions for {geometry.fixed_size} only. Remove the key, or "
            "from scratch set the size in model.config.",
        ),
    )


def _check_sound(recipe: Recipe, family: Family) -> None:
    name, sampling, fps = recipe.model.name, recipe.sampling, family.fixed_fps
    layers = family.network_config.get("num_layers", 0)
    refuse(
        (
            sampling.stg and max(sampling.stg_blocks) >= layers,
            f"sampling.stg_blocks: {name} has the blocks 0 to {layers - 1}. Name some of those.",
        ),
        (
            family.audio_encoder and recipe.objective.kind != "flow",
            f"objective.kind: {name} has sound, which needs the flow objective. Remove the key.",
        ),
        (
            fps and (recipe.data.fps != fps or sampling.fps not in (None, fps)),
            f"{name} keeps sound and picture in step only at {fps} fps. Remove data.fps, data.stride and sampling.fps.",
        ),
    )


def _check_conditions(recipe: Recipe, family: Family) -> None:
    name, config = recipe.model.name, recipe.conditioning
    for condition in config.active:
        if condition not in family.conditions and condition not in config.plugins:
            able = "; ".join(models_that_take(condition))
            raise ReeltrainError(f"conditioning.{condition}: {name} cannot take it. Remove it, or use one of: {able}.")
    for key in sorted((family.required_conditions | (family.conditions & {"text", "label"})) - set(config.active)):
        raise ReeltrainError(f"{name} needs conditioning.{key}. To train without it, set conditioning.{key}.dropout=1.")
    applied = conditionings(recipe, family)  # each checks its own keys
    refuse_idle_for_model(recipe, family, applied)
    refuse(
        (
            not recipe.cache.latents and any(each.needs_cache for each in applied),
            f"cache.latents=false: the text encoder of {name} sees the given frames, so they are cached. Remove it.",
        ),
        (
            recipe.lora.text_encoder and (config.shots or config.stills),
            "lora.text_encoder cannot be combined with conditioning.shots or conditioning.stills. Remove one.",
        ),
    )
