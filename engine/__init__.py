"""The engine process: it schedules token sequences and runs the decoder over them."""
