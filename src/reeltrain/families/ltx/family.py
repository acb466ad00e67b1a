from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from reeltrain.api.batch import Batch
from reeltrain.families.ltx.vae import LtxVae
from reeltrain.families.stock import DiffusersFamily

# From diffusers' names to the original's, which ComfyUI reads.
_NAMES = {"proj_in": "patchify_proj", "time_embed": "adaln_single", "norm_q": "q_norm", "norm_k": "k_norm"}
# Lightricks', as the example of diffusers' LTXPipeline gives it.
_NEGATIVE_PROMPT = "worst quality, inconsistent motion, blurry, jittery, distorted"


class LtxVideo(DiffusersFamily):
    name = "ltx-video"
    takes: ClassVar[Mapping[str, str]] = {"text": "LTX-Video"}
    network_class = "LTXVideoTransformer3DModel"
    pipeline_class = "LTXPipeline"
    released = "Lightricks/LTX-Video"
    vae_class = LtxVae
    text_length, text_width_key = 128, "caption_channels"
    text_sees_padding = True
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "data": {"frames": 121, "fps": 25, "max_pixels": 512 * 704},
        "objective": {"time_density": "logit_normal", "shift": 8.0},
        "sampling": {"steps": 50, "guidance": 3.0, "negative_prompt": _NEGATIVE_PROMPT},
    }

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        stride, (frames, height, width) = self.geometry.stride, noisy.shape[2:]
        seconds = stride.frames / batch.inputs["fps"].view(-1, 1, 1, 1, 1)
        tokens = network(
            noisy.flatten(2).mT,
            batch.inputs["text"],
            time * 1000,
            batch.inputs["text_mask"],
            frames,
            height,
            width,
            rope_interpolation_scale=(seconds, stride.height, stride.width),
        ).sample
        return tokens.mT.reshape(noisy.shape)

    def schedule_options(self, scheduler_config: Mapping[str, Any], steps: int, tokens: int) -> dict[str, Any]:
        return super().schedule_options(scheduler_config, steps, tokens) | {"sigmas": np.linspace(1, 1 / steps, steps)}

    def original_name(self, name: str) -> str:
        return ".".join(_NAMES.get(part, part) for part in name.split("."))
