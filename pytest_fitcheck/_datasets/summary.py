"""Summarising a file's records as a ``DatasetProfile``."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .._core.errors import InvalidInput
from .decoding import MAX_RECORD, TOO_LARGE, error_at
from .duplicates import Duplicates
from .files import read_file
from .records import Side, fields_of, recognise

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
_ESTIMATE = f"estimate: {_BYTES_PER_TOKEN} bytes per token, {_TOKENS_PER_MESSAGE} more per message"


@dataclasses.dataclass(frozen=True)
class DatasetProfile:
    """What a dataset file holds. ``dataclasses.asdict`` gives plain JSON.

    ``empty`` counts the samples with no text or no answer, and ``duplicates`` the other samples
    that repeat an earlier one. ``quality`` is the share of samples that are neither.
    """

    samples: int
    format: str
    file_format: str
    avg_tokens: float
    p95_tokens: int
    max_tokens: int
    empty: int
    duplicates: int
    quality: float
    estimated: bool
    token_source: str


def profile_file(
    path: Path,
    *,
    text_field: str | None = None,
    count: Callable[[Side], int] | None = None,
    token_source: str = _ESTIMATE,
) -> DatasetProfile:
    """Return the profile of a file, reading one record at a time.

    ``count`` returns the tokens of a text or of ``(messages, tools)``. Without it, they are
    estimated from the size in bytes.
    """
    file_format, records = read_file(path, text_field)
    unit = "row" if file_format == "parquet" else "line"
    lengths: Counter[int] = Counter()
    record_format, read, empty = "", None, 0
    with tempfile.TemporaryFile() as spill:
        repeats = Duplicates(spill)
        for line, record in records:
            try:
                fields = fields_of(record)
                if read is None:
                    record_format, read = recognise(fields, text_field)
                tokens, digest = _measure(read(fields), count)
            except InvalidInput as error:
                raise error_at(path, line, error, unit) from None
            lengths[tokens] += 1
            if digest is None:
                empty += 1
            else:
                repeats.add(digest)
        duplicates = repeats.count()
    samples = lengths.total()
    if not samples:
        raise InvalidInput(f"{path} has no samples")
    return DatasetProfile(
        samples=samples,
        format=record_format,
        file_format=file_format,
        avg_tokens=sum(length * times for length, times in lengths.items()) / samples,
        p95_tokens=_percentile(lengths, 95),
        max_tokens=max(lengths),
        empty=empty,
        duplicates=duplicates,
        quality=(samples - empty - duplicates) / samples,
        estimated=count is None,
        token_source=token_source,
    )


def _measure(sides: list[Side], count: Callable[[Side], int] | None) -> tuple[int, int | None]:
    """Return the tokens of a sample's longer side, and its hash, which is None if it is empty."""
    longest, empty, content = 0, False, []
    for side in sides:
        if isinstance(side, str):
            text, overhead = side, 0
            content.append(side.strip())
            empty = empty or not content[-1]
        else:
            messages, tools = side
            texts = [turn["content"] + str(turn.get("tool_calls") or "") for turn in messages]
            text, overhead = "".join(texts) + str(tools or ""), _TOKENS_PER_MESSAGE * len(texts)
            content += [*(turn["role"] for turn in messages), *map(str.strip, texts)]
            content.append(str(tools))
            empty = empty or not texts or not texts[-1].strip()
        if len(text) > MAX_RECORD:
            raise InvalidInput(TOO_LARGE)
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InvalidInput(f"{text[error.start]!r} is half of a character; remove it") from None
        tokens = count(side) if count else math.ceil(size / _BYTES_PER_TOKEN) + overhead
        longest = max(longest, tokens)
    return longest, None if empty else hash(tuple(content))


def _percentile(lengths: Counter[int], percent: int) -> int:
    """Return the least length that at least ``percent`` of the samples stay within."""
    needed, seen = lengths.total() * percent, 0
    for length in sorted(lengths):
        seen += lengths[length] * 100
        if seen >= needed:
            break
    return length
