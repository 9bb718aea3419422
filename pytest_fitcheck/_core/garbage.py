"""Sparing Python's collector the objects that imports make, nearly all of which stay."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_RARELY = 1_000_003


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Collect rarely within this context. A threshold that is set meanwhile is kept."""
    usual = gc.get_threshold()[0]
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _RARELY:
            gc.set_threshold(usual)
