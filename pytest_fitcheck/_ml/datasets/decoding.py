"""Opening a text file in the compression and the encoding that it was saved in.

chardet 7 and charset-normalizer 3 are not used. Limited to these encodings, chardet takes a UTF-8
file with one stray byte for Windows-1252, and so would miscount it. charset-normalizer either does
that with Windows-1251, or finds no encoding for a short Western table.
"""

from __future__ import annotations

import codecs
import importlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from ..._core.errors import InvalidInput, one_line

MAX_RECORD = 8_000_000  # characters
TOO_LARGE = f"the record is over the limit of {MAX_RECORD:,} characters"

_BLOCK = 1 << 20
_BOMS = (  # the mark of UTF-32 LE starts with that of UTF-16 LE
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_MODULES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma", b"\x28\xb5\x2f\xfd": _ZSTD}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
# UTF-8 sequences and undefined bytes, and the runs of high bytes that other scripts make.
_NOT_WESTERN = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xf4][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d\x00]"
    rb"|[\xc0-\xff]{4}|[\x80-\xff]{6}"
)


def error_at(path: Path, line: int, cause: object, unit: str = "line") -> InvalidInput:
    """Return the error for a problem at one line or row of a file."""
    return InvalidInput(f"{path}, {unit} {line}: {cause}")


def suffix_of(path: Path) -> str:
    """Return the suffix that tells a file's type, which comes before that of its compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def open_bytes(path: Path) -> BinaryIO:
    """Open a file for reading, through the library that compressed it if one did."""
    with path.open("rb") as plain:
        start = plain.read(8)
    module = next((name for mark, name in _MODULES.items() if start.startswith(mark)), "builtins")
    file: BinaryIO = importlib.import_module(module).open(path, "rb")
    return file


def open_text(path: Path, encoding: str) -> TextIO:
    """Open a file for reading its text."""
    return io.TextIOWrapper(open_bytes(path), encoding)


def read_block(path: Path, file: BinaryIO, size: int) -> bytes:
    """Return the next bytes, or raise ``InvalidInput`` if they cannot be unpacked."""
    try:
        return file.read(size)
    except Exception as error:  # each library has errors of its own
        raise InvalidInput(f"{path} is damaged or cut short: {one_line(error)}") from error


def detect_encoding(path: Path) -> str:
    """Return an encoding that the whole file is valid in, or raise ``InvalidInput``."""
    with open_bytes(path) as file:
        head = read_block(path, file, 4096)
    if head.startswith(b"PK\x03\x04") or head[257:262] == b"ustar":
        raise InvalidInput(f"{path} is an archive or a workbook; unpack it, or export it as CSV")
    encoding = next((name for mark, name in _BOMS if head.startswith(mark)), "utf-8")
    if encoding == "utf-8" and head.count(0) > len(head) // 8:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    invalid = _first_invalid(path, encoding)
    if invalid is None:
        return encoding
    if encoding == "utf-8" and _is_windows_1252(path):
        return "cp1252"
    raise error_at(path, *invalid)


def lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, whatever the line endings.

    Byte order marks are dropped from every line, since concatenated files have them in the middle.
    """
    with open_text(path, encoding) as file:
        number = 0
        while line := file.readline(MAX_RECORD + 2):
            number += 1
            if len(line) > MAX_RECORD + 1:
                raise error_at(path, number, TOO_LARGE)
            if line := line.lstrip("\ufeff").removesuffix("\x1a"):  # DOS ends a file with ^Z
                yield number, line


def _first_invalid(path: Path, encoding: str) -> tuple[int, str] | None:
    """Return the first line that is not text in this encoding and the reason, if there is one."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        while True:
            block = read_block(path, file, _BLOCK)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].count(b"\n")
                return line, "the text is not in one known encoding; save the file as UTF-8"
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                return line, "there is a NUL character; remove it, if this is a text file"
            if not block:
                return None
            line += text.count("\n")


def _is_windows_1252(path: Path) -> bool:
    tail = b""
    with open_bytes(path) as file:
        while block := read_block(path, file, _BLOCK):
            if _NOT_WESTERN.search(tail + block):
                return False
            tail = block[-8:]
    return True
