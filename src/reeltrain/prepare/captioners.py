"""Captioning models: local, or behind an OpenAI-compatible API."""

import base64
import io
import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from PIL import Image

from reeltrain.core.errors import ReeltrainError, first_line, is_url
from reeltrain.prepare.instructions import tidied

if TYPE_CHECKING:
    import torch

GPU_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY_VARIABLE = "REELTRAIN_CAPTIONER_KEY"
_MAX_TOKENS = 200
_TIMEOUT_SECONDS = 300
_PAUSES = (0.5, 2.0)
_LONGEST_PAUSE = 60.0
_LARGEST_ANSWER = 1 << 20


class CaptionFailed(ReeltrainError):
    """Captioning failed for one clip."""


class CaptionerDown(CaptionFailed):
    """Captioning failed, and would probably fail for the next clip too."""


class Captioner(ABC):
    name: str
    frames = 8
    workers = 0
    """Threads that may call `describe` at once."""

    def load(self) -> None:  # noqa: B027
        """Loads the model, only if there is work. Raises ReeltrainError."""

    @abstractmethod
    def describe(self, frames: Sequence[Image.Image], seconds: Sequence[float], prompt: str) -> str: ...


def open_captioner(name: str | None, served: str | None, device: str, local_rank: int) -> Captioner:
    if name and is_url(name):
        return RemoteCaptioner(name, served)
    from reeltrain.parallel.devices import find_device

    try:
        found = find_device(device, local_rank)
    except ReeltrainError as error:
        raise ReeltrainError(str(error).replace("train.device", "--device")) from error
    return LocalCaptioner(name or (CPU_MODEL if found.type == "cpu" else GPU_MODEL), found)


def _content(pictures: Sequence[dict[str, Any]], seconds: Sequence[float], prompt: str) -> list[dict[str, Any]]:
    """Builds a message of timestamped images, since few models and servers take a video."""
    parts = []
    for picture, second in zip(pictures, seconds, strict=True):
        parts += [{"type": "text", "text": f"<{second:.1f} seconds>"}] * (len(pictures) > 1) + [picture]
    return [*parts, {"type": "text", "text": prompt}]


class LocalCaptioner(Captioner):
    def __init__(self, name: str, device: "torch.device") -> None:
        self.name, self._device = name, device
        self.frames = 4 if device.type == "cpu" else 8

    def load(self) -> None:
        import torch
        from transformers import AutoModelForImageTextToText

        from reeltrain.encoders.pretrained import read_pretrained
        from reeltrain.model.weights.location import locate
        from reeltrain.parallel.devices import best_precision

        location = locate(self.name, "--captioner")
        precision = "fp32" if self._device.type == "cpu" else best_precision(self._device)
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        self._processor = _read_processor(str(location.path), self.name)
        self._model: Any = read_pretrained(AutoModelForImageTextToText, location, dtype)
        try:
            self._model.to(self._device).eval()
        except torch.OutOfMemoryError as error:
            raise ReeltrainError(
                f"--captioner: {self.name} does not fit in VRAM. Try Qwen/Qwen3-VL-2B-Instruct."
            ) from error

    def describe(self, frames: Sequence[Image.Image], seconds: Sequence[float], prompt: str) -> str:
        import torch

        messages = [{"role": "user", "content": _content([{"type": "image"}] * len(frames), seconds, prompt)}]
        # Tiling is for reading documents, and would multiply the work by up to 17.
        can_split = hasattr(self._processor.image_processor, "do_image_splitting")
        options = {"do_image_splitting": False} if can_split else {}
        try:
            text = self._processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            inputs = self._processor(
                text=[text], images=[list(frames)], add_special_tokens=False, return_tensors="pt", **options
            ).to(self._device, self._model.dtype)
            with torch.inference_mode():
                tokens = self._model.generate(
                    **inputs, max_new_tokens=_MAX_TOKENS, do_sample=False, repetition_penalty=1.05
                )
        except Exception as error:  # models raise all kinds of exceptions
            raise CaptionerDown(f"{self.name} failed: {first_line(error)}") from error
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        return tidied(self._processor.decode(answer, skip_special_tokens=True), cut_off=len(answer) >= _MAX_TOKENS)


