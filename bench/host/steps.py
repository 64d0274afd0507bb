"""The engine's own time for each step: receive, schedule, stage, commit, encode and send."""

import gc
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from bench.crowd import random_jobs
from bench.host.null import load_null
from engine.channel import Channel, frame
from engine.config import EngineConfig
from engine.messages import FromEngine, Request, Sampling, StepReport
from engine.startup import start_engine
from server.bench.client import SAMPLING
from server.bench.results import percentiles
from server.model import load_model


class _Clients(Channel):
    """The engine's end of a socket whose other end replaces each request that ends."""

    def __init__(self, ends: tuple[socket.socket, socket.socket], requests: list[Request]) -> None:
        super().__init__(ends[0])
        self._server = ends[1]
        self._requests = map(frame, requests)
        self.seconds: list[float] = []  # of each step since the first request ended
        self.tokens: list[int] = []
        self._resumed_at = 0.0

    def send(self, message: FromEngine) -> None:
        super().send(message)
        assert isinstance(message, StepReport)
        if self.seconds or message.finished:
            self.seconds.append(time.perf_counter() - self._resumed_at)
            self.tokens.append(len(message.tokens))
        self._server.recv(1 << 20)
        for _ in message.finished:
            self._server.sendall(next(self._requests))  # StopIteration ends the run
        self._resumed_at = time.perf_counter()


def measure_steps(folder: Path, streams: int, requests: int) -> dict[str, object]:
    model = load_model(str(folder))
    config = EngineConfig(folder=str(folder), spec=model.spec, device="cpu", max_num_seqs=streams)
    engine, _ = start_engine(config, lambda stage: None, partial(load_null, step_s=0))
    random, sampling = np.random.default_rng(0), msgspec.convert(dict(SAMPLING), Sampling)
    queue = [
        Request(
            id=index,
            prompt=random.integers(model.spec.token_count, size=job.prompt_tokens).tolist(),
            max_tokens=job.output_tokens,
            sampling=sampling,
            stop_tokens=model.end_tokens,
        )
        for index, job in enumerate(random_jobs(streams + requests, 100, 1024))
    ]
    for request in queue[:streams]:
        engine.scheduler.add(request)
    ends = socket.socketpair()
    clients = _Clients(ends, queue[streams:])
    gc.freeze()  # as the engine process does
    with ends[0], ends[1], suppress(StopIteration):
        engine.serve(clients)
    gc.unfreeze()
    micros = [1e6 * seconds for seconds in clients.seconds]
    return {
        "steps": len(micros),
        "tokens_per_step": fmean(clients.tokens),
        "mean_us": fmean(micros),
        "percentiles_us": percentiles(micros),
    }
