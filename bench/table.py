"""The servers' figures side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.table import Table

from bench.servers import Launch, Server
from server.bench.report import figures_table
from server.bench.results import Result
from server.bench.workloads import Name


@dataclass
class Entry:
    server: Server
    launch: Launch
    ready_s: float
    idle_bytes: int  # resident when ready, before any request
    final_bytes: int = 0  # after the last: some servers load weights or touch caches lazily
    other_load: float = 0  # the most cores that other work took: above 0.05, measure again
    results: list[Result] = field(default_factory=list)

    def best(self, name: Name) -> float:
        """The best repeat, since whatever else the machine does can only slow a run down."""
        return max(result.tokens_per_s for result in self.results if result.workload == name)


def comparison_table(entries: Sequence[Entry], names: Sequence[Name]) -> Table:
    first, *others = entries
    table = figures_table(
        "",
        *(entry.server for entry in entries),
        *(f"{first.server}\n/ {other.server}" for other in others),
        caption="Tokens/s: the best repeat.",
    )

    def add(label: str, values: Sequence[float]) -> None:
        ratios = (f"{values[0] / value:.2f}x" for value in values[1:])
        table.add_row(label, *(f"{value:,.1f}" for value in values), *ratios)

    for name in names:
        add(f"{name}, tokens/s", [entry.best(name) for entry in entries])
    table.add_section()
    add("Ready, s", [entry.ready_s for entry in entries])
    add("Idle memory, MiB", [entry.idle_bytes / 2**20 for entry in entries])
    add("Final memory, MiB", [entry.final_bytes / 2**20 for entry in entries])
    table.add_row("Other load, cores", *(f"{entry.other_load:.2f}" for entry in entries))
    return table
