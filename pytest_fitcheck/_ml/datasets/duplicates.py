"""Counting repeats among more values than memory holds."""

from __future__ import annotations

from array import array
from typing import IO

_BUCKETS = 1024
_BLOCK = 1024  # hashes that a bucket holds before it is written out


class Duplicates:
    """Count repeated 64-bit hashes, keeping 8 MiB of them in memory and the rest in ``spill``."""

    def __init__(self, spill: IO[bytes]) -> None:
        self._spill = spill
        self._held = [array("q") for _ in range(_BUCKETS)]
        self._offsets = [array("q") for _ in range(_BUCKETS)]
        self._added = 0

    def add(self, digest: int) -> None:
        """Record one hash, and write its bucket to the file if that is full."""
        self._added += 1
        bucket = digest % _BUCKETS
        held = self._held[bucket]
        held.append(digest)
        if len(held) == _BLOCK:
            self._offsets[bucket].append(self._spill.tell())
            self._spill.write(held.tobytes())
            del held[:]

    def count(self) -> int:
        """Return how many hashes repeat an earlier one. Nothing may be added afterwards."""
        distinct = 0
        for held, offsets in zip(self._held, self._offsets, strict=True):
            seen = set(held)
            for offset in offsets:
                self._spill.seek(offset)
                seen.update(array("q", self._spill.read(_BLOCK * held.itemsize)))
            distinct += len(seen)
        return self._added - distinct
