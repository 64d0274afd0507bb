"""Finds tokens in one row of scores without sorting it.

The vocabulary is cut into spans. Their peaks say which few spans can matter, and only those are
read again. A list of spans is a pointer to their indices and a count.
"""

import triton
import triton.language as tl

from engine.backends.cuda.language import INFINITY
from engine.backends.cuda.layout import TOP_LOGPROBS, TOP_TOKENS
from engine.model import noise

SPAN = tl.constexpr(128)  # tokens
TILE = tl.constexpr(32)  # spans
_NOISE_STEP = tl.constexpr(1 / noise.NOISE_RANGE)


@triton.jit
def load_spans(
    scores: tl.tensor, spans: tl.tensor, first: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens and scores, (TILE, SPAN), from entry `first` of a list. None lists every span."""
    span = first + tl.arange(0, TILE)[:, None]
    listed = span < count
    if spans is not None:
        span = tl.load(spans + span, mask=listed, other=0)
    tokens = span * SPAN + tl.arange(0, SPAN)[None, :]
    return tokens, tl.load(scores + tokens, mask=listed, other=-INFINITY)


@triton.jit
def list_spans(peaks: tl.tensor, floor: tl.tensor, spans: tl.tensor) -> tl.tensor:
    """Lists, in order, the spans whose peaks reach `floor`, and returns their count."""
    reaches = (peaks >= floor).to(tl.int32)
    tl.store(spans + tl.cumsum(reaches) - 1, tl.arange(0, peaks.shape[0]), mask=reaches == 1)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def top_k_floor(
    scores: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
) -> tl.tensor:
    """By bisection, a floor from `low` up that only the `k` best and their ties reach."""
    high = best + 1e-6 * (tl.abs(best) + 1)
    trial, searching = low, k > 0
    while searching:
        reaching = tl.zeros((TILE, SPAN), tl.int32)
        for first in range(0, count, TILE):
            reaching += (load_spans(scores, spans, first, count)[1] >= trial).to(tl.int32)
        surplus = tl.sum(reaching) - k
        low, high = tl.where(surplus >= 0, trial, low), tl.where(surplus >= 0, high, trial)
        trial = (low + high) / 2
        searching = (surplus != 0) & (low < trial) & (trial < high)
    return low


@triton.jit
def list_top(
    logits: tl.tensor,
    peaks: tl.tensor,  # the values
    log_total: tl.tensor,
    width: tl.tensor,
    result: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    """Writes the `width` most likely tokens to the result. Of equal ones the lowest comes first."""
    value, token = tl.full((), INFINITY, tl.float32), tl.full((), 0, tl.int32)
    for rank in range(width):
        span = tl.argmax(peaks, 0)
        tokens = span * SPAN + tl.arange(0, SPAN)
        values = tl.load(logits + tokens, mask=tokens < COUNT, other=-INFINITY)
        unlisted = (values < value) | ((values == value) & (tokens > token))
        values = tl.where(unlisted, values, -INFINITY)
        value, token = tl.max(values), span * SPAN + tl.argmax(values, 0)
        tl.store(result + TOP_TOKENS + rank, token)
        tl.store(result + TOP_LOGPROBS + rank, (value - log_total).to(tl.int32, bitcast=True))
        runner_up = tl.max(tl.where(tokens == token, -INFINITY, values))
        peaks = tl.where(tl.arange(0, peaks.shape[0]) == span, runner_up, peaks)


@triton.jit
def gumbel(key: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise of `engine.model.noise`, in 32 bits. `key` points to its two words."""
    low, high = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    word = position.to(tl.uint32)
    bits = _mix(_mix(_mix(low ^ word) ^ tokens.to(tl.uint32)) ^ (high + word))
    # Winners have u near 1, where fp32 holds only 1 - u well: take -log(u) from its series there.
    u = (bits.to(tl.float32) + 0.5) * _NOISE_STEP
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * _NOISE_STEP
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4))))
    return -tl.log(tl.where(rest < 1 / 32, series, -tl.log(u)))


@triton.jit
def _mix(state: tl.tensor) -> tl.tensor:
    state = (state ^ (state >> 16)) * 0x21F0AAAD
    state = (state ^ (state >> 15)) * 0x735A2D97
    return state ^ (state >> 15)
