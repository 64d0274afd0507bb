"""Who runs in each step, and in which blocks. No clock, no I/O and no device."""
