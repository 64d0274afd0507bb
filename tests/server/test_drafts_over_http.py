"""On real weights, a server with drafts answers exactly as one without."""

import pytest

from tests.support.checkpoints import SMOL
from tests.support.serving import running_server

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the dark forest."
SCHEMA = {
    "type": "object",
    "properties": {
        "favourite_animal": {"enum": ["red fox", "lazy dog"]},
        "reason": {"type": "string"},
    },
    "required": ["favourite_animal", "reason"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def plain_server():
    with running_server(SMOL, "--no-drafts") as server:
        yield server
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1},
        {"temperature": 1.2, "frequency_penalty": 1, "logprobs": True, "top_logprobs": 2},
        {"prediction": {"type": "content", "content": TEXT}, "min_tokens": 30, "top_k": 5},
        {"structured_outputs": {"json": SCHEMA}, "logprobs": True},
        {"structured_outputs": {"json": SCHEMA}, "top_k": 20},
    ],
)
def test_the_same_answer(smol_server, plain_server, fields):
    def answer(server):
        reply = server.chat(
            f"Repeat this: {TEXT}", seed=7, max_tokens=48, return_token_ids=True, **fields
        )
        return reply.json()["choices"]

    assert answer(smol_server) == answer(plain_server)


def test_a_draft_that_breaks_the_grammars_limits_costs_nothing(smol_server, plain_server):
    alternatives = " | ".join(f'"x{i}" "y" "{i}"' for i in range(2500))
    grammar = f'start: "so" "on" ("a" "z" "z" | "b" big)\nbig: {alternatives}'
    fields = {
        "structured_outputs": {"grammar": grammar},
        "prediction": {"type": "content", "content": "soonbx1y1"},
        "logit_bias": {"82": -100},  # "b"
        "temperature": 0,
    }
    for server in (plain_server, smol_server):
        assert server.chat(**fields).json()["choices"][0]["message"]["content"] == "soonazz"
