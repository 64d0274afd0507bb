"""Paged causal attention with an online softmax, the same for prefill and decode.

A task is one KV head for a run of one sequence's tokens; its rows are their query heads. Every
row walks the same fixed spans of keys in order, and a key that it may not see adds exactly zero,
so its result does not depend on the run that it is in.
"""

import math
from typing import NamedTuple

import numpy as np

from engine.backends.cpu.exponential import COARSE, exp2
from engine.backends.cpu.program import Model, Step
from engine.backends.cpu.simd import (
    Pointer,
    Record,
    address_of,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    pointer,
    splat,
    store,
)
from engine.backends.cpu.target import LANES, OPERAND, PANEL, TILE_ROWS, inlined, kernel
from engine.backends.cpu.tile import LINE, multiply
from engine.batch import BLOCK_SIZE, Ints

assert BLOCK_SIZE == PANEL, "a block's keys are one panel"

_SPAN = 4 * BLOCK_SIZE  # keys between two rescalings of the running sums
_TASK_ROWS = 96  # enough to hide the fetching of the keys, and to leave tasks for every thread


class _State(NamedTuple):
    """A thread's scratch memory."""

    scores: Pointer  # (TILE_ROWS, SPAN)
    weights: Pointer  # (TILE_ROWS, SPAN) operands
    queries: Pointer  # (rows, head_width) operands
    sums: Pointer  # (rows, head_width): the values so far, weighted
    totals: Pointer  # (rows, LANES): the weights so far, lane by lane
    peaks: Pointer  # (rows,): the highest score so far, which the weights are relative to


class _Head(NamedTuple):
    """One KV head of one sequence."""

    keys: Pointer  # in block 0 of the pool
    blocks: Ints
    block_stride: int


