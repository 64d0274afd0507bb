"""The way in, for every dialect: a job is checked, and becomes requests to the engine."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count

from msgspec.structs import replace

from engine.messages import Request, Sampling
from server.engine_client import EngineClient, TokenStream
from server.errors import ApiError
from server.generation import Choice, Generation
from server.metrics import Metrics
from server.model import Model


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: list[int]
    sampling: Sampling
    arrived_at: float  # time.monotonic()
    max_tokens: int | None = None  # None: as many as the context has room for
    choices: int = 1
    seed: int | None = None
    stops: Sequence[str] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Pipeline:
    model: Model
    names: list[str]  # the first is the model's own, and the rest are aliases
    max_model_len: int
    engine: EngineClient
    metrics: Metrics
    _request_ids: "count[int]" = field(default_factory=count)

    def resolve_name(self, name: str | None) -> str:
        if name and name not in self.names:
            raise ApiError(
                f"The model {name!r} does not exist. This server has: {', '.join(self.names)}.",
                param="model",
                code="model_not_found",
                status=404,
            )
        return name or self.names[0]

    def start(self, job: Job) -> Generation:
        """Raises ApiError before anything is submitted."""
        max_tokens = self._output_limit(job)
        self._check_vocabulary(job)
        if not self.engine.alive:
            raise ApiError("The engine has stopped.", status=503)

        seed = secrets.randbits(64) if job.seed is None else job.seed
        changed = asyncio.Event()
        choices = []
        for index in range(job.choices):
            request = Request(
                id=next(self._request_ids),
                prompt=job.prompt,
                max_tokens=max_tokens,
                sampling=replace(job.sampling, noise_key=_noise_key(seed, index)),
                stop_tokens=frozenset() if job.ignore_eos else self.model.end_tokens,
            )
            stream = TokenStream(request, changed, job.arrived_at, counts_prompt=index == 0)
            choices.append(Choice(index, stream, self.model.vocabulary, job.stops))
        return Generation(choices, changed, self.engine, self.metrics)

    def _output_limit(self, job: Job) -> int:
        room, wanted = self.max_model_len - len(job.prompt), job.max_tokens or 1
        if wanted > room:
            remedy = "Shorten the input" if room < 1 else f"Set max_tokens to {room} or less"
            # LangChain and LiteLLM recognise an overflow by these very words.
            raise ApiError(
                f"This model's maximum context length is {self.max_model_len} tokens. The input of "
                f"{len(job.prompt)} tokens, with {wanted} for the answer, exceeds the context "
                f"window. {remedy}.",
                param="messages" if room < 1 else "max_tokens",
                code="context_length_exceeded",
            )
        return job.max_tokens or room

    def _check_vocabulary(self, job: Job) -> None:
        """Kernels index by token without a check of their own."""
        if not job.prompt:
            raise ApiError("The prompt has no tokens.", param="messages")
        limit = self.model.spec.token_count
        for param, tokens in (("messages", job.prompt), ("logit_bias", job.sampling.logit_bias)):
            for token in (min(tokens, default=0), max(tokens, default=0)):
                if not 0 <= token < limit:
                    reason = f"{param}: token {token} is not in the vocabulary of {limit} tokens."
                    raise ApiError(reason, param=param)


def _noise_key(seed: int, choice: int) -> int:
    return int.from_bytes(sha256(f"{seed} {choice}".encode()).digest()[:8]) >> 1
