"""Comparisons with other inference servers. Not part of the wheel."""
