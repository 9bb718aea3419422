"""Ending a tree of processes and removing its folder, however its owner ends. This is a script.

Its input has the ids of the tree's first processes, and closes when the owner closes it or dies.
Unlike a thread of the child, it cannot be held up by a kernel that never returns.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

VARIABLE = "FITCHECK_SCRATCH"
"""Names the folder, in the environment of each process of the tree."""


def _end_tree(lines: Iterable[str], folder: Path) -> None:
    """Kill the processes on these lines, and all that they have started.

    A process whose parent is gone is found by its process group, or else by its environment.
    """
    import psutil

    def is_marked(process: psutil.Process) -> bool:
        try:
            return Path(process.environ().get(VARIABLE, "")).is_relative_to(folder)
        except (psutil.Error, OSError):  # it has ended, or is another user's
            return False

    leaders, found = [], []
    for line in lines:
        leaders.append(int(line))
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(int(line)))
    for root in [root for root in found if root.is_running()]:
        with contextlib.suppress(psutil.Error):
            found += root.children(recursive=True)
    for leader in leaders:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(leader, 9)
    while found := found or list(filter(is_marked, psutil.process_iter())):
        with contextlib.suppress(psutil.Error):
            found.pop().kill()


def remove_folder(folder: Path) -> None:
    """Remove a folder, whatever modes a dry run has given to those in it."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.path.append(sys.argv[2])  # psutil's folder; finding it by ``site`` would take longer
    _end_tree(sys.stdin, Path(sys.argv[1]))
    remove_folder(Path(sys.argv[1]))
