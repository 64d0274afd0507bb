"""What the host can sustain when the device costs it nothing: `python -m bench.host`."""
