"""Anthropic's Messages."""

import json
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from server.api.error_shapes import anthropic_error
from server.api.messages_request import CountRequest, MessagesRequest
from server.api.transport import caller_of, respond
from server.api.wire import named_event, new_id
from server.errors import ApiError
from server.generation import Generation, Piece
from server.pipeline import Pipeline
from server.text.calls import CallDelta
from server.text.conversation import Json


def message_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages")
    async def create_message(body: MessagesRequest, request: Request) -> Response:
        name = pipeline.resolve_name(body.model)
        generation = await pipeline.start(body.job(), caller_of(request))
        return respond(generation, _Reply(body, name, generation), body.stream)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountRequest) -> dict[str, int]:
        pipeline.resolve_name(body.model)
        [tokens] = await pipeline.tokenize(body.input(), body.tool_use())
        return {"input_tokens": len(tokens)}

    return router


class _Reply:
    def __init__(self, request: MessagesRequest, model: str, generation: Generation) -> None:
        self._max_tokens = request.max_tokens
        self._generation = generation
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._begun = False
        self._index = -1  # of the open block

    def whole(self, pieces: list[Piece]) -> Json:
        [piece] = pieces
        content = [_text_block(piece.text)] if piece.text else []
        content += (_call_block(call) | {"input": _input(call)} for call in piece.calls)
        return self._message(content) | self._ending(piece)

    def events(self, piece: Piece) -> bytes:
        return b"".join(map(named_event, self._events(piece)))

    def closing(self) -> bytes:
        return named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> bytes:
        return named_event(anthropic_error(error))

    def _events(self, piece: Piece) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            opening = self._message([]) | {"stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": opening}
        if piece.text:
            if self._index < 0:
                yield from self._open(_text_block(""))
            yield self._delta({"type": "text_delta", "text": piece.text})
        for call in piece.calls:
            if call.name:
                yield from self._open(_call_block(call))
            yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})
        if piece.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._ending(piece), "usage": self._usage()}

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._index >= 0:
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, content: list[Json]) -> Json:
        return self._head | {"content": content, "usage": self._usage()}

    def _ending(self, piece: Piece) -> Json:
        stop = self._generation.choices[0].reader.stop
        if piece.finish_reason == "length":
            reached = self._generation.usage.output_tokens == self._max_tokens
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        elif piece.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _call_block(call: CallDelta) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": {}}


def _input(call: CallDelta) -> object:
    try:
        return json.loads(call.arguments)
    except ValueError:  # cut off, as the stop reason says
        return {}
