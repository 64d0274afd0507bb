"""Finding the best of a vocabulary without sorting it.

Arrays here are padded to whole vectors with -inf (scores) or 0 (weights).
"""

import math

import numpy as np

from engine.backends.cpu.simd import (
    Pointer,
    any_at_least,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)
from engine.backends.cpu.target import LANES, kernel

_GROUP = 16 * LANES  # scores that `top_k_bound` reduces to one vector


@kernel
def highest(scores: Pointer, count: int) -> float:
    peak = splat(-math.inf)
    for i in range(0, count, LANES):
        peak = maximum(load(scores + i), peak)
    return lane_max(peak)  # type: ignore[no-any-return]


@kernel
def weight_from(scores: Pointer, weights: Pointer, count: int, floor: float) -> float:
    """The total weight of the scores at or above `floor`."""
    total = 0.0
    for start in range(0, count, _GROUP):  # fp32 only within a group, where it loses little
        part = splat(0)
        for i in range(start, min(start + _GROUP, count), LANES):
            part = part + where_at_least(load(scores + i), floor, load(weights + i), 0)
        total += lane_sum(part)
    return total


@kernel
def cutoff(scores: Pointer, weights: Pointer, count: int, wanted: float) -> float:
    """The highest floor that keeps `wanted` weight, by bisection over the fp32 numbers."""
    low, high = _rank(np.float32(-3e38)), _rank(np.float32(highest(scores, count))) + 1
    while high - low > 1:
        middle = (low + high) // 2
        kept = weight_from(scores, weights, count, _unrank(middle))
        if kept == wanted:
            return _unrank(middle)
        low, high = (middle, high) if kept > wanted else (low, middle)
    return _unrank(low)


@kernel
def kth_highest(scores: Pointer, count: int, k: int, spare: Pointer) -> float:
    """A floor that keeps the `k` highest scores, and any that tie with them."""
    for i in range(0, count, LANES):
        store(spare + i, 1)
    return cutoff(scores, spare, count, float(k))


@kernel
def top_k_bound(scores: Pointer, count: int, k: int, spare: Pointer) -> float:
    """A floor that keeps the `k` highest scores and few others, found on a sixteenth of them."""
    peaks = 0
    for start in range(0, count, _GROUP):
        peak = splat(-math.inf)
        for i in range(start, min(start + _GROUP, count), LANES):
            peak = maximum(load(scores + i), peak)
        store(spare + peaks, peak)
        peaks += LANES
    return kth_highest(spare, peaks, k, spare + peaks)


@kernel
def shortlist(scores: Pointer, count: int, floor: float, tokens: Pointer, kept: Pointer) -> int:
    """Copies out the scores at or above `floor`, and their indices. Returns how many."""
    length = 0
    for start in range(0, count, LANES):
        if any_at_least(load(scores + start), floor):
            for token in range(start, start + LANES):
                tokens[length], kept[length] = token, scores[token]
                length += scores[token] >= np.float32(floor)
    store(kept + length, -math.inf)
    return length


@kernel
def _rank(value: np.float32) -> int:
    """An integer that orders fp32 numbers as their values do."""
    bits = np.int64(np.float32(value).view(np.int32))
    return int(bits if bits >= 0 else -(bits & 0x7FFFFFFF))


@kernel
def _unrank(rank: int) -> float:
    magnitude = np.int32(abs(rank)).view(np.float32)
    return float(magnitude if rank >= 0 else -magnitude)
