"""The linear layers: one product, and four things to do with it.

A program computes a tile of ROWS tokens by COLUMNS outputs. With one row, the tile spans all the
inputs and needs no tensor core: its weights are one wide load, issued before the wait.
"""

import triton
import triton.language as tl

from engine.backends.cuda.language import await_inputs, dot, to_bf16
from engine.backends.cuda.layout import BLOCK_SIZE, PLAN_WIDTH, POSITION, SAMPLE_SOURCE, SLOT


@triton.jit
def project_qkv(
    source: tl.tensor,
    matrix: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,  # or None
    plan: tl.tensor,
    rope: tl.tensor,  # (length, HEAD): the cosine and sine of each pair
    queries: tl.tensor,  # (tokens, QUERY_WIDTH)
    pool: tl.tensor,  # (blocks, 2 * KV_HEADS, BLOCK_SIZE, HEAD): keys, then values
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    rows, columns = _tile(ROWS, COLUMNS)
    shift = 0.0 if bias is None else tl.load(bias + columns)
    weights, gain = _begin(matrix, norm, INPUTS, ROWS, COLUMNS, DEPTH, DEPENDENT)
    position = tl.load(plan + rows * PLAN_WIDTH + POSITION)
    slot = tl.load(plan + rows * PLAN_WIDTH + SLOT)
    x = _product(source, weights, gain, SIZE, EPSILON, INPUTS, ROWS, COLUMNS, DEPTH) + shift

    head, lane = columns // HEAD, columns % HEAD
    cos, sin = _pairs(tl.load(rope + tl.maximum(position, 0) * HEAD + lane))
    low, high = _pairs(x)
    rotated = tl.join(low * cos - high * sin, high * cos + low * sin).reshape(ROWS, COLUMNS)
    out = to_bf16(tl.where(head < HEADS + KV_HEADS, rotated, x))

    tl.store(queries + rows * QUERY_WIDTH + columns, out, mask=head < HEADS)
    page = (slot // BLOCK_SIZE).to(tl.int64) * (2 * KV_HEADS) + (head - HEADS)
    cached = (slot >= 0) & (head >= HEADS) & (head < HEADS + 2 * KV_HEADS)
    tl.store(pool + (page * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD + lane, out, mask=cached)


@triton.jit
def project_gated(
    source: tl.tensor,
    matrix: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,  # (tokens, WIDTH) bf16
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    weights, gain = _begin(matrix, norm, INPUTS, ROWS, COLUMNS, DEPTH, DEPENDENT)
    gate, up = _pairs(_product(source, weights, gain, SIZE, EPSILON, INPUTS, ROWS, COLUMNS, DEPTH))
    rows, columns = _tile(ROWS, COLUMNS // 2)
    tl.store(out + rows * WIDTH + columns, to_bf16(gate * tl.sigmoid(gate) * up))


@triton.jit
def add_projection(
    source: tl.tensor,
    matrix: tl.tensor,
    hidden: tl.tensor,  # (tokens, WIDTH) fp32
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    rows, columns = _tile(ROWS, COLUMNS)
    weights, _ = _begin(matrix, None, INPUTS, ROWS, COLUMNS, DEPTH, DEPENDENT)
    residual = tl.load(hidden + rows * WIDTH + columns)
    x = _product(source, weights, 0, 0, 0, INPUTS, ROWS, COLUMNS, DEPTH)
    tl.store(hidden + rows * WIDTH + columns, residual + x)


@triton.jit
def project_logits(
    source: tl.tensor,
    matrix: tl.tensor,
    plan: tl.tensor,
    logits: tl.tensor,  # (samples, WIDTH) fp32
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Skips the tiles without a sample, so that one graph serves any number of them."""
    rows, columns = _tile(ROWS, COLUMNS)
    weights, _ = _begin(matrix, None, INPUTS, ROWS, COLUMNS, DEPTH, DEPENDENT)
    wanted = tl.load(plan + rows * PLAN_WIDTH + SAMPLE_SOURCE) >= 0
    if ROWS == 1 or tl.load(plan + tl.program_id(0) * ROWS * PLAN_WIDTH + SAMPLE_SOURCE) >= 0:
        x = _product(source, weights, 0, 0, 0, INPUTS, ROWS, COLUMNS, DEPTH)
        tl.store(logits + rows * WIDTH + columns, x, mask=wanted)


@triton.jit
def _tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, (ROWS, 1), and columns, (1, COLUMNS). Neighbours share weights."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return rows[:, None], columns[None, :]


@triton.jit
def _pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return even, odd


@triton.jit
def _begin(
    matrix: tl.tensor,
    norm: tl.tensor,  # None if there is no norm, or the source has been through it
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Waits. Gives the weights and the norm's gain: loaded for one row, otherwise as pointers."""
    depth = tl.arange(0, DEPTH)
    if ROWS == 1 and norm is not None:
        # A thread loads four fp32 inputs at once. Were it to load eight weights, they would all
        # have to change threads through shared memory.
        depth = tl.max_contiguous(depth, 4)
    depth = depth[None, :]
    first = matrix + tl.program_id(1).to(tl.int64) * (COLUMNS * INPUTS)
    weights = first + tl.arange(0, COLUMNS)[:, None] * INPUTS + depth
    gain = 0 if norm is None else norm + depth
    if ROWS == 1:
        weights = tl.load(weights, mask=depth < INPUTS, other=0.0)
        if norm is not None:
            gain = tl.load(gain, mask=depth < INPUTS, other=0.0)
    await_inputs(DEPENDENT)
    return weights, gain


@triton.jit
def _product(
    source: tl.tensor,  # (tokens, INPUTS): fp32 if it is to be normalized, otherwise bf16
    weights: tl.tensor,
    gain: tl.tensor,
    SIZE: tl.constexpr,  # INPUTS without the padding
    EPSILON: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """(ROWS, COLUMNS) fp32. RMSNorm's scale is one number a row, so it can be applied last."""
    NORMALIZE: tl.constexpr = source.dtype.element_ty == tl.float32
    depth = tl.arange(0, DEPTH)[None, :]
    rows, _ = _tile(ROWS, COLUMNS)
    inputs = source + rows * INPUTS + depth
    if ROWS == 1:
        x = tl.load(inputs, mask=depth < INPUTS, other=0.0).to(tl.float32)
        squares = x * x
        if NORMALIZE:
            x *= gain
        total = tl.sum(weights.to(tl.float32) * x, 1)[None, :]
    else:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        squares = tl.zeros((ROWS, DEPTH), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            x = tl.load(inputs + start)
            if NORMALIZE:
                squares += x * x
                x = to_bf16(x * tl.load(gain + start))
            total = dot(x, tl.load(weights + start).T, total)
    if NORMALIZE:
        total *= tl.rsqrt(tl.sum(squares, 1) / SIZE + EPSILON)[:, None]
    return total
