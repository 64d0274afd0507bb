"""Run wrenserve and its peers in turn on the same prompts: `python -m bench.compare MODEL`."""

import os
import platform
import random
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import psutil
import rich
import typer
from rich.console import Console

from bench.peers import ROOT, checkpoint
from bench.process import running
from bench.servers import DEFAULT_SERVERS, Launch, Server, ServersOption, prepare
from bench.table import Entry, comparison_table
from server.bench.client import SAMPLING, Client
from server.bench.command import JsonOption, SeedOption, WorkloadsOption
from server.bench.report import exit_on_error, results_table, write_json
from server.bench.runner import measure
from server.bench.workloads import Name


def examine(server: Server, launch: Launch, names: Sequence[Name], seeds: range) -> Entry:
    typer.echo(f"Running {server}", err=True)
    with running(launch, ROOT / "logs" / f"{server}.log") as started:
        idle_bytes = started.resident_bytes()
        start, others_start = time.perf_counter(), started.others_cpu_s()
        # Each server starts with an empty cache, so all of them can have the same tags.
        results = measure(Client(started.url), names, seeds, tags=random.Random(seeds.start))
        other_load = max(0, started.others_cpu_s() - others_start) / (time.perf_counter() - start)
        final_bytes = started.resident_bytes()
    Console(stderr=True).print(results_table(results))
    return Entry(server, launch, started.ready_s, idle_bytes, final_bytes, other_load, results)


def hardware() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(),
        "python": platform.python_version(),
    }


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    servers: ServersOption = None,
    workloads: WorkloadsOption = None,
    repeats: Annotated[int, typer.Option(min=1, help="Each repeat takes the next seed.")] = 3,
    seed: SeedOption = 0,
    json_file: JsonOption = ROOT / "comparison.json",
) -> None:
    """Compare output tokens per second, time to ready and memory on this machine's CPU."""
    names, seeds = workloads or list(Name), range(seed, seed + repeats)
    with exit_on_error():
        folder = checkpoint(model)
        launches = {server: prepare(server, folder) for server in servers or DEFAULT_SERVERS}
        entries = [examine(server, launch, names, seeds) for server, launch in launches.items()]
        rich.print(comparison_table(entries, names))
        if json_file:
            setup = {"model": model, "date": datetime.now(UTC), "sampling": dict(SAMPLING)}
            write_json(json_file, setup | {"hardware": hardware(), "servers": entries})


if __name__ == "__main__":
    typer.run(main)
