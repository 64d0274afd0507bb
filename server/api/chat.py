"""OpenAI's Chat Completions."""

from fastapi import APIRouter, Request, Response

from server.api.chat_request import ChatRequest
from server.api.choices import ChoicesReply, logprob_entries
from server.api.transport import caller_of, respond
from server.api.wire import new_id
from server.generation import Generation, Piece
from server.pipeline import Pipeline
from server.text.calls import CallDelta
from server.text.conversation import Json
from server.text.decoding import Vocabulary


def chat_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
        name = pipeline.resolve_name(body.model)
        generation = await pipeline.start(body.job(), caller_of(request))
        reply = _Reply(body, name, generation, pipeline.model.vocabulary)
        return respond(generation, reply, body.stream)

    return router


class _Reply(ChoicesReply):
    def __init__(
        self, request: ChatRequest, model: str, generation: Generation, vocabulary: Vocabulary
    ) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        head = {"id": new_id("chatcmpl-"), "object": kind, "model": model}
        super().__init__(head, request, generation, vocabulary)
        self._request = request
        self._begun: set[int] = set()
        prompt = generation.choices[0].prompt
        self._prompt_ids = {"prompt_token_ids": prompt} if request.return_token_ids else {}

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [
            self._choice(piece) | {"message": _message(piece), "finish_reason": piece.finish_reason}
            for piece in pieces
        ]
        return self._body(choices) | self._prompt_ids

    def events(self, piece: Piece) -> bytes:
        request, chunks = self._request, b""
        if piece.index not in self._begun:
            # A chunk of its own: the SDK counts log-probabilities in the first one twice.
            opening = _marker(piece, {"role": "assistant", "content": ""})
            chunks += self._chunk(opening, **({} if self._begun else self._prompt_ids))
            self._begun.add(piece.index)
        if piece.text or request.logprobs or request.return_token_ids:
            chunks += self._chunk(self._choice(piece) | {"delta": {"content": piece.text}})
        for call in piece.calls:  # a chunk for each: some clients read only a chunk's first
            delta = {"tool_calls": [{"index": call.index} | _call(call)]}
            chunks += self._chunk(_marker(piece, delta))
        if piece.finish_reason:
            chunks += self._chunk(_marker(piece, {}, piece.finish_reason))
        return chunks

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.index, "logprobs": None, "finish_reason": None}
        if self._request.logprobs:
            content = logprob_entries(piece, self._vocabulary)
            choice["logprobs"] = {"content": content, "refusal": None}
        if self._request.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice

    def _usage(self) -> Json:
        if not self._request.prediction.content:
            return super()._usage()
        streams = [choice.stream for choice in self._generation.choices]
        details = {
            "accepted_prediction_tokens": sum(s.accepted_prediction_tokens for s in streams),
            "rejected_prediction_tokens": sum(s.rejected_prediction_tokens for s in streams),
        }
        return super()._usage() | {"completion_tokens_details": details}


def _message(piece: Piece) -> Json:
    message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
    if piece.calls:
        message |= {"content": piece.text or None, "tool_calls": list(map(_call, piece.calls))}
    return message


def _call(call: CallDelta) -> Json:
    """The id and the name are sent once, since the SDK joins repeated strings."""
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _marker(piece: Piece, delta: Json, finish_reason: str | None = None) -> Json:
    """A streamed choice that carries no tokens."""
    return {"index": piece.index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
