"""Records and policy. Nothing here imports pytest or torch."""
