"""Triton kernels for NVIDIA GPUs, replayed as one CUDA graph for each step."""
