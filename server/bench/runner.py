"""Runs workloads against a server."""

import random
import time
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from server.bench.client import Client, Prompt, Reply
from server.bench.prompts import PromptWriter
from server.bench.results import Result, summarize
from server.bench.workloads import WARM_UP, WORKLOADS, Name, Workload


def measure(
    client: Client, names: Sequence[Name], seeds: Iterable[int], tags: random.Random
) -> Generator[Result, None, None]:
    """Calibrate and warm up, then run each workload once for each seed."""
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    # No refresh thread: drawing only when a request ends leaves the cores to the server.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("calibrating", total=None)

        def run(label: str, workload: Workload, prompts: list[Prompt]) -> list[Reply]:
            progress.reset(task, description=label, total=len(prompts))
            chat = partial(client.chat, max_tokens=workload.output_tokens)
            replies = []
            # Unlike an executor, this pool does not wait for open streams after an error or Ctrl-C.
            with ThreadPool(workload.clients) as pool:
                for reply in pool.imap_unordered(chat, prompts):
                    replies.append(reply)
                    progress.update(task, advance=1, refresh=True)
            return replies

        writer = PromptWriter(client.count_tokens, tags)
        for workload in WARM_UP:
            run("warming up", workload, writer.write(workload, seed=0))

        for seed in seeds:
            for name in names:
                prompts = writer.write(WORKLOADS[name], seed)
                start = time.perf_counter()
                replies = run(name, WORKLOADS[name], prompts)
                yield summarize(name, seed, replies, time.perf_counter() - start)
