"""Streamed chat requests, timed event by event."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import msgspec

# Sent with every request, since each server has defaults of its own.
SAMPLING = (("temperature", 0.7), ("top_k", 20), ("top_p", 0.8), ("repetition_penalty", 1.1))
SILENCE_LIMIT_S = 600  # a slow server may queue a request behind minutes of prefill


class BenchError(Exception):
    """The run cannot give a true figure."""


@dataclass(frozen=True)
class Prompt:
    system: str
    user: str


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Choice(msgspec.Struct):
    delta: Delta | None = None
    finish_reason: str | None = None


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: object = None


class Model(msgspec.Struct):
    id: str


class Models(msgspec.Struct):
    data: list[Model]


@dataclass(frozen=True)
class Reply:
    usage: Usage
    arrivals: list[float]  # seconds from sending the request to each piece of text; never empty
    text: str = ""


class Client:
    """Blocking, for one thread per stream.

    It may share its cores with the server, and under load urllib needs half the CPU of httpx.
    """

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise BenchError(f"{url}: the URL must start with http:// or https://")
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._api_key = api_key
        self.model = model or self._first_model()

    def chat(self, prompt: Prompt, max_tokens: int, **fields: object) -> Reply:
        """`fields` are added to the request, or replace its own."""
        body = {
            "model": self.model,
            "messages": [
                {"role": "system", "content": prompt.system},
                {"role": "user", "content": prompt.user},
            ],
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **dict(SAMPLING),
            **fields,
        }
        sent = time.perf_counter()
        with self._open("/chat/completions", msgspec.json.encode(body)) as response:
            return _read_stream(response, sent)

    def count_tokens(self, prompt: Prompt) -> int:
        return self.chat(prompt, 1).usage.prompt_tokens

    def _first_model(self) -> str:
        with self._open("/models") as response:
            models = msgspec.json.decode(response.read(), type=Models).data
        if not models:
            raise BenchError(f"{self.url}/models lists no model")
        return models[0].id

    @contextmanager
    def _open(self, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        """A successful response. Whatever fails, now or while it is read, is a BenchError."""
        url = self.url + path
        try:
            request = Request(url, body, {"Content-Type": "application/json"})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with urlopen(request, timeout=SILENCE_LIMIT_S) as response:
                yield response
        except HTTPError as error:
            with error:
                raise BenchError(f"{url} answered {error.code}: {_brief(error.read())}") from error
        except URLError as error:
            raise BenchError(f"cannot reach {url}: {error.reason}") from error
        except msgspec.DecodeError as error:
            raise BenchError(f"{url} sent a malformed reply: {error}") from error
        except (OSError, HTTPException, ValueError) as error:
            raise BenchError(f"the request to {url} failed: {error}") from error


def _read_stream(lines: Iterable[bytes], sent: float) -> Reply:
    decode = msgspec.json.Decoder(Chunk).decode
    arrivals: list[float] = []
    usage, finished, text = None, None, ""
    for line in lines:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        now = time.perf_counter() - sent
        chunk = decode(data)
        if chunk.error is not None:
            raise BenchError(f"the stream reported an error: {_brief(data)}")
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            delta = choice.delta
            if delta and (delta.content or delta.reasoning or delta.reasoning_content):
                arrivals.append(now)
                text += delta.content or ""
            if choice.finish_reason in ("error", "abort"):
                raise BenchError(f"the stream ended with finish_reason {choice.finish_reason!r}")
            if choice.finish_reason:
                finished = now
    if finished is None:
        raise BenchError("the stream ended before its reply was finished")
    if usage is None:
        raise BenchError("the stream had no usage: the server must support include_usage")
    # A reply may hold no text: an end token alone, or half a character.
    return Reply(usage, arrivals or [finished], text)


def _brief(body: bytes) -> str:
    return " ".join(body.decode(errors="replace").split())[:300]
