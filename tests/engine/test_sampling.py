"""The reference sampler against transformers and statistics, and the CPU's against it."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.reference.sampling import final_scores, sample
from engine.batch import NO_SAMPLE, Batch, Masks, Samples, SequenceTable, Tokens
from engine.messages import Request, Sampling
from engine.model.noise import noise_bits
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import load_backend

TOKEN_COUNT = 5003

samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-30, 1e-4, 0.3, 0.7, 1, 2]),
    top_k=st.sampled_from([0, 0, 1, 2, 20, 400, 5000, 2**31 - 1]),
    top_p=st.sampled_from([1, 1, 0, 1e-9, 0.3, 0.8, 0.99]),
    min_p=st.sampled_from([0, 0, 0.02, 0.5, 1]),
    repetition_penalty=st.sampled_from([1, 0.01, 0.8, 1.1, 100]),
    presence_penalty=st.sampled_from([0, -2, 1]),
    frequency_penalty=st.sampled_from([0, -2, 0.3]),
    logit_bias=st.dictionaries(
        st.sampled_from([0, 7, TOKEN_COUNT - 1]), st.sampled_from([-100, 3, 100])
    ),
    noise_key=st.integers(0, 2**63 - 1),
    top_logprobs=st.sampled_from([None, 0, 1, 20]),
)


def table_with(sampling, prompt, output=(), table=None):
    table = table or SequenceTable.empty(1, 64)
    table.set_sampling(0, Request(id=0, prompt=prompt, max_tokens=1, sampling=sampling))
    table.tokens[0, : len(prompt) + len(output)] = [*prompt, *output]
    return table


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(20, 0.8, 0), (500, 0.9, 0), (500, 1, 0.1), (50, 0.7, 0.3)]
)
def test_filters_match_transformers(top_k, top_p, min_p):
    logits = 3 * torch.randn(500, generator=torch.manual_seed(0))
    prompt = logits.topk(6).indices[::2].tolist() + logits.argmin()[None].tolist()
    sampling = Sampling(
        temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=1.3
    )
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )(torch.tensor([prompt]), logits[None].clone())[0]
    ours = final_scores(logits, table_with(sampling, prompt), 0, len(prompt) - 1)
    assert ours.isfinite().equal(theirs.isfinite())
    torch.testing.assert_close(ours.softmax(0), theirs.softmax(0))


def test_presence_and_frequency_count_only_the_output():
    sampling = Sampling(temperature=0, presence_penalty=0.5, frequency_penalty=2, logit_bias={3: 7})
    scores = final_scores(torch.zeros(4), table_with(sampling, [0, 0], [1, 2, 2]), 0, 4)
    assert scores.tolist() == [0, -2.5, -4.5, 7]


@pytest.mark.parametrize("varied", ["key", "high half of the key", "position"])
def test_draws_follow_the_softmax(varied):
    draws, probabilities = 200_000, torch.tensor([0.4, 0.3, 0.15, 0.1, 0.04, 0.01]).double()
    counter = torch.arange(draws)[:, None]
    key, position = {"key": (counter, 5), "position": (5, counter)}.get(varied, (counter << 32, 5))
    uniform = (noise_bits(key, position, torch.arange(6)).double() + 0.5) / 2**32
    tokens = (probabilities.log() - (-uniform.log()).log()).argmax(1)
    pairs = (6 * tokens[::2] + tokens[1::2]).bincount(minlength=36)  # neighbours are independent
    expected = probabilities.outer(probabilities).flatten() * draws / 2
    assert ((pairs - expected).square() / expected).sum() < 66.6  # chi-squared, 35 degrees, 0.1%


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("wide"), vocab_size=5100)
    backend, table = (
        load_backend("cpu", folder, token_count=TOKEN_COUNT),
        SequenceTable.empty(16, 64),
    )
    backend.prepare(table, 1)
    return backend, table


@settings(max_examples=300)
@given(sampling=samplings, seed=st.integers(0, 99))
def test_the_cpu_draws_what_the_reference_draws(cpu, sampling, seed):
    backend, table = cpu
    tokens = np.random.default_rng(seed).integers(12, size=20).tolist()
    table_with(sampling, tokens[:10], tokens[10:], table)
    bits = np.random.default_rng(seed).integers(2**32, size=(3, 157), dtype=np.uint32)
    bits[1, 1:] = bits[2] = 0  # few tokens, and none
    masks = Masks(np.array([-1] * 8 + [0, 1, 2, 1, 0]), bits.view(np.int32))
    batch = Batch(table, *(np.array([n]) for n in (0, 0, 20, 13)), [], masks)
    ours = backend.submit(batch)()
    expected = sample(torch.from_numpy(backend.logits(batch)), table, batch.sampled(), masks)

    assert ours.tokens.tolist() == expected.tokens.tolist()
    assert ours.tokens[:2].tolist() == tokens[8:10], "inside the prompt, nothing is drawn"
    assert (ours.tokens[9] < 32, ours.tokens[10]) == (True, NO_SAMPLE)
    ours, expected = (Samples(*(np.delete(a, 10, 0) for a in s)) for s in (ours, expected))
    if (width := sampling.top_logprobs) is not None:
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-5)
        np.testing.assert_allclose(
            ours.top_logprobs[:, :width], expected.top_logprobs[:, :width], atol=1e-5
        )
        assert (ours.top_tokens[:, :width] == expected.top_tokens[:, :width]).all()
        listed = ours.top_tokens[:, :width] == ours.tokens[:, None]
        assert (ours.top_logprobs[:, :width] == ours.logprobs[:, None])[listed].all()


def test_tied_tokens_stay_together():
    table = table_with(Sampling(top_k=1), [0])
    sampled = Tokens(np.zeros(60, int), np.arange(60))
    tokens = sample(torch.tensor([[1.0, 5, 0, 5]]).repeat(60, 1), table, sampled).tokens
    assert set(tokens) == {1, 3}
