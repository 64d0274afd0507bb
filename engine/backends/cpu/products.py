"""Linear layers: one panel of weights times a band of rows, and what is fused after each tile."""

import math

import numpy as np

from engine.backends.cpu.attention import cached_keys
from engine.backends.cpu.exponential import LOG2_E, PRECISE, exp2
from engine.backends.cpu.packing import HALF
from engine.backends.cpu.program import Model, Opcode, Step
from engine.backends.cpu.quantize import FACTS, STEP, SUM, center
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
from engine.backends.cpu.target import CODE, LANES, OPERAND, PANEL, TILE_ROWS, inlined
from engine.backends.cpu.tile import LINE, multiply, multiply_int5, multiply_int6, multiply_int8
from engine.batch import BLOCK_SIZE

_BAND_ROWS = 16 * TILE_ROWS  # at most; a band's inputs stay in L2 while the weights pass
_FEW_ROWS = 3 * TILE_ROWS
_STREAM_AHEAD = 4096  # bytes
_LARGEST = 3e38


@inlined
def panel_bytes(op: Record) -> int:
    return int(op.source_width * PANEL * op.bits // 8)


@inlined
def _task_panels(op: Record, rows: int) -> int:
    return int(op.task_panels) if rows <= _FEW_ROWS else 1


@inlined
def _bands(rows: int) -> int:
    return -(-rows // _BAND_ROWS)


@inlined
def task_count(op: Record, rows: int) -> int:
    return int(_bands(rows) * -(-op.panels // _task_panels(op, rows)))


@inlined
def locate(op: Record, rows: int, task: int) -> tuple[int, int, int]:
    """A task's band, its first panel, and the end of its panels."""
    size = _task_panels(op, rows)
    band, part = divmod(task, -(-op.panels // size))
    return band, part * size, min((part + 1) * size, op.panels)


@inlined
def project(op: Record, model: Model, step: Step, task: int, upcoming: int, scratch: int) -> None:
    """`upcoming` is the address of the weights that this thread will read next."""
    rows = len(step.scopes[op.scope].rows)
    band, first_panel, end_panel = locate(op, rows, task)
    first, end = rows * band // _bands(rows), rows * (band + 1) // _bands(rows)
    for panel in range(first_panel, end_panel):
        following = (
            op.weights + (panel + 1) * panel_bytes(op) if panel + 1 < end_panel else upcoming
        )
        if op.opcode != Opcode.RESCORE or step.needed_panels[panel] == op.layer:
            _project_panel(op, model, step, panel, first, end, following, scratch)


@inlined
def _project_panel(
    op: Record,
    model: Model,
    step: Step,
    panel: int,
    first: int,
    end: int,
    upcoming: int,
    scratch: int,
) -> None:
    tiles, depth = -(-(end - first) // TILE_ROWS), op.source_width
    weights, sums = op.weights + panel * panel_bytes(op), pointer(scratch, np.float32)

    # Many rows find their weights in L2, and share the fetching of the next panel, so that
    # arithmetic hides all of it. Few rows run at the speed of memory: they look just ahead, and
    # take the panel in pieces that stay in L1 from one tile to the next.
    piece, distance = depth, panel_bytes(op)
    if tiles == 1:
        distance = _STREAM_AHEAD
    elif end - first <= _FEW_ROWS and op.bits == 16:
        piece, distance = PANEL, min(4 * _STREAM_AHEAD, distance)
    ahead_step = -(-LINE // tiles)
    for start in range(0, depth, piece):
        offset = start * PANEL * op.bits // 8 + distance
        ahead = (
            weights + offset if offset < panel_bytes(op) else upcoming + offset - panel_bytes(op)
        )
        for tile in range(tiles):
            row = (end - first) * tile // tiles
            count = (end - first) * (tile + 1) // tiles - row
            out = sums + (row * PANEL if piece < depth else 0)
            _multiply_tile(op, out, first + row, count, weights, start, piece, ahead, ahead_step)
            ahead += piece * op.bits // 8 * ahead_step
            for index in range(count if start + piece == depth else 0):
                _finish(op, model, step, first + row + index, panel, out + index * PANEL)


@inlined
def _finish(op: Record, model: Model, step: Step, index: int, panel: int, sums: Pointer) -> None:
    if op.bits < 16:
        _dequantize(op, index, panel, sums)
    if op.opcode == Opcode.QKV:
        _finish_qkv(op, model, step, index, panel, sums)
    elif op.opcode == Opcode.GATED:
        _finish_gated(op, index, panel, sums)
    else:
        _finish_plain(op, index, panel, sums)


@inlined
def _multiply_tile(
    op: Record,
    out: Pointer,
    row: int,
    count: int,
    weights: int,
    start: int,
    depth: int,
    ahead: int,
    step: int,
) -> None:
    """Adds up inputs `start` to `start + depth`. Integer panels are taken whole."""
    width, panel = op.source_width, pointer(weights, np.uint16) + start * PANEL
    codes = pointer(op.source, CODE) + row * width
    if op.bits == 16:
        source = pointer(op.source, OPERAND) + (row * width + start)
        multiply(out, PANEL, source, width, count, panel, depth, start > 0, ahead, step)
    elif op.bits == 8:
        multiply_int8(out, PANEL, codes, width, count, panel, depth, False, ahead, step)
    elif op.bits == 6:
        multiply_int6(out, PANEL, codes, width, count, panel, depth, False, ahead, step)
    else:
        multiply_int5(out, PANEL, codes, width, count, panel, depth, False, ahead, step)


@inlined
def _dequantize(op: Record, index: int, panel: int, sums: Pointer) -> None:
    steps = pointer(op.column_facts, np.float32) + (STEP * op.panels + panel) * PANEL
    facts = pointer(op.row_facts, np.float32) + index * FACTS
    excess = center(op.bits) * facts[SUM]
    for i in range(0, PANEL, LANES):
        store(sums + i, (load(sums + i) - excess) * facts[STEP] * load(steps + i))


@inlined
def _finish_plain(op: Record, index: int, panel: int, sums: Pointer) -> None:
    target = pointer(op.target, np.float32) + (index * op.target_width + panel * PANEL)
    for i in range(0, PANEL, LANES):
        store(
            target + i,
            load(sums + i) + load(target + i) if op.opcode == Opcode.ADD else load(sums + i),
        )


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
