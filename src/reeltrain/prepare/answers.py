"""Turns a captioner's answer into a caption, or says why it is none."""

import json
import re
from contextlib import suppress
from typing import Any

from reeltrain.core.errors import ReeltrainError


class CaptionFailed(ReeltrainError):
    """Captioning failed for one clip."""


class CaptionerDown(CaptionFailed):
    """Captioning failed, and would probably fail for the next clip too."""


_THOUGHT = r"(?:think(?:ing)?|thought|reason(?:ing)?|analysis)"
_REASONING_STARTS = re.compile(
    rf"[<\[\u25c1](?:\w+:)?{_THOUGHT}[>\]\u25b7]|<\|begin_of_thought\|>|<\|channel\|?>{_THOUGHT}", re.IGNORECASE
)
_UP_TO_ITS_END = re.compile(
    rf"^.*(?:[<\[\u25c1]/(?:\w+:)?{_THOUGHT}[>\]\u25b7]|<\|end_of_thought\|>|<\|channel\|>final|<channel\|>)",
    re.IGNORECASE | re.DOTALL,
)
# Some chat templates open the reasoning in the prompt, so that the answer has no tag.
_UNTAGGED_REASONING = re.compile(
    r"(?:(?:okay|ok|alright|hmm|so|got it|first)[,.] )*"
    r"(?:the user (?:wants|asks|is asking|has asked|asked)|let(?: me|'s) (?:think|analy[sz]e|look|see|break|start)"
    r"|(?:i|we) (?:need|have) to |thinking process)",
    re.IGNORECASE,
)
_BOXED = re.compile(
    r"<\|begin_of_box\|>(.*?)<\|end_of_box\|>|<(?:answer|caption)>(.*?)</(?:answer|caption)>", re.DOTALL
)
_MARKERS = re.compile(
    r"<[|\uff5c][^<>]{1,40}[|\uff5c]>|</?(?:s|eos|bos|pad|answer|caption|output|response|(?:start|end)_of_\w+)>"
    r"|\[/?INST\]|```\w*|\*\*|^[ \t]*#{1,6} +(?:[\w ]{0,20}(?:caption|description):?[ \t]*$)?|^[ \t]*-{3,}[ \t]*$|^> ",
    re.IGNORECASE | re.MULTILINE,
)
_MEDIUM = r"(?:video|image|picture|photo|clip|footage|frames)(?: clip)?"
_PREAMBLE = re.compile(
    r"^(?:(?:sure(?: thing)?|certainly|of course|okay|ok|absolutely|alright)[!,.:] ?"
    r"|here(?:'s| is| are) [^:.]{0,120}?(?:caption|description)s?\b[^:.]{0,120}[:.] ?|here you go[:!.] ?"
    rf"|(?:assistant|answer|(?:final |{_MEDIUM} )?(?:caption|description)): ?"
    rf"|based on (?:the|these) (?:provided )?{_MEDIUM}s?(?: provided)?, "
    rf"|(?:the|this|these) {_MEDIUM} (?:shows?|depicts?|features?|captures?) "
    rf"|in (?:the|this|these) {_MEDIUM},? (?:(?:we|i) can see )?)+",
    re.IGNORECASE,
)
_SIGN_OFF = re.compile(r"(?<=[.!?\"\u201d]) (?:let me know|would you like|i hope th|feel free to)\b.*", re.IGNORECASE)
_QUOTED = re.compile(r'["\u201c]([^"\u201c\u201d]*)["\u201d]')
_REFUSAL = re.compile(
    r"(?:unfortunately,? )?(?:(?:i'm |i am )(?:\w+ )?(?:sorry|afraid)|sorry(?:,|\.|!| but)"
    r"|(?:my )?apologies|i apologi[sz]e"
    r"|as an? (?:ai|language model|text)|i'm (?:just |only )?an? (?:ai|language model|text)"
    r"|i (?:can ?not|can't|won't|will not|must (?:decline|refuse)|(?:do not|don't) (?:see|have|feel|know))"
    r"|(?:i'm|i am|i was) (?:unable|not (?:able|allowed|comfortable|going to))"
    r"|(?:this|your|the) (?:request|content|image|video) (?:violates|goes against|(?:was|has been) (?:blocked|flagged))"
    r"|\u5f88?\u62b1\u6b49|\u5bf9\u4e0d\u8d77|\u6211(?:\u65e0\u6cd5|\u4e0d\u80fd)|\u7533\u3057\u8a33)",
    re.IGNORECASE,
)
_LAST_SENTENCE_END = re.compile(r"^.*(?:[.!?](?= |$)|[\u3002\uff01\uff1f])")


def tidied(answer: str, *, cut_off: bool) -> str:
    """Cleans an answer into one line. One that was `cut_off` ends at its last whole sentence. Raises CaptionFailed."""
    text = _UP_TO_ITS_END.sub("", answer)
    if _REASONING_STARTS.search(text) or _UNTAGGED_REASONING.match(text.strip().replace("\u2019", "'")):
        raise CaptionFailed(
            f"the answer {'was cut off in' if cut_off else 'holds only'} the model's reasoning. Raise the server's "
            "limit on tokens, or use a model that does not reason"
        )
    if boxed := _BOXED.search(text):
        text, cut_off = boxed[1] or boxed[2] or "", False
    text = whole = " ".join(_MARKERS.sub(" ", text.replace("**", "")).split())
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        text = " ".join(json.loads(text)["caption"].split())
    text = _SIGN_OFF.sub("", _PREAMBLE.sub("", text.replace("Here\u2019s", "Here's")))
    text = _PREAMBLE.sub("", quoted[1]) if (quoted := _QUOTED.fullmatch(text)) else text
    if any(_REFUSAL.match(each.replace("\u2019", "'")) for each in (whole, text)):
        raise CaptionFailed(f"the model refused: {whole[:120]!r}. Write this caption, or use another --captioner")
    if cut_off and (sentences := _LAST_SENTENCE_END.match(text)):
        text = sentences[0]
    return text[:1].upper() + text[1:] if text != answer.strip() and text.split(" ")[0] in ("a", "an", "the") else text


def caption_in(reply: Any) -> str:
    """Returns the caption in the reply of an OpenAI-compatible server. Raises CaptionFailed."""
    try:
        choice = reply["choices"][0]
        message, ending = choice.get("message") or {}, choice.get("finish_reason")
        pieces = content if isinstance(content := message.get("content") or "", list) else [content]
        parts: list[Any] = [{"text": part} if isinstance(part, str) else part for part in pieces]
        refusal = message.get("refusal") or "".join(part.get("refusal") or "" for part in parts)
        texts = [part["text"] for part in parts if part.get("type", "text") in ("text", "output_text")]
        text = "".join(each + " " * each.endswith((".", "!", "?")) for each in texts)
    except (AttributeError, KeyError, IndexError, TypeError) as error:
        raise CaptionFailed(f"the server gave no caption, but {json.dumps(reply)[:200]}") from error
    if refusal or str(ending).lower() in ("content_filter", "safety", "refusal", "prohibited_content", "sensitive"):
        cause = f"the model refused: {refusal!r:.120}" if refusal else "the server's content filter stopped the answer"
        raise CaptionFailed(f"{cause}. Write this caption, or use another --captioner")
    if ending in ("error", "abort"):
        raise CaptionFailed(f"the server broke off its answer with {ending!r}")
    caption = tidied(text, cut_off=ending == "length")
    if ending == "length" and not _LAST_SENTENCE_END.match(caption):
        raise CaptionFailed("the answer was cut off before one whole sentence. Raise the server's limit on tokens")
    return caption
