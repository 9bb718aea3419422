"""Counting the samples of a dataset file, and their tokens."""
