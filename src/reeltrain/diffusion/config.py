"""The recipe's `objective` section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.plugins import plugin_names
from reeltrain.core.section import Decay, NonNegative, Pluggable, Positive, Share

# From diffusers' names to ours.
PREDICTIONS = {"epsilon": "noise", "v_prediction": "velocity", "sample": "clean"}
SCHEDULES = {"linear": "linear", "scaled_linear": "scaled_linear", "squaredcos_cap_v2": "cosine"}


class ObjectiveConfig(Pluggable):
    """What the network learns to predict. Time runs from 0 (data) to 1 (noise)."""

    kind: Literal["flow", "ddpm"] | str = "flow"
    """Rectified flow, DDPM's variance-preserving process, or the name of a plug-in's objective."""
    options: dict[str, Any] = Field(default={})
    """The keys of a plug-in's objective, which replace the built-in keys below."""
    prediction: Literal["velocity", "clean", "noise"] = "velocity"
    """The network's output. Under DDPM these are also known as v, sample and epsilon."""
    shift: Positive = 1.0
    """The timestep shift, or flow shift, which trains on more noise: t becomes shift t / (1 + (shift - 1) t)."""
    still_shift: Positive | None = None
    """The timestep shift for a sample of one latent frame. Null is `shift`; MiniMax-H3's default is 1."""
    time_density: Literal["uniform", "logit_normal", "mode", "by_tokens"] = "uniform"
    """Timestep sampling, before the shift. `by_tokens` is LTX-2's: the more tokens a clip has, the more noise."""
    logit_mean: float = 0.0
    """Mean of the logit of time. Positive means more noise."""
    logit_std: Positive = 1.0
    """Standard deviation of the logit of time."""
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29
    """How strongly the mode density favours middle times."""
    time_range: tuple[Share, Share] = (0.0, 1.0)
    """The range of times to train on, after the shift."""
    stratify: bool = False
    """Give each sample of an update its own slice of the time density, which lowers the gradient's variance."""
    weighting: Literal["none", "min_snr", "sigma_sqrt", "cosmap", "bell", "clean_at_low_noise"] = "none"
    """The loss weight by time. `bell` is DiffSynth's. `clean_at_low_noise` is EasyAnimate's `snr_loss`: below time
    0.25, the error is that of the clean clip."""
    snr_gamma: Positive = 5.0
    """The signal-to-noise ratio at which min-SNR weights are capped."""
    offset_noise: NonNegative = 0.0
    """Offset noise: the standard deviation of a constant added to the noise of each channel of each sample."""
    input_perturbation: NonNegative = 0.0
    """The standard deviation of extra noise that the network's input gets, and the target does not."""
    shared_noise: Decay = 0.0
    """Correlation between the noise of neighbouring latent frames. Every frame keeps unit variance."""
    motion_weight: Share = 0.0
    """Share of the loss that compares differences between neighbouring frames."""
    outlier_cut: Positive | None = None
    """Errors larger than this add nothing to the loss."""
    audio_weight: Positive = 1.0
    """Multiplies the loss of the sound, in a model that has any."""
    independent_audio_time: bool = False
    """Draw the sound's noise level apart from the picture's. LTX-2's default is true."""
    timesteps: Annotated[int, Field(ge=2, le=100_000)] = 1000
    """Length of the DDPM schedule."""
    beta_schedule: Literal["linear", "scaled_linear", "cosine"] = "linear"
    """Shape of the DDPM schedule."""
    beta_range: tuple[Positive, Decay] = (1e-4, 0.02)
    """First and last beta of the two linear schedules."""
    zero_terminal_snr: bool = False
    """Rescale the DDPM schedule so that its last step is pure noise."""
    learned_variance: bool = False
    """The network also predicts the reverse variance, which the variational bound trains."""

    only_with: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {
        "shift": ("kind", ("flow",)),
        "still_shift": ("kind", ("flow",)),
        "logit_mean": ("time_density", ("logit_normal",)),
        "logit_std": ("time_density", ("logit_normal",)),
        "mode_scale": ("time_density", ("mode",)),
        "snr_gamma": ("weighting", ("min_snr",)),
        "timesteps": ("kind", ("ddpm",)),
        "beta_schedule": ("kind", ("ddpm",)),
        "beta_range": ("kind", ("ddpm",)),
        "zero_terminal_snr": ("kind", ("ddpm",)),
        "learned_variance": ("kind", ("ddpm",)),
    }

    @model_validator(mode="before")
    @classmethod
    def _name_a_class(cls, values: Any) -> Any:
        return {"kind": "custom"} | values if isinstance(values, dict) and values.get("class") else values

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str, info: ValidationInfo) -> str:
        is_built_in = kind in ("flow", "ddpm")
        if is_built_in and info.data.get("class"):
            raise ValueError("objective.class replaces it, so it should be left out")
        if not (is_built_in or info.data.get("class") or kind in plugin_names("objectives")):
            raise ValueError("it should be 'flow' or 'ddpm', or the objective of an installed plug-in")
        return kind

    @field_validator("time_range", "beta_range")
    @classmethod
    def _ascending(cls, value: tuple[float, float]) -> tuple[float, float]:
        if value[0] >= value[1]:
            raise ValueError("the first number must be below the second")
        return value

    @property
    def is_plugin(self) -> bool:
        return self.kind not in ("flow", "ddpm")

    def refuse_conflicts(self) -> None:
        if self.prediction == "noise" and (self.kind == "flow" or self.zero_terminal_snr):
            cause = "objective.kind=flow" if self.kind == "flow" else "objective.zero_terminal_snr"
            raise ReeltrainError(
                f"objective.prediction=noise cannot work with {cause}: at pure noise it says nothing about the clip. "
                "Predict velocity or clean."
            )
        if self.kind == "ddpm" and self.weighting in ("sigma_sqrt", "cosmap", "bell"):
            raise ReeltrainError(
                f"objective.weighting={self.weighting} is defined for flow only. Under ddpm, use min_snr or none."
            )
