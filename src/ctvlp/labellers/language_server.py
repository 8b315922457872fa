"""A server with OpenAI's chat completions API, as a labeller."""

import ipaddress
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from ctvlp.errors import ModelError, warn
from ctvlp.labellers.base import Assertion
from ctvlp.labellers.language import ANSWERS, LanguageLabeller, Question, answer_begun_by, likeliest

KEY_VARIABLE = "OPENAI_API_KEY"
HOSTS_VARIABLE = "CTVLP_ALLOW_REMOTE"

_ADDRESS = re.compile(r"https?://|[\w.-]+:\d+(?:[/#]|$)", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"(?:[\w.-]+|\[[\da-f:.]+\])(?::\d{1,5})?", re.IGNORECASE | re.ASCII)
_TOO_LONG = re.compile(r"context|too long|too many tokens|max(?:imum)?[ _](?:\w+[ _])?len", re.IGNORECASE)
_THOUGHTS = re.compile(r"\A(?:.*</think>|\s*<think>.*)", re.DOTALL)
# The word must stand alone: "No idea" and "Yes/no" are no answers.
_ANSWER = re.compile(rf"""[\s*"'`]*(?:answer:[\s*"'`]*)?({"|".join(ANSWERS)})[ *"'`]*(?:$|[\n.!,;:(]| [-–—])""", re.I)
_REASONING_FIELDS = ("reasoning", "reasoning_content")
_ANSWER_TOKENS, _THINKING_TOKENS = 8, 2048
_OPTIONS = {"temperature": 0, "max_tokens": _ANSWER_TOKENS, "logprobs": True, "top_logprobs": 10}


class ServerLabeller(LanguageLabeller):
    """Asks a server such as vLLM, Ollama or `transformers serve`. The key, if it needs one, is $OPENAI_API_KEY.

    Args:
        source: Its address, as in `http://localhost:8000/v1`. `#NAME` at the end chooses a model.
        model: The model's name, if the address has none. By default the only one that the server lists.
        allow_remote: Send reports to an address that is not this machine. $CTVLP_ALLOW_REMOTE does so for the
            hosts that it lists.
        concurrency: The most requests at a time.
        timeout: Seconds to wait for one answer.
        retries: How often a request is repeated after a timeout, a rate limit or a server's error.
        max_report_bytes: A longer report is sent in pieces, since some servers cut a prompt without saying so.
        device: Not used.

    Example:
        >>> ServerLabeller("http://localhost:8000/v1").read(["Kein Pleuraerguss."], ["Pleural effusion"])
    """

    keeps_unread = False

    def __init__(
        self,
        source: str | None = None,
        *,
        model: str | None = None,
        allow_remote: bool = False,
        concurrency: int = 8,
        timeout: float = 120,
        retries: int = 6,
        max_report_bytes: int = 6000,
        device: Any = None,
    ) -> None:
        self.source, host, named = _parse_address(source or "")
        is_local = is_this_machine(host)
        if not (is_local or allow_remote or host in re.split(r"[\s,]+", os.environ.get(HOSTS_VARIABLE, "").lower())):
            remedy = (
                "Reports are patient data. If they may go there, pass --allow-remote to `ctvlp label` or "
                f"`ctvlp review`, or set {HOSTS_VARIABLE}={host} for any command."
            )
            raise ModelError("is not this machine, so nothing was sent", remedy, source=host)
        if not is_local and self.source.startswith("http:"):
            warn("is reached without encryption. Use https if it offers that.", source=host)
        self._client = _connect(self.source, is_local, timeout, retries)
        self.concurrency, self.max_report_bytes = concurrency, max_report_bytes
        self.model = model or named or self._only_model()
        is_repo_id = re.fullmatch(r"\w[\w.-]*/[\w.:-]+", self.model) and not os.path.exists(self.model)  # noqa: PTH110
        self.name = self.model if is_repo_id else re.split(r"[/\\]", self.model.rstrip("/\\"))[-1]
        self.identity = f"{self.source}#{self.model}"
        self._options: dict[str, Any] = _OPTIONS

    @classmethod
    def accepts(cls, source: str) -> bool:
        return bool(_ADDRESS.match(source.strip()))

    def ask(self, questions: Sequence[Question]) -> Iterator[Assertion | None]:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            with self._explaining_errors():
                yield from pool.map(self._ask_one, questions)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask_one(self, question: Question) -> Assertion | None:
        from openai import APIStatusError

        if len(question.report.encode(errors="replace")) > self.max_report_bytes:
            return None
        options, messages = self._options, [{"role": "user", "content": question.prompt()}]
        try:
            reply = self._client.chat.completions.create(model=self.model, messages=messages, **options)
        except APIStatusError as error:
            if error.status_code not in (400, 403, 413, 422):
                raise
            if error.code == "content_filter":  # it would stop every run at this report
                return Assertion.UNREAD
            if error.status_code == 413 or _TOO_LONG.search(error.message):
                return None
            taken = {name: value for name, value in options.items() if name.removeprefix("top_") not in error.message}
            if taken == options:
                raise
            self._options = taken  # not every model takes every option
            return self._ask_one(question)
        if not getattr(reply, "choices", None):
            raise ModelError("did not reply with a chat completion", "Check the address.", source=self.source)
        choice = reply.choices[0]
        is_cut = choice.finish_reason == "length"
        if is_cut and options.get("max_tokens") == _ANSWER_TOKENS:
            # It may reason before it answers. Where the chat template opens <think>, nothing in the reply shows that.
            self._options = options | {"max_tokens": _THINKING_TOKENS}
            return self._ask_one(question)
        content = getattr(choice.message, "content", None)
        content = content if isinstance(content, str) else ""
        text = _THOUGHTS.sub("", content).strip()
        has_reasoned = text != content.strip() or any(getattr(choice.message, name, None) for name in _REASONING_FIELDS)
        if is_cut and not has_reasoned and text.lower() not in ANSWERS:  # "No, wait" is only how its reasoning starts
            return Assertion.UNREAD
        return _read_answer(text, None if has_reasoned else getattr(choice.logprobs, "content", None))

    def _only_model(self) -> str:
        with self._explaining_errors():
            listed = getattr(self._client.models.list(), "data", None)
        names = [str(model.id) for model in listed or ()]
        if len(names) != 1:
            remedy = f"Choose one with --model, or end the address in #NAME. {', '.join(names[:10])}".strip()
            raise ModelError(f"lists {len(names)} models", remedy, source=self.source)
        return names[0]

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """The client's error is dropped, since a server may quote the key in it."""
        import openai

        try:
            yield
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            status = getattr(error, "status_code", 0)
            detail = " ".join(str(error).replace(self._client.api_key, "***").split())[:300]
            if status in (401, 403):
                cause, remedy = f"refused the key ({status})", f"Set {KEY_VARIABLE} to one that it takes."
            elif 300 <= status < 400:
                cause, remedy = "redirects elsewhere, and reports do not follow", "Give the server's final address."
            else:
                cause = f"gave no answer ({detail})"
                remedy = "Check the server, its address and the model's name. Run again to go on from here."
            raise ModelError(cause, remedy, source=self.source) from None


