"""Kernels with one program for each token."""

import triton
import triton.language as tl

from engine.backends.cuda.language import await_inputs, to_bf16
from engine.backends.cuda.layout import (
    BLOCK_SIZE,
    BLOCKS,
    IN_FLIGHT,
    PLAN_WIDTH,
    POSITION,
    ROW,
    SAMPLE_SOURCE,
    SLOT,
    TOKEN,
)


@triton.jit
def embed(
    plan: tl.tensor,
    records: tl.tensor,
    record_size: tl.tensor,
    history_at: tl.tensor,
    embedding: tl.tensor,  # (vocabulary, WIDTH)
    hidden: tl.tensor,  # (tokens, WIDTH) fp32
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Also enters each token and its block in the record, which keeps that up to date."""
    await_inputs(DEPENDENT)
    index = tl.program_id(0)
    entry = plan + index * PLAN_WIDTH
    token, row = tl.load(entry + TOKEN), tl.load(entry + ROW)
    position, slot = tl.load(entry + POSITION), tl.load(entry + SLOT)
    if row < 0:
        token = 0
    else:
        record = records + row.to(tl.int64) * record_size
        tl.store(record + BLOCKS + position // BLOCK_SIZE, slot // BLOCK_SIZE)
        if token == IN_FLIGHT:
            token = tl.load(record + history_at + position)
        else:
            tl.store(record + history_at + position, token)
    lanes = tl.arange(0, LANES)
    values = tl.load(embedding + token.to(tl.int64) * WIDTH + lanes, mask=lanes < WIDTH)
    tl.store(hidden + index * WIDTH + lanes, values.to(tl.float32), mask=lanes < WIDTH)


@triton.jit
def normalize(
    plan: tl.tensor,  # or None. With it, output i is of sample i, not of token i
    hidden: tl.tensor,  # (tokens, WIDTH) fp32
    addend: tl.tensor,  # (tokens, WIDTH) bf16, or None: first added to `hidden`
    norm: tl.tensor,
    out: tl.tensor,  # (tokens, WIDTH) bf16
    SIZE: tl.constexpr,  # WIDTH without the padding
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    lanes = tl.arange(0, LANES)
    inside = lanes < WIDTH
    gain = tl.load(norm + lanes, mask=inside)
    await_inputs(DEPENDENT)
    source = tl.program_id(0)
    if plan is not None:
        source = tl.maximum(tl.load(plan + source * PLAN_WIDTH + SAMPLE_SOURCE), 0)
    x = tl.load(hidden + source * WIDTH + lanes, mask=inside, other=0.0)
    if addend is not None:
        x += tl.load(addend + source * WIDTH + lanes, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / SIZE + EPSILON)
    tl.store(out + tl.program_id(0) * WIDTH + lanes, to_bf16(x * scale * gain), mask=inside)
    if addend is not None and plan is None:  # after the samples' norm, nothing reads `hidden`
        tl.store(hidden + source * WIDTH + lanes, x, mask=inside)
