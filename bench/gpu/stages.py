"""Runs each stage in a process of its own, since a fault on a GPU ruins the process it is in."""

import multiprocessing
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

Stage = Callable[[], Any]  # gives pairs of a name and a figure

_GRACE_S = 5


def run_stage(stage: Stage, limit_s: float) -> dict[str, object]:
    """Prints the figures as they come. Those before a failure are kept, beside an "error"."""
    context = multiprocessing.get_context("fork")  # safe while this process leaves CUDA alone
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(stage, sender))
    process.start()
    sender.close()
    figures: dict[str, object] = {}
    deadline = time.monotonic() + limit_s
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            name, figure = receiver.recv()
            figures[name] = figure
            print(f"  {name}: {_rounded(figure)}", flush=True)
        figures["error"] = f"not finished after {limit_s:.0f} s"
        process.terminate()
    except EOFError:
        pass
    process.join(_GRACE_S)
    if process.exitcode:
        figures.setdefault("error", f"ended with status {process.exitcode}")
    process.kill()
    return figures


def _report(stage: Stage, sender: Connection) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that a stage stops its server
    try:
        for figure in stage():
            sender.send(figure)
    except Exception as error:
        traceback.print_exc()
        sender.send(("error", f"{type(error).__name__}: {error}"))


def _rounded(figure: object) -> str:
    if isinstance(figure, dict):
        return ", ".join(f"{name} {_rounded(value)}" for name, value in figure.items())
    if isinstance(figure, float):
        return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.3g}"
    return str(figure)
