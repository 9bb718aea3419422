"""Simulating several devices: one rank for them all, or several cards in one process."""
