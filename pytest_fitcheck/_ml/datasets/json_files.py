"""Streaming the records of JSON and JSON Lines files.

ijson is not used because it refuses files with NaN, raw tabs in strings, trailing commas or commas
between top-level records.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..._core.errors import InvalidInput
from .decoding import MAX_RECORD, TOO_LARGE, error_at, lines, open_text, suffix_of
from .records import FIELDS, field_name, is_turn

_DECODE = json.JSONDecoder(strict=False).raw_decode
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_CHUNK = 1 << 16
_MARGIN = 32  # a number or an error this near the buffer's end may be due to a partial read


def read_json(path: Path, encoding: str) -> tuple[str, Iterator[tuple[int, object]]]:
    """Return "json" or "jsonl", going by the file's content, and its records with their lines."""
    with open_text(path, encoding) as file:
        stream = _Stream(path, file)
        if stream.peek() == "[":
            if not is_turn(next(stream.items(), (0, None))[1]):
                return "json", _array(path, encoding, None)
        elif stream.peek() == "{":
            preview = {key: stream.preview() for key in stream.keys()}  # noqa: SIM118
            # In JSON Lines, a lone object is a record and never wraps an array of them.
            json_lines = suffix_of(path) in (".jsonl", ".ndjson")
            if (
                not json_lines
                and not stream.peek()
                and (key := _wrapped_key(path, preview)) is not None
            ):
                return "json", _array(path, encoding, key)
    return "jsonl", _sequence(path, encoding)


def _wrapped_key(path: Path, preview: dict[str, object]) -> str | None:
    """Return the key of the array that a file's only object wraps, or None if it is a record."""
    firsts = {key: value[0] for key, value in preview.items() if isinstance(value, list) and value}
    if any(is_turn(first) for first in firsts.values()):
        return None
    keys = [key for key, first in firsts.items() if isinstance(first, dict)]
    if not keys and any(isinstance(v, str) and field_name(k) in FIELDS for k, v in preview.items()):
        return None
    keys = keys or list(firsts)
    if len(keys) > 1:
        raise error_at(path, 1, f"there are several arrays ({', '.join(keys)}); save one per file")
    return keys[0] if keys else None


def _array(path: Path, encoding: str, wanted: str | None) -> Iterator[tuple[int, object]]:
    """Yield the items of the file's top-level array, or of the one under the key ``wanted``."""
    with open_text(path, encoding) as file:
        stream = _Stream(path, file)
        if wanted is None:
            yield from stream.items()
        else:
            for key in stream.keys():  # noqa: SIM118
                if key == wanted:
                    yield from stream.items()
                else:
                    stream.preview()
        if stream.peek():
            raise stream.invalid("more follows the end of the array")


def _sequence(path: Path, encoding: str) -> Iterator[tuple[int, object]]:
    """Yield the values that follow one another in a file.

    Read a line at a time, which is fastest, until a value does not fill exactly one line.
    """
    for number, line in lines(path, encoding):
        if line := line.strip():
            try:
                value, end = _DECODE(line)
            except (ValueError, RecursionError):
                break
            if end < len(line):
                break
            yield number, value
    else:
        return
    with open_text(path, encoding) as file:
        for _ in range(number - 1):
            file.readline()
        stream = _Stream(path, file, number)
        while stream.peek():
            yield stream.line, stream.value()
            stream.take(",")


class _Stream:
    """Read a JSON text with about one value in memory at a time."""

    def __init__(self, path: Path, file: TextIO, line: int = 1) -> None:
        self.line = line
        self._path, self._file = path, file
        self._buffer, self._at = "", 0

    def peek(self) -> str:
        """Return the next character that is not white space, or an empty string at the end."""
        while not (found := _CONTENT.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Consume ``character`` if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def value(self) -> object:
        """Return the next value, reading more of the file until it is complete."""
        self.peek()
        while True:
            try:
                value, end = _DECODE(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = "Unterminated" in error.msg or error.pos > len(self._buffer) - _MARGIN
                if cut and self._fill():
                    continue
                start = self.line
                self._advance(error.pos)
                where = f", in the value that starts on line {start}" if start < self.line else ""
                raise self.invalid(error.msg.removesuffix(" at") + where) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid(str(error)) from None
            if end - self._at > MAX_RECORD:
                raise error_at(self._path, self.line, TOO_LARGE)
            is_number = isinstance(value, int | float)
            if not (is_number and end > len(self._buffer) - _MARGIN and self._fill()):
                self._advance(end)
                return value

    def items(self) -> Iterator[tuple[int, object]]:
        """Yield the items of the next array, each with its line."""
        for _ in self._members("[", "]"):
            yield self.line, self.value()

    def keys(self) -> Iterator[str]:
        """Yield the keys of the next object. The caller must read the value after each."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self.invalid("expected a name in double quotes")
            key = str(self.value())
            self._expect(":")
            yield key

    def preview(self) -> object:
        """Return the next value, with an array cut down to its first item."""
        if self.peek() != "[":
            return self.value()
        return [item for index, (_, item) in enumerate(self.items()) if index == 0]

    def invalid(self, cause: str) -> InvalidInput:
        return error_at(self._path, self.line, f"not valid JSON ({cause})")

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while not self.take(closing):
            yield
            if self.peek() != closing:
                self._expect(",")

    def _expect(self, character: str) -> None:
        if not self.take(character):
            raise self.invalid(f"expected {character!r}" if self.peek() else "the file ends early")

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Read more of the file into the buffer, and return whether there was any."""
        held = len(self._buffer) - self._at
        if held > MAX_RECORD:
            raise error_at(self._path, self.line, TOO_LARGE)
        if more := self._file.read(max(_CHUNK, held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
