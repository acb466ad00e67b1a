"""Sample prompts, each of which may have settings of its own, as `validation` and `sampling`."""

import re
from collections.abc import Mapping, Sequence

from reeltrain.migrate.flags import Draft

_OWN_KEYS = "validation.prompts."
_NEVER = 1_000_000  # validation.every cannot be null


def options_after(line: str, words: Mapping[str, str]) -> dict[str, str]:
    """Of `a cat --w 640`. `words` gives the key for each option."""
    prompt, *options = re.split(r"\s--(?=[A-Za-z])", line)
    pairs = (option.partition(" ") for option in options)
    return {"prompt": prompt.strip()} | {words.get(name.lower(), f"--{name}"): text.strip() for name, _, text in pairs}


def put_previews(draft: Draft, samples: Sequence[Draft]) -> None:
    """After `conditioning`. Each sample has its recipe keys, of which those of `validation.prompts` stay its own."""
    takes = ["image"] * any(
        key.startswith("conditioning.first_frame") and value is not False for key, value in draft.keys.items()
    )
    takes += ["last_image"] * bool(draft.keys.get("conditioning.first_frame.last"))
    needs = takes if "conditioning.first_frame.last" in draft.keys else []
    takes = takes + ["control"] * ("conditioning.control_video.dropout" in draft.keys)
    prompts = []
    for sample in samples:
        own = {key.removeprefix(_OWN_KEYS): value for key, value in sample.keys.items() if key.startswith(_OWN_KEYS)}
        if not own.keys() >= {*needs}:
            draft.note("Sample prompts without the images that this model needs are left out.")
            continue
        if unused := own.keys() - {"prompt", *takes}:
            draft.note("Images of sample prompts that this run does not train with are left out.")
        kept = {"prompt": ""} | {key: value for key, value in own.items() if key not in unused}
        prompts.append(kept if len(kept) > 1 else kept["prompt"])
    draft.put("validation.prompts", prompts)
    for key in dict.fromkeys(key for sample in samples for key in sample.keys if not key.startswith(_OWN_KEYS)):
        values = [sample.keys[key] for sample in samples if key in sample.keys]
        draft.put(key, values[0])
        if len(set(values)) > 1:
            outcome = "and each next prompt gets one more" if key == "validation.seed" else "for all of them"
            draft.note(f"The sample prompts differ in {key}. It is the first one's, {outcome}.")
    if draft.keys.get("sampling.guidance") == 1 and draft.keys.pop("sampling.negative_prompt", None):
        draft.note("The negative prompt is left out, since it has no effect at guidance 1.")
    if needs and draft.keys.get("sampling.frames") == 1:
        del draft.keys["sampling.frames"]
        draft.note("Samples get the clips' length, since a sample of one frame would be the given image.")


def put_intervals(draft: Draft, steps: int | None, epochs: int | None) -> None:
    draft.put("validation.every", steps or _NEVER)
    draft.put("validation.every_epochs", epochs or None)
