"""What the machine has, and what other cards have."""
