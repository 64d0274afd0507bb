"""The API process: HTTP, text and metrics."""
