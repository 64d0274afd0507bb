"""The decoder, recorded once as a list of instructions that one compiled call replays."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.packing import HALF, Packed, aligned_zeros, padded
from engine.backends.cpu.target import OPERAND, PANEL
from engine.batch import BLOCK_SIZE, Floats, Ints, Masks, Samples, SequenceTable
from engine.config import ModelSpec


class Opcode(IntEnum):
    EMBED = 0
    NORMALIZE = 1
    GATHER = 2
    ATTEND = 3
    SAMPLE = 4
    # The rest are products, which differ in what they do with each finished tile.
    QKV = 5
    GATED = 6
    ADD = 7
    LOGITS = 8


COMPUTED, SAMPLED = 0, 1  # an instruction's scope: which of a step's tokens its rows are

# Buffers are addresses. Widths count elements, except that GATHER's count bytes.
_FIELDS = "opcode scope source source_width target target_width weights bias panels layer"
INSTRUCTION = np.dtype([(name, np.int64) for name in _FIELDS.split()])


class Model(NamedTuple):
    """What kernels know of the model, and of its KV pool.

    A block of the pool is (layers, kv_heads, 2, head_width * BLOCK_SIZE) bf16. Keys are one panel
    with a column for each token. Values are a panel for each PANEL of the head, an input a token.
    """

    hidden_size: int
    norm_epsilon: float
    heads: int
    kv_heads: int
    head_size: int
    head_width: int  # head_size, padded
    token_count: int
    pool: int
    block_stride: int
    rope: int  # (positions, head_width) fp32, in panels of HALF cosines and HALF sines


class Scope(NamedTuple):
    rows: Ints
    positions: Ints
    runs: Ints  # bounds of the runs of one sequence's tokens that attend together


class Step(NamedTuple):
    table: SequenceTable
    scopes: tuple[Scope, Scope]
    sampled_indices: Ints
    masks: Masks  # with no entries if no sample has one
    samples: Samples


def block_stride(spec: ModelSpec) -> int:
    """Elements from one block to the next.

    An odd number of heads' worth, or one head's keys would share a few cache sets in all blocks.
    """
    return (spec.layers * spec.kv_heads | 1) * 2 * padded(spec.head_size) * BLOCK_SIZE


@dataclass(frozen=True)
class Buffer:
    array: NDArray[Any]  # (tokens, width)
    scope: int


class Recorder:
    """`Ops` that write instructions. It owns the buffers that they name, one for each purpose."""

    def __init__(self, spec: ModelSpec, max_tokens: int) -> None:
        self._spec = spec
        self._max_tokens = max_tokens
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._instructions: list[tuple[int, ...]] = []

    def finish(self, logits: Buffer) -> NDArray[np.void]:
        self._emit(Opcode.SAMPLE, logits, logits)
        return np.array(self._instructions, INSTRUCTION)

    def embed(self, embedding: Packed) -> Buffer:
        hidden = self._buffer("hidden", COMPUTED, len(embedding.norm), np.float32)
        return self._emit(Opcode.EMBED, hidden, hidden, embedding.panels)

    def project_qkv(self, hidden: Buffer, qkv: Packed, layer: int) -> Buffer:
        width = self._spec.heads * padded(self._spec.head_size)
        queries = self._buffer("queries", hidden.scope, width, OPERAND)
        return self._product(Opcode.QKV, self._normalize(hidden, qkv), queries, qkv, layer)

    def attend(self, queries: Buffer, layer: int) -> Buffer:
        attended = self._buffer("attended", queries.scope, queries.array.shape[1], OPERAND)
        return self._emit(Opcode.ATTEND, queries, attended, layer=layer)

    def project_gated(self, hidden: Buffer, gate_up: Packed) -> Buffer:
        gated = self._buffer("gated", hidden.scope, padded(len(gate_up.panels) * HALF), OPERAND)
        return self._product(Opcode.GATED, self._normalize(hidden, gate_up), gated, gate_up)

    def add_projection(self, hidden: Buffer, source: Buffer, weight: Packed) -> Buffer:
        return self._product(Opcode.ADD, source, hidden, weight)

    def keep_sampled(self, activation: Buffer) -> Buffer:
        array = activation.array
        kept = self._buffer(f"kept {array.ctypes.data}", SAMPLED, array.shape[1], array.dtype)
        source, target = (replace(b, array=b.array.view(np.uint8)) for b in (activation, kept))
        self._emit(Opcode.GATHER, source, target)
        return kept

    def project_logits(self, hidden: Buffer, head: Packed) -> Buffer:
        logits = self._buffer("logits", hidden.scope, len(head.panels) * PANEL, np.float32)
        return self._product(Opcode.LOGITS, self._normalize(hidden, head), logits, head)

    def _normalize(self, hidden: Buffer, weight: Packed) -> Buffer:
        normalized = self._buffer("normalized", hidden.scope, hidden.array.shape[1], OPERAND)
        return self._emit(Opcode.NORMALIZE, hidden, normalized, weight.norm)

    def _product(
        self, opcode: Opcode, source: Buffer, target: Buffer, weight: Packed, layer: int = 0
    ) -> Buffer:
        return self._emit(opcode, source, target, weight.panels, weight.bias, layer)

    def _emit(
        self,
        opcode: Opcode,
        source: Buffer,
        target: Buffer,
        weights: NDArray[Any] | None = None,
        bias: Floats | None = None,
        layer: int = 0,
    ) -> Buffer:
        buffers = (n for b in (source, target) for n in (b.array.ctypes.data, b.array.shape[1]))
        constants = (0 if array is None else array.ctypes.data for array in (weights, bias))
        panels = 0 if bias is None else len(bias) // PANEL
        self._instructions.append((opcode, target.scope, *buffers, *constants, panels, layer))
        return target

    def _buffer(self, purpose: str, scope: int, width: int, dtype: Any) -> Buffer:
        if (purpose, scope) not in self._buffers:
            array = aligned_zeros((self._max_tokens, width), dtype)
            self._buffers[purpose, scope] = Buffer(array, scope)
        return self._buffers[purpose, scope]
