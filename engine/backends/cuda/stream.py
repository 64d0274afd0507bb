"""The queue of work on the device: all that the back end asks of CUDA itself."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from engine.backends.cuda.program import Program
from engine.batch import Ints


class Stream(Protocol):
    """Work is done in the order it is given, and perhaps only once someone waits for it."""

    device: torch.device
    multiprocessors: int
    dependent_launch: bool  # each kernel may start before the previous one has ended

    def upload(self, target: Tensor, words: Ints) -> None:
        """The array may change after this call."""

    def download(self, source: Tensor) -> Callable[[], Ints]:
        """Returns what waits for the copy."""

    def run(self, program: Program) -> None:
        """To the end, and each launch only once all earlier work is done."""

    def capture(self, program: Program) -> Callable[[], None]:
        """Returns what queues the whole program. It may run the program first."""


class CudaStream:
    def __init__(self, device: torch.device, dependent_launch: bool) -> None:
        self.device = device
        self.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self.dependent_launch = dependent_launch
        self._capturing = torch.cuda.Stream(device)  # the default stream cannot be captured
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def upload(self, target: Tensor, words: Ints) -> None:
        # torch's allocator reuses a pinned buffer only after the copy that reads it.
        target.copy_(torch.from_numpy(words).pin_memory(), non_blocking=True)

    def download(self, source: Tensor) -> Callable[[], Ints]:
        pinned, arrived = source.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()

        def wait() -> Ints:
            arrived.synchronize()
            return pinned.numpy()

        return wait

    def run(self, program: Program) -> None:
        torch.cuda.synchronize()
        for launch in program:
            launch()
            torch.cuda.synchronize()

    def capture(self, program: Program) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capturing):
            self.run(program)  # compiles, loads, and gives cuBLAS its workspace for this stream
            graph.capture_begin()
            try:
                for launch in program:
                    launch()
            finally:
                graph.capture_end()
        graph.replay()  # the first replay uploads the graph, which no request should wait for
        return graph.replay
