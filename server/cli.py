"""The `wrenserve` command."""

import functools
import os
import sys
from typing import Any

import typer
from typer.core import TyperCommand

from engine.config import StartupError
from server import launch
from server.bench.command import bench
from server.settings import Settings


class _ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reads `--flag a b` as `--flag a --flag b` where a flag takes a list, as vLLM does."""
        list_flags = {name for param in self.params if param.multiple for name in param.opts}
        expanded: list[str] = []
        for word in args:
            if len(expanded) > 1 and expanded[-2] in list_flags and not word.startswith("-"):
                expanded.append(expanded[-2])
            expanded.append(word)
        return super().parse_args(ctx, expanded)


@functools.wraps(Settings, updated=())
def serve(**flags: Any) -> None:
    try:
        launch.serve(Settings(**flags))
    except StartupError as error:
        sys.exit(f"wrenserve: {error}")


def main() -> None:
    # Kubernetes sets this to tcp://... beside any Service that is named wrenserve.
    if os.environ.get("WRENSERVE_PORT", "").startswith("tcp://"):
        del os.environ["WRENSERVE_PORT"]
    app = typer.Typer(
        help="An inference server for small models.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    variables = {"auto_envvar_prefix": "WRENSERVE"}
    app.command("serve", cls=_ServeCommand, context_settings=variables)(serve)
    app.command()(bench)
    app()
