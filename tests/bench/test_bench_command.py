import json
import threading

import pytest
import typer
from typer.testing import CliRunner

from server.bench.command import bench


@pytest.fixture
def run(mock):
    app = typer.Typer()
    app.command()(bench)
    return lambda *args, **kwargs: CliRunner().invoke(app, [mock.url, *args], **kwargs)


def test_all_workloads_reach_the_table_and_the_file(mock, run, tmp_path):
    outcome = run("--json", str(tmp_path / "out.json"))
    assert outcome.exit_code == 0, outcome.output
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["workload"] for result in results] == ["solo", "crowd", "long", "shared"]
    for result, requests in zip(results, (6, 64, 2, 32), strict=True):
        assert result["workload"] in outcome.stdout
        tokens = result["tokens_per_s"] * result["wall_s"]
        assert tokens == pytest.approx(requests * mock.output_tokens)


def test_neither_warm_up_nor_an_earlier_run_shares_a_prefix(mock, run):
    for _ in range(2):
        assert run("-w", "shared").exit_code == 0
    openings = {True: set(), False: set()}
    for body in mock.bodies:
        openings[body["max_tokens"] == 96].add(body["messages"][0]["content"][:6])
    assert len(openings[True]) == 2
    assert openings[True].isdisjoint(openings[False])


def test_a_crowd_has_all_its_streams_open_at_once(mock, run):
    together = threading.Barrier(32, timeout=30)
    events = mock.events

    def wait_for_the_rest(body):
        if body["max_tokens"] == 128:
            together.wait()
        return events(body)

    mock.events = wait_for_the_rest
    assert run("-w", "crowd").exit_code == 0


def test_the_key_may_come_from_the_environment(mock, run):
    mock.api_key = "secret"
    assert run("-w", "solo", env={"WRENSERVE_API_KEY": "secret"}).exit_code == 0


def test_one_failed_request_leaves_no_figures(mock, run, tmp_path):
    events = mock.events
    mock.events = lambda body: [{"error": "full"}] if body["max_tokens"] == 64 else events(body)
    outcome = run("-w", "solo", "-w", "long", "--json", str(tmp_path / "out.json"))
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert outcome.stderr == 'Error: the stream reported an error: {"error": "full"}\n'
    assert not (tmp_path / "out.json").exists()
