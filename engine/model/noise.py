"""The noise of Gumbel-max sampling: a pure function, so no order of work can change a draw."""

from typing import Any

NOISE_RANGE = 2.0**32
GREEDY_BELOW = 1e-5  # a lower temperature picks the most likely token


def noise_bits(key: Any, position: Any, token: Any) -> Any:
    """32 random bits. Takes 64-bit integers or tensors of them, and never overflows those.

    The token's noise is `-log(-log(u))`, where `u = (bits + 0.5) / NOISE_RANGE`.
    """
    state = key & 0xFFFFFFFF
    for word in (position, token, (key >> 32) + position):
        state = state ^ word
        state = (state ^ (state >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
        state = (state ^ (state >> 15)) * 0x735A2D97 & 0xFFFFFFFF
        state = state ^ (state >> 15)
    return state
