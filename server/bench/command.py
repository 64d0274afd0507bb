"""The `bench` command."""

import random
from pathlib import Path
from typing import Annotated

import rich
import typer

from server.bench.client import SAMPLING, Client
from server.bench.report import exit_on_error, results_table, write_json
from server.bench.runner import measure
from server.bench.workloads import Name

WorkloadsOption = Annotated[
    list[Name] | None,
    typer.Option("--workload", "-w", help="Run only this; may be repeated.", show_default="all"),
]
SeedOption = Annotated[int, typer.Option(help="Picks other prompts of the same shapes.")]
JsonOption = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures to this file.")
]


def bench(
    url: Annotated[str, typer.Argument(help="The server's address, with or without /v1.")],
    workloads: WorkloadsOption = None,
    model: Annotated[
        str | None, typer.Option(help="The model to ask.", show_default="the first listed")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="WRENSERVE_API_KEY", help="Sent as a bearer token.")
    ] = None,
    seed: SeedOption = 0,
    json_file: JsonOption = None,
) -> None:
    """Measure an OpenAI-compatible server with streamed chat, from a cold prefix cache."""
    with exit_on_error():
        client = Client(url, model, api_key)
        # The tags ignore the seed, so that a rerun finds nothing in the server's cache.
        results = list(measure(client, workloads or list(Name), [seed], tags=random.Random()))
        rich.print(results_table(results))
        if json_file:
            setup = {"url": client.url, "model": client.model, "sampling": dict(SAMPLING)}
            write_json(json_file, setup | {"results": results})
