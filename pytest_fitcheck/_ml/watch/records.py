"""The records that hooks gather."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch

from .event import TensorStats


@dataclass(frozen=True)
class Alert:
    """A finding about a layer. One at the level ``critical`` fails the test."""

    layer: str
    step: int
    level: str
    message: str


@dataclass(frozen=True)
class GradientFlow:
    """The norm of a layer's gradients after one backward pass."""

    layer: str
    step: int
    norm: float
    flag: str | None
    """``vanishing``, ``exploding`` or ``None``."""


@dataclass(frozen=True)
class Activation:
    """A layer's first output, or its gradient, at one step."""

    layer: str
    step: int
    tensor: torch.Tensor
    """A copy, on the CPU."""


@dataclass(frozen=True)
class Snapshot:
    """The safetensors file that holds the tensors of one event."""

    layer: str
    step: int
    path: Path


Record = TensorStats | Alert | GradientFlow | Activation | Snapshot
