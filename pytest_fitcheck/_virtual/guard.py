"""Cleaning up after a virtual machine, however its owner ends. This file runs as a script.

It waits until its input closes, which happens when the owner closes it or dies. It imports only
the standard library, so that it starts at once.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

JOURNAL = "journal"
"""A file in the machine's folder. Each line has a path to remove, and a backup to put there."""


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


def undo_journal(folder: Path) -> None:
    """Remove the checkpoints that dry runs saved, and put back the files that they replaced."""
    journal = folder / JOURNAL
    for line in reversed(journal.read_bytes().splitlines() if journal.exists() else []):
        with contextlib.suppress(OSError, ValueError):
            name, backup = json.loads(line)
            path = Path(name)
            if backup:
                Path(backup).replace(path)
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    journal.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.stdin.read()
    _kill_processes(sys.argv[1], sys.argv[2])
    undo_journal(Path(sys.argv[2]))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
