"""Profiling a dataset file with a model's tokenizer."""

from __future__ import annotations

import os
from pathlib import Path

from ..._core.errors import InvalidInput
from .summary import DatasetProfile, profile_files


def profile_dataset(
    path: str | os.PathLike[str], *, tokenizer: object = None, text_field: str | None = None
) -> DatasetProfile:
    """Count the samples of a data file or of a folder of shards, and their tokens.

    ``tokenizer`` is a Hub id, a folder or a tokenizer; without one, tokens are an estimate.
    ``text_field`` names the field to count. Raises ``InvalidInput`` for a file that cannot be
    read for certain, and ``Undecidable`` for a tokenizer that cannot be loaded.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(
            f"a dataset is the path of a file or a folder, not a {type(path).__name__}"
        )
    if not isinstance(text_field, str | None):
        raise InvalidInput(f"text_field is the name of one field, not {text_field!r}")
    file = Path(path).expanduser()
    counter = None
    if tokenizer is not None:
        from .tokens import TokenCounter  # it imports transformers, which is slow

        counter = TokenCounter(tokenizer)
    try:
        if counter is None:
            return profile_files(file, text_field=text_field)
        return profile_files(
            file, text_field=text_field, count=counter, token_source=counter.source
        )
    except OSError as error:
        raise InvalidInput(f"dataset {file} cannot be read: {error}") from error
