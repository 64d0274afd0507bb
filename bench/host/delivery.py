"""Tokens per second through the real server and sockets, from an engine that computes nothing."""

from pathlib import Path

from bench.crowd import Job, launch, output_tokens, run_crowd, write_request
from bench.host.null import STEP_S
from bench.process import running
from bench.standin import THIN, words


def measure_delivery(folder: Path, streams: int, tokens: int, processes: int) -> dict[str, object]:
    vocabulary = words(THIN)
    command = launch(folder, "bench.host.null", "--device", "cpu", "--max-num-seqs", str(streams))
    with running(command, folder / "server.log") as server:
        run_crowd(server.url, [write_request(vocabulary, Job(100, 16))] * streams, processes)
        requests = [write_request(vocabulary, Job(100, tokens)) for _ in range(streams)]
        busy_before = sum(server.process.cpu_times()[:2])
        replies, seconds = run_crowd(server.url, requests, processes)
        busy = sum(server.process.cpu_times()[:2]) - busy_before
    delivered = output_tokens(replies)
    return {
        "offered_tokens_per_s": streams / STEP_S,
        "tokens_per_s": delivered / seconds,
        "tokens_per_event": delivered / sum(len(reply.arrivals) for reply in replies),
        "api_cpu_us_per_token": 1e6 * busy / delivered,
    }
