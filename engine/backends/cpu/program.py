"""The decoder, recorded once as a list of instructions that one compiled call replays."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backends.cpu.packing import HALF, Packed, aligned_zeros, padded
from engine.backends.cpu.quantize import FACTS
from engine.backends.cpu.target import CODE, OPERAND, PANEL
from engine.batch import BLOCK_SIZE, Floats, Ints, Masks, Samples, SequenceTable
from engine.config import ModelSpec


class Opcode(IntEnum):
    EMBED = 0
    NORMALIZE = 1
    QUANTIZE = 2
    GATHER = 3
    ATTEND = 4
    SCREEN = 5
    SAMPLE = 6
    # The rest are products, which differ in what they do with each finished tile.
    QKV = 7
    GATED = 8
    ADD = 9
    LOGITS = 10
    RESCORE = 11  # LOGITS, for the panels that SCREEN marked in the same round, which `layer` holds


_TASK_BYTES = 512 << 10  # of weights, when few rows make a single panel too short a task

COMPUTED, SAMPLED = 0, 1  # an instruction's scope: which of a step's tokens its rows are

# Arrays are addresses. Widths count elements, except that GATHER's count bytes.
_FIELDS = (
    *("opcode", "scope", "layer"),
    *("source", "source_width", "row_facts", "target", "target_width"),
    *("weights", "bits", "panels", "task_panels", "bias", "column_facts"),
)
INSTRUCTION = np.dtype([(name, np.int64) for name in _FIELDS])
Program = NDArray[np.void]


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
    order: Ints  # see grouping.py
    groups: Ints


class Step(NamedTuple):
    table: SequenceTable
    scopes: tuple[Scope, Scope]
    sampled_indices: Ints
    masks: Masks  # with no entries if no sample has one
    needed_panels: Ints  # of the head: the round of screening that asked for each, or 0
    samples: Samples
    leads: Floats  # by how much each sample beat the runner-up


def block_stride(spec: ModelSpec) -> int:
    """Elements from one block to the next.

    An odd number of heads' worth, or one head's keys would share a few cache sets in all blocks.
    """
    return (spec.layers * spec.kv_heads | 1) * 2 * padded(spec.head_size) * BLOCK_SIZE


@dataclass(frozen=True)
class Buffer:
    array: NDArray[Any]  # (tokens, width)
    scope: int
    facts: Floats | None = None  # (tokens, FACTS), if the array holds codes


class Recorder:
    """`Ops` that write instructions. It owns the buffers that they name, one for each purpose."""

    def __init__(self, spec: ModelSpec, max_tokens: int, threads: int) -> None:
        self._spec = spec
        self._max_tokens = max_tokens
        self._threads = threads
        self._buffers: dict[tuple[str, int, int], Buffer] = {}
        self._instructions: list[tuple[int, ...]] = []

    def finish(self, logits: Buffer) -> Program:
        """Ends a program. The next one will use the same buffers."""
        self._emit(Opcode.SAMPLE, logits, logits)
        instructions, self._instructions = self._instructions, []
        return np.array(instructions, INSTRUCTION)

    def embed(self, embedding: Packed) -> Buffer:
        hidden = self._buffer("hidden", COMPUTED, padded(self._spec.hidden_size), np.float32)
        return self._emit(Opcode.EMBED, hidden, hidden, weights=embedding.panels)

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
        normalized = self._normalize(hidden, head)
        if head.screen is None:
            return self._product(Opcode.LOGITS, normalized, logits, head)
        codes = self._quantize(normalized)
        self._product(Opcode.LOGITS, codes, logits, head.screen)
        estimates = replace(logits, facts=codes.facts)
        for round_ in (1, 2):
            self._emit(
                Opcode.SCREEN, estimates, logits, column_facts=head.screen.facts, layer=round_
            )
            self._product(Opcode.RESCORE, normalized, logits, head, layer=round_)
        return logits

    def _normalize(self, hidden: Buffer, weight: Packed) -> Buffer:
        normalized = self._buffer("normalized", hidden.scope, hidden.array.shape[1], OPERAND)
        return self._emit(Opcode.NORMALIZE, hidden, normalized, weights=weight.norm)

    def _quantize(self, source: Buffer) -> Buffer:
        codes = self._buffer("codes", source.scope, source.array.shape[1], CODE)
        codes = replace(codes, facts=self._buffer("facts", source.scope, FACTS, np.float32).array)
        self._emit(Opcode.QUANTIZE, replace(source, facts=codes.facts), codes)
        return codes

    def _product(
        self, opcode: Opcode, source: Buffer, target: Buffer, weight: Packed, layer: int = 0
    ) -> Buffer:
        if weight.bits < 16 and source.facts is None:
            source = self._quantize(source)
        arrays = {"weights": weight.panels, "bias": weight.bias, "column_facts": weight.facts}
        panels = len(weight.panels)
        task_panels = min(_TASK_BYTES // weight.panels[0].nbytes, panels // (6 * self._threads))
        sizes = {"bits": weight.bits, "panels": panels, "task_panels": max(task_panels, 1)}
        return self._emit(opcode, source, target, layer=layer, **arrays, **sizes)

    def _emit(self, opcode: Opcode, source: Buffer, target: Buffer, **fields: Any) -> Buffer:
        fields |= {"opcode": opcode, "scope": target.scope, "row_facts": source.facts}
        for name, buffer in (("source", source), ("target", target)):
            fields |= {name: buffer.array, f"{name}_width": buffer.array.shape[1]}
        values = (fields.get(name) for name in _FIELDS)
        self._instructions.append(
            tuple(v.ctypes.data if isinstance(v, np.ndarray) else v or 0 for v in values)
        )
        return target

    def _buffer(self, purpose: str, scope: int, width: int, dtype: Any) -> Buffer:
        key = purpose, scope, width
        if key not in self._buffers:
            self._buffers[key] = Buffer(aligned_zeros((self._max_tokens, width), dtype), scope)
        return self._buffers[key]
