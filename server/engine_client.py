"""Requests in the engine, and the delivery of each step's report to them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.messages import Abort, FinishReason, Logprobs, Request, StepReport, ToEngine
from server.metrics import Metrics

_REST_PER_READER = 100e-6  # seconds; about twice what an event costs
_READERS_WITHOUT_REST = 16


@dataclass(slots=True)
class TokenStream:
    """All that the engine has sent for one request. `changed` is set soon after an addition."""

    request: Request
    changed: asyncio.Event
    arrived_at: float
    counts_prompt: bool  # false for the further choices of one prompt
    submitted_at: float = field(default_factory=time.monotonic)
    last_token_at: float = 0.0
    cached_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    grammar_verdict: str | None = None  # see `StepReport.compiled`


class EngineClient:
    def __init__(self, send: Callable[[ToEngine], None], metrics: Metrics) -> None:
        self.send = send
        self._metrics = metrics
        self._streams: dict[int, TokenStream] = {}
        self._unwoken: set[asyncio.Event] = set()  # of readers with new tokens
        self._resting = False
        self.alive = True

    def submit(self, stream: TokenStream) -> None:
        self._streams[stream.request.id] = stream
        self.send(stream.request)

    def abort(self, stream: TokenStream) -> None:
        """Does nothing for a stream that has ended."""
        if self._streams.pop(stream.request.id, None):
            self.send(Abort(stream.request.id))

    def deliver(self, report: StepReport) -> None:
        """A report may still name streams that were aborted."""
        streams, metrics, now = self._streams, self._metrics, time.monotonic()
        metrics.observe_step(report)
        for request_id, cached_tokens in report.started.items():
            if stream := streams.get(request_id):
                stream.cached_tokens = cached_tokens
                metrics.queue_time.observe(max(report.began_at - stream.submitted_at, 0))
                if stream.counts_prompt:
                    metrics.observe_prompt(len(stream.request.prompt), cached_tokens)
        previous_at = []  # nearly all the same, so each distinct gap is observed once
        for request_id, token in zip(report.ids, report.tokens, strict=True):
            if stream := streams.get(request_id):
                if stream.tokens:
                    previous_at.append(stream.last_token_at)
                else:
                    metrics.first_token.observe(now - stream.arrived_at)
                    stream.changed.set()
                stream.last_token_at = now
                stream.tokens.append(token)
                self._unwoken.add(stream.changed)
        if not self._resting:
            self._wake_readers()
        for then, times in Counter(previous_at).items():
            metrics.inter_token.observe(now - then, times)
        for request_id, logprobs in report.logprobs.items():
            if stream := streams.get(request_id):
                stream.logprobs += logprobs
        for request_id, (accepted, rejected) in report.predicted.items():
            if stream := streams.get(request_id):
                stream.accepted_prediction_tokens += accepted
                stream.rejected_prediction_tokens += rejected
        for request_id, verdict in report.compiled.items():
            if stream := streams.get(request_id):
                stream.grammar_verdict = verdict
                stream.changed.set()
        for request_id, reason in report.finished.items():
            self._finish(request_id, reason)

    def fail_all(self) -> None:
        self.alive = False
        for request_id in list(self._streams):
            self._finish(request_id, "error")

    def _wake_readers(self) -> None:
        """Then rests, so that steps faster than events can be sent give larger events."""
        self._resting = len(self._unwoken) > _READERS_WITHOUT_REST
        if self._resting:
            rest = len(self._unwoken) * _REST_PER_READER
            asyncio.get_running_loop().call_later(rest, self._wake_readers)
        while self._unwoken:
            self._unwoken.pop().set()

    def _finish(self, request_id: int, reason: FinishReason) -> None:
        if stream := self._streams.pop(request_id, None):
            stream.finish_reason = reason
            stream.changed.set()
