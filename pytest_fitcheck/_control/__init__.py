"""What runs in the parent of the dry runs. It asks for recordings and decides, and has no torch."""
