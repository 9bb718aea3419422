"""Stopping a body whose ranks would outgrow this machine's RAM, before they have all loaded."""

from __future__ import annotations

import contextlib
import statistics
import time

import psutil

from ..._core.errors import Undecidable
from ..._core.units import MIB, format_size

_LEAST_BYTES = 200 * MIB  # less than importing a CUDA build of torch takes
_CHECK_SECONDS = 1.0


class RankWatch:
    """Compares what the ranks below a process will take at least with ``free_ram``."""

    def __init__(self, pid: int, free_ram: int) -> None:
        self._pid, self._free_ram = pid, free_ram
        self._checked_at = time.monotonic()

    def check(self) -> None:
        """Raise ``Undecidable`` if the ranks do not fit once each is as large as the median one."""
        if time.monotonic() < self._checked_at + _CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        sizes, announced = [], 0
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if (count := _ranks_beside(process)) is not None:
                        memory = process.memory_info()
                        sizes.append(memory.rss - getattr(memory, "shared", 0))
                        announced = max(announced, count)
        count = max(announced, len(sizes))
        need = count * max(int(statistics.median(sizes or [0])), _LEAST_BYTES)
        if need > self._free_ram:
            raise Undecidable(
                f"its {count} ranks would take at least {format_size(need)} of RAM here, and "
                f'{format_size(self._free_ram)} is free; a mark with parallel="..." needs one rank',
                transient=True,
            )


def _ranks_beside(process: psutil.Process) -> int | None:
    """Return how many ranks a rank's launcher starts, or 0 if it does not say.

    Return ``None`` for another process, such as a worker that a rank has started.
    """
    parent, own = process.parent(), process.environ()
    if parent is None or "LOCAL_RANK" in parent.environ():
        return None
    if "LOCAL_RANK" in own:
        size = own.get("LOCAL_WORLD_SIZE", "")
        return int(size) if size.isdigit() else 0
    return 0 if "--multiprocessing-fork" in process.cmdline() else None
