"""Weights, rearranged into panels.

Where two columns meet in an epilogue (a RoPE pair, or a gate and its up), a panel holds HALF of
the first kind and then their partners. Every size is padded with zeros to whole panels.
"""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from torch.nn import functional

from engine.backends.cpu.quantize import FACTS, quantize_weights
from engine.backends.cpu.target import PANEL
from engine.batch import Floats
from engine.config import ModelSpec
from engine.model.ops import Projection, Role

HALF = PANEL // 2

_PAGE = 4096
_SLAB_BYTES = 256 << 20
_QUANTIZED_AT_ONCE = 8 * PANEL  # rows, by one thread


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Page-aligned, and untouched until used. NumPy asks for huge pages from 4 MB up."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _PAGE, np.uint8)
    return raw[-raw.ctypes.data % _PAGE :][:size].view(dtype).reshape(shape)


def pair_halves(rows: Tensor, size: int) -> Tensor:
    """Reorders each group of `size` rows into panels of first-half rows and their partners."""
    halves = rows.reshape(-1, 2, size // 2, rows.shape[1])
    halves = _pad(halves, -(size // 2) % HALF, 0)
    return torch.unflatten(halves, 2, (-1, HALF)).transpose(1, 2).flatten(0, 3)


@dataclass(frozen=True)
class Packed:
    bits: int
    panels: NDArray[np.uint32]  # (outputs / PANEL, words)
    norm: Floats  # (inputs,)
    bias: Floats  # (outputs,)
    facts: Floats | None = None  # (FACTS, outputs), below 16 bits
    screen: "Packed | None" = None  # of an output head: see screening.py


class Packer:
    """Packs into large slabs, in the order that a step reads the weights."""

    def __init__(self, spec: ModelSpec, bits: Mapping[Role, int], pool: Executor) -> None:
        self._spec = spec
        self._bits = bits
        self._pool = pool
        self._slab = np.empty(0, np.uint32)
        self.narrowed: set[torch.dtype] = set()

    def __call__(self, projection: Projection) -> Packed:
        self.narrowed |= {projection.matrix.dtype} - {torch.bfloat16}
        matrix, norm, bias = self._arrange(projection)
        bits = self._bits[projection.role]
        panels = self._take(matrix.numel() * bits // 32).reshape(len(matrix) // PANEL, -1)
        if bits < 16:
            return Packed(bits, panels, norm, bias, self._quantize(matrix, bits, panels))
        pairs = matrix.view(torch.int32).unflatten(0, (-1, PANEL)).transpose(1, 2)
        torch.from_numpy(panels.view(np.int32)).view_as(pairs).copy_(pairs)
        return Packed(bits, panels, norm, bias)

    def _arrange(self, projection: Projection) -> tuple[Tensor, Floats, Floats]:
        matrix = projection.matrix.bfloat16()
        norm = torch.ones(0) if projection.norm is None else projection.norm
        bias = torch.zeros(len(matrix), 1) if projection.bias is None else projection.bias[:, None]
        match projection.role:
            case Role.QKV:
                matrix, bias = (pair_halves(t, self._spec.head_size) for t in (matrix, bias))
            case Role.ATTENTION_OUT if self._spec.head_size != PANEL:
                matrix = pair_halves(matrix.T, self._spec.head_size).T  # as the values are
            case Role.GATE_UP:
                matrix = pair_halves(matrix, len(matrix))
        matrix = _pad(matrix, -len(matrix) % PANEL, -matrix.shape[1] % PANEL).contiguous()
        return matrix, _floats(norm, matrix.shape[1]), _floats(bias[:, 0], len(matrix))

    def _quantize(self, matrix: Tensor, bits: int, panels: NDArray[np.uint32]) -> Floats:
        rows, facts = matrix.view(torch.uint16).numpy(), np.empty((len(matrix), FACTS), np.float32)

        def quantize(first: int) -> None:
            some, scratch = (
                slice(first, first + _QUANTIZED_AT_ONCE),
                np.empty(2 * rows.shape[1], np.float32),
            )
            quantize_weights(rows[some], bits, panels[first // PANEL :], facts[some], scratch)

        list(self._pool.map(quantize, range(0, len(rows), _QUANTIZED_AT_ONCE)))
        return np.ascontiguousarray(facts.T)

    def _take(self, count: int) -> NDArray[np.uint32]:
        if count > len(self._slab):
            self._slab = aligned_zeros((max(count, _SLAB_BYTES // 4),), np.uint32)
        taken, self._slab = self._slab[:count], self._slab[count:]
        return taken


def _pad(tensor: Tensor, rows: int, columns: int) -> Tensor:
    return functional.pad(tensor, (0, columns, 0, rows)) if rows or columns else tensor


def _floats(vector: Tensor, size: int) -> Floats:
    return np.pad(vector.float().numpy(), (0, size - len(vector)))
