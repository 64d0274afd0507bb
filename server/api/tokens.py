"""vLLM's tokenizer routes, which evaluation harnesses use in place of a local tokenizer."""

import asyncio

from fastapi import APIRouter, Response
from pydantic import Field

from server.api.chat_request import ChatFields, ChatMessage
from server.api.fields import Body
from server.api.wire import json_response
from server.errors import ApiError
from server.job import RawPrompts
from server.pipeline import Pipeline


class TokenizeRequest(ChatFields):
    unsupported = {"chat_template": (), "return_token_strs": (False,)}

    model: str | None = None
    messages: list[ChatMessage] = Field([], min_length=1)
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[int]


def token_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        pipeline.resolve_name(body.model)
        if (body.prompt is None) != bool(body.messages):
            raise ApiError("Give either prompt or messages.", param="prompt")
        if body.prompt is None:
            [tokens] = await pipeline.tokenize(body.conversation(body.turns()), body.tool_use())
        else:
            raw = RawPrompts([body.prompt], add_special_tokens=body.add_special_tokens)
            [tokens] = await pipeline.tokenize(raw)
        limit = pipeline.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> Response:
        pipeline.resolve_name(body.model)
        pipeline.check_tokens("tokens", body.tokens)
        text = await asyncio.to_thread(pipeline.model.vocabulary.decode, body.tokens)
        return json_response({"prompt": text})

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        prompts = pipeline.model.prompts
        facts = {"chat_template": prompts.template, "model_max_length": pipeline.max_model_len}
        return json_response(prompts.named_tokens | facts)

    return router
