"""Messages through the Anthropic SDK, over scripted tokens."""

import anthropic
import pytest
from pydantic import BaseModel

from tests.support.scripted import CONTEXT, FAIL

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>'
HI = [{"role": "user", "content": "Hi"}]


def ask(server, **fields):
    """The whole reply, after checking that the SDK joins the stream to the same."""
    fields = {"model": "m", "messages": HI, "max_tokens": 200, "extra_body": {"seed": 1}} | fields
    with server.anthropic.messages.stream(**fields) as stream:
        joined = stream.get_final_message()
    whole = server.anthropic.messages.create(**fields)

    def essence(reply):
        content = [b.text if b.type == "text" else (b.name, b.input) for b in reply.content]
        return content, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens

    assert essence(joined) == essence(whole)
    return whole


def test_text_and_its_endings(smol):
    smol.say("one two three")
    for fields, text, reason, stop in [
        ({}, "one two three", "end_turn", None),
        ({"max_tokens": 2}, "one two", "max_tokens", None),
        ({"stop_sequences": ["wo t"]}, "one t", "stop_sequence", "wo t"),
    ]:
        reply = ask(smol, **fields)
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
            text,
            reason,
            stop,
        )


def test_a_limit_past_the_context_ends_with_the_context(smol):
    smol.say("word " * 100)
    reply = ask(smol, messages=[{"role": "user", "content": "a " * (CONTEXT - 50)}])
    usage = reply.usage
    assert reply.stop_reason == "model_context_window_exceeded"
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == CONTEXT


def test_tools_round_trip(qwen):
    qwen.say(f"Wait.\n{CALL}\n{CALL}")
    reply = ask(qwen, tools=TOOLS)
    text, *calls = reply.content
    assert (text.text, reply.stop_reason) == ("Wait.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "東京"})] * 2

    before = qwen.prompt
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "sunny"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "busy", "is_error": True},
        {"type": "text", "text": "So?"},
    ]
    turns = [
        *HI,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
    ask(qwen, tools=TOOLS, messages=turns)
    assert qwen.prompt == (
        f"{before}Wait.\n{CALL}\n{CALL}<|im_end|>\n<|im_start|>user\n"
        "<tool_response>\nsunny\n</tool_response>\n<tool_response>\nError: busy\n</tool_response>"
        "<|im_end|>\n<|im_start|>user\nSo?<|im_end|>\n<|im_start|>assistant\n"
    )
    counted = qwen.anthropic.messages.count_tokens(model="m", tools=TOOLS, messages=turns)
    assert counted.input_tokens == len(qwen.prompt_tokens)


@pytest.mark.parametrize(
    ("choice", "script", "kinds"),
    [
        ({"type": "any", "disable_parallel_tool_use": True}, "No.", ["tool_use"]),
        ({"type": "tool", "name": "weather"}, f"{CALL}\n{CALL}", ["tool_use"]),
        ({"type": "none"}, CALL, ["text"]),
    ],
)
def test_tool_choice(smol, choice, script, kinds):
    smol.say(script)
    assert [block.type for block in ask(smol, tools=TOOLS, tool_choice=choice).content] == kinds


def test_the_sdks_parser(smol):
    class Place(BaseModel):
        city: str

    smol.say('{"city": "Oslo"} and more')
    reply = smol.anthropic.messages.parse(
        model="m", messages=HI, max_tokens=50, output_format=Place
    )
    assert reply.parsed_output == Place(city="Oslo")


def test_a_system_prompt_and_a_prefill(smol):
    texts = ["x-anthropic-billing-header: cch=123", "Be brief."]
    system = [{"type": "text", "text": text} for text in texts]
    ask(smol, system=system, messages=[*HI, {"role": "assistant", "content": "Well,"}])
    assert smol.prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\nWell,"
    )


def test_errors_have_anthropics_shape(smol):
    with pytest.raises(anthropic.NotFoundError) as caught:
        ask(smol, model="other")
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "not_found_error",
    )
    smol.say("Hello", FAIL)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask(smol)
