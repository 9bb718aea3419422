"""Summarising a dataset's records as a ``DatasetProfile``."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections import Counter
from pathlib import Path
from typing import Protocol, cast

from ..._core.errors import InvalidInput
from .decoding import MAX_RECORD, TOO_LARGE, error_at
from .duplicates import Duplicates
from .files import read_file, shards_of
from .records import MEDIA, Conversation, Side, Tokens, fields_of, media_in, recognise, texts_of

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
_PLURALS = {"image": "images", "video": "videos"}
_ESTIMATE = f"estimate: {_BYTES_PER_TOKEN} bytes per token, {_TOKENS_PER_MESSAGE} more per message"


@dataclasses.dataclass(frozen=True)
class DatasetProfile:
    """What a dataset holds. ``dataclasses.asdict`` gives plain JSON.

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
    notes: list[str] = dataclasses.field(default_factory=list, hash=False)
    """What the rows hold that the lengths leave out."""


class CountTokens(Protocol):
    """Returns the tokens of a text or a conversation, and adds what it leaves out to a set."""

    def __call__(self, sample: str | Conversation, left_out: set[str], /) -> int: ...


def profile_files(
    path: Path,
    *,
    text_field: str | None = None,
    count: CountTokens | None = None,
    token_source: str = _ESTIMATE,
) -> DatasetProfile:
    """Return the profile of a file, or of a folder of them, reading one record at a time.

    Without ``count``, tokens are estimated from the size in bytes.
    """
    lengths: Counter[int] = Counter()
    uncounted: Counter[str] = Counter()
    formats: list[tuple[str, str]] = []
    empty = 0
    with tempfile.TemporaryFile() as spill:
        repeats = Duplicates(spill)
        for shard in shards_of(path):
            (file_format, records), read = read_file(shard, text_field), None
            for line, record in records:
                try:
                    fields = fields_of(record)
                    if read is None:
                        record_format, read = recognise(fields, text_field)
                        formats.append((record_format, file_format))
                    left_out = set(media_in(fields))
                    tokens, digest = _measure(read(fields), count, left_out)
                except InvalidInput as error:
                    unit = "row" if file_format in ("parquet", "arrow") else "line"
                    raise error_at(shard, line, error, unit) from None
                lengths[tokens] += 1
                if left_out:
                    uncounted.update(left_out)
                if digest is None:
                    empty += 1
                else:
                    repeats.add(digest)
        duplicates = repeats.count()
    samples = lengths.total()
    if not samples:
        raise InvalidInput(f"{path} has no samples")
    tokenized = all(record_format == "tokenized" for record_format, _ in formats)
    return DatasetProfile(
        samples=samples,
        format=formats[0][0],
        file_format=formats[0][1],
        avg_tokens=sum(length * times for length, times in lengths.items()) / samples,
        p95_tokens=_percentile(lengths, 95),
        max_tokens=max(lengths),
        empty=empty,
        duplicates=duplicates,
        quality=(samples - empty - duplicates) / samples,
        estimated=count is None and not tokenized,
        token_source="the rows' own token ids" if tokenized else token_source,
        notes=[
            f"lengths leave out the {_PLURALS.get(what, what)} in {number:,} of {samples:,} rows"
            for what, number in sorted(uncounted.items())
        ],
    )


def _measure(
    sides: list[Side], count: CountTokens | None, left_out: set[str]
) -> tuple[int, int | None]:
    """Return the tokens of a sample's longer side, and its hash, which is None if it is empty."""
    longest, empty = 0, False
    content: list[object] = []
    for side in sides:
        if isinstance(side, str):
            text, overhead = side, 0
            content.append(side.strip())
            empty = empty or not content[-1]
        elif isinstance(side, Tokens):
            content.append(str(side.ids))  # the hashes of small numbers would collide
            longest, empty = max(longest, len(side.ids)), empty or not side.ids
            continue
        else:
            messages, tools = side
            texts = ["".join(texts_of(turn)) for turn in messages]
            text, overhead = "".join(texts) + str(tools or ""), _TOKENS_PER_MESSAGE * len(texts)
            content += [*(turn["role"] for turn in messages), *map(str.strip, texts)]
            content.append(str(tools))
            empty = empty or not texts or not texts[-1].strip()
            for turn in messages:
                left_out.update(cast("list[str]", turn.get(MEDIA, ())))
        if len(text) > MAX_RECORD:
            raise InvalidInput(TOO_LARGE)
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InvalidInput(f"{text[error.start]!r} is half of a character; remove it") from None
        tokens = count(side, left_out) if count else math.ceil(size / _BYTES_PER_TOKEN) + overhead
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
