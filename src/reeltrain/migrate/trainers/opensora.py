"""Open-Sora-Plan v1.2, its LoRA script, and a fork of it with a flow loss."""

import re
from pathlib import PurePosixPath

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft, ForeignScript, Switch, automatic, copied, idle, refused, ruled
from reeltrain.migrate.trainers import common
from reeltrain.migrate.trainers.common import BATCH, WEIGHTING_SCHEMES, inside

_SIZES = {
    "OpenSoraT2V-S/122": "opensora-s",
    "OpenSoraT2V-L/122": "opensora-l-absolute",
    "OpenSoraT2V-ROPE-L/122": "opensora-l",
}
_UDITS = {
    f"UDiTT2V-{size}/1{side}{side}": (f"udit-{size.lower()}", side) for size in ("S", "B", "L", "XL") for side in (1, 2)
}
_UNSUPPORTED = {
    r"_v1_[3-9]": "is of a version after v1.2, with another transformer and VAE",
    r"Inpaint": "is the image-to-video model, with further patch embeddings for a mask and a masked clip",
    r"UDiTT2V-\w+/2": "has a temporal patch of 2, with which v1.2 crashes",
    r"UDiT": "is a UDiT that v1.2 does not register",
    r"Latte": "is of a version before v1.2",
    r"-B/": "is the B size, which v1.2 cannot run either",
}
_LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
_LORA_SCRIPT_DEFAULTS = {
    "train_batch_size": 16,
    "tile_overlap_factor": 0.25,
    "noise_offset": 0.0,
    "checkpoints_total_limit": None,
    "num_sampling_steps": 50,
    "guidance_scale": 5.0,
}
_KERNELS = {"xformers": "auto", "math": "math", "flash": "flash"}
_PRODIGY = "With `--optimizer prodigy`."
_GROUPING = "Clips always share a pass with others of their shape."

_FLAGS = [
    automatic("--dataset", "The layout is detected."),
    copied("--data", str, None, "data.path"),
    copied("--output_dir", str, None, "out"),
    copied("--num_frames", int, 65, "data.frames"),
    copied("--train_fps", int, 24, "data.fps"),
    idle("--sample_rate", "`--train_fps` sets the rate."),
    ruled("--speed_factor", float, 1.0, "data.speed"),
    ruled("--drop_short_ratio", float, 1.0, "data.short_clips data.skip_share"),
    ruled("--max_height", int, 320, "data.resolution"),
    ruled("--max_width", int, 240, "data.resolution"),
    ruled("--use_image_num", int, 0, "conditioning.stills.count", "The original's loader never added the stills."),
    ruled("--use_img_from_vid", Switch, False, "conditioning.stills.source", "`clip`, with `--use_image_num`."),
    copied("--cfg", float, 0.1, "conditioning.text.dropout"),
    copied("--dataloader_num_workers", int, 10, "data.workers"),
    automatic("--group_frame", _GROUPING, Switch),
    automatic("--group_resolution", _GROUPING, Switch),
    automatic("--group_data", _GROUPING, Switch),
    ruled("--model", str, "Latte-XL/122", "model.name", "The built-in size. Inpaint and other versions are refused."),
    refused("--sparse1d", "Sparse attention came after v1.2, and reeltrain does not load such models.", Switch),
    ruled("--pretrained", str, None, "model.transformer", "A `config.json` beside the weights outranks the size."),
    ruled("--model_base", str, None, "model.transformer", "The LoRA script's name for `--pretrained`."),
    ruled("--enable_lora", Switch, False, "lora.rank lora.targets",
          "On the attention layers. Otherwise `lora.rank` is 0."),
    ruled("--rank", int, 64, "lora.rank lora.alpha", "With `--enable_lora`."),
    ruled("--resume_from_checkpoint", str, None, "model.transformer lora.init_from",
          "The weights or the LoRA of a named checkpoint. reeltrain resumes from its own without being asked."),
    automatic("--start_from_middle", "A resumed run always goes on from the very next sample.", Switch),
    copied("--use_rope", Switch, False, "model.config.use_rope"),
    *(
        copied(f"--interpolation_scale_{axis}", float, 1.0, f"model.config.interpolation_scale_{axis}")
        for axis in "thw"
    ),
    copied("--downsampler", str, None, "model.config.downsampler"),
    idle("--compress_kv", kind=Switch),
    idle("--compress_kv_factor"),
    ruled("--attention_mode", str, "xformers", "train.attention", "`xformers` becomes `auto`.", tuple(_KERNELS)),
    automatic("--enable_stable_fp32", "Norms and modulation always keep their weights in fp32.", Switch),
    ruled("--ae", str, "stabilityai/sd-vae-ft-mse", "model.config.sample_size_t",
          "Only the stride in its name is used."),
    ruled("--ae_path", str, "stabilityai/sd-vae-ft-mse", "model.vae", "By default the VAE of v1.2."),
    ruled("--enable_tiling", Switch, False, "model.vae_tiling",
          "Otherwise `auto`, which tiles only what would not fit."),
    copied("--tile_overlap_factor", float, 0.125, "model.vae_tile_overlap"),
    ruled("--text_encoder_name", str, "DeepFloyd/t5-v1_1-xxl", "model.text_encoder", "With weights, by default mT5."),
    copied("--model_max_length", int, 512, "model.text_length"),
    ruled("--enable_8bit_t5", Switch, False, "model.text_encoder_precision", "`int8`."),
    ruled("--reflow", Switch, False, "objective.kind", "`flow`, in place of `ddpm`."),
    ruled("--weighting_scheme", str, "logit_normal", "objective.time_density objective.weighting", "With `--reflow`.",
          WEIGHTING_SCHEMES),
    ruled("--snr_gamma", float, None, "objective.snr_gamma objective.weighting", "Without `--reflow`."),
    copied("--noise_offset", float, 0.02, "objective.offset_noise"),
    ruled("--use_ema", Switch, False, "ema.decay"),
    ruled("--ema_decay", float, 0.999, "ema.decay", "With `--use_ema`."),
    ruled("--ema_start_step", int, 0, "ema.start_step", "With `--use_ema`."),
    ruled("--optimizer", str, "adamW", "optimizer.name", "Prodigy's rate is 1 unless one is given."),
    ruled("--prodigy_beta3", float, None, "optimizer.beta3", _PRODIGY),
    ruled("--prodigy_decouple", bool, True, "optimizer.decouple", _PRODIGY),
    ruled("--prodigy_use_bias_correction", bool, True, "optimizer.bias_correction", _PRODIGY),
    ruled("--prodigy_safeguard_warmup", bool, True, "optimizer.safeguard_warmup", _PRODIGY),
    idle("--adam_weight_decay_text_encoder", "The text encoder was never trained."),
    ruled("--train_batch_size", int, 1, "train.batch_size", f"{BATCH} With `--sp_size`, it only sized the loader."),
    ruled("--sp_size", int, 1, "parallel.sequence", "Not with single frames or joint stills, as in the original."),
    ruled("--train_sp_batch_size", int, 1, "train.batch_size", "With `--sp_size`: the samples of one group in a pass."),
    ruled("--checkpoints_total_limit", int, 10, "checkpoint.keep"),
    ruled("--enable_tracker", Switch, False, "validation.every", "Samples the first caption at every checkpoint."),
    copied("--num_sampling_steps", int, 20, "sampling.steps"),
    copied("--guidance_scale", float, 4.5, "sampling.guidance"),
    *common.shared_flags(flow="`--reflow`"),
]  # fmt: skip


