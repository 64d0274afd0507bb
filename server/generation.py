"""One request on its way out: its choices' tokens, turned into pieces of text."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal

from engine.messages import Logprobs
from server.engine_client import EngineClient, TokenStream
from server.errors import ApiError
from server.metrics import Metrics
from server.text.decoding import TextDecoder, Vocabulary
from server.text.stops import StopScanner


@dataclass(slots=True)
class Piece:
    """What one choice has added. A reader that lags gets fewer and larger pieces."""

    index: int
    text: str
    tokens: list[int]
    logprobs: list[Logprobs]  # one for each token, or none
    finish_reason: Literal["stop", "length"] | None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Choice:
    """Reads one token stream as text, up to a stop string."""

    def __init__(
        self, index: int, stream: TokenStream, vocabulary: Vocabulary, stops: Sequence[str]
    ) -> None:
        self.index = index
        self.stream = stream
        self.tokens_read = 0
        self._decoder = TextDecoder(vocabulary)
        self._scanner = StopScanner(stops)

    def read(self) -> Piece | None:
        """What is new since the last call, if anything."""
        stream, scanner, start = self.stream, self._scanner, self.tokens_read
        text = ""
        for token in stream.tokens[start:]:
            self.tokens_read += 1
            if token not in stream.request.stop_tokens:
                text += scanner.push(self._decoder.push(token))
            if scanner.matched:
                break
        reason = "stop" if scanner.matched else stream.finish_reason
        if reason == "error" or (reason is None and self.tokens_read == start):
            return None
        if reason and not scanner.matched:
            text += scanner.push(self._decoder.flush()) + scanner.flush()
        new = slice(start, self.tokens_read)
        return Piece(self.index, text, stream.tokens[new], stream.logprobs[new], reason)


class Generation:
    """Whoever receives it must `close()` it, on every way out."""

    def __init__(
        self, choices: list[Choice], changed: asyncio.Event, engine: EngineClient, metrics: Metrics
    ) -> None:
        self._choices = choices
        self._open = {choice.index: choice for choice in choices}
        self._changed = changed
        self._engine = engine
        self._metrics = metrics
        for choice in choices:
            engine.submit(choice.stream)

    @property
    def usage(self) -> Usage:
        """Of the pieces given out so far."""
        prompts = [choice.stream for choice in self._choices if choice.stream.counts_prompt]
        return Usage(
            prompt_tokens=sum(len(stream.request.prompt) for stream in prompts),
            cached_tokens=sum(stream.cached_tokens for stream in prompts),
            output_tokens=sum(choice.tokens_read for choice in self._choices),
        )

    async def pieces(self) -> AsyncIterator[Piece]:
        while self._open:
            await self._changed.wait()
            self._changed.clear()
            for choice in list(self._open.values()):
                if piece := choice.read():
                    if piece.finish_reason:
                        self._end(choice, piece.finish_reason)
                    yield piece
                elif choice.stream.finish_reason == "error":
                    self._end(choice, "error")
                    raise self._failure()

    async def joined(self) -> list[Piece]:
        """One piece for each choice, in order."""
        wholes = [Piece(choice.index, "", [], [], None) for choice in self._choices]
        async for piece in self.pieces():
            whole = wholes[piece.index]
            whole.text += piece.text
            whole.tokens += piece.tokens
            whole.logprobs += piece.logprobs
            whole.finish_reason = piece.finish_reason
        return wholes

    def close(self) -> None:
        """Frees whatever still runs. It may be called again."""
        for choice in list(self._open.values()):
            self._end(choice, "abort")

    def _end(self, choice: Choice, reason: str) -> None:
        del self._open[choice.index]
        self._engine.abort(choice.stream)
        seconds = time.monotonic() - choice.stream.arrived_at
        self._metrics.observe_end(reason, choice.tokens_read, seconds)

    def _failure(self) -> ApiError:
        if self._engine.alive:
            return ApiError("The model's output was not finite for this request.", status=500)
        return ApiError("The engine stopped before the answer was complete.", status=503)
