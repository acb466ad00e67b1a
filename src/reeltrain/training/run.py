"""`reeltrain.train`: the wiring of a run, in the order in which mistakes are cheapest to find."""

import gc
import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from reeltrain.cache.folder import claim
from reeltrain.errors import ReeltrainError
from reeltrain.export.folder import write_final
from reeltrain.export.hub import require_login, upload
from reeltrain.files import digest_of, write_json, write_text
from reeltrain.model.attention import attention_backend
from reeltrain.model.precision import tf32
from reeltrain.model.quantised import require_quantiser
from reeltrain.optim.optimizers import require_usable
from reeltrain.parallel.launch import join
from reeltrain.parallel.watchdog import Watchdog
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import flatten
from reeltrain.report.trackers import require_trackers
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder, holds_experts, mark_for_experts
from reeltrain.runs.inventory import fingerprint, write_inventory
from reeltrain.runs.trained import TrainedModel
from reeltrain.training import resuming
from reeltrain.training.assembly import Skeleton, assemble, restore
from reeltrain.training.auto import Settings
from reeltrain.training.checkpointing import Saver
from reeltrain.training.data import TrainingData, prepare, report_data
from reeltrain.training.experts import expert_recipes
from reeltrain.training.loop import Loop
from reeltrain.training.monitor import Meter, Monitor, logging_to
from reeltrain.training.stopping import StopRequest
from reeltrain.training.trainer import Trainer
from reeltrain.training.validation import Validator

logger = logging.getLogger(__name__)


def train(recipe: Recipe | Mapping[str, Any] | str | Path) -> Path:
    """Train, or resume, and return the run folder. `recipe` may also be a dictionary or the path of a YAML file."""
    if not isinstance(recipe, Recipe):
        recipe = Recipe.from_dict(dict(recipe)) if isinstance(recipe, Mapping) else Recipe.load(recipe)
    if recipe.out is None:
        raise ReeltrainError("out (--out) is not set. Name a folder for the run, such as runs/first.")
    for dataset in recipe.data.datasets:
        if dataset.require_path().resolve() == recipe.out.resolve():
            raise ReeltrainError(f"out: {recipe.out} is the folder of the data. Name another for the run.")
    require_usable(recipe.optimizer, sharded=recipe.parallel.sharded)
    require_quantiser(recipe.model.quantize)
    out, stop = recipe.out.absolute(), StopRequest(recipe.train.max_minutes)
    both = recipe.model.expert == "both"
    if holds_experts(out) and not both:
        raise ReeltrainError(f"out: {out} is a run of both experts. Set model.expert=both, or name another folder.")
    runs = expert_recipes(recipe, out) if both else [recipe]
    with join(recipe.parallel, recipe.train.device) as world:
        if world.is_main:
            require_trackers(recipe.tracking)
            require_login(recipe.hub)
        if both and world.is_main:
            mark_for_experts(out)
        for run in runs:
            with ExitStack() as held:
                Run(run, RunFolder((run.out or out).absolute()), world, held, stop).train()
            if both or world.device.type != "cpu":
                gc.collect()  # the next expert, or the caller, needs the memory
        if both and world.is_main:
            write_final(TrainedModel.open(out), RunFolder(out).final)
            logger.info("Both experts are in %s.", RunFolder(out).final)
        world.wait()
    if world.is_main:  # outside the job, so that no rank times out waiting for it
        upload(recipe.hub, out)
    return out