def _recognise(draft: Draft) -> None:
    script = PurePosixPath(draft.origin.script).name
    name = draft.given_or("model", "OpenSoraT2V-ROPE-L/122", "is not a model of v1.2")
    size, patch = _UDITS.get(name, (_SIZES.get(name), None))
    if size is None:
        what = next((what for mark, what in _UNSUPPORTED.items() if re.search(mark, name)), "is not a model of v1.2")
        raise ReeltrainError(
            f"--model {name} {what}. reeltrain loads only the text-to-video models of v1.2: {', '.join(_SIZES)}, and "
            "UDiTT2V-S, B, L or XL with /111 or /122."
        )
    if "inpaint" in script:
        raise ReeltrainError(f"The model of {script} {_UNSUPPORTED['Inpaint']}. reeltrain does not load it.")
    draft.put("model.name", size)
    draft.put("model.config.patch_size", patch)
    if patch and (draft["use_image_num"] or draft["sp_size"] > 1):
        raise ReeltrainError(
            "UDiT takes neither joint stills nor a sequence split. Remove --use_image_num and --sp_size."
        )
    if patch and draft.settings.pop("downsampler", None):
        draft.note("--downsampler did nothing in UDiT, and is left out.")
    if "lora" in script:
        draft.defaults |= _LORA_SCRIPT_DEFAULTS | {"enable_lora": True}
        if not draft.has("enable_lora"):
            draft.note(f"{script} trains nothing without --enable_lora, which is taken as given.")


def _put_trained(draft: Draft) -> None:
    is_lora = draft["enable_lora"]
    checkpoint = common.old_checkpoint(draft, "lora.init_from" if is_lora else "model.transformer")
    weights = inside(checkpoint, "model") if checkpoint and not is_lora else draft["model_base"] or draft["pretrained"]
    draft.put("model.transformer", weights)
    draft.put("lora.rank", draft["rank"] if is_lora else 0)
    if is_lora:
        draft.keys |= {"lora.alpha": draft["rank"], "lora.targets": list(_LORA_TARGETS)}
        draft.put("lora.init_from", checkpoint and inside(checkpoint, "model_lora/adapter_model.safetensors"))
        if not weights:
            draft.note("No weights are named for the LoRA to adapt. Set model.transformer in the recipe.")


