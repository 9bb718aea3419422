"""Choosing the reader for a file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from .._core.errors import InvalidInput
from .decoding import detect_encoding, lines
from .json_files import read_json
from .parquet import read_parquet
from .records import FIELDS, field_name
from .tables import read_table

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab")
_TEXT = (".txt", ".text", ".md", ".raw", "")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_LFS_POINTER = "version https://git-lfs"


def read_file(path: Path, text_field: str | None) -> tuple[str, Iterator[tuple[int, object]]]:
    """Return the file's format, and its records, each with its line (in Parquet, its row).

    Raise ``InvalidInput`` if the file is missing or is not a dataset of a known type.
    """
    if not path.is_file():
        problem = "is a folder; name one file in it" if path.is_dir() else "does not exist"
        raise InvalidInput(f"dataset {path} {problem}")
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER.encode():
        raise InvalidInput(f"{path} is a Git LFS pointer; fetch the data with 'git lfs pull'")
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        return "parquet", read_parquet(path)
    encoding = detect_encoding(path)
    with path.open(encoding=encoding) as text:
        head = text.read(4096)
    if suffix in _JSON or _JSON_START.match(head):
        return read_json(path, encoding)
    if suffix in _TABLES or _has_header(head, text_field):
        return read_table(path, encoding, text_field)
    if suffix not in _TEXT:
        raise InvalidInput(
            f"{path} is of no known type; use .jsonl, .json, .csv, .tsv, .parquet or .txt"
        )
    stripped = ((number, line.strip()) for number, line in lines(path, encoding))
    return "text", (record for record in stripped if record[1])


def _has_header(head: str, text_field: str | None) -> bool:
    """Return whether the first line is a table's header. Spreadsheets export .txt files too."""
    first = head.lstrip().partition("\n")[0]
    names = [field_name(cell.strip('"')) for cell in re.split("[\t,;]", first)]
    if text_field and field_name(text_field) in names:
        return True
    return len(names) > 1 and not FIELDS.isdisjoint(names) and all(" " not in n for n in names)
