"""The `Recipe`: all sections together."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import Field

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.mistakes import validated
from reeltrain.core.section import MayChange, Section, UserPath
from reeltrain.data.cache.config import CacheConfig
from reeltrain.data.config import DataConfig
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.families.config import ModelConfig
from reeltrain.methods.config import LossesConfig, MethodConfig
from reeltrain.methods.optim.config import EmaConfig, OptimizerConfig
from reeltrain.model.adapters.config import LoraConfig
from reeltrain.parallel.config import ParallelConfig
from reeltrain.recipe.parsing import parse_override, read_yaml
from reeltrain.recipe.sections import (
    CheckpointConfig,
    HubConfig,
    SamplingConfig,
    StageConfig,
    TrackingConfig,
    TrainConfig,
    ValidationConfig,
)
from reeltrain.recipe.shipped import find_recipe
from reeltrain.recipe.trees import Tree, merge

VERSION = 1


class Recipe(Section):
    """Everything about a run. Keys that are not set get the defaults of the model's family when the run starts."""

    version: MayChange[int] = Field(default=VERSION, ge=1)
    """The version of the recipe format."""
    out: MayChange[UserPath | None] = None
    """The run folder."""
    model: ModelConfig = Field(default_factory=ModelConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    cache: CacheConfig = Field(default_factory=CacheConfig)
    conditioning: ConditioningConfig = Field(default_factory=ConditioningConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    method: MethodConfig = Field(default_factory=MethodConfig)
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    losses: LossesConfig = Field(default_factory=LossesConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    ema: EmaConfig = Field(default_factory=EmaConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    stages: list[StageConfig] = Field(default=[], max_length=100)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)
    hub: HubConfig = Field(default_factory=HubConfig)

    @classmethod
    def load(cls, file: str | Path | None = None, overrides: Iterable[str] = ()) -> Self:
        """Read a YAML file or a shipped recipe, and apply `key=value` overrides in order."""
        values = read_yaml(find_recipe(Path(file))) if file is not None else {}
        return cls.from_dict(merge(values, *map(parse_override, overrides)))

    @classmethod
    def from_dict(cls, values: Tree) -> Self:
        """Like `Recipe(**values)`, but a mistake is a `ReeltrainError` that names the key and the remedy."""
        if str(values.get("version")).isdecimal() and int(values["version"]) > VERSION:
            raise ReeltrainError(
                f"The recipe has version {values['version']}, newer than {VERSION}. Upgrade reeltrain."
            )
        return validated(cls, values)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True, width=120)