def _put_model(draft: Draft) -> None:
    draft.put("model.vae", draft.given_or("ae_path", "LanguageBind/Open-Sora-Plan-v1.2.0/vae", "is no VAE of v1.2"))
    draft.put("model.vae_tiling", draft["enable_tiling"] or "auto")
    # Both encoders are 4096 wide, so the wrong one would train without an error.
    wrong = "is not what the released weights were trained with"
    is_trained = "model.transformer" in draft.keys or draft.keys["lora.rank"]
    encoder = draft.given_or("text_encoder_name", "google/mt5-xxl", wrong) if is_trained else draft["text_encoder_name"]
    draft.put("model.text_encoder", encoder)
    draft.put("model.text_encoder_precision", "int8" if draft["enable_8bit_t5"] else None)
    stride = re.search(r"([1-9])x8x8$", draft["ae"])
    draft.put("model.config.sample_size", [draft["max_height"] // 8, draft["max_width"] // 8])
    draft.put("model.config.sample_size_t", (draft["num_frames"] - 1) // (int(stride[1]) if stride else 4) + 1)
    draft.put("train.attention", _KERNELS[draft["attention_mode"]])


def _put_data(draft: Draft) -> None:
    dropped = draft["drop_short_ratio"]
    draft.keys |= {
        "data.resolution": [draft["max_height"], draft["max_width"]],
        "data.speed": max(draft["speed_factor"], 1.0),
        "data.short_clips": "skip" if dropped else "shorten",
        "data.clean_captions": True,
    }
    if 0 < dropped < 1:
        draft.put("data.skip_share", dropped)
    common.put_random_windows(draft)
    if count := draft["use_image_num"]:
        source = "clip" if draft["use_img_from_vid"] else "pool"
        draft.keys |= {"conditioning.stills.count": count, "conditioning.stills.source": source}
        draft.note(f"--use_image_num now adds {count} stills to each clip. The loader of v1.2 never did.")


def _put_objective(draft: Draft) -> None:
    if draft["reflow"]:
        draft.keys |= {"objective.kind": "flow", "objective.prediction": "velocity", "objective.shift": 1.0}
        common.put_flow_times(draft)
        return
    draft.put("objective.kind", "ddpm")
    common.put_prediction(draft, "noise")
    draft.put("objective.weighting", "none" if draft["snr_gamma"] is None else "min_snr")
    draft.copy("objective", snr_gamma="snr_gamma")


def _put_optimizer(draft: Draft) -> None:
    name = draft["optimizer"].lower()
    if name == "prodigy":
        common.put_adam(draft, name)
        draft.put("optimizer.lr", draft.given_or("learning_rate", 1.0, "is far too low for Prodigy"))
        draft.copy("optimizer", beta3="prodigy_beta3", decouple="prodigy_decouple")
        draft.copy(
            "optimizer", bias_correction="prodigy_use_bias_correction", safeguard_warmup="prodigy_safeguard_warmup"
        )
    else:
        if name != "adamw":
            draft.note(f"--optimizer {name} is taken as AdamW, as in the original.")
        common.put_adam(draft, "adamw_8bit" if draft["use_8bit_adam"] else "adamw")
    draft.put("ema.decay", draft["ema_decay"] if draft["use_ema"] else 0.0)
    if draft.keys["ema.decay"]:
        draft.copy("ema", start_step="ema_start_step")


def _put_batch(draft: Draft) -> None:
    sequence = draft["sp_size"] if draft["num_frames"] > 1 and not draft["use_image_num"] else 1
    if sequence < 1:
        raise ReeltrainError(f"--sp_size cannot be {sequence}. Give 1 or more.")
    common.put_batch(draft, "train_sp_batch_size" if sequence > 1 else "train_batch_size", sequence)
    draft.put("parallel.sequence", sequence)


def _put_validation(draft: Draft) -> None:
    if draft["enable_tracker"]:
        draft.copy("validation", every="checkpointing_steps", steps="num_sampling_steps")
    else:
        draft.put("validation.prompts", [])


OPEN_SORA_PLAN = ForeignScript(
    "Open-Sora-Plan",
    "train_t2v_diffusers.py",
    _FLAGS,
    [
        _put_trained,
        _put_model,
        _put_data,
        _put_objective,
        _put_optimizer,
        common.put_schedule,
        _put_batch,
        common.put_run,
        _put_validation,
        common.put_trackers,
        common.put_job,
    ],
    signs=frozenset(
        {
            "train_t2v_diffusers.py",
            "train_t2v_diffusers_lora.py",
            "--ae",
            "--ae_path",
            "--max_height",
            "--text_encoder_name",
            "--train_fps",
            "--use_rope",
        }
    ),
    recognise=_recognise,
)
