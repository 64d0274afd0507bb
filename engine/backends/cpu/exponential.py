"""Powers of two on vectors."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from engine.backends.cpu.simd import Vector, fma, low_bits_as_exponent, maximum, splat
from engine.backends.cpu.target import inlined

LOG2_E = math.log2(math.e)

# Adding this rounds to an integer, and leaves it in the low bits with fp32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127


def _series(degree: int) -> tuple[float, ...]:
    """The coefficients of (2**x - 1) / x near 0, highest first, so that 2**0 is exactly 1."""
    fit = Chebyshev.interpolate(lambda x: np.expm1(x / LOG2_E) / x, degree - 1, [-0.5, 0.501])
    return tuple(fit.convert(kind=Polynomial).coef[::-1].tolist())


PRECISE = _series(6)  # to fp32 rounding
COARSE = _series(3)  # to a tenth of bf16 rounding


@inlined
def exp2(x: Vector, series: tuple[float, ...]) -> Vector:
    """2**x for x below 127. Exactly 0 from -127 down, and NaN for NaN."""
    x = maximum(-127, x)
    rounded = x + _ROUNDER
    fraction = x - (rounded - _ROUNDER)
    power = splat(series[0])
    for index in range(1, len(series)):
        power = fma(power, fraction, series[index])
    return fma(power, fraction, 1) * low_bits_as_exponent(rounded)
