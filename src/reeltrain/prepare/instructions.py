"""Prompts for captioners. A LoRA learns what its captions omit, so each prompt omits its subject."""

import re

from reeltrain.core.errors import ReeltrainError, suggest

INSTRUCTIONS = {
    "general": "Describe the subject, what it does, the setting, the lighting and the camera.",
    "character": "Describe what the main character does and wears, their expression, the setting, the lighting and the "
    "camera. Do not describe their face, hair, age or build.",
    "style": "Describe only the content: the subjects, what they do, the setting and the camera. Do not mention the "
    "style, the medium, the colour palette or the quality of the picture.",
    "motion": "Describe how the subject and the setting look, and then briefly what moves and how the camera moves, in "
    "the order in which it happens.",
}
_WITH_TRIGGER = {"character": 'Call the main character "{}".', "motion": 'Call the main movement "{}".'}


def require_instruction(instruction: str) -> None:
    if instruction not in INSTRUCTIONS and instruction.isascii() and len(instruction.split()) < 2:
        raise ReeltrainError(
            f"--instruction: there is no {instruction!r}.{suggest(instruction, INSTRUCTIONS)} Give one of "
            f"{', '.join(INSTRUCTIONS)}, or a sentence of your own in quotes."
        )


def prompt_for(instruction: str, trigger: str, *, is_still: bool) -> str:
    subject = "This is a picture." if is_still else "These are frames of one video, in order."
    if instruction not in INSTRUCTIONS:
        return f"{subject} {instruction}"
    naming = _WITH_TRIGGER.get(instruction, "").format(trigger) if trigger else ""
    form = "Write one caption of two to four plain sentences, with no preamble, and only what can be seen."
    return " ".join(filter(None, (subject, INSTRUCTIONS[instruction], naming, form)))


def with_trigger(caption: str, trigger: str, *, respell: bool = False) -> str:
    """Adds the trigger word if it is missing. `respell` restores its case, which models tend to change."""
    if not trigger:
        return caption
    word = re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)", re.IGNORECASE if respell else 0)
    caption, count = word.subn(lambda _: trigger, caption.replace("[trigger]", trigger))
    return caption if count else f"{trigger}, {caption}".removesuffix(", ")
