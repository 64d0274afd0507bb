"""Completions and the tokenizer routes. Scores are checked on real weights against transformers."""

import httpx
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import SMOL, smol_folder
from tests.support.scripted import CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of this route

TEXT = "The fox 🦊 crossed the river at dawn, and then it went home. " * 9


@pytest.fixture
def complete(smol_server):
    with openai.OpenAI(base_url=f"{smol_server.url}/v1", api_key="any", max_retries=0) as client:
        yield lambda prompt, **fields: client.completions.create(
            model=SMOL, prompt=prompt, **{"seed": 1} | fields
        )


def test_echo_scores_a_prompt_as_transformers_does_also_once_it_is_cached(complete):
    tokens = AutoTokenizer.from_pretrained(smol_folder()).encode(TEXT)
    model = AutoModelForCausalLM.from_pretrained(smol_folder(), dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    fields = {"echo": True, "logprobs": 2, "temperature": 0}
    [cold] = complete(TEXT, max_tokens=0, **fields).choices
    assert complete(tokens, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 128
    warm, short = complete([tokens, tokens[:1]], max_tokens=1, **fields).choices

    scores = cold.logprobs
    assert (cold.text, cold.finish_reason) == (TEXT, "length")
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    theirs = expected[range(len(tokens) - 1), tokens[1:]].tolist()
    assert scores.token_logprobs[1:] == pytest.approx(theirs, abs=0.3)
    assert warm.logprobs.token_logprobs[:-1] == scores.token_logprobs
    assert warm.logprobs.token_logprobs[-1] == pytest.approx(expected[-1].max().item(), abs=0.15)
    assert len(short.logprobs.token_logprobs) == 2
    columns = scores.tokens, scores.token_logprobs, scores.top_logprobs, scores.text_offset
    for token, value, top, offset in list(zip(*columns, strict=True))[1:]:
        assert (top[token], len(top) in (2, 3)) == (value, True)
        assert token.startswith("bytes:") or TEXT.startswith(token, offset)


def test_a_streamed_batch_joins_to_the_whole_and_to_its_parts(complete):
    prompts, fields = (
        ["One day", "def main("],
        {"n": 2, "logprobs": 0, "echo": True, "max_tokens": 6},
    )
    whole = complete(prompts, **fields)
    *chunks, last = complete(prompts, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.usage, whole.usage.completion_tokens) == (whole.usage, 24)
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [o for c in own for o in c.logprobs.text_offset] == choice.logprobs.text_offset
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
    assert [c.text for c in complete(prompts[1], **fields).choices] == [
        c.text for c in whole.choices[2:]
    ]


def test_a_cache_salt_keeps_prefixes_apart(complete):
    def cached(salt):
        reply = complete("salt " * 70, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in "aab"] == [0, 64, 0]


def create(server, prompt="Hi", **extras):
    return server.openai.completions.create(model="m", prompt=prompt, extra_body=extras)


def test_a_prompt_may_fill_the_context_if_it_is_only_scored(smol):
    smol.say("dropped")
    reply = create(smol, [5] * CONTEXT, max_tokens=0)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("", 0)
    with pytest.raises(openai.BadRequestError, match="exceeds the context window"):
        create(smol, [5] * (CONTEXT + 1), max_tokens=0)


def test_control_tokens_count_in_a_raw_prompt_but_not_around_a_gap(qwen):
    qwen.say("x = 1<|file_sep|>more")
    create(qwen, "<|im_end|>")
    assert qwen.prompt_tokens == [151645]
    [choice] = create(qwen, "a<|im_end|>", suffix="<|fim_middle|>b").choices
    assert qwen.prompt == "<|fim_prefix|>a<|im_end|><|fim_suffix|><|fim_middle|>b<|fim_middle|>"
    assert [token for token in qwen.prompt_tokens if token > 151642] == [151659, 151661, 151660]
    assert (choice.text, choice.finish_reason) == ("x = 1", "stop")


def test_vllms_ways_to_stop(smol):
    smol.say("one two one two three")
    [two] = smol.model.prompts.encode_text(" two")

    def text(**fields):
        return create(smol, **fields).choices[0].text

    assert text(stop_token_ids=[two]) == "one"
    assert text(stop_token_ids=[two], include_stop_str_in_output=True) == "one two"
    assert text(stop="tw", include_stop_str_in_output=True) == "one tw"
    assert text(stop="tw", min_tokens=2) == "one two one "
    assert (
        create(smol, min_tokens=9).usage.completion_tokens
        > 9
        > create(smol).usage.completion_tokens
    )


def test_the_tokenizer_routes(scripted):
    tokenizer = AutoTokenizer.from_pretrained(scripted.model.folder)
    text, messages = "Grüße<|im_end|>", [{"role": "user", "content": "Hi"}]

    def post(path, **body):
        return scripted.http.post(path, json=body).raise_for_status().json()

    tokens = tokenizer.encode(text)
    expected = {"count": len(tokens), "max_model_len": CONTEXT, "tokens": tokens}
    assert post("/tokenize", prompt=text) == expected
    assert post("/detokenize", tokens=tokens) == {"prompt": text}
    for options in ({"add_generation_prompt": False}, {"continue_final_message": True}):
        theirs = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        assert post("/tokenize", messages=messages, **options)["tokens"] == theirs
    info = scripted.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", tokenizer.chat_template)


def test_the_openapi_document_lists_every_dialect(smol_server):
    paths = httpx.get(f"{smol_server.url}/openapi.json").json()["paths"]
    assert {"/v1/completions", "/v1/messages", "/v1/responses", "/tokenize"} <= paths.keys()


def test_a_stream_has_the_sdks_types(smol):
    smol.say("one two")
    body = {"prompt": "Hi", "stream": True, "stream_options": {"include_usage": True}}
    text = smol.http.post("/v1/completions", json=body).text
    # The SDK uses a whole reply's type for chunks too, which has no room for this null.
    text = text.replace('"finish_reason":null', '"finish_reason":"length"')
    *events, done, _ = text.replace("data: ", "").split("\n\n")
    *chunks, last = map(openai.types.Completion.model_validate_json, events)
    assert ("".join(chunk.choices[0].text for chunk in chunks), done) == ("one two", "[DONE]")
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("stop", 3)
