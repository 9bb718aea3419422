"""The file through which the processes of one virtual machine share its cards."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import NamedTuple

# The layout of Machine in _virtual/native/cards.h.
DESCRIPTION = struct.Struct("=96s10Q")
PEAKS_OFFSET = DESCRIPTION.size + 16 + 4096 * 16


class Peak(NamedTuple):
    """The most that all processes have held on one card."""

    total: int
    without_contexts: int


def read_peaks(folder: Path, count: int) -> list[Peak]:
    """Return the peaks of the ``count`` cards of the machine in a folder."""
    with (folder / "cards").open("rb") as file:
        file.seek(PEAKS_OFFSET)
        return [Peak(*pair) for pair in struct.iter_unpack("=2Q", file.read(16 * count))]
