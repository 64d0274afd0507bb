"""What a benchmark shows: a table, a JSON file or an error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import typer
from rich import box
from rich.table import Column, Table

from server.bench.client import BenchError
from server.bench.results import Percentiles, Result


def figures_table(label: str, *headers: str, caption: str) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(
        label, *columns, caption=caption, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )


def results_table(results: Iterable[Result]) -> Table:
    table = figures_table(
        "Workload",
        "Output\ntokens/s",
        "First token\np50 / p99 ms",
        "Inter-token\np50 / p99 ms",
        "Prompt",
        "Cached",
        "Output",
        caption="Prompt, cached and output are mean tokens per request.",
    )
    for result in results:
        cached = result.mean_cached_tokens
        table.add_row(
            result.workload,
            f"{result.tokens_per_s:,.1f}",
            _milliseconds(result.first_token_s, digits=0),
            _milliseconds(result.inter_token_s, digits=1),
            f"{result.mean_prompt_tokens:,.0f}",
            "-" if cached is None else f"{cached:,.0f}",
            f"{result.mean_output_tokens:,.0f}",
        )
    return table


def _milliseconds(seconds: Percentiles | None, digits: int) -> str:
    if seconds is None:
        return "-"
    return " / ".join(f"{value * 1000:,.{digits}f}" for value in (seconds.p50, seconds.p99))


def write_json(path: Path, report: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (BenchError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
