"""Splitting a batch so that accumulated gradients equal those of the whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeGuard

import torch

from ..._core.errors import InvalidInput

_IGNORED = -100  # the label that torch's cross_entropy leaves out


class _Rows(Protocol):
    """A list, tensor or array whose first dimension is the batch's rows."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[object]: ...
    def __getitem__(self, span: slice, /) -> object: ...


def split_batch(
    batch: Mapping[str, Any], rows: int, *, shifted: bool, per_row: str | None = None
) -> Iterator[tuple[dict[str, object], float]]:
    """Yield parts of at most ``rows`` rows, each with its share of the terms in the mean loss.

    ``shifted`` says that the model predicts each label from the tokens before it, so that the
    first of a row never counts. A part with no label is left out, since its mean would be NaN.
    ``per_row`` is ``mean`` or ``sum`` for a loss, such as CTC, that has one term for each row.
    """
    if not isinstance(batch, Mapping):
        raise InvalidInput(f"split takes a dict of tensors, not a {type(batch).__name__}")
    lengths = dict(_lengths(batch))
    total_rows = max(lengths.values(), default=0)
    if not total_rows or not {1, total_rows}.issuperset(lengths.values()):
        raise InvalidInput(f"a batch needs values with the same number of rows; found {lengths}")
    labels = batch.get("shift_labels", batch.get("labels"))
    terms = None if per_row else _label_counts(labels, shifted and "shift_labels" not in batch)
    terms = terms or _answer_counts(batch) or [1] * total_rows
    total = sum(terms)
    if not total:
        raise InvalidInput("the batch has no label to learn from")
    for start in range(0, total_rows, rows):
        span = slice(start, start + rows)
        if count := sum(terms[span]):
            share = 1.0 if per_row == "sum" else count / total
            yield _part(batch, span, total_rows), share


def _label_counts(labels: object, shifted: bool) -> list[int] | None:
    """Return each row's number of loss terms, or ``None`` unless the labels are classes."""
    if not _has_rows(labels):
        return None
    rows = [torch.as_tensor(row) for row in labels]
    if rows[0].is_floating_point():
        return None
    return [int(((row[1:] if shifted and row.dim() else row) != _IGNORED).sum()) for row in rows]


def _answer_counts(batch: Mapping[str, Any]) -> list[int] | None:
    """Return how many ends of each row's answer lie within it. The loss ignores the others."""
    if not {"start_positions", "end_positions", "input_ids"} <= batch.keys():
        return None
    ends = torch.stack([torch.as_tensor(batch[f"{end}_positions"]) for end in ("start", "end")])
    counts: list[int] = (ends.flatten(1) < len(batch["input_ids"][0])).sum(0).tolist()
    return counts


def _lengths(batch: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, value in batch.items():
        if isinstance(value, Mapping):
            yield from _lengths(value, f"{prefix}{name}.")
        elif _has_rows(value):
            yield f"{prefix}{name}", len(value)


def _part(batch: Mapping[str, object], span: slice, total_rows: int) -> dict[str, object]:
    """Return the rows in ``span``. A value with a single row is broadcast, so it is kept whole."""
    part = dict(batch)
    for name, value in batch.items():
        if isinstance(value, Mapping):
            part[name] = _part(value, span, total_rows)
        elif _has_rows(value) and len(value) == total_rows:
            part[name] = value[span]
    return part


def _has_rows(value: object) -> TypeGuard[_Rows]:
    return isinstance(value, list) or bool(getattr(value, "shape", ()))
