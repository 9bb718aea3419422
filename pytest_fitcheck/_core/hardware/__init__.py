"""What this machine's devices and the catalogue's cards have, and what they can do."""
