"""Weights as the kernels read them: bf16, padded with zeros so that no tile needs a mask."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from engine.config import ModelSpec
from engine.model.ops import Projection, Role

ALIGNMENT = 128  # the widest tile


class Packed(NamedTuple):
    role: Role
    matrix: Tensor  # (outputs, inputs) bf16
    norm: Tensor | None  # (inputs,) fp32
    bias: Tensor | None  # (outputs,) fp32


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def head_width(spec: ModelSpec) -> int:
    """A head's size with its padding: a tile's side is a power of two, and at least 16."""
    return max(16, int(triton.next_power_of_2(spec.head_size)))


def pair_halves(x: Tensor, dim: int) -> Tensor:
    """Interleaves the two halves of `dim`, so that a tile of outputs holds both of each pair."""
    return torch.stack(x.chunk(2, dim), dim + 1).flatten(dim, dim + 1)


def pad_to(x: Tensor, dim: int, size: int) -> Tensor:
    return functional.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, size - x.shape[dim]))


class Packer:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        self.narrowed: set[str] = set()  # the stored types that lost precision

    def __call__(self, projection: Projection) -> Packed:
        role, norm, bias = projection.role, projection.norm, projection.bias
        if projection.matrix.dtype != torch.bfloat16:
            self.narrowed.add(str(projection.matrix.dtype).removeprefix("torch."))
        matrix = projection.matrix.to(self._device, torch.bfloat16)
        if role is Role.ATTENTION_OUT:
            heads = matrix.unflatten(1, (self._spec.heads, -1))
            matrix = pad_to(heads, 2, head_width(self._spec)).flatten(1)
        matrix = self._order_outputs(pad_to(matrix, 1, padded(matrix.shape[1])), role)
        if norm is not None:
            norm = pad_to(norm.to(self._device, torch.float32), 0, matrix.shape[1])
        if bias is not None:
            bias = self._order_outputs(bias.to(self._device, torch.float32), role)
        return Packed(role, matrix.contiguous(), norm, bias)

    def _order_outputs(self, x: Tensor, role: Role) -> Tensor:
        spec = self._spec
        if role is Role.GATE_UP:
            return pad_to(pair_halves(x, 0), 0, 2 * padded(spec.mlp_size))
        if role is Role.QKV:
            # Queries and keys stay in pairs for good: the same order in both gives the same score.
            rotated, values = x.unflatten(0, (-1, spec.head_size)).split(spec.heads + spec.kv_heads)
            heads = torch.cat([pair_halves(rotated, 1), values])
            x = pad_to(heads, 1, head_width(spec)).flatten(0, 1)
        return pad_to(x, 0, padded(len(x)))
