"""How to sample a distilled model in ComfyUI, which reads no settings from its file. The web page says it too."""

import math
from collections.abc import Mapping
from typing import Any


def comfyui_settings(sampling: Mapping[str, Any]) -> str:
    """Returns a sentence for a recipe's `sampling` keys, which must have `sigmas`."""
    sigmas = sampling["sigmas"]
    steps, listed = len(sigmas), ", ".join(f"{level:.4g}" for level in [*sigmas, 0])
    shift = sigmas[1] / (steps - 1) / (1 - sigmas[1]) if sigmas[1:] else 1.0
    unshifted = (level / (shift - (shift - 1) * level) for level in sigmas)
    is_simple = all(math.isclose(level, 1 - done / steps, abs_tol=5e-3) for done, level in enumerate(unshifted))
    spacing = f"the scheduler `simple` at shift {shift:.3g}, or " * (is_simple and steps > 1) + f"the sigmas {listed}"
    sampler = sampling["scheduler"] if sampling["scheduler"] != "auto" else "euler"
    cfg = str(sampling["guidance"]).removesuffix(".0")
    return f"In ComfyUI, use steps {steps}, cfg {cfg}, the sampler `{sampler}`, and {spacing}."
