"""What hooks gather, apart from tensor statistics."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Alert:
    layer: str
    step: int
    level: str
    message: str


@dataclass(frozen=True)
class GradientFlow:
    layer: str
    step: int
    norm: float
    flag: str | None
    """``vanishing``, ``exploding`` or ``None``."""


@dataclass(frozen=True)
class Activation:
    layer: str
    step: int
    tensor: torch.Tensor
    """A copy, on the CPU."""


@dataclass(frozen=True)
class Snapshot:
    layer: str
    step: int
    path: Path
