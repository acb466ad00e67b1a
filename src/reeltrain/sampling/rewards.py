"""Rewards: functions that give a float for each video of a prompt."""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import cached_property
from traceback import extract_tb
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.plugins import imported
from reeltrain.encoders.pretrained import loading, read_pretrained
from reeltrain.methods.config import NftConfig
from reeltrain.model.weights.location import locate
from reeltrain.sampling.metrics.detectors import central_square, normalised
from reeltrain.sampling.metrics.variety import miniature, motion
from reeltrain.sampling.sampler import Video

Function = Callable[[Sequence[Video], Sequence[str]], Any]


class RewardFailed(ReeltrainError):
    pass


class Rewards:
    """A recipe's rewards. A mistake in their names shows when this is made."""

    def __init__(self, config: NftConfig, device: torch.device) -> None:
        self._functions: dict[str, Function] = {}
        for name, _ in config.rewards:
            if name == "text_match":
                self._functions[name] = TextMatch(config.text_match_model, device)
            elif not callable(found := of_motion if name == "motion" else imported("method.reward", name, "functions")):
                raise ReeltrainError(f"method.reward: {name} is not a function. Name one that takes (videos, prompts).")
            else:
                self._functions[name] = found

    def of(self, videos: list[Video], prompt: str) -> list[list[float]]:
        """Returns each reward of each video."""
        return [_checked(name, function, videos, prompt) for name, function in self._functions.items()]


def _checked(name: str, function: Function, videos: list[Video], prompt: str) -> list[float]:
    try:
        result = function(list(videos), [prompt] * len(videos))
    except Exception as error:
        where = "".join(f" ({own.filename}, line {own.lineno})" for own in extract_tb(error.__traceback__)[1:2])
        raise RewardFailed(f"The reward {name} raised {type(error).__name__}: {first_line(error)}{where}.") from error
    try:
        if isinstance(result, Mapping | Set | str | bytes):
            raise TypeError("its entries are not the videos' values in their order")
        values = [float(value) for value in result]
    except (TypeError, ValueError, RuntimeError) as error:
        raise RewardFailed(f"The reward {name} gave {result!r:.80}, and not a float for each video.") from error
    if len(values) != len(videos):
        raise RewardFailed(f"The reward {name} gave {len(values)} values for {len(videos)} videos.")
    if not np.isfinite(values).all():
        raise RewardFailed(f"The reward {name} gave NaN or infinity for a video of {prompt!r:.80}.")
    return values


def of_motion(videos: Sequence[Video], prompts: Sequence[str]) -> list[float]:
    return [motion(miniature(video.frames)) for video in videos]


class TextMatch:
    """How much closer a video is to its prompt than to an empty one, as cosines in X-CLIP (Ni et al. 2022).

    Some videos are close to every text, so the plain cosine would reward those.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._location, self._device = locate(name, "method.text_match_model"), device
        if self._location.config().get("model_type") != "xclip":
            raise ReeltrainError(
                f"method.text_match_model: {name} is not an X-CLIP model. Name one, or remove the key."
            )

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoTokenizer, XCLIPModel

        model = read_pretrained(XCLIPModel, self._location, torch.float32).eval()
        with loading(self._location):
            return model, AutoTokenizer.from_pretrained(self._location.path, trust_remote_code=False)

    @torch.no_grad()
    def __call__(self, videos: Sequence[Video], prompts: Sequence[str]) -> list[float]:
        (model, tokenizer), scores = self._loaded, []
        vision, length = model.config.vision_config, model.config.text_config.max_position_embeddings
        model.to(self._device)
        try:
            for video, prompt in zip(videos, prompts, strict=True):
                chosen = np.linspace(0, len(video.frames) - 1, vision.num_frames).round().astype(int)
                frames = central_square(video.frames[chosen], self._device)
                frames = functional.interpolate(frames, vision.image_size, mode="bilinear", antialias=True)
                text = tokenizer([prompt, ""], padding=True, truncation=True, max_length=length, return_tensors="pt")
                [[own, empty]] = model(**text.to(self._device), pixel_values=normalised(frames)[None]).logits_per_video
                scores.append(float((own - empty) / model.logit_scale.exp()))
        finally:
            model.to("cpu")  # the step needs the VRAM
        return scores
