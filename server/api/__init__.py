"""The HTTP dialects. Each only translates to and from the one pipeline."""
