"""Weights, rearranged into panels.

Where two columns meet in an epilogue (a RoPE pair, or a gate and its up), a panel holds HALF of
the first kind and then their partners. Every size is padded with zeros to whole panels.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from torch.nn import functional

from engine.backends.cpu.target import PANEL
from engine.config import ModelSpec
from engine.model.ops import Projection, Role

HALF = PANEL // 2

_PAGE = 4096
_SLAB_BYTES = 256 << 20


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
    panels: NDArray[np.uint16]  # (outputs / PANEL, inputs / 2, PANEL, 2)
    norm: NDArray[np.float32]  # (inputs,)
    bias: NDArray[np.float32]  # (outputs,)


class Packer:
    """Lays weights one after another in large slabs, in the order that a step reads them."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._slab = np.empty(0, np.uint16)
        self.narrowed: set[torch.dtype] = set()

    def __call__(self, projection: Projection) -> Packed:
        matrix = projection.matrix.bfloat16()
        self.narrowed |= {projection.matrix.dtype} - {torch.bfloat16}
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
        outputs, inputs = matrix.shape

        panels = self._take(matrix.numel()).reshape(outputs // PANEL, inputs // 2, PANEL, 2)
        pairs = matrix.view(torch.int32).unflatten(0, (-1, PANEL)).transpose(1, 2)
        torch.from_numpy(panels.view(np.int32)[..., 0]).copy_(pairs)
        return Packed(panels, _floats(norm, inputs), _floats(bias[:, 0], outputs))

    def _take(self, count: int) -> NDArray[np.uint16]:
        if count > len(self._slab):
            self._slab = aligned_zeros((max(count, _SLAB_BYTES // 2),), np.uint16)
        taken, self._slab = self._slab[:count], self._slab[count:]
        return taken


def _pad(tensor: Tensor, rows: int, columns: int) -> Tensor:
    return functional.pad(tensor, (0, columns, 0, rows)) if rows or columns else tensor


def _floats(vector: Tensor, size: int) -> NDArray[np.float32]:
    return np.pad(vector.float().numpy(), (0, size - len(vector)))
