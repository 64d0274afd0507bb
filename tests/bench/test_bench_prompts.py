import random
from statistics import fmean

import pytest

from server.bench.client import BenchError
from server.bench.prompts import PromptWriter
from server.bench.workloads import WORKLOADS, Name


def writer(mock, tags=0):
    return PromptWriter(lambda prompt: mock.count(prompt.system, prompt.user), random.Random(tags))


@pytest.mark.parametrize(("longest_token", "template_tokens"), [(20, 8), (9, 13), (7, 16)])
@pytest.mark.parametrize("name", Name)
def test_prompts_have_their_size_on_any_tokenizer(mock, name, longest_token, template_tokens):
    mock.longest_token, mock.template_tokens = longest_token, template_tokens
    workload = WORKLOADS[name]
    prompts = writer(mock).write(workload, seed=0)
    assert len({prompt.user for prompt in prompts}) == workload.requests
    mean = fmean(mock.count(prompt.system, prompt.user) for prompt in prompts)
    assert mean == pytest.approx(workload.prompt_tokens, rel=0.05, abs=3)


def test_shared_prompts_differ_only_at_the_end(mock):
    prompts = writer(mock).write(WORKLOADS[Name.SHARED], seed=0)
    (system,) = {prompt.system for prompt in prompts}
    (passage,) = {prompt.user.split("\n\n")[0] for prompt in prompts}
    common = mock.count(system, passage)
    assert common == pytest.approx(1940, abs=8)
    own = fmean(mock.count(system, prompt.user) - common for prompt in prompts)
    assert own == pytest.approx(35, abs=4)


@pytest.mark.parametrize("name", Name)
def test_the_seed_picks_the_text_and_the_tags_do_not(mock, name):
    def texts(tags, seed):
        return [prompt.user for prompt in writer(mock, tags).write(WORKLOADS[name], seed)]

    assert texts(tags=0, seed=0) == texts(tags=1, seed=0) != texts(tags=0, seed=1)


def test_usage_that_ignores_the_prompt_is_an_error():
    with pytest.raises(BenchError, match="too few"):
        PromptWriter(lambda prompt: 0, random.Random(0))
