"""Writes a test's own peak, as torch counts it, to the file that PEAK_FILE names."""

import os
from pathlib import Path


def pytest_sessionfinish():
    if name := os.environ.get("PEAK_FILE"):
        import torch

        Path(name).write_text(str(torch.cuda.max_memory_allocated()))
