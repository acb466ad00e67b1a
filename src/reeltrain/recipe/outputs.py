"""The sections that send a run's results elsewhere. None of them holds a token."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from reeltrain.section import Count, Section, UserPath, as_list

_REPO = re.compile(r"(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", re.ASCII)


def _repo_name(name: str) -> str:
    if not _REPO.fullmatch(name) or "--" in name or ".." in name:
        raise ValueError("it should be owner/name or a name, of letters, digits and single - _ or . between them")
    return name


class TrackingConfig(Section):
    """Experiment trackers. `metrics.jsonl` and `report.html` are written whatever these are."""

    trackers: Annotated[list[Literal["tensorboard", "wandb", "comet"]], BeforeValidator(as_list)] = Field(default=[])
    """Where to send metrics and samples. Each reads its own login from the environment."""
    project: str = "reeltrain"
    """The project in Weights & Biases or Comet."""
    dir: UserPath | None = None
    """Where trackers keep their files. The default is `trackers/` in the run folder."""
    every: Count = 1
    """Steps between the rows of `metrics.jsonl` that trackers get."""
    layer_norms_every: Count | None = None
    """Steps between records of each layer's gradient norm and weight norm, in `layer_norms.jsonl` and the trackers."""


class HubConfig(Section):
    """Uploading `final/` to the Hugging Face Hub, with the login of `hf auth login` or `HF_TOKEN`."""

    repo: Annotated[str, AfterValidator(_repo_name)] | None = None
    """`owner/name`, or a name under your own account. Nothing is uploaded unless this is set."""
    private: bool = True
    """Whether a new repository is private. An existing public one is refused unless this is false."""
