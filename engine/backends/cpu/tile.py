"""The one product kernel: a few rows times one panel, accumulated in registers.

A panel is (depth / 2, PANEL, 2) bf16: PANEL outputs, with their inputs interleaved in pairs.
Weights, cached keys and cached values are all stored as panels. Each output adds its pairs in
order, so its value does not depend on which other rows share the tile.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from engine.backends.cpu.simd import (
    BFLOAT,
    F32,
    FLOATS,
    I32,
    I64,
    WORDS,
    Pointer,
    broadcast,
    call,
    fused_multiply_add,
    read,
    request_line,
    write,
)
from engine.backends.cpu.target import ACCUMULATORS, HAS_BF16, LANES, PANEL, TILE_ROWS, kernel

_VECTORS = PANEL // LANES
LINE = 64  # bytes in a cache line, and in one vector of a panel


@kernel
def multiply(
    out: Pointer,
    out_stride: int,
    left: Pointer,
    left_stride: int,
    rows: int,
    panel: Pointer,
    depth: int,
    accumulate: bool,
    ahead: int,
    ahead_step: int,
) -> None:
    """`out[:rows, :PANEL] (+)= left[:rows, :depth] @ panel`, for 1 to TILE_ROWS rows.

    For each LINE of the panel that it reads it prefetches the address `ahead`, which then moves
    on by `ahead_step` bytes. An odd depth is rounded up.
    """
    pairs = (depth + 1) // 2
    _multiply(out, out_stride, left, left_stride, rows, panel, pairs, accumulate, ahead, ahead_step)


@intrinsic  # type: ignore[untyped-decorator]
def _multiply(_: Any, *given: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
        out, out_stride, left, left_stride, rows, *rest = cgutils.unpack_tuple(builder, packed[0])
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
                outs, lefts = (
                    [builder.gep(start, [builder.mul(stride, I64(row))]) for row in range(count)]
                    for start, stride in ((out, out_stride), (left, left_stride))
                )
                # With few registers, a tall tile crosses the panel in narrower strips.
                width = next(w for w in (4, 2, 1) if w * count <= ACCUMULATORS)
                for first in range(0, _VECTORS, width):
                    _emit_strip(builder, outs, lefts, range(first, first + width), *rest)
        return context.get_dummy_value()

    return types.void(types.StarArgTuple.from_types(given)), generate


def _emit_strip(
    builder: Any,
    outs: list[Any],
    lefts: list[Any],
    vectors: range,
    panel: Any,
    pairs: Any,
    accumulate: Any,
    ahead: Any,
    ahead_step: Any,
) -> None:
    def at(start: Any, index: Any, scale: int, offset: int) -> Any:
        return builder.gep(start, [builder.add(builder.mul(index, I64(scale)), I64(offset))])

    targets = [[builder.gep(out, [I64(vector * LANES)]) for vector in vectors] for out in outs]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in vectors] for _ in outs]
    cells = [cell for row in zip(targets, sums, strict=True) for cell in zip(*row, strict=True)]
    with builder.if_then(accumulate):
        for target, total in cells:
            builder.store(read(builder, target, FLOATS), total)

    with cgutils.for_range(builder, pairs) as loop:
        for vector in vectors:
            line = builder.add(builder.mul(loop.index, I64(_VECTORS)), I64(vector))
            request_line(builder, builder.add(ahead, builder.mul(line, ahead_step)))
        columns = [
            read(builder, at(panel, loop.index, 2 * PANEL, 2 * LANES * v), WORDS) for v in vectors
        ]
        _emit_pair(builder, sums, [at(left, loop.index, 2, 0) for left in lefts], columns)

    for target, total in cells:
        write(builder, target, builder.load(total))


def _emit_pair(builder: Any, sums: list[list[Any]], lefts: list[Any], columns: list[Any]) -> None:
    """Adds, for each row and column, the products of one pair of inputs."""

    def update(factors: list[Any], weights: list[Any], combine: Any) -> None:
        for row, factor in zip(sums, factors, strict=True):
            for total, weight in zip(row, weights, strict=True):
                builder.store(combine(builder, factor, weight, builder.load(total)), total)

    if HAS_BF16:
        update([broadcast(builder, read(builder, left, I32)) for left in lefts], columns, _dot_bf16)
        return
    # A bf16 is the high half of an fp32.
    first = [builder.shl(column, WORDS(16)) for column in columns]
    second = [builder.and_(column, WORDS(-1 << 16)) for column in columns]
    for half, widened in enumerate((first, second)):
        factors = [
            broadcast(builder, read(builder, builder.gep(left, [I64(half)]), F32)) for left in lefts
        ]
        update(factors, [builder.bitcast(bits, FLOATS) for bits in widened], fused_multiply_add)


def _dot_bf16(builder: Any, a: Any, b: Any, total: Any) -> Any:
    pairs = [builder.bitcast(value, ir.VectorType(BFLOAT, 2 * LANES)) for value in (a, b)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
