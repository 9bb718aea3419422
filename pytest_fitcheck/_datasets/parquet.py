"""Streaming the rows of Parquet files."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path

from .._core.errors import InvalidInput, Unsupported, one_line


def read_parquet(path: Path) -> Iterator[tuple[int, object]]:
    """Yield each row with its number.

    Raise ``Unsupported`` without pyarrow, and ``InvalidInput`` for a damaged file.
    """
    try:
        arrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ImportError as error:
        raise Unsupported(
            f"reading {path} needs pyarrow: pip install 'pytest-fitcheck[parquet]'"
        ) from error
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=64, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InvalidInput(f"{path} is not a readable Parquet file: {one_line(error)}") from error
