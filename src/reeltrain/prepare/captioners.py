"""Captioning models: local, or behind an OpenAI-compatible API."""

import base64
import io
import json
import logging
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from PIL import Image

from reeltrain.core.errors import ReeltrainError, first_line, is_url
from reeltrain.core.files import digest_of, write_text
from reeltrain.data.cache.config import default_folder
from reeltrain.prepare.answers import CaptionerDown, CaptionFailed, caption_in, tidied

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

GPU_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY_VARIABLE = "REELTRAIN_CAPTIONER_KEY"
_MAX_TOKENS = 200
_TIMEOUT_SECONDS = 300
_PAUSES = (0.5, 2.0)
_LONGEST_PAUSE = 60.0
_LARGEST_ANSWER = 1 << 20
_RATE_LIMIT_TRIES, _RATE_LIMIT_SECONDS = 30, 900.0
_NO_CREDIT = re.compile(r"insufficient_quota|insufficient (?:credit|balance|funds)", re.IGNORECASE)
_FILTERED = re.compile(r"content[ _-]?(?:filter|polic|management)|safety|moderation|inappropriate", re.IGNORECASE)
_FEWER_FRAMES = "If it takes fewer images in a request, lower --captioner-frames"
_REMEDIES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: f"Set {KEY_VARIABLE} to its key",
    HTTPStatus.FORBIDDEN: f"Set {KEY_VARIABLE} to its key",
    HTTPStatus.PAYMENT_REQUIRED: "Check the account's credit",
    HTTPStatus.BAD_REQUEST: _FEWER_FRAMES,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: _FEWER_FRAMES,
    HTTPStatus.UNPROCESSABLE_ENTITY: _FEWER_FRAMES,
}


class Captioner(ABC):
    name: str
    frames = 8
    workers = 0
    """Threads that may call `describe` at once."""
    has_given_up = False
    """Whether it is known that no further clip can be captioned."""

    def close(self) -> None:  # noqa: B027
        """Ends any waiting in other threads."""

    def load(self) -> None:  # noqa: B027
        """Loads the model, only if there is work. Raises ReeltrainError."""

    @abstractmethod
    def describe(self, frames: Sequence[Image.Image], seconds: Sequence[float], prompt: str) -> str: ...


def open_captioner(name: str, served: str, frames: int | None, device: str, local_rank: int) -> Captioner:
    captioner = RemoteCaptioner(name, served) if is_url(name) else _local_captioner(name, device, local_rank)
    captioner.frames = frames or captioner.frames
    return captioner


def approve_address(address: str) -> None:
    """Notes that this user has named the address. A dataset may come from anyone, and so may the one that it stores."""
    _base_of(address)
    with suppress(OSError):  # the next run then asks for it again
        write_text(_approval(address), "")


def is_approved(address: str) -> bool:
    return _approval(address).exists()


def _approval(address: str) -> Path:
    return default_folder() / "captioners" / digest_of(address)


def _base_of(address: str) -> str:
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
        raise ReeltrainError(
            f"--captioner: give an address such as http://localhost:8000/v1, and any key in {KEY_VARIABLE}."
        )
    return address.rstrip("/").removesuffix("/chat/completions") + "/v1" * (not parts.path.strip("/"))


def _local_captioner(name: str, device: str, local_rank: int) -> Captioner:
    from reeltrain.parallel.devices import find_device

    try:
        found = find_device(device, local_rank)
    except ReeltrainError as error:
        raise ReeltrainError(str(error).replace("train.device", "--device")) from error
    return LocalCaptioner((CPU_MODEL if found.type == "cpu" else GPU_MODEL) if name == "auto" else name, found)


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

    def __init__(self, address: str, model: str) -> None:
        self._base, self._closed = _base_of(address), threading.Event()
        self.name = model or self._only_model()

    def close(self) -> None:
        self._closed.set()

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
        return caption_in(self._ask("chat/completions", request))

    def _ask(self, path: str, body: object = None) -> Any:
        request = Request(
            f"{self._base}/{path}", json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        )
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        waited, failures = 0.0, 0
        for attempt in count(1):
            try:
                with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                    return json.loads(response.read(_LARGEST_ANSWER))
            except HTTPError as error:
                with error:
                    said = " ".join(error.read(2000).decode(errors="replace").split())
                shown = (said.replace(key, "***") if key else said)[:300]
                message = ". ".join(
                    filter(None, (f"{self._base} answered {error.code}: {shown}", _REMEDIES.get(error.code)))
                )
                asked = _retry_after(error.headers.get("Retry-After", ""))
                if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                    pause = min(2.0 ** (attempt - 2), _LONGEST_PAUSE) if asked is None else max(asked, 0.02 * attempt)
                    if attempt == _RATE_LIMIT_TRIES or waited + pause > _RATE_LIMIT_SECONDS or _NO_CREDIT.search(said):
                        self.has_given_up = True
                        raise CaptionerDown(message) from error
                    if pause >= _LONGEST_PAUSE / 4:
                        logger.info("%s limits the rate of requests. Waiting %.0f seconds.", self._base, pause)
                elif error.code < HTTPStatus.INTERNAL_SERVER_ERROR or failures == len(_PAUSES):
                    raise (CaptionFailed if _FILTERED.search(said) else CaptionerDown)(message) from error
                else:
                    pause, failures = _PAUSES[failures] if asked is None else min(asked, _LONGEST_PAUSE), failures + 1
            except (OSError, HTTPException) as error:
                if failures == len(_PAUSES) or isinstance(error, TimeoutError):
                    raise CaptionerDown(
                        f"{self._base} does not answer ({getattr(error, 'reason', None) or first_line(error)})"
                    ) from error
                pause, failures = _PAUSES[failures], failures + 1
            except ValueError as error:
                raise CaptionerDown(f"{self._base} did not answer in JSON") from error
            waited += pause
            if self._closed.wait(pause):
                break
        raise CaptionerDown("captioning was stopped")


def _retry_after(header: str) -> float | None:
    """Returns the seconds that a Retry-After header asks for, as a number or as a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", header.strip()):
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
