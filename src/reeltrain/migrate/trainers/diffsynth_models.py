"""DiffSynth's lists of model files: which is trained, from which weights, and how it is quantised."""

import json
import re
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft
from reeltrain.migrate.refusals import require_plain_model, wan_control
from reeltrain.migrate.settings import TRUTHS
from reeltrain.migrate.trainers.common import NOT_QUANTISED, hub_id, inside, names_in
from reeltrain.migrate.trainers.multiview import is_multiview

_ROLES = {"image_encoder": "clip", "text_encoder": "t5", "vae": "vae"}
_RELEASED_ENCODERS = ("models_t5_umt5-xxl-enc-bf16.pth", "Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
_RELEASED_AS_SAFETENSORS = "DiffSynth-Studio/Wan-Series-Converted-Safetensors"
_IN_A_MODEL_FOLDER = re.compile(r"(^|[/\\])diffusion_pytorch_model[^/\\]*$")
_EXPERT = re.compile(r"(high|low)[_-]?noise[^/\\]*$", re.IGNORECASE)
_MULTIVIEW_MODEL = "Wan2.2-TI2V-5B"
_TRANSFORMERS = ("dit", "dit2")


class _File(NamedTuple):
    root: str
    """The model's id or folder; empty for a plain path."""
    name: str
    entry: str
    """The entry as typed, by which other flags refer to the file."""

    @property
    def role(self) -> str:
        last = re.split(r"[/\\]", self.name)[-1].lower()
        return next((role for role, mark in _ROLES.items() if re.search(rf"(?<![a-z])(um)?{mark}", last)), "name")

    @property
    def model(self) -> str:
        """The model's path. Shards and glob patterns stand for their folder."""
        path = inside(self.root, self.name)
        if _IN_A_MODEL_FOLDER.search(path) or "*" in self.name:
            return re.sub(r"(^|[/\\])[^/\\]*$", "", path) or "."
        return path


def put_model(draft: Draft) -> None:
    files = _listed_files(draft, draft["model_paths"], draft["model_id_with_origin_paths"])
    if not files and is_multiview(draft):
        root = inside(draft["local_model_path"] or "Wan-AI", _MULTIVIEW_MODEL)
        draft.put("model.name", root)
        draft.note(f"No model is named, so it is taken as {root}. Import the launch script to get its own.")
    # The second of two stages needs no encoders, and may not list them.
    earlier = _listed_files(draft, draft.encoding.get("model_paths"), draft.encoding.get("model_id_with_origin_paths"))
    files += [file for file in earlier if file.role != "name"]
    draft.found["control"] = next((wan_control(file.model) for file in files if file.role == "name"), None)
    trained = _trained_file(draft, files)
    home = trained.root if trained else ""
    if trained:
        if not draft.found["control"]:
            require_plain_model(trained.model)
        draft.put("model.name", model := trained.model)
        if expert := _EXPERT.search(model):
            draft.put("model.expert", expert[1].lower())
            # With the whole release named, sampling finds the other expert.
            draft.put("model.name", home if home and model == inside(home, f"{expert[1]}_noise_model") else model)
    for file in files:
        is_default = home and file.root == home and file.name in _RELEASED_ENCODERS
        if file.role == "image_encoder":
            draft.note(f"{file.name} is left out. The same CLIP comes from diffusers' release, or model.image_encoder.")
        elif file.role != "name" and not is_default and file.root != _RELEASED_AS_SAFETENSORS:
            draft.put(f"model.{file.role}", inside(file.root, file.name))
    _put_trained(draft)
    _put_quantize(draft, trained.entry if trained else "")


def _trained_file(draft: Draft, files: list[_File]) -> _File | None:
    parts, known = set(), {*_TRANSFORMERS, *["vace"] * (draft.found["control"] == "vace")}
    for word in ("lora_base_model", "trainable_models"):
        parts |= set(names_in(draft[word]))
        if others := sorted(parts - known):
            raise ReeltrainError(
                f"--{word} names {', '.join(others)}, but only training of the transformer is converted. Give dit, "
                "or vace for a model with VACE in its name."
            )
    models = list({file.model: file for file in files if file.role == "name"}.values())
    if len(models) < 2:
        return next(iter(models), None)
    if len(parts) > 1:
        raise ReeltrainError("dit and dit2 are trained at once. Name one, and set model.expert=both in the recipe.")
    trained = models["dit2" in parts]
    unused = ", ".join(file.model for file in models if file is not trained)
    draft.note(f"{trained.model} is trained, and {unused} is left out. model.expert chooses an expert.")
    return trained


def _listed_files(draft: Draft, paths: str | None, ids: str | None) -> list[_File]:
    files = [_File("", path, path) for path in _paths(paths or "[]")]
    for entry in names_in(ids):
        model, _, pattern = entry.rpartition(":")
        if not model and "$" not in entry and not entry.endswith((".safetensors", ".pth")):
            raise ReeltrainError(f"--model_id_with_origin_paths has {entry!r}. Write each entry as ID:FILE_PATTERN.")
        files.append(_File(model and hub_id(draft, inside(draft["local_model_path"], model)), pattern, entry))
    return files


def _paths(text: str) -> list[str]:
    try:
        entries = [text] if text.startswith("$") else json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    # An inner list is the shards of one model.
    paths = isinstance(entries, list) and [
        entry[0] if isinstance(entry, list) and entry else entry for entry in entries
    ]
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise ReeltrainError("--model_paths is not a JSON list of paths. Write it as '[\"model.safetensors\"]'.")
    return paths


def _put_trained(draft: Draft) -> None:
    is_lora = bool(draft["lora_base_model"])
    if not (is_lora or draft["trainable_models"]):
        is_lora = draft.has("lora_rank", "lora_target_modules") or not is_multiview(draft)
        chosen = "a LoRA" if is_lora else "all of the transformer"
        draft.note(f"Neither --lora_base_model nor --trainable_models is given, so the recipe trains {chosen}.")
    draft.put("lora.rank", draft["lora_rank"] if is_lora else 0)
    key, weights = "lora.init_from" if is_lora else "model.transformer", draft["resume_from_checkpoint"]
    if weights and weights.lower() in TRUTHS:  # the fork's flag is a switch
        draft.note(f"--resume_from_checkpoint is automatic here. To go on from the original's weights, set {key}.")
    elif weights:
        draft.put(key, weights)
        draft.note(f"--resume_from_checkpoint becomes {key}. As in the original, only the weights are loaded.")
    targets = names_in(draft["lora_target_modules"]) if is_lora else []
    if draft.found["control"] == "vace":  # DiffSynth's dit and vace are one network here
        parts = names_in(draft["lora_base_model"] or draft["trainable_models"]) or ["dit"]
        blocks = dict.fromkeys("vace_blocks" if part == "vace" else "blocks" for part in parts)
        targets = [f"{start}.*.{name}" for start in blocks for name in targets]
        if not is_lora and parts == ["vace"]:
            draft.put("train.weights", ["side_branch"])
        elif not is_lora and "vace" not in parts:
            draft.note("The side branch is trained too, which the original kept frozen. train.weights chooses weights.")
    if is_lora:
        draft.copy("lora", alpha="lora_rank")
        draft.put("lora.targets", targets)
        if key not in draft.keys:
            draft.put(key, draft["lora_checkpoint"])


def _put_quantize(draft: Draft, entry: str) -> None:
    in_fp8 = names_in(draft["fp8_models"])
    methods = dict.fromkeys(in_fp8, "fp8") | _methods(draft["quant_options"] or "")
    # Several shards are named as a JSON list.
    method = next((methods.pop(name) for name in list(methods) if entry and entry in name), None)
    if methods:
        draft.note("Only the transformer is quantised. The encoders run once, and leave memory before it loads.")
    if method is None:
        return
    if not draft.keys["lora.rank"]:
        draft.note(NOT_QUANTISED)
        return
    exact = re.search("nf4|int8|(?<!mx)fp8", method)
    draft.put("model.quantize", kind := exact[0] if exact else "nf4" if re.search("(fp|int)4", method) else None)
    if method != kind:
        outcome = f"becomes model.quantize={kind}, for all linear layers of the blocks" if kind else "is left out"
        draft.note(f"The quantisation {method} {outcome}. reeltrain has fp8, int8 and nf4, for the weights alone.")


def _methods(text: str) -> dict[str, str]:
    """Parses `MODEL:METHOD/EXCLUDED;...`, or a JSON object with a config for each model."""
    if not text.lstrip().startswith("{"):
        return {
            entry.rpartition(":")[0]: entry.rpartition(":")[2].partition("/")[0] for entry in text.split(";") if entry
        }
    try:
        return {model: str(config.get("method", "by layer")) for model, config in json.loads(text).items()}
    except (ValueError, RecursionError, AttributeError):
        raise ReeltrainError('--quant_options is not a JSON object of configs. Write it as "MODEL:METHOD".') from None
