"""Answer the user's calls of ``torch.cuda.is_available`` and its like as the target would.

Libraries get the true answer, because they would go on to call the driver.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

import torch

from ..._core import patches
from ..._core.project import is_users_module


@contextlib.contextmanager
def cuda_present(present: bool | None) -> Iterator[set[str]]:
    """Tell the user's modules that there is one CUDA card, or none, as ``present`` says.

    With ``None`` they get the true answer. Yield a set that collects the names of those that ask.
    """
    callers: set[str] = set()

    def replacement_for(real: Callable[[], object], pretended: object) -> Callable[[], object]:
        def answer() -> object:
            caller = sys._getframe(1).f_globals
            if not is_users_module(caller):
                return real()
            callers.add(caller["__name__"])
            return real() if present is None else pretended

        return answer

    answers = {"is_available": present, "device_count": int(bool(present)), "current_device": 0}
    replacements = {
        f"torch:cuda.{name}": replacement_for(getattr(torch.cuda, name), pretended)
        for name, pretended in answers.items()
    }
    with patches.patched(replacements):
        yield callers
