"""Drafts: that they change nothing, that they help, and that they stop when they do not."""

import numpy as np
import pytest

from engine.batch import Batch, SequenceTable
from engine.messages import Request, Sampling
from engine.scheduling.acceptance import Source
from engine.scheduling.lookup import Lookup
from engine.scheduling.pace import Pace, Work
from tests.support.driving import PACING_SPEC, generate, make_engine
from tests.support.fakes import Alternating, FakeBackend, solo


def run(backend, *requests, grammar=None):
    engine = make_engine(backend, rows=64, blocks=400, drafts=True)
    for request in requests:
        engine.scheduler.add(request, grammar)
    return generate(engine)


def request(request_id=0, max_tokens=300, **fields):
    return Request(id=request_id, prompt=[request_id % 50, 3, 4], max_tokens=max_tokens, **fields)


def test_a_good_draft_model_saves_most_steps():
    backend = FakeBackend(wrong_guess_every=12)
    assert run(backend, request()).tokens[0] == solo(request())[0]
    assert len(backend.step_sizes) < 300 / 3


def test_a_bad_draft_model_is_soon_left_alone():
    backend = FakeBackend(wrong_guess_every=1)
    assert run(backend, request()).tokens[0] == solo(request())[0]
    assert 0 < backend.guesses < 30


def test_a_crowd_does_not_run_the_draft_model():
    backend = FakeBackend(wrong_guess_every=12)
    run(backend, *(request(i, max_tokens=20) for i in range(64)))
    assert backend.guesses <= 2  # as the last few finish


def test_an_edited_prediction_is_followed_and_counted():
    answer, _ = solo(request())
    prediction = answer[:100] + [7] * 9 + answer[100:180] + answer[200:]
    backend = FakeBackend()
    outputs = run(backend, request(prediction=prediction))
    accepted, rejected = outputs.predicted[0]
    assert outputs.tokens[0] == answer
    assert len(backend.step_sizes) < 60
    assert 240 < accepted < 280
    assert rejected > 0


def test_where_the_batch_changes_the_bits_only_a_prediction_brings_drafts():
    for prediction, most_steps in (([], 300), (solo(request())[0], 30)):
        backend = FakeBackend(steps_in_flight=2)
        backend.repeatable = False
        outputs = run(backend, request(prediction=prediction))
        assert outputs.tokens[0] == solo(request())[0]
        assert bool(outputs.accepted) == bool(prediction)
        assert len(backend.step_sizes) <= most_steps


def test_forced_tokens_are_drafts():
    backend = FakeBackend()
    outputs = run(backend, request(), grammar=Alternating(200, forcing=True))
    assert (outputs.tokens[0], outputs.finished[0]) == ([0, 1] * 100, "stop")
    assert len(backend.step_sizes) < 40


def test_lookup_prefers_the_longest_match_then_the_latest():
    def following(tokens):
        matches = Lookup(request()).matches(np.array(tokens), most=2)
        return [(m.length, m.following) for m in matches if m.source is Source.OWN_TEXT]

    assert following([1, 2, 3, 8, 9, 2, 3, 7, 1, 2, 3]) == [(3, [8, 9])]
    assert following([2, 3, 8, 2, 3, 7, 6, 2, 3]) == [(2, [7, 6])]
    assert following([1, 2, 3, 4, 2]) == []
    assert following([0xD83D, 0xDE00, 151000, 5, 0xD83D, 0xDE00]) == [(2, [151000, 5])]


@pytest.mark.parametrize("speed", [0.2, 300])
def test_the_pace_learns_another_machine(speed):
    def seconds(work):
        products = np.hypot(0.005, 0.001 * work.tokens)
        return (products + np.hypot(2e-6 * work.keys, 1e-7 * work.pairs)) / speed

    pace, table = Pace(PACING_SPEC), SequenceTable.empty(1, 1)
    shapes = [([50], [51]), ([0], [256]), ([6000], [6256]), ([3000] * 8, [3001] * 8)]
    batches = [Batch(table, None, *map(np.array, shape), None, []) for shape in shapes]
    works = [Work.of(batch.starts, batch.ends) for batch in batches]
    for _ in range(100):
        for batch, work in zip(batches, works, strict=True):
            pace.observe(batch, seconds(work))
    assert list(map(pace.seconds, works)) == pytest.approx(list(map(seconds, works)), rel=0.1)


def test_steps_are_bounded_in_time_only_while_a_stream_waits():
    def prefill_steps(*others):
        backend = FakeBackend()
        scheduler = make_engine(backend, blocks=200, length=8192).scheduler
        for one in (*others, Request(id=9, prompt=[1] * 8000, max_tokens=1, sampling=Sampling())):
            scheduler.add(one)
        seconds = []
        while (step := scheduler.schedule()) and step.batch.ends.max() < 8000:
            seconds.append(scheduler.pace.seconds(Work.of(step.batch.starts, step.batch.ends)))
            scheduler.commit(step, backend.submit(step.batch)())
        return seconds[1:]

    assert max(prefill_steps(request())) < 0.2 < max(prefill_steps())
