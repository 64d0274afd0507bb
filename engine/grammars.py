"""Grammars over llguidance, compiled beside the engine's loop so that no step waits for one."""

import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.batch import Ints
from engine.messages import GRAMMAR_STACK_BYTES, FinishReason, GrammarTokenizer, Request

_CACHED_GRAMMARS = 128
_WORKERS = 2  # so that one slow grammar does not hold up the rest


class Matcher:
    """The scheduler's `Grammar`. llguidance does not raise: a matcher that fails stays failed."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fill_mask(self, mask: Ints) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            mask[:] = 0  # llguidance offers the end token, which would pass for a valid reply

    def advance(self, token: int) -> FinishReason | None:
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            return "error"
        return "stop" if self._matcher.is_stopped() else None

    def fork(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()


class GrammarCompiler:
    """Holds each request until its grammar is compiled. llguidance compiles without the GIL."""

    def __init__(self) -> None:
        self._workers = ThreadPoolExecutor(_WORKERS, "grammar")
        self._pending: dict[int, tuple[Request, Future[LLMatcher]]] = {}
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._start)

    @property
    def idle(self) -> bool:
        return not self._pending

    def load(self, tokenizer: GrammarTokenizer) -> None:
        threading.stack_size(GRAMMAR_STACK_BYTES)
        self._tokenizer = self._workers.submit(
            LLTokenizer, tokenizer.json, tokenizer.token_count, tokenizer.end_tokens
        )

    def add(self, request: Request) -> None:
        self._pending[request.id] = request, self._compiled(request.grammar)

    def abort(self, request_id: int) -> None:
        self._pending.pop(request_id, None)

    def take(self, seconds: float) -> Iterator[tuple[Request, Matcher | str]]:
        """Requests that are done, each with its matcher or the reason why it can have none."""
        if not self._pending:
            return
        futures = {future for _, future in self._pending.values()}
        done = wait(futures, seconds, FIRST_COMPLETED).done
        for request, future in [entry for entry in self._pending.values() if entry[1] in done]:
            del self._pending[request.id]
            error = future.exception()
            yield request, str(error) if error else Matcher(future.result().deep_copy())

    def _start(self, grammar: str) -> Future[LLMatcher]:
        return self._workers.submit(lambda: _compile(self._tokenizer.result(), grammar))


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    # Only a first step shows a grammar that matches nothing.
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    probe = matcher.deep_copy()
    if (token := int(bits.argmax())) not in tokenizer.eos_tokens:
        probe.consume_token(token)
    if probe.is_error():
        reason = probe.get_error().removesuffix("<non-verbose/>").strip()
        raise ValueError("it matches nothing" if reason == "NoExtensionBias" else reason)
    return matcher
