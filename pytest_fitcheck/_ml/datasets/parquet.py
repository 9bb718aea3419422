"""Streaming the rows of Parquet and Arrow files."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from ..._core.errors import InvalidInput, Unsupported, one_line
from .decoding import open_bytes

_ROWS = 64  # decoded at a time


def read_parquet(path: Path) -> Iterator[tuple[int, object]]:
    """Yield each row with its number."""
    with (
        _reading(path, "Parquet", "pyarrow.parquet") as parquet,
        open_bytes(path) as source,
        parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        batches = file.iter_batches(batch_size=_ROWS, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def read_arrow(path: Path) -> Iterator[tuple[int, object]]:
    """Yield each row of a file from the datasets library's ``save_to_disk``, with its number."""
    with _reading(path, "Arrow", "pyarrow.ipc") as ipc, open_bytes(path) as source:
        batches = ipc.open_stream(source)
        parts = (batch.slice(at, _ROWS) for batch in batches for at in range(0, len(batch), _ROWS))
        yield from enumerate((row for part in parts for row in part.to_pylist()), 1)


@contextlib.contextmanager
def _reading(path: Path, kind: str, module: str) -> Iterator[ModuleType]:
    """Yield a pyarrow module. Raise ``Unsupported`` without it, or ``InvalidInput`` on damage."""
    try:
        arrow, reader = map(importlib.import_module, ("pyarrow", module))
    except ImportError as error:
        raise Unsupported(
            f"reading {path} needs pyarrow: pip install 'pytest-fitcheck[parquet]'"
        ) from error
    try:
        yield reader
    except (arrow.ArrowException, OSError, ValueError, EOFError) as error:
        raise InvalidInput(f"{path} is not a readable {kind} file: {one_line(error)}") from error
