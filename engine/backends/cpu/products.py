"""Linear layers: one panel of weights times a band of rows, and what is fused after each tile."""

import math

import numpy as np

from engine.backends.cpu.attention import cached_keys
from engine.backends.cpu.exponential import LOG2_E, PRECISE, exp2
from engine.backends.cpu.packing import HALF
from engine.backends.cpu.program import Model, Opcode, Step
from engine.backends.cpu.simd import (
    Pointer,
    Record,
    address_of,
    load,
    maximum,
    pointer,
    store,
    where_at_least,
)
from engine.backends.cpu.target import LANES, OPERAND, PANEL, TILE_ROWS, inlined, kernel
from engine.backends.cpu.tile import LINE, multiply
from engine.batch import BLOCK_SIZE

BAND_ROWS = 16 * TILE_ROWS  # at most; a band's inputs stay in L2 while the weights pass
_STREAM_AHEAD = 4096  # bytes
_LARGEST = 3e38


@kernel
def band_count(rows: int) -> int:
    return -(-rows // BAND_ROWS)


@inlined
def project(op: Record, model: Model, step: Step, task: int, upcoming: int, scratch: int) -> None:
    """`upcoming` is the address of the weights that this thread will read next."""
    band, panel = divmod(task, op.panels)
    rows, depth = len(step.scopes[op.scope].rows), op.source_width
    first, end = (rows * band // band_count(rows), rows * (band + 1) // band_count(rows))
    weights = pointer(op.weights, np.uint16) + panel * depth * PANEL
    tile = pointer(scratch, np.float32)
    fused = op.opcode == Opcode.QKV or op.opcode == Opcode.GATED

    # One tile runs at the speed of memory, and looks just ahead. Several find their weights in
    # the cache, and share the fetching of the next panel, so that arithmetic hides all of it.
    tiles = -(-(end - first) // TILE_ROWS)
    ahead = address_of(weights) + _STREAM_AHEAD if tiles == 1 else upcoming
    ahead_step = -(-LINE // tiles)
    for index in range(tiles):
        row = first + (end - first) * index // tiles
        count = first + (end - first) * (index + 1) // tiles - row
        source = pointer(op.source, OPERAND) + row * depth
        target = pointer(op.target, np.float32) + (row * op.target_width + panel * PANEL)
        out, stride = (tile, PANEL) if fused else (target, op.target_width)
        accumulate = op.opcode == Opcode.ADD
        multiply(out, stride, source, depth, count, weights, depth, accumulate, ahead, ahead_step)
        ahead += depth * PANEL * 2 // LINE * ahead_step
        for offset in range(count if fused else 0):
            if op.opcode == Opcode.QKV:
                _finish_qkv(op, model, step, row + offset, panel, tile + offset * PANEL)
            else:
                _finish_gated(op, row + offset, panel, tile + offset * PANEL)


@inlined
def _finish_gated(op: Record, index: int, panel: int, sums: Pointer) -> None:
    target = pointer(op.target, OPERAND) + (index * op.target_width + panel * HALF)
    for i in range(0, HALF, LANES):
        gate, up = load(sums + i), load(sums + HALF + i)
        decay = exp2(maximum(-80, gate) * -LOG2_E, PRECISE)
        store(target + i, gate * up / (decay + 1))


@inlined
def _finish_qkv(
    op: Record, model: Model, step: Step, index: int, panel: int, sums: Pointer
) -> None:
    """Adds the bias and rotates in fp32, since Qwen's key biases run into the hundreds."""
    scope = step.scopes[op.scope]
    position = scope.positions[index]
    head, column = divmod(panel * PANEL, model.head_width)
    is_value = head >= model.heads + model.kv_heads
    bias = pointer(op.bias, np.float32) + panel * PANEL
    rope = pointer(model.rope, np.float32) + (position * model.head_width + column)
    for i in range(0, HALF, LANES):
        low, high = load(sums + i) + load(bias + i), load(sums + HALF + i) + load(bias + HALF + i)
        if not is_value:
            cos, sin = load(rope + i), load(rope + HALF + i)
            low, high = low * cos - high * sin, high * cos + low * sin
        store(sums + i, low)
        store(sums + HALF + i, high)

    if head < model.heads:
        queries = pointer(op.target, OPERAND) + (index * op.target_width + panel * PANEL)
        scale = LOG2_E / math.sqrt(model.head_size)  # attention's softmax works in base 2
        for i in range(0, PANEL, LANES):
            store(queries + i, load(sums + i) * scale)
        return

    block, slot = divmod(position, BLOCK_SIZE)
    kv_head = (head - model.heads) % model.kv_heads
    keys = cached_keys(model, step.table.blocks[scope.rows[index], block], op.layer, kv_head)
    if is_value:
        _cache_value(keys + (model.head_width + column) * BLOCK_SIZE, slot, sums)
    else:
        _cache_key(keys + column * BLOCK_SIZE, slot, sums)


@inlined
def _cache_key(panel: Pointer, slot: int, key: Pointer) -> None:
    narrow = pointer(address_of(key), np.uint16)
    for i in range(0, PANEL, LANES):
        store(narrow + i, load(key + i))
    pairs, target = pointer(address_of(key), np.uint32), pointer(address_of(panel), np.uint32)
    for pair in range(PANEL // 2):
        target[pair * PANEL + slot] = pairs[pair]


@inlined
def _cache_value(panel: Pointer, slot: int, value: Pointer) -> None:
    # Attention gives a stale slot weight 0, which removes only a finite value. A sequence that
    # has gone non-finite still fails, through its keys and its residual.
    narrow = pointer(address_of(value), np.uint16)
    for i in range(0, PANEL, LANES):
        part = load(value + i)
        store(narrow + i, where_at_least(_LARGEST, maximum(part, 0 - part), part, 0))
    target = panel + (slot // 2 * 2 * PANEL + slot % 2)
    for i in range(PANEL):
        target[2 * i] = narrow[i]
