"""What runs in any process on virtual cards: the wrapped kernels, and the C runtime."""