class Run:
    def __init__(self, asked: Recipe, folder: RunFolder, world: World, held: ExitStack, stop: StopRequest) -> None:
        self._asked = asked
        self._folder = folder
        self._world = world
        self._held = held
        self._log_file = folder.logs / f"rank-{world.rank}.log"
        self._stop = stop
        self._owns_folder = False
        if world.is_main:
            folder.require_usable()
        # A new folder is made only once the recipe, the model and the data have proved usable.
        if world.from_main(folder.path.exists()):
            self._take_folder()
        self._resumed = resuming.own_checkpoint(folder, world)
        self._first_step = self._resumed.step if self._resumed else 0

    def train(self) -> None:
        resumed, folder, world = self._resumed, self._folder, self._world
        recipe, family = resolve(self._asked, resuming.settled_defaults(resumed) if resumed else None)
        if resumed:
            resuming.require_same_recipe(resumed, recipe, folder)
        if family.is_expert and recipe.model.expert is None:
            logger.warning("This trains one of the model's two experts. model.expert=both trains each in turn.")
        start = resumed or resuming.foreign_checkpoint(recipe)
        while True:
            prepared = prepare(recipe, family, world)
            report_data(prepared)
            self._take_folder()
            record: dict[str, Any] = {"given": list(flatten(self._asked.given())), "identity": self._identity(prepared)}
            if resumed:
                resuming.require_same_run(resumed, prepared, record["identity"], folder)
            settings = Settings(prepared, world, resumed.index["run"]["settings"] if resumed else {})
            skeleton = Skeleton.build(prepared, settings.dtype, start, resuming=resumed is not None)
            family.autoencoder.tiling = settings.vae_tiling()
            if prepared.fill_cache(world):
                break
        if world.is_main:
            self._describe(prepared, record["identity"]["data"])
        with self._stop.listening(), attention_backend(recipe.train.attention), tf32(recipe.train.tf32):
            self._trainer(prepared, skeleton, settings, record, start).train()
            if world.is_main:
                last = Checkpoint.open(folder.checkpoint_path(prepared.last_step))
                write_final(TrainedModel(prepared.recipe, family, last.trained(), last.step), folder.final)
            world.wait()
        logger.info("Finished at step %d. The model is in %s.", prepared.last_step, folder.final)

    def _take_folder(self) -> None:
        if self._owns_folder:
            return
        self._owns_folder = True
        if self._world.is_main:
            self._held.enter_context(self._folder.locked())
        self._world.wait()
        self._held.enter_context(logging_to(self._log_file))

    def _identity(self, prepared: TrainingData) -> dict[str, Any]:
        """Of the files that the run depends on. The main rank reads, and downloads, them first."""
        family, cache = prepared.family, prepared.source.cache

        def of_model() -> dict[str, str]:
            files = {"transformer": family.weight_files()} | {f"{e.role} encoder": e.files() for e in family.encoders}
            digests = {role: cache.digest_of_files(paths) for role, paths in files.items()}
            return digests | {
                "architecture": digest_of(family.source.size, family.geometry.patch, family.output_channels)
            }

        model = self._world.from_main(of_model() if self._world.is_main else None)
        cache.reload_digests()
        data = self._world.gather(fingerprint(prepared.dataset))
        if len(set(data)) > 1:
            raise ReeltrainError("The ranks see different data. Give every machine the same files at data.path.")
        return {"model": model, "data": data[0]}

    def _describe(self, prepared: TrainingData, data_fingerprint: str) -> None:
        folder, resumed = self._folder, self._resumed
        for step in folder.steps():
            if step > self._first_step:
                folder.set_aside(step)
        write_text(folder.recipe, prepared.recipe.to_yaml())
        changed = resumed is None or resumed.index["run"]["identity"]["data"] != data_fingerprint
        write_inventory(folder, prepared.dataset, prepared.buckets, items_changed=changed)
        write_json(folder.prompts, {"titles": [request.title for request in prepared.validation]})
        claim(prepared.source.cache.folder, folder.path, "run", prepared.source.cache.needed)
        if resumed:
            logger.info("Resuming from step %d of %d, in %s.", resumed.step, prepared.last_step, folder.path)

    def _trainer(
        self,
        prepared: TrainingData,
        skeleton: Skeleton,
        settings: Settings,
        record: dict[str, Any],
        start: Checkpoint | None,
    ) -> Trainer:
        recipe, folder, world, step = prepared.recipe, self._folder, self._world, self._first_step
        assembly = assemble(prepared, skeleton, settings, world, prepared.last_step - step)
        if start:
            restore(
                assembly.optimization, start, with_optimizer=start is self._resumed or recipe.train.start_with_optimizer
            )
        tokens, break_even = assembly.memory_plan.micro_batch_tokens, assembly.weight_sizes.attention_break_even
        loader = prepared.loader(tokens, world, lockstep=recipe.parallel.sharded, break_even=break_even)
        objective = loader.objective
        return Trainer(
            prepared,
            loader,
            Loop(assembly.model, objective, assembly.optimization, world, recipe.tracking.layer_norms_every),
            Saver(folder, prepared, assembly.optimization, world, record | {"settings": settings.record}, step),
            Validator(prepared, assembly, objective, folder, world, lambda: any(world.gather(self._stop.cause))),
            self._stop,
            Watchdog(recipe.parallel.timeout_minutes, self._log_file if world.size > 1 else None),
            Meter(assembly.work, settings.dtype, world),
            self._held.enter_context(closing(Monitor(recipe, folder, step))) if world.is_main else None,
            step,
        )
