"""Splitting a batch so that accumulated gradients equal those of the whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..core.errors import InvalidInput

_IGNORED = -100


def split_batch(
    batch: Mapping[str, Any], rows: int, *, shifted: bool
) -> Iterator[tuple[dict[str, Any], float]]:
    """Parts of at most ``rows`` rows, each with its share of the terms in the mean loss.

    ``shifted`` says that the model predicts each label from the tokens before it, so that the
    first of a row never counts. A part with no label is left out, since its mean would be NaN.
    """
    if not isinstance(batch, Mapping):
        raise InvalidInput(f"split takes a dict of tensors, not a {type(batch).__name__}")
    lengths = {name: len(value) for name, value in batch.items() if _has_rows(value)}
    if len(set(lengths.values())) != 1:
        raise InvalidInput(f"a batch needs tensors with the same number of rows; found {lengths}")
    total_rows = next(iter(lengths.values()))
    labels = batch.get("shift_labels", batch.get("labels"))
    if isinstance(labels, torch.Tensor) and labels.dim() and not labels.is_floating_point():
        skip_first = shifted and labels.dim() > 1 and "shift_labels" not in batch
        counted = (labels[:, 1:] if skip_first else labels) != _IGNORED
        terms = counted.reshape(total_rows, -1).sum(1).tolist()
    else:
        terms = [1] * total_rows
    total = sum(terms)
    if not total:
        raise InvalidInput("the batch has no label to learn from")
    for start in range(0, total_rows, rows):
        span = slice(start, start + rows)
        if count := sum(terms[span]):
            yield {k: v[span] if k in lengths else v for k, v in batch.items()}, count / total


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, torch.Tensor) and value.dim() > 0)
