"""Sharing a host's devices among xdist workers and their dry runs."""