def run_tokens(model: Model) -> int:
    """The longest run that a task takes."""
    return max(1, _TASK_ROWS * model.kv_heads // model.heads)


def scratch_bytes(model: Model) -> int:
    rows = max(_TASK_ROWS, model.heads)
    return 4 * (2 * TILE_ROWS * _SPAN + rows * (2 * model.head_width + LANES + 1))


@kernel
def _carve(scratch: int, rows: int, width: int) -> _State:
    scores = pointer(scratch, np.float32)
    weights = scores + TILE_ROWS * _SPAN
    queries = weights + TILE_ROWS * _SPAN
    sums = queries + rows * width
    totals = sums + rows * width
    as_operands = pointer(address_of(weights), OPERAND), pointer(address_of(queries), OPERAND)
    return _State(scores, *as_operands, sums, totals, totals + rows * LANES)


@kernel
def cached_keys(model: Model, block: int, layer: int, kv_head: int) -> Pointer:
    """One head's keys in a block. Its values follow them."""
    head = (layer * model.kv_heads + kv_head) * 2 * model.head_width * BLOCK_SIZE
    return pointer(model.pool, np.uint16) + (block * model.block_stride + head)


@kernel
def attend(op: Record, model: Model, step: Step, task: int, scratch: int) -> None:
    scope = step.scopes[op.scope]
    # Head by head, so that sequences with a common prefix find it in the cache.
    kv_head, run = divmod(task, len(scope.runs) - 1)
    first, tokens = scope.runs[run], scope.runs[run + 1] - scope.runs[run]
    group, width = model.heads // model.kv_heads, model.head_width
    rows, start = tokens * group, scope.positions[first]
    state = _carve(scratch, rows, width)

    offset = first * op.source_width + kv_head * group * width
    for token in range(tokens):
        queries = pointer(op.source, OPERAND) + (offset + token * op.source_width)
        for i in range(group * width):
            state.queries[token * group * width + i] = queries[i]
    for row in range(rows):
        state.peaks[row] = -math.inf
        store(state.totals + row * LANES, 0)
    for i in range(0, rows * width, LANES):
        store(state.sums + i, 0)

    blocks = step.table.blocks[scope.rows[first], : (start + tokens - 1) // BLOCK_SIZE + 1]
    cache = _Head(cached_keys(model, 0, op.layer, kv_head), blocks, model.block_stride)
    for span in range(0, start + tokens, _SPAN):
        _attend_span(model, state, cache, span, rows, start)

    for row in range(rows):
        token, head = divmod(row, group)
        target = pointer(op.target, OPERAND) + (offset + token * op.target_width + head * width)
        scale = 1 / lane_sum(load(state.totals + row * LANES))
        for i in range(0, width, LANES):
            store(target + i, load(state.sums + (row * width + i)) * scale)


@inlined
def _attend_span(
    model: Model, state: _State, head: _Head, span: int, rows: int, start: int
) -> None:
    """Adds the keys from `span` on to each row. `start` is the first row's position."""
    group, width = model.heads // model.kv_heads, model.head_width
    values = width * BLOCK_SIZE  # from a block's keys to its values
    tiles = -(-rows // TILE_ROWS)
    for tile in range(tiles):
        row = rows * tile // tiles
        count = rows * (tile + 1) // tiles - row
        scored = min(_SPAN, start + (row + count - 1) // group + 1 - span)  # by the last row
        if scored <= 0:
            continue
        # The first tile reads from memory, and prefetches each panel during the one before.
        step = 0 if tile else LINE

        queries = state.queries + row * width
        for key in range(0, scored, BLOCK_SIZE):
            keys = _keys_at(head, span + key)
            is_last = key + BLOCK_SIZE >= scored
            ahead = (
                _keys_at(head, span) + values
                if is_last
                else _keys_at(head, span + key + BLOCK_SIZE)
            )
            multiply(
                state.scores + key,
                _SPAN,
                queries,
                width,
                count,
                keys,
                width,
                False,
                address_of(ahead),
                step,
            )

        for offset in range(count):
            visible = start + (row + offset) // group + 1 - span
            _weigh(state, offset, row + offset, width, visible, scored)

        for key in range(0, scored, BLOCK_SIZE):
            depth = min(BLOCK_SIZE, scored - key)
            is_last = key + BLOCK_SIZE >= scored
            ahead = _keys_at(head, span + key + BLOCK_SIZE) + (0 if is_last else values)
            for column in range(0, width, PANEL):
                sums, offset = state.sums + (row * width + column), column * BLOCK_SIZE
                panel = _keys_at(head, span + key) + (values + offset)
                multiply(
                    sums,
                    width,
                    state.weights + key,
                    _SPAN,
                    count,
                    panel,
                    depth,
                    True,
                    address_of(ahead + offset),
                    step,
                )


@inlined
def _keys_at(head: _Head, position: int) -> Pointer:
    """The keys of the block that holds `position`, or of the last block."""
    block = head.blocks[min(position // BLOCK_SIZE, len(head.blocks) - 1)]
    return head.keys + block * head.block_stride


@inlined
def _weigh(state: _State, offset: int, row: int, width: int, visible: int, scored: int) -> None:
    """Turns a row's `scored` scores into weights, of which only the first `visible` count."""
    scores, weights = state.scores + offset * _SPAN, state.weights + offset * _SPAN
    for i in range(max(visible, 0) // LANES * LANES, -(-scored // LANES) * LANES, LANES):
        store(scores + i, keep_lanes(load(scores + i), visible - i, -math.inf))

    highest = splat(state.peaks[row])
    for i in range(0, scored, LANES):
        highest = maximum(load(scores + i), highest)
    peak = lane_max(highest)
    total = load(state.totals + row * LANES)
    if peak > state.peaks[row]:
        shrink = splat(np.exp2(state.peaks[row] - peak))
        state.peaks[row] = peak
        total = total * shrink
        for i in range(row * width, (row + 1) * width, LANES):
            store(state.sums + i, load(state.sums + i) * shrink)

    for i in range(0, scored, LANES):
        weight = exp2(load(scores + i) - peak, COARSE)
        store(weights + i, weight)
        total = total + weight
    store(state.totals + row * LANES, total)
