import json

import httpx
import pytest

from tests.support.checkpoints import SMOL

HELLO = [{"role": "user", "content": "Hello!"}]


def post(server, content):
    return httpx.post(f"{server.url}/v1/chat/completions", content=content, timeout=60)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 2**70}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2048}, "max_tokens"),
        ({"n": 10**6}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [1]}, "stop[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 1e30}}, "logit_bias.5"),
        ({"logit_bias": {"five": 1}}, "logit_bias.five"),
        ({"use_beam_search": True}, "use_beam_search"),
    ],
)
def test_the_field_is_named_before_any_stream(smol_server, fields, param):
    response = post(smol_server, json.dumps({"messages": HELLO, "stream": True} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert param in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'"\xff"', b"[" * 100_000], ids=lambda b: repr(b[:5])
)
def test_a_body_that_is_no_json_object(smol_server, body):
    response = post(smol_server, body)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


def test_a_long_prompt_is_refused_in_words_that_clients_know(smol_server):
    error = smol_server.chat("word " * 2100).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 2048 tokens")
    assert "exceeds the context window" in error["message"]
    assert "prompt is too long" in error["message"]


@pytest.mark.parametrize("name", ["gpt-4", "\ud83d"], ids=["plain", "half an emoji"])
def test_an_unknown_model_lists_the_served_ones(smol_server, name):
    response = post(smol_server, json.dumps({"messages": HELLO, "model": name}))
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert SMOL in response.json()["error"]["message"]


def test_an_unknown_route(smol_server):
    response = httpx.get(f"{smol_server.url}/v1/embeddings")
    assert (response.status_code, response.json()["error"]["message"]) == (
        404,
        "Not Found: GET /v1/embeddings",
    )


def test_half_an_emoji_reads_as_the_replacement_character(smol_server):
    def prompt(content):
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return post(smol_server, json.dumps(body | {"return_token_ids": True})).json()[
            "prompt_token_ids"
        ]

    assert prompt("Hi \ud83d") == prompt("Hi \ufffd")


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def parts(*content):
    return [{"role": "user", "content": list(content)}]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


VALID = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello!"},
    "/v1/responses": {"input": "Hello!"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    "/tokenize": {},
    "/detokenize": {},
}
CHAT, RAW, RESPONSES, MESSAGES, TOKENIZE, DETOKENIZE = VALID


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"tools": [tool('a"b')]}, "the name"),
        (CHAT, {"tools": [tool(), tool()]}, "different names"),
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        (CHAT, {"tools": [tool(parameters={"type": "string"}, strict=True)]}, "must be an"),
        (CHAT, {"tools": [tool(parameters=nested(600))]}, "nested too deeply"),
        (CHAT, {"tools": [tool()], "tool_choice": tool("g")}, "not among the tools"),
        (CHAT, {"tools": [tool()], "tool_choice": "always"}, "tool_choice must be"),
        (CHAT, {"tools": [tool()], "structured_outputs": {"regex": "a"}}, "only a JSON format"),
        (CHAT, {"tool_choice": "required"}, "there is no tool"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "not a variable"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "combined"),
        (CHAT, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        (CHAT, {"stop_token_ids": [49152]}, "not in the vocabulary"),
        (CHAT, {"messages": parts({"type": "input_audio"})}, "only text"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities is not supported"),
        (RAW, {"prompt": ""}, "no tokens"),
        (RAW, {"prompt": []}, "no tokens"),
        (RAW, {"prompt": [1.5]}, "give a string"),
        (RAW, {"prompt": [[1], [-1]]}, "not in the vocabulary"),
        (RAW, {"prompt": [2**70]}, "not in the vocabulary"),
        (RAW, {"prompt": ["a"] * 9, "n": 128}, "at most 1024"),
        (RAW, {"prompt": [1] * 500, "n": 128, "echo": True, "logprobs": 20}, "fewer prompts"),
        (RAW, {"suffix": "end"}, "no fill-in-the-middle"),
        (RAW, {"best_of": 2}, "best_of"),
        (RESPONSES, {"input": []}, "at least one"),
        (RESPONSES, {"input": [{"content": "x"}]}, "needs a role"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        (RESPONSES, {"input": parts({"type": "input_image"})}, "only text"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"max_output_tokens": 10**5}, "set max_output_tokens"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": parts({"type": "image"})}, "only text"),
        (
            MESSAGES,
            {"messages": parts({"type": "tool_result", "content": [{"type": "image"}]})},
            "only text",
        ),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0].type"),
        (TOKENIZE, {}, "either prompt or messages"),
        (DETOKENIZE, {"tokens": [-1]}, "not in the vocabulary"),
    ],
)
def test_every_dialect_says_what_is_wrong(smol, path, fields, words):
    response = smol.http.post(path, json=VALID[path] | fields | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]
    assert ("param" in error) == (path != MESSAGES)
