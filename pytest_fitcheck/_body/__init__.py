"""What runs in the child pytest, which collects on virtual cards and records bodies."""
