"""`reeltrain.load(...).sample(...)`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.changes import require_read
from reeltrain.recipe.parsing import parse_override
from reeltrain.recipe.trees import merge
from reeltrain.results.trained import Loras, TrainedModel
from reeltrain.sampling.jobs import Job, Jobs
from reeltrain.sampling.pipeline import Pipeline
from reeltrain.sampling.sampler import Video


def load(source: str | Path, *, ema: bool | None = None, lora: Loras = None, overrides: Iterable[str] = ()) -> "Model":
    """Open a run, a checkpoint, a `final/` folder or a base model. Weights load with the first sample.

    `ema` chooses averaged or raw weights; the default is the average where there is one. `lora` is a LoRA to add, or
    a list of them, each a path or `FILE[:STRENGTH][:EXPERT]`. `overrides` are `key=value` changes to the recipe,
    such as `train.precision=fp32`.
    """
    return Model(open_for_sampling(source, ema, lora, overrides))


def open_for_sampling(source: str | Path, ema: bool | None, lora: Loras, overrides: Iterable[str]) -> TrainedModel:
    # The device that a model was trained on says nothing about this machine.
    here = {"train": {"device": "auto", "micro_batch_tokens": "auto"}}
    changes = merge(here, require_read(merge(*map(parse_override, overrides)), "sample"))
    return TrainedModel.open(source, ema=ema, lora=lora, overrides=changes)


class Model:
    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        self._pipeline = Pipeline(trained)

    def sample(
        self,
        prompt: str | None = None,
        *,
        label: str | int | None = None,
        negative_prompt: str | None = None,
        image: str | Path | None = None,
        last_image: str | Path | None = None,
        video: str | Path | None = None,
        mask: str | Path | None = None,
        control: str | Path | None = None,
        references: Sequence[str | Path | Sequence[str | Path]] = (),
        shots: Sequence[str | Mapping[str, Any]] = (),
        seed: int = 0,
        steps: int | None = None,
        guidance: float | None = None,
        reference_guidance: float | None = None,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        fps: float | None = None,
        lora_strength: float = 1.0,
    ) -> Video:
        """Make one video. What is left out comes from the recipe's `sampling` section.

        The conditions mean what they do in an entry of `validation.prompts`.
        """
        asked: dict[str, Any] = {"prompt": prompt, "label": label, "shots": shots, "references": references}
        asked |= {"image": image, "last_image": last_image, "video": video, "mask": mask, "control": control}
        asked |= {"negative_prompt": negative_prompt, "guidance": guidance, "reference_guidance": reference_guidance}
        asked |= {"frames": frames, "height": height, "width": width, "fps": fps}
        asked |= {"seed": seed, "steps": steps, "lora_strength": lora_strength}
        [result] = self._pipeline.generate([Jobs(self._trained).make(asked)])
        return result

    def sample_many(self, requests: Iterable[str | Mapping[str, Any]], **shared: Any) -> Iterator[Video]:
        """Yield a video for each request, in order, as they are made. Neighbours of one size share a batch.

        A request is a prompt, or a dictionary of `sample`'s keywords, such as `{"label": "run", "seed": 3}`. `shared`
        keywords count where a request has none. Each video is the one that `sample` makes, up to rounding.
        A list is checked whole before any weights load; an iterator is read a little ahead of the videos.
        """
        if isinstance(requests, str | Mapping):
            raise ReeltrainError("sample_many takes a list of requests. For one video, use sample.")
        jobs = Jobs(self._trained)

        def job(number: int, request: str | Mapping[str, Any]) -> Job:
            try:
                if not isinstance(request, str | Mapping):
                    raise ReeltrainError(f"{request!r:.80} is neither a prompt nor a dictionary of keywords.")
                return jobs.make(shared | ({"prompt": request} if isinstance(request, str) else dict(request)))
            except ReeltrainError as error:
                raise ReeltrainError(f"requests[{number}]: {error}") from None

        for number, request in enumerate(requests if isinstance(requests, Sequence) else ()):
            job(number, request)
        return self._pipeline.generate(job(number, request) for number, request in enumerate(requests))
