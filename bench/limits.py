"""What this machine's memory and arithmetic allow right now: `python -m bench.limits`."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from engine.backends.cpu.packing import aligned_zeros
from engine.backends.cpu.simd import pointer
from engine.backends.cpu.target import OPERAND, PANEL, TILE_ROWS
from engine.backends.cpu.tile import LINE, multiply
from engine.resources import usable_cores

_DEPTH = 1024
_PANEL_BYTES = 2 * _DEPTH * PANEL
_PANELS = 3000  # for each thread; far more than the caches hold


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _sweep(address: int, rows: int, stride: int) -> None:
    out, left = pointer(address, np.float32), pointer(address + _PANEL_BYTES, OPERAND)
    for index in range(2, _PANELS):
        panel = address + 2 * _PANEL_BYTES + (index - 2) * stride
        weights = pointer(panel, np.uint16)
        multiply(out, PANEL, left, _DEPTH, rows, weights, _DEPTH, False, panel + 4096, LINE)


def _panels_per_second(rows: int, stride: int) -> float:
    threads = usable_cores()
    memory = aligned_zeros((threads, _PANELS * _PANEL_BYTES // 2), np.uint16)
    memory[:] = np.random.default_rng(0).integers(0x3C00, 0x3D00, memory.shape[1], np.uint16)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(21):
            start = time.perf_counter()
            list(pool.map(lambda own: _sweep(own.ctypes.data, rows, stride), memory))
            seconds.append(time.perf_counter() - start)
    return threads * _PANELS / float(np.median(seconds))


def bytes_per_second() -> float:
    """One row against weights that stream from memory."""
    return _panels_per_second(1, _PANEL_BYTES) * _PANEL_BYTES


def flops() -> float:
    """A full tile against one panel that stays in the cache."""
    return _panels_per_second(TILE_ROWS, 0) * 2 * TILE_ROWS * _DEPTH * PANEL


if __name__ == "__main__":
    print(f"{bytes_per_second() / 1e9:.0f} GB/s, {flops() / 1e9:.0f} GFLOP/s in bf16")
