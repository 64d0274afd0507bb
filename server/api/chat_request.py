"""The body of POST /v1/chat/completions."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from engine.messages import MAX_TOP_LOGPROBS
from server.api.fields import MAX_CHOICES, Body, SamplingFields, Stops, StreamOptions
from server.errors import ApiError
from server.text.prompt import Message

# Fields of OpenAI's and vLLM's that would change the answer, with the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "documents": ([],),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "echo": (False,),
    "use_beam_search": (False,),
    "best_of": (1,),
    "cache_salt": (),
}


class Part(Body):
    type: str
    text: str = ""
    refusal: str = ""

    @field_validator("type")
    @classmethod
    def _is_text(cls, kind: str) -> str:
        if kind not in ("text", "refusal"):
            raise ValueError(f"this model reads only text, not {kind!r} parts")
        return kind


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = ""

    def for_template(self) -> dict[str, Any]:
        """Templates write the arguments as JSON, so a string would be encoded twice."""
        arguments = self.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = json.loads(arguments)
        return {"name": self.name, "arguments": arguments}


class ToolCall(Body):
    id: str = ""
    function: FunctionCall


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        list[Part] | None,
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part] | None),
    ] = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] = []
    function_call: FunctionCall | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role not in ("assistant", "tool", "function"):
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> Message:
        """Templates know neither the developer role, nor parts, nor null content."""
        message: Message = {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
            "content": "\n".join(part.text or part.refusal for part in self.content or ()),
            **self.model_dump(include={"name", "tool_call_id"}, exclude_none=True),
        }
        calls = [ToolCall(function=self.function_call)] if self.function_call else self.tool_calls
        if calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.for_template()}
                for call in calls
            ]
        return message


class ChatRequest(SamplingFields):
    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = []
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    return_token_ids: bool = False

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                reason = f"{name} is not supported by this server. Send the request without it."
                raise ApiError(reason, param=name, code="unsupported_parameter")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
