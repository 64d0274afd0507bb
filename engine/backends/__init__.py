"""Implementations of `Backend`. Only their kernels exist more than once."""
