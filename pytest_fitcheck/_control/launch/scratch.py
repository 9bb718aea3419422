"""A temporary folder that is removed however its owner ends, or else by the next run."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from . import guard

_PREFIX = "fitcheck-scratch-"
_LOCK, _READY = "lock", "ready"  # the owner holds the first file, and then makes the second


class ScratchFolder:
    """Makes the folder and its guard, which also ends the processes that it is told of."""

    def __init__(self) -> None:
        import filelock

        # Within a dry run, only that run's own folder is safe from being rolled back.
        outer = os.environ.get(guard.VARIABLE, "")
        place = Path(outer if outer and Path(outer).is_dir() else tempfile.gettempdir()).resolve()
        _remove_abandoned(place)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
        self.guard = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                guard.__file__,
                self.path,
                Path(psutil.__file__).parents[1],
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        self._lock = filelock.FileLock(self.path / _LOCK, thread_local=False)
        with contextlib.suppress(OSError, NotImplementedError):  # then no other run removes it
            self._lock.acquire()
            (self.path / _READY).touch()

    def end_with(self, pid: int) -> None:
        """Have a process, and all that it starts, killed before the folder is removed."""
        assert self.guard.stdin is not None
        with contextlib.suppress(OSError):  # the guard has been killed
            self.guard.stdin.write(b"%d\n" % pid)

    def close(self) -> None:
        """Kill those processes, and remove the folder."""
        self._lock.release()
        self.guard.communicate()


def _remove_abandoned(place: Path) -> None:
    """Remove the folders whose guard was killed too, as when a CI job is cancelled."""
    import filelock

    for folder in place.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is in use, or another user's
            if not folder.is_symlink() and (folder / _READY).exists():
                with filelock.FileLock(folder / _LOCK, timeout=0):
                    guard.remove_folder(folder)
