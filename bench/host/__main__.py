"""Prints the engine's time for each step, and what the HTTP side delivers, as JSON."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import msgspec
import typer

from bench.host.delivery import measure_delivery
from bench.host.steps import measure_steps
from bench.standin import THIN, write_standin


def main(
    streams: int = 256,
    requests: Annotated[int, typer.Option(help="That end while steps are timed.")] = 2000,
    tokens: Annotated[int, typer.Option(help="In each answer over HTTP.")] = 2048,
    processes: Annotated[int, typer.Option(help="That read the streams.")] = 2,
) -> None:
    with TemporaryDirectory() as temporary:
        write_standin(folder := Path(temporary), THIN)
        figures = {
            "http": measure_delivery(folder, streams, tokens, processes),
            "engine": measure_steps(folder, streams, requests),
        }
    print(msgspec.json.format(msgspec.json.encode(figures).decode()))


if __name__ == "__main__":
    typer.run(main)
