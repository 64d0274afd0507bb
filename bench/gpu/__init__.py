"""Checks and measures the GPU back end: `python -m bench.gpu`."""
