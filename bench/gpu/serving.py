"""The real server, over HTTP with streaming and Qwen2.5's default sampling."""

import re
import time
from statistics import median

from bench.crowd import Job, launch, output_tokens, run_crowd, write_request
from bench.gpu.setting import Figures, Setting
from bench.process import running
from bench.standin import words
from server.bench.client import BenchError, Client


def measure(setting: Setting) -> Figures:
    vocabulary, log = words(setting.shape), setting.folder / "server.log"
    if setting.rehearsal:
        command = launch(setting.folder, "bench.gpu.interpreter", "--max-num-seqs", "2")
    else:
        command = launch(setting.folder, "engine", "--device", "cuda")
        with running(command, log):
            pass  # fills the caches for a warm start

    with running(command, log) as server:
        yield "ready s", server.ready_s
        summary = re.findall(r"^  (?:kernels|note) +(.*)", log.read_text(), re.MULTILINE)
        yield "summary", summary
        if not summary[0].startswith("cuda"):
            raise BenchError(f"the server fell back to the reference:\n{log.read_text()}")
        client = Client(server.url)
        client.chat(*write_request(vocabulary, Job(5, 2)))

        requests = [write_request(vocabulary, job) for job in setting.solo_jobs()]
        start = time.perf_counter()
        replies = [client.chat(*request) for request in requests]
        yield "one stream tokens/s", output_tokens(replies) / (time.perf_counter() - start)

        long = Job(setting.size(1000, 8), 1)
        replies = [client.chat(*write_request(vocabulary, long)) for _ in range(setting.size(9, 1))]
        first_token = median(reply.arrivals[0] for reply in replies)
        yield f"first token of {replies[0].usage.prompt_tokens} ms", 1e3 * first_token

        requests = [write_request(vocabulary, job) for job in setting.crowd_jobs()]
        replies, seconds = run_crowd(server.url, requests, processes=8)
        yield "crowd tokens/s", output_tokens(replies) / seconds
