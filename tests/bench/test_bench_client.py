import socket

import pytest

from server.bench.client import BenchError, Client, Prompt, PromptDetails, Reply, Usage
from server.bench.results import Percentiles, percentiles, summarize

PROMPT = Prompt("Be kind.", "Hello")


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_any_form_of_the_url_finds_the_first_model(mock, suffix):
    assert Client(mock.url + suffix).model == "first"


def test_a_request_sets_sampling_and_lets_the_model_stop(mock):
    Client(mock.url, model="second").chat(PROMPT, 7)
    (body,) = mock.bodies
    assert [message["content"] for message in body.pop("messages")] == ["Be kind.", "Hello"]
    assert body == {
        "model": "second",
        "max_tokens": 7,
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0.7,
        "top_k": 20,
        "top_p": 0.8,
        "repetition_penalty": 1.1,
    }


@pytest.mark.parametrize(("tokens", "arrivals"), [(3, 3), (0, 1)])
def test_only_text_is_timed_or_else_the_end(mock, tokens, arrivals):
    mock.output_tokens = tokens
    reply = Client(mock.url).chat(PROMPT, 7)
    assert (reply.usage.completion_tokens, len(reply.arrivals)) == (tokens, arrivals)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda events: [*events[:-2], "[DONE]"], "no usage"),
        (lambda events: events[:2], "ended before"),
        (lambda events: [*events[:2], {"error": {"message": "on fire"}}, *events[2:]], "on fire"),
        (lambda events: [{"choices": [{"finish_reason": "abort"}]}, *events[-2:]], "abort"),
        (lambda events: ["{", *events], "malformed"),
        (lambda events: [*events[:-2], {"usage": {"prompt_tokens": 1}}], "completion_tokens"),
    ],
)
def test_a_bad_stream_is_an_error(mock, change, message):
    mock.spoil(change)
    with pytest.raises(BenchError, match=message):
        Client(mock.url).chat(PROMPT, 7)


def test_a_refusal_shows_its_status_and_body(mock):
    mock.api_key = "secret"
    with pytest.raises(BenchError, match="401: wrong key"):
        Client(mock.url, api_key="guess")


def test_a_server_without_models_is_an_error(mock):
    mock.models = ()
    with pytest.raises(BenchError, match="no model"):
        Client(mock.url)


def test_an_unreachable_server_is_an_error():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(BenchError, match="cannot reach"):
            Client(f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_a_url_needs_its_scheme(mock):
    with pytest.raises(BenchError, match="http://"):
        Client(mock.url.removeprefix("http://"))


def test_figures_count_tokens_from_usage_not_events():
    replies = [Reply(Usage(10, 30, PromptDetails(8)), [1, 2, 5]), Reply(Usage(20, 10), [3])]
    result = summarize("solo", 0, replies, wall_s=8)
    assert result.tokens_per_s == 5
    assert result.first_token_s == result.inter_token_s == Percentiles(1, 3, 3)
    assert (result.mean_prompt_tokens, result.mean_output_tokens) == (15, 20)
    assert result.mean_cached_tokens == 4


def test_what_was_not_seen_is_not_zero():
    result = summarize("solo", 0, [Reply(Usage(20, 1), [3])], wall_s=3)
    assert (result.inter_token_s, result.mean_cached_tokens) == (None, None)


def test_percentiles_are_nearest_ranks():
    assert percentiles(range(100, 0, -1)) == Percentiles(50, 90, 99)
