"""Chat completions on real weights, through the OpenAI SDK and a real socket."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import SMOL, smol_folder

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a story about a fox."}]


@pytest.fixture
def client(smol_server):
    with openai.OpenAI(base_url=f"{smol_server.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
def ask(client):
    def ask(messages=STORY, **fields):
        extra = {"return_token_ids": True} | fields.pop("extra_body", {})
        fields = {"max_tokens": 20, "seed": 1} | fields
        return client.chat.completions.create(
            model=SMOL, messages=messages, extra_body=extra, **fields
        )

    return ask


def text_of(reply):
    return reply.choices[0].message.content


def test_a_greedy_answer_is_transformers_own(ask):
    tokenizer = AutoTokenizer.from_pretrained(smol_folder())
    model = AutoModelForCausalLM.from_pretrained(smol_folder(), dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    theirs = model.generate(
        **prompt,
        do_sample=False,
        max_new_tokens=20,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = theirs.sequences[0, prompt.input_ids.shape[1] :].tolist()

    reply = ask(QUESTION, temperature=0, logprobs=True, top_logprobs=3)
    [choice] = reply.choices
    assert reply.prompt_token_ids == prompt.input_ids[0].tolist()
    assert choice.token_ids == tokens
    assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert choice.finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        prompt.input_ids.numel(),
        len(tokens),
    )
    for entry, logits in zip(choice.logprobs.content, theirs.logits, strict=True):
        expected = logits[0].log_softmax(0).topk(3).values.tolist()
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(expected, abs=0.15)
        assert (entry.token, entry.logprob) == (
            entry.top_logprobs[0].token,
            entry.top_logprobs[0].logprob,
        )


def test_the_stream_joins_to_the_whole_reply(client):
    fields = {
        "model": SMOL,
        "messages": STORY,
        "max_tokens": 20,
        "seed": 3,
        "n": 2,
        "logprobs": True,
    }
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        list(stream)
        joined = stream.current_completion_snapshot
    assert joined.usage == whole.usage
    assert whole.usage.completion_tokens == 40
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.finish_reason) == ("assistant", "length")
        assert ours.message.content == theirs.message.content
        assert ours.logprobs.content == theirs.logprobs.content


@pytest.mark.parametrize(
    "options",
    [{}, {"include_usage": True}, {"include_usage": True, "continuous_usage_stats": True}],
)
def test_the_wire_format(smol_server, options):
    ChatCompletion.model_validate(smol_server.chat(logprobs=True, top_logprobs=2).json())
    response = smol_server.chat(stream=True, stream_options=options, ignore_eos=True)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate_json(e.removeprefix("data: ")) for e in events]
    if options:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 8)
    assert {bool(chunk.usage) for chunk in chunks} == {"continuous_usage_stats" in options}
    assert [c.choices[0].delta.role for c in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_a_seed_repeats_alone_cached_and_in_a_crowd(ask):
    messages = [{"role": "user", "content": "Go on with this list: " + "one, two, three, " * 30}]
    cold = ask(messages, logprobs=True)
    with ThreadPoolExecutor(8) as pool:
        crowd = list(pool.map(lambda seed: ask(messages, seed=seed % 4, logprobs=True), range(8)))
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert crowd[1].usage.prompt_tokens_details.cached_tokens == 192
    assert cold.choices == crowd[1].choices == crowd[5].choices != crowd[2].choices


def test_without_a_seed_answers_vary(ask):
    assert text_of(ask(seed=None, temperature=2)) != text_of(ask(seed=None, temperature=2))


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0},
        {"extra_body": {"top_k": 1}},
        {"extra_body": {"min_p": 1}},
        {"temperature": 1e-30},
    ],
)
def test_the_narrowest_filters_are_greedy(ask, fields):
    assert text_of(ask(**fields)) == text_of(ask(temperature=0)) != text_of(ask())


@pytest.mark.parametrize(
    "fields",
    [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"extra_body": {"repetition_penalty": 2}}],
)
def test_penalties_lessen_repetition(ask, fields):
    def distinct(**fields):
        return len(set(ask(temperature=0, max_tokens=60, **fields).choices[0].token_ids))

    assert distinct(**fields) > distinct()


def test_logprobs_are_taken_before_the_bias(ask):
    [choice] = ask(logit_bias={"1234": 100}, max_tokens=2, logprobs=True).choices
    assert choice.token_ids == [1234, 1234]
    assert choice.logprobs.content[0].logprob < -5


def test_ignore_eos_and_both_limits(ask):
    reply = ask(
        QUESTION,
        temperature=0,
        max_tokens=None,
        max_completion_tokens=30,
        extra_body={"ignore_eos": True},
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (30, "length")


def test_a_stop_string_ends_the_text_before_it(ask):
    text = text_of(ask())
    stop = text[20:31]
    reply = ask(stop=["never \0 there", stop])
    assert (text_of(reply), reply.choices[0].finish_reason) == (text[:20], "stop")
    assert reply.usage.completion_tokens < 20
    assert (
        "".join(c.choices[0].delta.content or "" for c in ask(stop=stop, stream=True)) == text[:20]
    )
    assert text_of(ask(stop=text[-3:] + "\0")) == text, "what was held back is sent at the end"


def test_roles_and_parts_are_normalised(ask):
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]
    given = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\nthere"}]
    assert ask(given, max_tokens=1).prompt_token_ids == ask(plain, max_tokens=1).prompt_token_ids


def test_nulls_and_unknown_fields_are_accepted(smol_server):
    nulls = dict.fromkeys(["model", "n", "stop", "stream", "stream_options", "logprobs", "tools"])
    reply = smol_server.chat(
        seed=1, user="me", novel={"a": 1}, response_format={"type": "text"}, **nulls
    )
    assert reply.json()["choices"] == smol_server.chat(seed=1).json()["choices"]


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "application/json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_bodies_as_people_send_them(smol_server, content_type, encoding):
    body = {"messages": [{"role": "user", "content": "Grüße"}], "max_tokens": 8, "seed": 1}
    reply = httpx.post(
        f"{smol_server.url}/v1/chat/completions",
        content=json.dumps(body, ensure_ascii=False).encode(encoding),
        headers={"content-type": content_type},
    )
    assert reply.json()["choices"] == smol_server.chat("Grüße", seed=1).json()["choices"]


def test_models_are_listed_with_an_alias(client):
    models = client.models.list().data
    assert [model.id for model in models] == [SMOL, "SmolLM2-135M-Instruct"]
    assert client.models.retrieve(SMOL).max_model_len == 2048
    reply = client.chat.completions.create(model=models[1].id, messages=STORY, max_tokens=1)
    assert reply.model == models[1].id


def test_a_prediction_supplies_drafts_and_changes_nothing(smol):
    text = "The quick brown fox jumps over the lazy dog, and then it runs far away from here."
    smol.say(text)

    def counts(prediction):
        reply = smol.openai.chat.completions.create(
            model="m", messages=STORY, prediction={"type": "content", "content": prediction}
        )
        assert text_of(reply) == text
        details = reply.usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    (accepted, rejected), (fewer, wrong) = counts(text), counts(text.replace("lazy", "old"))
    assert accepted > fewer > rejected == 0 < wrong
