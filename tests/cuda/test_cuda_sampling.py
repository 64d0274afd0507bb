"""The sampler's kernels against the reference, on the same logits."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.backends.cuda.program import Recorder
from engine.backends.cuda.selection import gumbel
from engine.backends.cuda.staging import read_results
from engine.backends.reference.sampling import sample
from engine.batch import NO_SAMPLE, Masks, SequenceTable
from engine.messages import Sampling
from engine.model.noise import noise_bits
from tests.engine.test_sampling import TOKEN_COUNT, samplings, table_with
from tests.support.checkpoints import spec_of, write_checkpoint
from tests.support.gpu import batch_of, load_cuda, make_stream


def make_sampler(folder, token_count):
    """Gives a function that checks the kernels' samples from some logits, and returns them."""
    write_checkpoint(folder, vocab_size=token_count + 97, num_hidden_layers=1)
    backend, spec = load_cuda(folder, 15, token_count), spec_of(folder, token_count)
    backend.prepare(SequenceTable.empty(1, 2560), 1)
    space = backend.space

    def draw(logits, sampling, prompt, output=(), masks=None):
        table = table_with(sampling, prompt, output, SequenceTable.empty(1, 2560))
        end = len(prompt) + len(output)
        # The whole history has to come with the record, since no embedding kernel runs.
        backend.stage(batch_of(table, (0, end, end + 1, 0), admitted=[0]))
        batch = batch_of(table, (0, end - len(logits), end, len(logits)), admitted=[], masks=masks)
        recorder = Recorder(spec, space, backend.stage(batch), dependent_launch=False)
        backend.poison()
        space.logits[: len(logits), :token_count] = logits
        recorder.sample(0)
        backend.stream.run(recorder.program)
        ours = read_results(backend.stream.download(space.results[: len(logits)])())
        assert_same(ours, sample(logits, table, batch.sampled(), masks), sampling.top_logprobs)
        assert not space.tallies.any()
        return ours.tokens.tolist()

    return draw


def assert_same(ours, expected, width):
    assert ours.tokens.tolist() == expected.tokens.tolist()
    if width is not None:
        valid = expected.tokens != NO_SAMPLE
        top = valid, slice(width)
        np.testing.assert_allclose(ours.logprobs[valid], expected.logprobs[valid], atol=2e-5)
        np.testing.assert_allclose(ours.top_logprobs[top], expected.top_logprobs[top], atol=2e-5)
        np.testing.assert_array_equal(ours.top_tokens[top], expected.top_tokens[top])


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    return make_sampler(tmp_path_factory.mktemp("wide"), TOKEN_COUNT)


@settings(max_examples=30)
@given(sampling=samplings, seed=st.integers(0, 99), tied=st.booleans())
def test_any_settings(draw, sampling, seed, tied):
    random = np.random.default_rng(seed)
    logits = 2 * torch.randn(4, TOKEN_COUNT, generator=torch.manual_seed(seed))
    logits[:, :12] += 7  # the history's tokens, so that the penalties matter
    tokens = random.integers(12, size=12).tolist()
    bits = random.integers(2**32, size=(1, 157), dtype=np.uint32).view(np.int32)
    masks = Masks(np.array([-1, -1, 0, -1]), bits)
    drawn = draw(logits.round() if tied else logits, sampling, tokens[:10], tokens[10:], masks)
    assert drawn[0] == tokens[9], "inside the prompt, nothing is drawn"


@pytest.mark.parametrize(
    "filters", [{"top_k": 5}, {"top_p": 0.3}, {"top_k": 50, "top_p": 0.5}, {"min_p": 0.7}]
)
def test_filters_where_they_decide(draw, filters):
    """On flat logits the unfiltered winner is hardly ever one that the filters keep."""
    logits = 0.2 * torch.randn(8, TOKEN_COUNT, generator=torch.manual_seed(0))
    arguments = [0], [1] * 8
    assert draw(logits, Sampling(**filters), *arguments) != draw(logits, Sampling(), *arguments)


def test_a_history_of_several_tiles(draw):
    history = np.random.default_rng(0).integers(300, size=2500).tolist()
    logits = torch.randn(2, TOKEN_COUNT, generator=torch.manual_seed(0))
    sampling = Sampling(temperature=0, frequency_penalty=-2, repetition_penalty=1.5)
    assert max(draw(logits, sampling, history[:1100], history[1100:])) < 300


def test_no_sample(draw):
    logits = torch.zeros(5, TOKEN_COUNT)
    logits[[0, 1, 2], [0, 4000, -1]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    bits = np.zeros((2, 157), np.int32)
    bits[0, 3] = 1 << 4
    bits[1, -1] = 1 << 20  # past the last token
    masks = Masks(np.array([0, -1, 0, 1, 0]), bits)
    drawn = draw(logits, Sampling(top_logprobs=3), [0], [1] * 4, masks)
    assert drawn == [NO_SAMPLE] * 4 + [100]


def test_qwens_vocabulary_and_defaults(tmp_path):
    logits = 2 * torch.randn(2, 151665, generator=torch.manual_seed(0))
    logits[1, -1] = 30
    sampling = Sampling(
        temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.1, top_logprobs=5
    )
    assert make_sampler(tmp_path, 151665)(logits, sampling, [0], [151664])[1] == 151664


@triton.jit
def write_noise(key, position, out, COUNT: tl.constexpr):
    tokens = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(out + tokens, gumbel(key, tl.load(position), tokens))


def test_the_noise_is_the_models_even_in_its_tail():
    key, position, device = 2**63 - 12345, 32767, make_stream().device
    ours = torch.empty(2**18, device=device)
    words = torch.tensor([key], device=device).view(torch.int32)
    write_noise[(64,)](words, torch.tensor([position], device=device), ours, 4096)
    uniform = (noise_bits(key, position, torch.arange(2**18)).double() + 0.5) / 2**32
    assert (ours.cpu() + (-uniform.log()).log()).abs().max() < 1e-5
