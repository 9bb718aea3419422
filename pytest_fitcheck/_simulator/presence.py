"""Answering "is there a GPU?" as the target would, when it is the user's own code that asks.

Libraries get the true answer: they would go on to call the driver.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from .._core.project import is_users_module


@contextlib.contextmanager
def cuda_present(present: bool | None) -> Iterator[set[str]]:
    """Yield the names of the user's modules that have asked so far. ``None`` tells the truth."""
    askers: set[str] = set()

    def answering(real: Any, pretended: Any) -> Any:
        def answer() -> Any:
            caller = sys._getframe(1).f_globals
            if not is_users_module(caller):
                return real()
            askers.add(caller["__name__"])
            return real() if present is None else pretended

        return answer

    answers = {"is_available": present, "device_count": int(bool(present)), "current_device": 0}
    with contextlib.ExitStack() as stack:
        for name, pretended in answers.items():
            stand_in = answering(getattr(torch.cuda, name), pretended)
            stack.enter_context(mock.patch.object(torch.cuda, name, stand_in))
        yield askers
