"""Shared types and small utilities. Nothing here imports pytest or torch."""
