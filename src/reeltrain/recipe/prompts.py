"""What one sample is asked to show."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from reeltrain.section import Count, Section, UserPath, as_list


class _FromText(Section):
    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"prompt": value} if isinstance(value, str) else value


class ShotPrompt(_FromText):
    """One shot. A plain string is short for `{prompt: ...}`."""

    prompt: str
    """The text."""
    frames: Count | None = None
    """The length. Shots that have none share the rest of the clip equally."""


class Prompt(_FromText):
    """One video to make. A plain string is short for `{prompt: ...}`."""

    prompt: str | None = None
    """The text."""
    label: str | None = None
    """The class, by name or number."""
    image: UserPath | None = None
    """The first frame."""
    last_image: UserPath | None = None
    """The last frame."""
    video: UserPath | None = None
    """A video to inpaint."""
    mask: UserPath | None = None
    """An image or a video, white where `video` is generated anew."""
    references: Annotated[list[UserPath | list[UserPath]], BeforeValidator(as_list)] = Field(default=[])
    """Pictures, which fill the places in order. A folder or an inner list is one identity."""
    shots: list[ShotPrompt] = Field(default=[])
    """In place of `prompt`."""

    @property
    def title(self) -> str:
        return " / ".join(shot.prompt for shot in self.shots) or self.prompt or self.label or ""
