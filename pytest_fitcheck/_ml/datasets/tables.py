"""Streaming the rows of CSV and TSV files.

``csv.Sniffer`` is not used because it finds no delimiter in one-column files, nor in short files
that start with title rows.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ..._core.errors import InvalidInput
from .decoding import MAX_RECORD, TOO_LARGE, error_at, lines, suffix_of
from .records import FIELDS, field_name

_DELIMITERS = ",;\t|"
_SEARCHED = 20  # rows in which the header is looked for
_QUOTING = "put a cell that holds a delimiter or a quote in quotes, and double the quotes in it"

_Row = tuple[int, list[str]]


def read_table(
    path: Path, encoding: str, text_field: str | None
) -> tuple[str, Iterator[tuple[int, dict[str, str]]]]:
    """Return "csv" or "tsv", going by the delimiter, and the file's rows with their lines.

    The delimiter is the one that gives a header with the most known names, and then the most cells.
    """
    known = FIELDS | {field_name(text_field)} if text_field else FIELDS
    usual = "," if suffix_of(path) == ".csv" else "\t"
    headers = {
        delimiter: _header(_head(path, encoding, delimiter), known)
        for delimiter in usual + _DELIMITERS
    }

    def score(delimiter: str) -> tuple[int, int]:
        names = [field_name(cell) for cell in headers[delimiter][1] if cell]
        return len(known.intersection(names)), len(names)

    delimiter = max(headers, key=score)
    rows = _records(path, encoding, delimiter, *headers[delimiter])
    return "tsv" if delimiter == "\t" else "csv", rows


def _head(path: Path, encoding: str, delimiter: str) -> list[_Row]:
    """Return the first rows, as far as they can be read with this delimiter."""
    head: list[_Row] = []
    try:
        for row in itertools.islice(_rows(path, encoding, delimiter), _SEARCHED):
            head.append(row)
    except InvalidInput:
        pass  # the full reading reports it, if this delimiter is the file's
    return head


def _header(head: list[_Row], known: frozenset[str]) -> _Row:
    """Return the header: the first row with a known name and only narrower title rows above it.

    If there is none, return the first row that is at least as wide as most rows.
    """
    widths = [sum(map(bool, cells)) for _, cells in head]
    for index, (line, cells) in enumerate(head):
        above = max(widths[:index], default=0)
        if known.intersection(map(field_name, cells)) and (above < widths[index] or above == 1):
            return line, cells
    usual = max(widths, key=widths.count, default=0)
    return next((row for row, width in zip(head, widths, strict=True) if width >= usual), (0, []))


def _records(
    path: Path, encoding: str, delimiter: str, start: int, header: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the rows below the header, which is on line ``start``, as cells by column name."""
    names = [cell or f"column {index}" for index, cell in enumerate(header, 1)]
    width = max((index for index, cell in enumerate(header, 1) if cell), default=0)
    for name in names:
        if names.count(name) > 1:
            raise error_at(path, start, f"two columns are named {name!r}; rename one")
    for line, cells in _rows(path, encoding, delimiter):
        if line <= start or cells == header:  # joined files repeat the header
            continue
        if len(cells) < width or any(cells[len(header) :]):
            counts = f"the header on line {start} has {width} cells, and this row {len(cells)}"
            advice = _QUOTING if len(cells) > width else "complete the row or remove it"
            raise error_at(path, line, f"{counts}; {advice}")
        columns = zip(names, header, cells, strict=False)
        yield line, {name: cell for name, named, cell in columns if named or cell}


def _rows(path: Path, encoding: str, delimiter: str) -> Iterator[_Row]:
    """Yield the rows that are not blank, each with the line that it starts on."""
    start = size = 0

    def source() -> Iterator[str]:
        nonlocal start, size
        for number, line in lines(path, encoding):
            if number == 1 and re.fullmatch(r'"?sep=.?"?\s*', line, re.IGNORECASE):
                continue
            if not size:  # the first line of a row
                start = number
            size += len(line)
            if size > MAX_RECORD + 1:
                raise error_at(path, start, f"{TOO_LARGE}; is a quote left open?")
            yield line

    reader = csv.reader(source(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        limit = csv.field_size_limit(MAX_RECORD + 1)  # it is shared by the whole process
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise error_at(path, start, f"a quote is out of place ({error}); {_QUOTING}") from None
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        size = 0
        if any(cells := [cell.strip() for cell in row]):
            yield start, cells
