"""A model as a user names it: a run, a checkpoint, a `final/` folder, or a base model."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from reeltrain.cache.cache import Cache
from reeltrain.cache.config import default_folder
from reeltrain.cache.folder import CacheFolder
from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import Denoiser, build_denoiser, load_denoiser
from reeltrain.families.family import Family
from reeltrain.families.source import NOTES_FILE, NOTES_VERSION
from reeltrain.files import read_json, require_version
from reeltrain.model.names import is_adapter
from reeltrain.recipe.changes import upgraded
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, merge
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import EXPERTS, RunFolder, find_checkpoint, holds_experts, lora_file
from reeltrain.weights.reading import Weights

logger = logging.getLogger(__name__)

LORA_FILE = "pytorch_lora_weights.safetensors"


@dataclass(frozen=True)
class TrainedModel:
    recipe: Recipe
    family: Family
    weights: Weights | None = None
    """What training changed. None for a base model, or one whose LoRA is in `lora.init_from`."""
    step: int | None = None
    other: "TrainedModel | None" = None
    """Where both experts were trained, this is the high-noise one, and `other` the low-noise one."""

    @classmethod
    def of_checkpoint(
        cls, checkpoint: Checkpoint, ema: bool | None = None, overrides: Tree | None = None
    ) -> "TrainedModel":
        stored, overrides = upgraded(checkpoint.index["recipe"]), overrides or {}
        stored["losses"] = {}  # only training reads them, so their plug-ins need not be installed
        if "name" in overrides.get("model", {}):
            stored = merge(stored, {"model": {"revision": None}})
        recipe, family = resolve(Recipe.from_dict(merge(stored, overrides)))
        if recipe.model.config != stored["model"]["config"]:
            raise ReeltrainError(f"model.config is fixed once {checkpoint.path} is trained. Remove the key.")
        _warn_of_other_base(recipe, family, checkpoint.index["run"]["identity"]["model"], checkpoint.path, overrides)
        return cls(recipe, family, checkpoint.trained(ema), checkpoint.step)

    @classmethod
    def of_expert(cls, run: RunFolder, overrides: Tree | None = None) -> "TrainedModel":
        """As far as it has been trained, which before its first turn is not at all."""
        if checkpoint := run.newest("weights", "ema"):
            return cls.of_checkpoint(checkpoint, overrides=overrides)
        recipe, family = resolve(Recipe.from_dict(merge(read_yaml(run.recipe) | {"losses": {}}, overrides or {})))
        if recipe.train.start_from and (start := find_checkpoint(recipe.train.start_from, "weights", "ema")):
            return cls(recipe, family, start.trained(), 0)
        if not recipe.lora.rank:
            return cls(recipe, family, None, 0)
        weights = build_denoiser(family, torch.float32, recipe.lora, trains=["all"]).initial_weights(recipe.train.seed)
        return cls(recipe, family, weights.renamed(lambda name: name if is_adapter(name) else None), 0)

    @classmethod
    def open(
        cls, name: str | Path, *, ema: bool | None = None, lora: Path | None = None, overrides: Tree | None = None
    ) -> "TrainedModel":
        path, overrides = Path(name).expanduser(), overrides or {}
        if holds_experts(path.parent) and path.name == "best":  # the experts serve other times, so each has its own
            high, low = (
                cls.open(path.parent / name / "best", ema=ema, lora=lora, overrides=overrides) for name in EXPERTS
            )
            return replace(high, other=low)
        if holds_experts(path):
            if not RunFolder(path / "high").has_saved:
                raise ReeltrainError(f"{path} has no checkpoint yet. Wait for its first save, or name its base model.")
            high = cls.open(path / "high", ema=ema, lora=lora, overrides=overrides)
            if RunFolder(path / "low").has_saved:
                return replace(high, other=cls.open(path / "low", ema=ema, lora=lora, overrides=overrides))
            logger.warning("The low-noise expert of %s has not had its first turn, so it is as it started.", path)
            return replace(high, other=cls.of_expert(RunFolder(path / "low"), overrides))
        run = RunFolder(path)
        if checkpoint := find_checkpoint(path, "weights", "ema"):
            if lora is not None:
                raise ReeltrainError(
                    f"A LoRA file goes on a base model or a full run's final/ folder, and {path} is a run."
                )
            return cls.of_checkpoint(checkpoint, ema, overrides)
        if run.exists and not run.final.exists():
            raise ReeltrainError(f"{path} has no checkpoint yet. Wait for its first save, or name its base model.")
        if ema is not None:
            raise ReeltrainError(
                f"{name} holds one set of weights. To choose EMA or raw ones, name a run or checkpoint."
            )
        bases = _loras_in(run.final if run.exists else path)
        if bases and lora is not None:
            raise ReeltrainError(f"{path} already holds a LoRA. Name its base model to use {lora} instead.")
        adapter: Tree = {"rank": 0} if lora is None else {"init_from": str(lora / LORA_FILE if lora.is_dir() else lora)}
        bases = bases or [{"model": {"name": str(run.final if run.exists else name)}, "lora": adapter}]
        own, *others = (cls(*resolve(Recipe.from_dict(merge(base, overrides)))) for base in bases)
        if not own.family.has_weights:
            raise ReeltrainError(f"{name} has no weights until it is trained. Train it, and name the run folder.")
        return replace(own, other=others[0]) if others else own

    def require_strength(self, strength: float) -> None:
        if not math.isfinite(strength):
            raise ReeltrainError(f"--lora-strength cannot be {strength}. Give a number, such as 0.8.")
        if strength != 1 and not self.recipe.lora.rank:
            raise ReeltrainError("--lora-strength is given, but this model has no LoRA. Leave it out, or give a LoRA.")

    def all_weights(self) -> tuple[Denoiser, Weights]:
        """The denoiser on the meta device, and a value for each of its weights."""
        denoiser = build_denoiser(self.family, torch.float32, self.recipe.lora, stored=self.weights)
        weights = denoiser.initial_weights(self.recipe.train.seed)
        return denoiser, weights.overlaid(self.weights) if self.weights else weights

    def load(self, device: torch.device, dtype: torch.dtype, *, swap: bool = False) -> Denoiser:
        recipe = self.recipe
        return load_denoiser(self.family, dtype, device, recipe.lora, self.weights, seed=recipe.train.seed, swap=swap)


def _loras_in(folder: Path) -> list[Tree]:
    """A recipe for the LoRA of a `final/` folder, or for each of its two experts' LoRAs."""
    files = {expert: folder / lora_file(expert) for expert in EXPERTS}
    found = {"": folder / LORA_FILE} if (folder / LORA_FILE).is_file() else files
    if not all(file.is_file() for file in (*found.values(), folder / NOTES_FILE)):
        return []
    notes = read_json(folder / NOTES_FILE)
    require_version(folder / NOTES_FILE, notes.get("version"), NOTES_VERSION)
    base = notes["base"]
    return [
        {**notes["defaults"], "model": base | {"expert": expert or base["expert"]}, "lora": {"init_from": str(file)}}
        for expert, file in found.items()
    ]


def _warn_of_other_base(
    recipe: Recipe, family: Family, trained_on: Mapping[str, str], model: Path, overrides: Tree
) -> None:
    """A hub model is pinned to its commit, so unless it is replaced, it need not be downloaded to be compared."""
    is_replaced = bool(overrides.get("model", {}).keys() & {"name", "transformer", "revision", "variant"})
    if "transformer" not in trained_on or not (family.location and (is_replaced or family.location.repo is None)):
        return
    cache = Cache(CacheFolder(recipe.cache.dir if recipe.cache.dir.is_dir() else default_folder()))
    if cache.digest_of_files(family.weight_files()) != trained_on["transformer"]:
        logger.warning("%s does not hold the weights that %s was trained on.", family.location, model)
