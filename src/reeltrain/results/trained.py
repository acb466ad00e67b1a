"""A model as a user names it: a run, a checkpoint, a `final/` folder, or a base model."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.files import read_json, require_version
from reeltrain.core.mistakes import validated
from reeltrain.data.cache.cache import Cache
from reeltrain.data.cache.config import default_folder, fetched_runs
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.encoders.text import PretrainedText
from reeltrain.families.denoiser import Denoiser, build_denoiser, load_denoiser
from reeltrain.families.family import Family
from reeltrain.families.loras import (
    LORA_FILE,
    applies_to,
    digest_of_loras,
    expert_file,
    frozen_loras,
    place_loras,
    start_file,
    warn_of_lost_base,
)
from reeltrain.families.source import NOTES_FILE, NOTES_VERSION
from reeltrain.model.adapters.config import AppliedLora, LoraConfig
from reeltrain.model.adapters.kinds import adapted_layers, learned_update
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Change, Changes, joined
from reeltrain.model.names import is_adapter
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights
from reeltrain.recipe.changes import upgraded, upgraded_model, upgraded_notes
from reeltrain.recipe.overwriting import Input, recipe_inputs
from reeltrain.recipe.post_training import SCHEDULE, schedule_in, schedule_of
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import with_schedule
from reeltrain.recipe.stages import data_before_last, stage_trees
from reeltrain.recipe.trees import Tree, merge
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.fetching import fetch_model
from reeltrain.runs.folder import EXPERTS, RunFolder
from reeltrain.runs.moving import relocated, relocated_base, relocated_recipe
from reeltrain.runs.ref import RunRef

logger = logging.getLogger(__name__)

Loras = str | Path | Sequence[str | Path] | None
"""One LoRA or several, each a path or `FILE[:STRENGTH][:EXPERT]`."""


@dataclass(frozen=True)
class TrainedModel:
    recipe: Recipe
    family: Family
    weights: Weights | None = None
    """What training changed. None for a base model, or one whose LoRA is in `lora.init_from`."""
    step: int | None = None
    other: "TrainedModel | None" = None
    """The other expert, unless it is the released one. If both were trained, the low-noise one."""
    added: tuple[AppliedLora, ...] = ()
    """The LoRAs of `--lora` that go on this network."""
    beside: tuple[AppliedLora, ...] = ()
    """Those of `added` that are not under study, such as a speed-up LoRA."""
    is_study: bool = False
    """Whether a strength leaves the LoRAs in `beside` alone, as in a grid."""
    base_digest: str | None = None
    """Hash of the base weights."""
    trained_digest: str | None = None
    """Hash of `weights`, if they come from a checkpoint."""
    earlier_data: tuple[Tree, ...] = ()
    """The `data` keys of each stage before the last, which is the one that `recipe` describes."""
    stored_kind: str | None = None
    """The run's `method.kind`, if `recipe` no longer has it."""

    @classmethod
    def of_checkpoint(
        cls, checkpoint: Checkpoint, ema: bool | None = None, overrides: Tree | None = None
    ) -> "TrainedModel":
        whole, overrides = upgraded(relocated_recipe(checkpoint, overrides)), overrides or {}
        stored = stage_trees(whole)[-1]
        stored, kind = _for_sampling(stored)
        if "name" in overrides.get("model", {}):
            stored = merge(stored, {"model": {"revision": None}})
        recipe, family = resolve(Recipe.from_dict(merge(stored, overrides)), {})
        if recipe.model.config != stored["model"]["config"]:
            raise ReeltrainError(f"model.config is fixed once {checkpoint.path} is trained. Remove the key.")
        trained_on = checkpoint.index["run"]["identity"]["model"]
        _warn_of_other_base(recipe, family, trained_on["transformer"], checkpoint.path, overrides)
        if digest_of_loras(frozen_loras(family)) != trained_on.get("loras"):
            logger.warning("model.loras are not the LoRAs that %s was trained on top of.", checkpoint.path)
        digests = {"base_digest": trained_on["transformer"], "trained_digest": checkpoint.digest(ema)}
        earlier = data_before_last(merge(whole, {"data": overrides.get("data", {})}))
        return cls(
            recipe,
            family,
            checkpoint.trained(ema),
            checkpoint.step,
            **digests,
            earlier_data=earlier,
            stored_kind=kind,
        )

    @classmethod
    def of_expert(cls, run: RunFolder, overrides: Tree | None = None) -> "TrainedModel":
        """Returns one run of a pair at its latest checkpoint, or untrained if it has none."""
        if checkpoint := run.newest("weights", "ema"):
            return cls.of_checkpoint(checkpoint, overrides=overrides)
        stored, _ = _for_sampling(stage_trees(relocated(run.read_recipe(), run.path, overrides))[-1])
        recipe, family = resolve(Recipe.from_dict(merge(stored, overrides or {})))
        if recipe.train.start_from and (start := RunRef(recipe.train.start_from).checkpoint("weights", "ema")):
            return cls(recipe, family, start.trained(), 0)
        if not recipe.lora.rank:
            return cls(recipe, family, None, 0)
        weights = build_denoiser(family, torch.float32, recipe.lora, trains=["all"]).initial_weights(recipe.train.seed)
        return cls(recipe, family, weights.renamed(lambda name: name if is_adapter(name) else None), 0)

    @classmethod
    def open(
        cls,
        name: str | Path,
        *,
        ema: bool | None = None,
        lora: Loras = None,
        overrides: Tree | None = None,
        step: int | None = None,
    ) -> "TrainedModel":
        if is_url(str(name)):
            name = on_disk(str(name), [] if step is None else [step], ema)
        ref, overrides = RunRef(Path(name).expanduser()), overrides or {}
        if step is not None:
            ref.saved_steps([step], ema, "--step")
            return cls.open(name, ema=ema, lora=lora, overrides=overrides).at_step(RunFolder(ref.path), step, ema)
        if lora:
            chosen = overrides.get("model", {}).get("expert")
            model = cls.open(name, ema=ema, overrides=overrides).with_loras(lora, chosen)
            if schedule := model.added_schedule():
                logger.info(
                    "A LoRA is distilled for %d steps without guidance, which are the defaults now.", schedule["steps"]
                )
                overrides = merge(with_schedule({"sampling": schedule}), overrides)
                model = cls.open(name, ema=ema, overrides=overrides).with_loras(lora, chosen, reports=False)
            return model
        path, run = ref.path, RunFolder(ref.path)
        if len(ref.networks) > 1:
            high, low = (part.path for part in ref.networks.values())
            if not (ref.is_best or RunFolder(high).has_saved):
                raise ReeltrainError(f"{path} has no checkpoint yet. Wait for its first save, or name its base model.")
            first = cls.open(high, ema=ema, overrides=overrides)
            if ref.is_best or RunFolder(low).has_saved:
                return replace(first, other=cls.open(low, ema=ema, overrides=overrides))
            logger.warning("The low-noise expert of %s has not had its first turn, so it is as it started.", path)
            return replace(first, other=cls.of_expert(RunFolder(low), overrides))
        if checkpoint := ref.checkpoint("weights", "ema"):
            return cls.of_checkpoint(checkpoint, ema, overrides)
        if run.exists and not run.final.exists():
            raise ReeltrainError(f"{path} has no checkpoint yet. Wait for its first save, or name its base model.")
        if ema is not None:
            raise ReeltrainError(
                f"{name} holds one set of weights. To choose EMA or raw ones, name a run or checkpoint."
            )
        bases = _loras_in(run.final if run.exists else path, overrides)
        bases = bases or [{"model": {"name": str(run.final if run.exists else name)}, "lora": {"rank": 0}}]
        folder = run.final if run.exists else path
        notes = read_json(folder / NOTES_FILE) if (folder / NOTES_FILE).is_file() else {}
        as_trained = {"train": {"precision": notes.get("precision", "auto")}}  # so that it samples as its run does
        own, *others = (cls(*resolve(Recipe.from_dict(merge(base, as_trained, overrides)), {})) for base in bases)
        if not own.family.has_weights:
            raise ReeltrainError(f"{name} has no weights until it is trained. Train it, and name the run folder.")
        if own.recipe.lora.rank:
            for part, digest in zip((own, *others), notes.get("base_digests", ()), strict=False):
                _warn_of_other_base(part.recipe, part.family, digest, folder, overrides)
        return replace(own, other=others[0]) if others else own

    def with_loras(
        self, loras: str | Path | Sequence[str | Path], chosen_expert: str | None, *, reports: bool = True
    ) -> "TrainedModel":
        entries = [loras] if isinstance(loras, str | Path) else loras
        if chosen_expert and self.other:
            raise ReeltrainError("model.expert cannot be set for a pair. Write the LoRA as FILE:high or FILE:low.")
        asked = [validated(AppliedLora, entry, "--lora.") for entry in entries]
        groups = [place_loras([lora], self.family, chosen_expert, "--lora") for lora in asked]
        placed = [lora for group in groups for lora in group]
        studied = [] if any(part.has_lora for part in self.networks) else _under_study(asked, groups)
        files = [LoraFile(lora.file) for lora in placed]
        for lora, file in zip(placed, files, strict=True) if reports else ():
            _log_lora(lora, file)
            # A DoRA rescales the weight that it is merged into, so the others must be in that weight already.
            is_dora = file.implied_settings()["kind"] == "dora"
            warn_of_lost_base(file, [*self.recipe.model.loras, *(() if is_dora else placed)])
        with_text = isinstance(self.family.text_encoder, PretrainedText) and any(f.adapts_text_encoder for f in files)

        def adapted(part: TrainedModel) -> TrainedModel:
            recipe = part.recipe.model_copy(deep=True)
            recipe.lora.text_encoder |= with_text
            added = tuple(lora for lora in placed if applies_to(lora, part.family))
            beside = tuple(each for each in added if each not in studied)
            return replace(part, recipe=recipe, family=part.family.with_loras(added), added=added, beside=beside)

        needs_other = with_text or any(lora.expert != self.family.expert for lora in placed)
        other = self.other or (self.stock_expert() if needs_other else None)
        return replace(adapted(self), other=other and adapted(other))

    @property
    def method_kind(self) -> str:
        return self.stored_kind or self.recipe.method.kind

    @property
    def schedule(self) -> Tree | None:
        """The keys of `sampling` that a distilled model needs."""
        if self.method_kind == "dmd":
            return self.recipe.sampling.model_dump(mode="json", include={*SCHEDULE})
        start = self.recipe.lora.init_from if self.weights is None else None
        return self.added_schedule() or (schedule_in(start_file(start, self.family)) if start else None)

    def added_schedule(self) -> Tree | None:
        return schedule_of(lora for part in self.networks for lora in part.added)

    def as_study(self) -> "TrainedModel":
        """Returns the model in which a strength scales only the LoRA under study."""
        return replace(self, is_study=bool(self.beside), other=self.other and self.other.as_study())

    def at_step(self, run: RunFolder, step: int, ema: bool | None) -> "TrainedModel":
        """Returns this model of `run` at one of `RunRef.saved_steps`. A LoRA needs only its file in `loras/`."""

        def at(part: TrainedModel, folder: RunFolder) -> TrainedModel:
            if ema is None and (file := folder.lora_file(step)).exists():
                lora = part.recipe.lora.model_copy(update={"init_from": folder.trainable(file)})
                recipe = part.recipe.model_copy(update={"lora": lora})
                return replace(part, recipe=recipe, weights=None, step=step, trained_digest=None)
            checkpoint = Checkpoint.open(folder.checkpoint_path(step))
            checkpoint.verify("weights", "ema")
            return replace(part, weights=checkpoint.trained(ema), step=step, trained_digest=checkpoint.digest(ema))

        own, *other = map(at, self.networks, run.networks.values())
        return replace(own, other=other[0]) if other else own

    def family_at(self, strength: float) -> Family:
        """Returns the family, whose encoders have their share of the added LoRAs at this strength."""
        scaled = [lora.model_copy(update={"strength": lora.strength * scale}) for lora, scale in self._scaled(strength)]
        return self.family if strength == 1 else self.family.with_loras(scaled)

    def _scaled(self, strength: float) -> list[tuple[AppliedLora, float]]:
        return [(each, 1.0 if self.is_study and each in self.beside else strength) for each in self.added]

    def stock_expert(self) -> "TrainedModel | None":
        """Returns the released other expert, with its entries of `model.loras`."""
        family, lora = self.family.other_expert(), LoraConfig(text_encoder=self.recipe.lora.text_encoder)
        return None if family is None else TrainedModel(self.recipe.model_copy(update={"lora": lora}), family)

    @property
    def has_lora(self) -> bool:
        """Whether there is a LoRA besides `model.loras`, which count as the base model."""
        return bool(self.recipe.lora.rank or self.added)

    @property
    def networks(self) -> list["TrainedModel"]:
        return [self, self.other] if self.other else [self]

    def inputs(self) -> Iterator[Input]:
        """Yields the files and folders of the model, of its LoRAs and of its training data."""
        families = [self.family]
        with suppress(ReeltrainError):  # a partner that is missing cannot be harmed
            families += filter(None, [self.family.other_expert()])
        for family in families:
            places = [family.source.root, family.location, *(getattr(one, "location", None) for one in family.encoders)]
            yield from (Input("the base model", place.path) for place in places if isinstance(place, Location))
        for part in self.networks:
            yield from (Input("--lora", lora.file) for lora in part.added)
            yield from (Input("model.loras", lora.file) for lora in frozen_loras(part.family))
            yield from recipe_inputs(part.recipe)

    def without_adapters(self, dtype: torch.dtype = torch.float32) -> tuple[Denoiser, Weights]:
        """The denoiser on the meta device, and the weights that `changes` apply to."""
        lora = self.recipe.lora
        denoiser = build_denoiser(self.family, dtype, LoraConfig(text_encoder=lora.text_encoder))
        weights = denoiser.initial_weights(self.recipe.train.seed)
        return denoiser, weights.overlaid(self.weights) if self.weights and not lora.rank else weights

    def changes(self, denoiser: Callable[[], Denoiser], strength: float) -> Changes:
        """Returns the updates of the trained LoRA and the added ones. `denoiser` is called only for files."""
        lora, own, files = self.recipe.lora, {}, self._scaled(strength)
        if lora.rank and self.weights:
            for layer in adapted_layers(self.weights):
                own[f"{layer}.weight"] = [Change(partial(learned_update, self.weights, layer, lora), strength)]
        elif lora.init_from:
            files.insert(0, (AppliedLora(file=lora.init_from), strength))
        return joined([own, *(denoiser().read_changes([each], scale) for each, scale in files)])

    def merged(self, strength: float = 1.0, dtype: torch.dtype = torch.float32) -> tuple[Denoiser, Weights]:
        """Returns the meta denoiser, and weights with every LoRA merged in lazily."""
        denoiser, weights = self.without_adapters(dtype)
        return denoiser, denoiser.merge(weights, self.changes(lambda: denoiser, strength))

    def load(self, device: torch.device, dtype: torch.dtype, *, swap: bool = False, strength: float = 1.0) -> Denoiser:
        """Added LoRAs make every LoRA merge at `strength`. Otherwise the run's stays an adapter, for `set_strength`."""
        recipe = self.recipe
        if not self.added:
            seed = recipe.train.seed
            return load_denoiser(self.family, dtype, device, recipe.lora, self.weights, seed=seed, swap=swap)
        denoiser, weights = self.merged(strength, dtype)
        denoiser.materialise(weights, device, swapped=swap * len(denoiser.blocks))
        return denoiser


