"""Reading a scan and a question out of transformers' chat format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctvlp.errors import InputError, warn

_SCAN_KEYS = ("image", "path", "url", "volume")
_FORM = 'Write [{"role": "user", "content": [{"type": "image", "image": SCAN}, {"type": "text", "text": QUESTION}]}].'
_ASKS_FOR_A_REPORT = re.compile(
    r"(?:please )?(?:(?:write|draft|generate|give me) )?(?:(?:a|the) )?(?:(?:radiology|ct) )?(?:report|describe)"
    r"(?: (?:for|of|on))?(?: (?:this|the)(?: ct)?(?: scan| image| study)?)?(?:,? please)?[.!]?",
    re.IGNORECASE,
)


@dataclass
class Chat:
    """A conversation's latest scan, and its last message's `question`. That is None if it asks for the report."""

    messages: list[Mapping[str, Any]]
    scan: Any
    question: str | None

    def replied(self, result: dict[str, Any], whole: bool) -> dict[str, Any]:
        reply = result["generated_text"]
        text = [*self.messages, {"role": "assistant", "content": reply}] if whole else reply
        return {"input_text": self.messages, **result, "generated_text": text}


def is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]


def read_chat(messages: Any, prompt: str | None) -> Chat:
    """`prompt` is the instruction that the model was trained with."""
    is_complete = all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in messages)
    if not is_complete or messages[-1]["role"] != "user":
        raise InputError("each message of a chat needs a role and content, and the last must be the user's", _FORM)
    if any(message["role"] == "system" for message in messages):
        warn("A chat's system message has no effect: the model keeps the one that it was trained with.")
    scans: list[Any] = []
    for message in messages:
        if message["role"] == "user":
            text, given = _read_content(message["content"])
            scans = given or scans
    if len(scans) != 1:
        raise InputError(f"the chat asks about {len(scans)} scans, and the model reads one", _FORM)
    is_request = text in ("", prompt) or _ASKS_FOR_A_REPORT.fullmatch(text)
    return Chat(list(messages), scans[0], None if is_request else text)


def _read_content(content: Any) -> tuple[str, list[Any]]:
    """A message's text and its scans."""
    texts, scans = [], []
    for part in content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "image" | "volume"} if any(part.get(key) is not None for key in _SCAN_KEYS):
                scans.append(next(part[key] for key in _SCAN_KEYS if part.get(key) is not None))
            case _:
                raise InputError("a part of a chat's message is not text, and names no scan", _FORM)
    return " ".join(texts).strip(), scans