def is_this_machine(host: str) -> bool:
    """Judged by the name alone. Looking it up would already tell the network, and the answer could change."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _parse_address(source: str) -> tuple[str, str, str]:
    """The API's base URL, its host, and the model's name if it has one. No message quotes what may hold a key."""
    try:
        url = urlsplit(source.strip() if "://" in source else f"http://{source.strip()}")
        is_plain = url.scheme in ("http", "https") and _HOST_AND_PORT.fullmatch(url.netloc) and url.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or url.query:
        remedy = f"Write it as http://localhost:8000/v1, with no password or query. A key belongs in {KEY_VARIABLE}."
        raise ModelError("the server's address cannot be used", remedy)
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{url.scheme}://{url.netloc}{path}", url.hostname or "", unquote(url.fragment)


def _connect(url: str, is_local: bool, timeout: float, retries: int) -> Any:
    """The client retries with backoff and obeys Retry-After. It follows no redirect, and no proxy to this machine."""
    try:
        import openai
    except ImportError:
        raise ModelError("a server needs the openai package", "Run: pip install 'ctvlp[server]'") from None
    key = os.environ.get(KEY_VARIABLE, "").strip() or "no-key-is-set"
    if not re.fullmatch(r"[!-~]+", key):
        raise ModelError(f"{KEY_VARIABLE} holds a space or a character that no key has", "Copy the key again.")
    http = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not is_local)
    return openai.OpenAI(base_url=url, api_key=key, timeout=timeout, max_retries=retries, http_client=http)


def _read_answer(text: str, tokens: Any) -> Assertion:
    """By the first token's alternatives where the server gives them, and otherwise by the reply's first word."""
    word = _ANSWER.match(text)
    written = ANSWERS.get(word[1].lower(), Assertion.UNREAD) if word else Assertion.UNREAD
    if not tokens or not text or not text.startswith(tokens[0].token.strip()):  # they may be those of its reasoning
        return written
    if not word and answer_begun_by(tokens[0].token) is not None:
        return Assertion.UNREAD
    scored = likeliest((answer_begun_by(one.token), math.exp(one.logprob)) for one in tokens[0].top_logprobs or ())
    return written if scored == Assertion.UNREAD else scored
