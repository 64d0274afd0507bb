"""Many streams at once, from several processes: one cannot read as fast as a GPU writes."""

import multiprocessing
import os
import random
import sys
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from bench.servers import Launch
from bench.standin import TEMPLATE_TOKENS
from server.bench.client import Client, Prompt, Reply


class Job(NamedTuple):
    prompt_tokens: int
    output_tokens: int


def random_jobs(count: int, least: int, most: int) -> list[Job]:
    draw = partial(random.Random(0).randint, least, most)
    return [Job(draw(), draw()) for _ in range(count)]


def write_request(words: Sequence[str], job: Job) -> tuple[Prompt, int]:
    """For a stand-in's server. The prompt is fresh every time, so that no cache holds it."""
    chosen = random.choices(words, k=job.prompt_tokens - TEMPLATE_TOKENS)
    return Prompt("", "".join(f" {word}" for word in chosen)), job.output_tokens


def launch(folder: Path, engine_module: str, *flags: str) -> Launch:
    """The real command, with the engine process that `engine_module` starts."""
    # Not by the installed script, since a GPU machine may have only the checkout.
    command = [sys.executable, "-c", "from server.cli import main; main()", "serve", str(folder)]
    variables = {"WRENSERVE_ENGINE_MODULE": engine_module, "PYTHONPATH": os.pathsep.join(sys.path)}
    return Launch([*command, *flags], variables, {})


def run_crowd(
    url: str, requests: Sequence[tuple[Prompt, int]], processes: int
) -> tuple[list[Reply], float]:
    """Sends all at once. Gives the replies, and the seconds from first sent to last read."""
    shares = [requests[first::processes] for first in range(min(processes, len(requests)))]
    # Forked, so that the processes start together rather than each after its imports.
    with multiprocessing.get_context("fork").Pool(len(shares)) as pool:
        replies, starts, ends = zip(*pool.map(partial(_run_share, url), shares, 1), strict=True)
    return [reply for share in replies for reply in share], max(ends) - min(starts)


def output_tokens(replies: Sequence[Reply]) -> int:
    return sum(reply.usage.completion_tokens for reply in replies)


def _run_share(url: str, share: Sequence[tuple[Prompt, int]]) -> tuple[list[Reply], float, float]:
    client = Client(url)
    with ThreadPool(len(share)) as threads:
        start = time.monotonic()
        return threads.starmap(client.chat, share, 1), start, time.monotonic()
