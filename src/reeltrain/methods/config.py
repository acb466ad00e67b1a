"""The recipe's `method` and `losses` sections."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, ConfigDict, Field

from reeltrain.core.plugins import CLASS_PATTERN
from reeltrain.core.section import Count, MayChange, NamedParts, NonNegative, Pluggable, Positive, Section, Texts

BUILT_IN_REWARDS = ("motion", "text_match")
_REWARD = re.compile(rf"(?P<name>{'|'.join(BUILT_IN_REWARDS)}|{CLASS_PATTERN.pattern})(:(?P<weight>-?\d*\.?\d+))?")


class MethodConfig(Pluggable):
    """What a step does. Each kind's own keys stand beside `kind`. See [Post-training](post-training.md)."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["diffusion", "dmd", "dpo", "nft"] = "diffusion"
    """`diffusion` is ordinary training. `dmd` distils a model to a few steps, `dpo` teaches it your preferences,
    and `nft` a reward."""


class DmdConfig(Section):
    """Distribution matching distillation (DMD2, without its GAN). It needs only prompts."""

    steps: Annotated[Count, Field(le=100)] = 4
    """The denoising steps of the result. `objective.shift` spaces them."""
    guidance: NonNegative = 1.0
    """The teacher's CFG scale, which the result then has built in. The default is the model's own."""
    audio_guidance: NonNegative | None = None
    """The same for the sound. The default is the model's own, or else `guidance`."""
    negative_prompt: str = ""
    """The teacher's negative prompt, which is built in too. The default is the model's own."""
    critic_updates: MayChange[Annotated[Count, Field(le=100)]] = 5
    """Updates of the critic in each step."""
    critic_lr_ratio: MayChange[Positive] = 0.2
    """The critic's learning rate, as a multiple of `optimizer.lr`."""


class DpoConfig(Section):
    """Direct preference optimisation (Flow-DPO). It needs a manifest with a `rejected` column."""

    beta: MayChange[Positive] = 500.0
    """Multiplies the margin, which is a difference of mean squared errors. Higher stays closer to the base model."""


class Reward(NamedTuple):
    name: str
    weight: float


def _rewards(entries: list[str]) -> list[Reward]:
    found = [_REWARD.fullmatch(entry.strip()) for entry in entries]
    if not all(found):
        raise ValueError(f"each is {', '.join(BUILT_IN_REWARDS)} or module:function, with an optional :WEIGHT")
    rewards = [Reward(match["name"], float(match["weight"] or 1)) for match in found if match]
    if len(dict(rewards)) < len(rewards):
        raise ValueError("a reward is named twice")
    return rewards


class NftConfig(Section):
    """Reward tuning (DiffusionNFT). It needs only prompts."""

    reward: MayChange[Annotated[Texts, AfterValidator(lambda entries: _rewards(entries) and entries)]] = Field(
        default=[]
    )
    """`text_match`, `motion`, or `module:function`, where `function(videos, prompts)` gives a float for each video.
    Several are weighted as in `[text_match, "motion:0.3"]`."""
    text_match_model: MayChange[str] = "microsoft/xclip-base-patch32"
    """The X-CLIP model of the `text_match` reward."""
    group_size: MayChange[Annotated[Count, Field(ge=2, le=256)]] = 8
    """Videos of each prompt, which are compared with each other. `train.batch_size` counts prompts."""
    steps: MayChange[Annotated[Count, Field(le=1000)]] = 10
    """Denoising steps for those videos."""
    guidance: MayChange[NonNegative] = 1.0
    """Their CFG scale, and the default of `sampling.guidance`."""
    negative_prompt: MayChange[str] = ""
    """Their negative prompt, if they have guidance. The default is the model's own."""
    noise_levels: MayChange[Annotated[Count, Field(le=100)]] = 2
    """How often each video is noised and trained on."""
    beta: MayChange[Positive] = 1.0
    """Lower takes larger and less stable steps away from the model that made the videos."""
    kl: MayChange[NonNegative] = 1e-4
    """The weight of the squared distance from the base model's prediction. 0 saves a forward pass."""

    @property
    def rewards(self) -> list[Reward]:
        return _rewards(self.reward)


METHOD_CONFIGS: dict[str, type[Section]] = {"dmd": DmdConfig, "dpo": DpoConfig, "nft": NftConfig}
FROM_PROMPTS = ("dmd", "nft")


class DiffusionLossConfig(Section):
    """The objective's own loss."""

    weight: MayChange[NonNegative] = 1.0
    """Multiplies the term. At 0 only the other losses train. The held-out loss is never weighted."""


class PreservationConfig(Section):
    """Prior preservation: keeps the LoRA close to the base model's predictions wherever the trigger word is absent."""

    class_word: str | None = None
    """The class, such as `a man`. Each sample runs again with it in place of `data.trigger`, to match the base
    model."""
    weight: MayChange[Positive] = 1.0
    """Multiplies the term."""


class GuidanceConfig(Section):
    """Keeps a model's guidance distillation: the diffusion loss scores its output with the guidance taken out."""

    scale: Annotated[float, Field(gt=1, le=100)] = 3.5
    """The guidance scale for the model to keep. This loss costs one more forward pass, with an empty caption."""


class LossesConfig(NamedParts):
    """The terms of the loss. `true` turns one on with its defaults. Plug-ins add others."""

    group = "losses"

    diffusion: DiffusionLossConfig = Field(default_factory=DiffusionLossConfig)
    preservation: PreservationConfig | None = None
    """Prior preservation. On by default where a dataset is marked `prior`."""
    guidance: GuidanceConfig | None = None
    """Keeps a guidance distillation. On by default for MiniMax-H3."""
