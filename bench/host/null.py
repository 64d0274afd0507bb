"""A GPU that computes nothing. The back end above it is the real one, with all its staging."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.__main__ import main
from engine.backends.cuda import layout
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.program import Program
from engine.batch import Ints
from engine.config import EngineConfig
from engine.model.checkpoint import Checkpoint

STEP_S = 0.002  # 128,000 tokens/s from 256 streams: more than the HTTP side is asked to deliver


class NullStream:
    """Each step takes `step_s`, and gives random words."""

    device = torch.device("meta")
    multiprocessors = 132
    dependent_launch = False

    def __init__(self, token_count: int, step_s: float) -> None:
        self._words = range(256, token_count - 3)  # between a stand-in's bytes and its end tokens
        self._step_s = step_s
        self._busy_until = 0.0
        self._random = np.random.default_rng(0)

    def upload(self, target: Tensor, words: Ints) -> None:
        torch.from_numpy(words).clone()  # as into pinned memory

    def download(self, source: Tensor) -> Callable[[], Ints]:
        results = np.zeros(source.shape, np.int32)
        words = self._random.integers(self._words.start, self._words.stop, len(results))
        results[:, layout.CHOSEN] = words
        done_at = self._busy_until = max(self._busy_until, time.monotonic()) + self._step_s

        def wait() -> Ints:
            if (left := done_at - time.monotonic()) > 0:
                time.sleep(left)
            return results

        return wait

    def run(self, program: Program) -> None:
        pass

    def capture(self, program: Program) -> Callable[[], None]:
        return lambda: None


def load_null(config: EngineConfig, model: Checkpoint, *_: object, step_s: float) -> CudaBackend:
    return CudaBackend(model, NullStream(config.spec.token_count, step_s))


if __name__ == "__main__":  # as an engine process
    main(partial(load_null, step_s=STEP_S))
