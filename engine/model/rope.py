"""Rotary position embedding."""

import torch

from engine.config import ModelSpec


def rope_table(spec: ModelSpec, length: int) -> torch.Tensor:
    """(length, head_size): cosines, then sines. Pair i of a head is (i, i + head_size / 2)."""
    # In fp32 as in training: at large positions the rounding of the angle is part of the model.
    exponents = torch.arange(0, spec.head_size, 2, dtype=torch.float32) / spec.head_size
    angles = torch.outer(torch.arange(length).float(), 1.0 / spec.rope_theta**exponents)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
