"""The scheduler over a fake back end whose every token depends on all that the cache holds."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.batch import BLOCK_SIZE, IN_FLIGHT, Samples
from engine.messages import Request, Sampling
from tests.support.driving import Outputs, generate, make_engine

VOCABULARY = 50


def next_token(context, key):
    return zlib.crc32(np.array(context, np.int64).tobytes(), key) % VOCABULARY


def solo(request):
    """What the request gives with no scheduler at all."""
    output = []
    while len(output) < request.max_tokens and not request.stop_tokens & set(output[-1:]):
        output.append(next_token(request.prompt + output, request.sampling.noise_key))
    return output


class FakeBackend:
    """Its cache holds the tokens themselves, so a wrong block gives a wrong answer."""

    prefill_tokens = 256

    def __init__(self, steps_in_flight=1):
        self.steps_in_flight = steps_in_flight
        self.step_sizes = []

    def prepare(self, table, blocks):
        self.pool = np.full((blocks, BLOCK_SIZE), -7)
        self.last_sample = {}

    def submit(self, batch):
        table, (rows, positions) = batch.table, batch.computed()
        self.step_sizes.append(len(rows))
        tokens = table.tokens[rows, positions]
        in_flight = tokens == IN_FLIGHT
        assert not set(rows[in_flight]) & set(batch.admitted)
        tokens[in_flight] = [self.last_sample[row] for row in rows[in_flight]]
        self.pool[table.blocks[rows, positions // BLOCK_SIZE], positions % BLOCK_SIZE] = tokens

        samples = Samples.empty(batch.sample_counts.sum())
        for index, (row, position) in enumerate(zip(*batch.sampled(), strict=True)):
            context = self.pool[table.blocks[row]].ravel()[: position + 1]
            token = next_token(context, int(table.sampling[row]["noise_key"]))
            samples.tokens[index] = self.last_sample[row] = token
        return lambda: samples


def request(request_id, prompt, max_tokens=4, stops=()):
    return Request(
        id=request_id,
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=Sampling(noise_key=request_id % 3),
        stop_tokens=frozenset(stops),
    )


def text(length, variant=0):
    return np.random.default_rng(variant).integers(VOCABULARY, size=4000).tolist()[:length]


arrivals = st.fixed_dictionaries(
    {
        "at": st.integers(0, 40),
        "common": st.sampled_from([0, 1, 63, 64, 65, 128, 130]),
        "own": st.integers(0, 70),
        "variant": st.integers(1, 3),
        "max_tokens": st.sampled_from([1, 2, 5, 56, 120]),
        "stops": st.sets(st.integers(0, 3), max_size=1),
        "abort_after": st.none() | st.none() | st.integers(0, 60),
    }
)


@settings(max_examples=150)
@given(
    plans=st.lists(arrivals, min_size=2, max_size=10),
    blocks=st.integers(5, 8),
    rows=st.integers(1, 5),
    prefill_tokens=st.sampled_from([1, 17, 64, 500]),
    steps_in_flight=st.integers(1, 2),
)
def test_any_traffic_gives_the_solo_answers(plans, blocks, rows, prefill_tokens, steps_in_flight):
    backend = FakeBackend(steps_in_flight)
    engine = make_engine(backend, rows, blocks, 5 * BLOCK_SIZE, prefill_tokens)
    requests = [
        request(
            i, text(p["common"]) + text(p["own"], p["variant"]) or [0], p["max_tokens"], p["stops"]
        )
        for i, p in enumerate(plans)
    ]
    outputs, aborted = Outputs(), set()
    for step in range(10_000):
        for i, plan in enumerate(plans):
            if step == plan["at"]:
                engine.scheduler.add(requests[i])
            if step - plan["at"] == plan["abort_after"]:
                engine.scheduler.abort(i)
                aborted.add(i)
        report = engine.step()
        outputs.add(report)
        assert not aborted & set(report.ids)
        held = {b for sequence in engine.scheduler._running.values() for b in sequence.blocks}
        assert report.load.used_blocks == len(held)
        if step > 100 and engine.idle:
            break

    assert engine.idle
    assert engine.scheduler.load.used_blocks == 0
    assert max(backend.step_sizes, default=0) <= rows + prefill_tokens
    for i, expected in enumerate(map(solo, requests)):
        if i in aborted and i not in outputs.finished:
            assert outputs.tokens[i] == expected[: len(outputs.tokens[i])]
        else:
            assert outputs.tokens[i] == expected
            assert outputs.finished[i] == (
                "stop" if expected[-1] in plans[i]["stops"] else "length"
            )


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_the_newest_is_preempted_and_resumes(steps_in_flight):
    engine = make_engine(FakeBackend(steps_in_flight), blocks=4, length=256)
    requests = [request(i, text(60, i), max_tokens=190) for i in range(4)]
    outputs = generate(engine, *requests)
    assert engine.scheduler.load.preemptions >= 3
    assert list(outputs.finished) == [0, 1, 2, 3]
    assert [outputs.tokens[i] for i in range(4)] == [solo(r) for r in requests]
    assert set(outputs.cached.values()) == {0}, "resuming is no cache hit"


def test_requests_that_arrive_together_compute_their_prefix_once():
    backend = FakeBackend()
    requests = [request(i, text(640) + text(10, i + 1), max_tokens=1) for i in range(6)]
    outputs = generate(make_engine(backend), *requests)
    assert sum(backend.step_sizes) == 640 + 6 * 10
    assert list(outputs.cached.values()) == [0] + 5 * [640]


def test_a_follower_goes_on_when_its_leader_is_aborted():
    engine = make_engine(FakeBackend())
    follower = request(1, text(700))
    engine.scheduler.add(request(0, text(700)))
    engine.scheduler.add(follower)
    engine.step()
    engine.scheduler.abort(0)
    outputs = generate(engine)
    assert (outputs.cached, outputs.tokens[1]) == ({1: 256}, solo(follower))


def test_a_complete_hit_still_runs_its_last_token():
    engine = make_engine(FakeBackend())
    generate(engine, request(0, text(128)))
    assert generate(engine, request(1, text(128))).cached == {1: 64}


def test_an_answer_is_cached_for_the_next_turn():
    engine = make_engine(FakeBackend())
    answer = generate(engine, request(0, text(30), max_tokens=110)).tokens[0]
    assert generate(engine, request(1, text(30) + answer + [1])).cached == {1: 128}


def test_suffixes_are_evicted_before_prefixes():
    engine = make_engine(FakeBackend(), blocks=5, length=320)
    generate(engine, request(0, text(260)))
    generate(engine, request(1, text(130, variant=1)))
    assert generate(engine, request(2, text(260))).cached == {2: 128}


def test_streams_advance_while_a_long_prompt_is_read():
    engine = make_engine(FakeBackend(), blocks=64, length=4096)
    engine.scheduler.add(request(0, text(5), max_tokens=50))
    engine.scheduler.add(request(1, text(3000, variant=1)))
    assert [engine.step().ids for _ in range(10)] == 10 * [[0]]