def on_disk(source: str, steps: Collection[int] | None = (), ema: bool | None = None) -> Path:
    """Returns the path of a model. Of one at a URL, the weights are fetched first, also at `steps`; None is all."""
    if not is_url(source):
        return Path(source).expanduser()
    return fetch_model(source, fetched_runs(), steps, from_loras=ema is None)


def _under_study(asked: Sequence[AppliedLora], placed: Sequence[list[AppliedLora]]) -> list[AppliedLora]:
    """Returns the first LoRA that has no strength written, or else the first. The next may be its pair's other half."""
    first = next((n for n, lora in enumerate(asked) if "strength" not in lora.model_fields_set), 0)
    two = [lora for group in placed[first : first + 2] for lora in group]
    is_pair = sorted(str(lora.expert) for lora in two) == sorted(EXPERTS)
    is_alike = len({"strength" in lora.model_fields_set for lora in asked[first : first + 2]}) == 1
    return two if is_pair and is_alike else placed[first]


def _for_sampling(stored: Tree) -> tuple[Tree, str | None]:
    """Drops what only training reads, so that its plug-ins need not be installed. Also returns `method.kind`."""
    return stored | {"losses": {}, "method": {}}, stored.get("method", {}).get("kind")


def _log_lora(lora: AppliedLora, file: LoraFile) -> None:
    if lora.expert:
        where = "both experts" if lora.expert == "both" else f"the {lora.expert}-noise expert"
        logger.info("%s goes on %s.", lora.file, where)
    if file.trigger:
        logger.info("The trigger word of %s is: %s", lora.file, file.trigger)


