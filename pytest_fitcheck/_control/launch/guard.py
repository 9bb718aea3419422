"""Cleaning up after a virtual machine, however its owner ends. This file runs as a script.

It waits until its input closes, which happens when the owner closes it or dies. It imports only
the standard library, so that it starts at once.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path


def _kill_processes(variable: str, folder: str) -> None:
    """Kill the machine's processes. Their parent may be gone, so their environment tells."""
    entry, found = os.fsencode(f"{variable}={folder}"), True
    while found:
        found = False
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if entry in path.read_bytes().split(b"\0"):
                    os.kill(int(path.parent.name), 9)
                    found = True


def remove_folder(folder: Path) -> None:
    """Remove a folder, whatever modes a dry run has given to those in it."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _kill_processes(sys.argv[1], sys.argv[2])
    remove_folder(Path(sys.argv[2]))
