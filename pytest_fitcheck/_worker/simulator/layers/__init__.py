"""Tracing a few of a model's equal layers, and repeating them to get the whole trace."""
