"""The file through which the processes on one host share its devices."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock
import psutil

from ..._core.errors import WaitExpired
from ..._core.files import write_atomically
from ..._core.units import format_size
from .sharing import Claim, Holder, grant

_POLL_SECONDS = 0.02


class Ledger:
    """Reads and writes what each process holds and waits for, under a file lock.

    Each process writes only its own entry. That of a dead one is dropped by the next reader.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / "ledger.json"
        self._lock = filelock.FileLock(folder / "ledger.lock")
        self._me = Holder(name)
        self._key = str(os.getpid())

    def acquire(
        self, claim: Claim, activity: str, timeout: float, tick: Callable[[float], None]
    ) -> list[str]:
        """Wait for a share, and return its devices. Raise ``WaitExpired`` after ``timeout``."""
        me, start = self._me, time.monotonic()
        me.activity, me.share, me.idle_since = activity, {}, None
        me.waiting_for = list(claim.capacities)
        try:
            while True:
                with self._opened() as others:
                    me.waiting_since = me.waiting_since or time.time()
                    devices = grant(me, claim, others, time.time())
                    if devices is not None:
                        me.share = dict.fromkeys(devices, claim.size)
                        me.exclusive, me.waiting_since = claim.exclusive, None
                        return devices
                waited = time.monotonic() - start
                if waited > timeout:
                    what = "a whole device" if claim.exclusive else format_size(claim.size)
                    holders = "; ".join(self.holders()) or "earlier claims"
                    raise WaitExpired(
                        f"waited {timeout:g} s (fitcheck_wait) for {what}, held by {holders}"
                    )
                tick(waited)
                time.sleep(min(_POLL_SECONDS + waited / 100, 0.25))
        except BaseException:
            self.release(me.resident)
            raise

    def note_activity(self, activity: str) -> None:
        """Record that this process is running a test, so that others wait for what it holds."""
        if self._me.resident:
            with self._opened():
                self._me.activity, self._me.idle_since = activity, None

    def release(self, resident: Mapping[str, int] | None = None) -> None:
        """End this process's share, and record the bytes that stay ``resident`` on each device."""
        me = self._me
        stays = me.resident if resident is None else {k: v for k, v in resident.items() if v}
        if me.share or me.resident or stays or me.waiting_since:
            with self._opened():
                self._me = Holder(me.name, resident=stays, idle_since=time.time())

    def holders(self) -> list[str]:
        """Return the other processes that hold something, in words."""
        with self._opened() as others:
            lines = []
            for other in others:
                size = sum(map(other.holds, {*other.share, *other.resident}))
                if size or other.share:
                    held = "exclusive" if other.exclusive else format_size(size)
                    lines.append(f"{other.name} ({other.activity or 'between tests'}, {held})")
            return lines

    @contextlib.contextmanager
    def _opened(self) -> Iterator[list[Holder]]:
        with self._lock:
            stored = json.loads(self._path.read_bytes()) if self._path.exists() else {}
            entries = {key: entry for key, entry in stored.items() if _is_alive(key)}
            yield [Holder(**entry) for key, entry in entries.items() if key != self._key]
            entries[self._key] = dataclasses.asdict(self._me)
            if entries != stored:
                write_atomically(self._path, json.dumps(entries), durable=False)


def _is_alive(key: str) -> bool:
    try:
        return psutil.Process(int(key)).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