def _read_processor(folder: str, name: str) -> Any:
    """Loads the processor without its video part, which would need torchvision."""
    from transformers import PROCESSOR_MAPPING, AutoConfig

    try:
        whole = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder, trust_remote_code=False))]
        parts = [part for part in whole.get_attributes() if part != "video_processor"]
        if "image_processor" not in parts:
            raise KeyError(name)
        for_pictures: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
        processor = for_pictures.from_pretrained(folder, trust_remote_code=False)
        if not processor.chat_template:
            raise KeyError(name)
    except ImportError as error:
        raise ReeltrainError(
            f"--captioner: {name} needs a package: {first_line(error)}. Try `pip install torchvision`."
        ) from error
    except (KeyError, AttributeError, TypeError, ValueError, OSError) as error:
        cause = "" if isinstance(error, KeyError) else f" ({first_line(error)})"
        raise ReeltrainError(
            f"--captioner: transformers cannot run {name} as a chat model that sees pictures{cause}. Name one such as "
            f"{GPU_MODEL}, or serve it and give its address."
        ) from error
    return processor


class RemoteCaptioner(Captioner):
    workers = 4

    def __init__(self, address: str, model: str | None) -> None:
        parts = urlsplit(address)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ReeltrainError(
                f"--captioner: give an address such as http://localhost:8000/v1, and any key in {KEY_VARIABLE}."
            )
        self._base = address.rstrip("/").removesuffix("/chat/completions") + "/v1" * (not parts.path.strip("/"))
        self.name = model or self._only_model()

    def _only_model(self) -> str:
        try:
            names = [str(model["id"]) for model in self._ask("models")["data"]]
        except (CaptionFailed, KeyError, TypeError) as error:
            raise ReeltrainError(
                f"--captioner: cannot list the models: {error}. Name one with --captioner-model."
            ) from error
        if len(names) != 1:
            raise ReeltrainError(
                f"{self._base} serves {len(names)} models. Name one with --captioner-model: {', '.join(names[:10])}"
            )
        return names[0]

    def describe(self, frames: Sequence[Image.Image], seconds: Sequence[float], prompt: str) -> str:
        pictures = []
        for frame in frames:
            frame.save(content := io.BytesIO(), "JPEG", quality=90)
            url = f"data:image/jpeg;base64,{base64.b64encode(content.getbuffer()).decode()}"
            pictures.append({"type": "image_url", "image_url": {"url": url}})
        # No limit on tokens and no temperature: servers differ in what they accept, and reasoning takes many.
        request = {"model": self.name, "messages": [{"role": "user", "content": _content(pictures, seconds, prompt)}]}
        answer = self._ask("chat/completions", request)
        try:
            choice = answer["choices"][0]
            return tidied(choice["message"]["content"], cut_off=choice.get("finish_reason") == "length")
        except (KeyError, IndexError, TypeError) as error:
            raise CaptionFailed(f"{self._base} gave no caption, but {json.dumps(answer)[:200]}") from error

    def _ask(self, path: str, body: object = None) -> Any:
        request = Request(
            f"{self._base}/{path}", json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        )
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        pauses = iter(_PAUSES)
        while True:
            pause = next(pauses, None)
            try:
                with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                    return json.loads(response.read(_LARGEST_ANSWER))
            except HTTPError as error:
                with error:
                    said = " ".join(error.read(300).decode(errors="replace").split())
                message = f"{self._base} answered {error.code}: {said.replace(key, '***') if key else said}"
                if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    raise CaptionerDown(f"{message}. Set {KEY_VARIABLE} to its key") from error
                is_busy = error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code > HTTPStatus.NOT_IMPLEMENTED
                if pause is None or not (is_busy or error.code == HTTPStatus.INTERNAL_SERVER_ERROR):
                    is_down = is_busy or error.code == HTTPStatus.NOT_FOUND
                    raise (CaptionerDown if is_down else CaptionFailed)(message) from error
                asked = error.headers.get("Retry-After", "")
                time.sleep(min(float(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause)
            except (OSError, HTTPException) as error:
                if pause is None or isinstance(error, TimeoutError):
                    raise CaptionerDown(
                        f"{self._base} does not answer ({getattr(error, 'reason', None) or first_line(error)})"
                    ) from error
                time.sleep(pause)
            except ValueError as error:
                raise CaptionFailed(f"{self._base} did not answer in JSON") from error
