"""The sections that send a run's results elsewhere. None of them holds a token."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from reeltrain.section import Count, Section, UserPath, as_list


class TrackingConfig(Section):
    """Experiment trackers. `metrics.jsonl` and `report.html` are written whatever these are."""

    trackers: Annotated[list[Literal["tensorboard", "wandb", "comet"]], BeforeValidator(as_list)] = Field(default=[])
    """Where to send metrics and samples. Each reads its own login from the environment."""
    project: str = "reeltrain"
    """The project in Weights & Biases or Comet."""
    dir: UserPath | None = None
    """Where trackers keep their files. The default is `trackers/` in the run folder."""
    every: Count = 1
    """Steps between the rows that trackers get."""
    layer_norms_every: Count | None = None
    """Steps between records of each layer's gradient norm and weight norm, in `layer_norms.jsonl` and the trackers."""


class HubConfig(Section):
    """Uploading `final/` to the Hugging Face Hub, with the login of `hf auth login` or `HF_TOKEN`."""

    repo: str | None = None
    """`owner/name`, or a name under your own account. Nothing is uploaded unless this is set."""
    private: bool = True
    """Whether a new repository is private."""
