"""Numba kernels whose every output sums in one order, whatever else is in the batch."""
