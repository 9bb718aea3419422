"""A temporary folder that is removed however its owner ends, or else by the next run."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ..._core.device import VIRTUAL_GPU_VARIABLE
from . import guard

_PREFIX = "fitcheck-cards-"
_LOCK = "in-use"  # a file in the folder, on which its guard holds a lock


class ScratchFolder:
    """Makes the folder and its guard. Processes that name it in their environment end with it."""

    def __init__(self) -> None:
        # Within a dry run, only that run's own folder is safe from being rolled back.
        outer = os.environ.get(VIRTUAL_GPU_VARIABLE, "")
        place = Path(outer if outer and Path(outer).is_dir() else tempfile.gettempdir()).resolve()
        _remove_abandoned(place)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=place))
        with (self.path / "draft").open("wb") as lock:
            _lock(lock.fileno())
            Path(lock.name).rename(self.path / _LOCK)  # no other run may find it unlocked
            self.guard = subprocess.Popen(
                [sys.executable, "-I", "-S", guard.__file__, VIRTUAL_GPU_VARIABLE, self.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=[lock.fileno()],
            )

    def close(self) -> None:
        """Kill those processes, and remove the folder."""
        self.guard.communicate()


def _remove_abandoned(place: Path) -> None:
    """Remove this user's folders whose guard was killed too, as when a CI job is cancelled."""
    assert sys.platform == "linux"
    for folder in place.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _LOCK).open("r+b") as lock:
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                _lock(lock.fileno())
                guard.remove_folder(folder)


def _lock(descriptor: int) -> None:
    """Lock a file, or raise ``BlockingIOError`` if another process has."""
    assert sys.platform == "linux"
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
