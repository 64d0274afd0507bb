"""Plain torch in fp32 on any device: the specification of every kernel."""