def _loras_in(folder: Path, overrides: Tree) -> list[Tree]:
    """Returns a recipe for each LoRA in a `final/` folder."""
    files = {expert: folder / expert_file(expert) for expert in EXPERTS}
    found = {"": folder / LORA_FILE} if (folder / LORA_FILE).is_file() else files
    if not all(file.is_file() for file in (*found.values(), folder / NOTES_FILE)):
        return []
    notes = read_json(folder / NOTES_FILE)
    require_version(folder / NOTES_FILE, notes.get("version"), NOTES_VERSION)
    base, defaults = upgraded_model(relocated_base(notes["base"], folder, overrides)), upgraded_notes(notes["defaults"])
    return [
        {**defaults, "model": base | {"expert": expert or base["expert"]}, "lora": {"init_from": str(file)}}
        for expert, file in found.items()
    ]


def _warn_of_other_base(recipe: Recipe, family: Family, trained_on: str | None, model: Path, overrides: Tree) -> None:
    """Warns if the base weights have changed. A pinned hub model is not downloaded to check."""
    is_replaced = bool(overrides.get("model", {}).keys() & {"name", "transformer", "revision", "variant"})
    if trained_on is None or not (family.location and (is_replaced or family.location.repo is None)):
        return
    cache = Cache(CacheFolder(recipe.cache.dir if recipe.cache.dir.is_dir() else default_folder()))
    if cache.digest_of_files(family.weight_files()) != trained_on:
        logger.warning("%s does not hold the weights that %s was trained on.", family.location, model)


def require_strength(strength: float, *, has_lora: bool) -> None:
    if not math.isfinite(strength):
        raise ReeltrainError(f"--lora-strength cannot be {strength}. Give a number, such as 0.8.")
    if strength != 1 and not has_lora:
        raise ReeltrainError("--lora-strength is given, but this model has no LoRA. Leave it out, or give a LoRA.")
