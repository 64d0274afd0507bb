"""OpenAI's Chat Completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response

from server.api.chat_request import ChatRequest
from server.api.openai_errors import error_body
from server.api.transport import EventStream, WholeReply, event
from server.errors import ApiError
from server.generation import Generation, Piece
from server.pipeline import Job, Pipeline
from server.text.decoding import Vocabulary

Json = dict[str, Any]


def chat_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatRequest) -> Response:
        arrived_at = time.monotonic()
        name = pipeline.resolve_name(body.model)
        body.refuse_unsupported()
        messages = [message.for_template() for message in body.messages]
        top_logprobs = body.top_logprobs if body.logprobs else None
        job = Job(
            prompt=await asyncio.to_thread(pipeline.model.prompts.encode_chat, messages),
            sampling=body.sampling(pipeline.model.default_sampling, top_logprobs),
            arrived_at=arrived_at,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            choices=body.n,
            seed=body.seed,
            stops=body.stop,
            ignore_eos=body.ignore_eos,
        )
        generation = pipeline.start(job)
        reply = _Reply(body, name, job.prompt, generation, pipeline.model.vocabulary)
        if body.stream:
            return EventStream(generation, reply.chunks())
        return WholeReply(generation, reply.whole)

    return router


class _Reply:
    def __init__(
        self,
        request: ChatRequest,
        model: str,
        prompt: list[int],
        generation: Generation,
        vocabulary: Vocabulary,
    ) -> None:
        self._request = request
        self._generation = generation
        self._vocabulary = vocabulary
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_ids = {"prompt_token_ids": prompt} if request.return_token_ids else {}

    async def whole(self) -> Json:
        choices = [
            self._choice(piece)
            | {"message": {"role": "assistant", "content": piece.text, "refusal": None}}
            | {"finish_reason": piece.finish_reason}
            for piece in await self._generation.joined()
        ]
        return self._head | {"choices": choices, "usage": self._usage()} | self._prompt_ids

    async def chunks(self) -> AsyncIterator[bytes]:
        """Nothing is sent before the first token, since benchmarks time the first chunk."""
        request, begun = self._request, set[int]()
        try:
            async for piece in self._generation.pieces():
                chunks = b""
                if piece.index not in begun:
                    # A chunk of its own: the SDK counts log-probabilities in the first one twice.
                    opening = _marker(piece, {"role": "assistant", "content": ""})
                    chunks += self._chunk(opening, **({} if begun else self._prompt_ids))
                    begun.add(piece.index)
                if piece.text or request.logprobs or request.return_token_ids:
                    chunks += self._chunk(self._choice(piece) | {"delta": {"content": piece.text}})
                if piece.finish_reason:
                    chunks += self._chunk(_marker(piece, {}, piece.finish_reason))
                if chunks:
                    yield chunks
        except ApiError as error:
            # To the SDK a stream that merely ends looks complete.
            yield event(error_body(error))
            return
        usage = b""
        if request.stream_options.include_usage:
            usage = event(self._head | {"choices": [], "usage": self._usage()})
        yield usage + b"data: [DONE]\n\n"

    def _chunk(self, choice: Json, **extra: Any) -> bytes:
        chunk = {**self._head, "choices": [choice], **extra}
        options = self._request.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return event(chunk)

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.index, "logprobs": None, "finish_reason": None}
        if self._request.logprobs:
            content = [
                self._logprob(token, scores.chosen)
                | {"top_logprobs": list(map(self._logprob, scores.top_tokens, scores.top_values))}
                for token, scores in zip(piece.tokens, piece.logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": content, "refusal": None}
        if self._request.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _logprob(self, token: int, value: float) -> Json:
        spelling = self._vocabulary.spelling(token)
        return {"token": spelling.decode(errors="replace"), "logprob": value, "bytes": [*spelling]}

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def _marker(piece: Piece, delta: Json, finish_reason: str | None = None) -> Json:
    """A streamed choice that carries no tokens."""
    return {"index": piece.index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
