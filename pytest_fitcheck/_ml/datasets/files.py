"""Finding a dataset's files, and choosing the reader for each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ..._core.errors import InvalidInput
from ..._core.files import matches
from .decoding import detect_encoding, lines, open_bytes, open_text, read_block, suffix_of
from .json_files import read_json
from .parquet import read_arrow, read_parquet
from .records import FIELDS, field_name
from .tables import read_table

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab")
_TEXT = (".txt", ".text", ".md", ".raw", "")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_LFS_POINTER = "version https://git-lfs"
# What the datasets library and the Hub put beside the data.
_NOT_DATA = re.compile(
    r"[._].*|.*\.md|README.*|LICENSE.*|cache-.*\.arrow|(dataset_(infos?|dict)|state|metadata)\.json"
)


def shards_of(path: Path) -> list[Path]:
    """Return a dataset's files: the one named, a folder's, or those that a pattern matches.

    In a folder, text files count only on their own. Raise ``InvalidInput`` if there are none.
    """
    if not path.exists():
        if found := [each for each in matches(path) if each.is_file()]:
            return found
        raise InvalidInput(f"dataset {path} does not exist")
    if not path.is_dir():
        return [path]
    files = [entry for entry in _entries(path) if not entry.is_dir()]
    for suffixes in ((*_JSON, *_TABLES, ".parquet", ".arrow"), _TEXT):
        if found := [file for file in files if suffix_of(file) in suffixes]:
            return found
    raise InvalidInput(f"dataset {path} is a folder with no data file in it")


def watched_paths(dataset: str) -> list[str]:
    """Return the files and folders to watch for a change in a dataset."""
    path = Path(dataset)
    if path.exists():
        return [dataset, *map(str, _entries(path))]
    patterns = [path, path.parent, *(each.parent for each in path.parents if not each.exists())]
    return [str(found) for pattern in patterns for found in matches(pattern)]


def _entries(folder: Path) -> list[Path]:
    """Return what a folder holds at any depth, but for what is hidden or describes the data."""
    found = sorted(folder.rglob("*"))
    return [e for e in found if not any(map(_NOT_DATA.fullmatch, e.relative_to(folder).parts))]


def read_file(path: Path, text_field: str | None) -> tuple[str, Iterator[tuple[int, object]]]:
    """Return the file's format, and its records, each with its line or row.

    Raise ``InvalidInput`` if the file is not a dataset of a known type.
    """
    if not path.is_file():
        raise InvalidInput(f"dataset {path} is not a plain file")
    suffix = suffix_of(path)
    with open_bytes(path) as file:
        start = read_block(path, file, len(_LFS_POINTER))
    if start == _LFS_POINTER.encode():
        raise InvalidInput(f"{path} is a Git LFS pointer; fetch the data with 'git lfs pull'")
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        return "parquet", read_parquet(path)
    if suffix == ".arrow":
        return "arrow", read_arrow(path)
    encoding = detect_encoding(path)
    with open_text(path, encoding) as text:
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
