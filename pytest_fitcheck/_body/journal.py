"""Listing the checkpoints that a dry run saves, so that none is left for a real run to read.

Their values are not real. They are removed after each test, or else by ``_virtual/guard.py``
when the virtual machine ends.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path

from .._core.device import VIRTUAL_GPU_VARIABLE
from .._virtual.guard import JOURNAL, undo_journal

_made_folders: set[Path] = set()
_listed: set[Path] = set()


def scratch_folder() -> Path:
    """Return the virtual machine's folder, which is removed with it."""
    return Path(os.environ[VIRTUAL_GPU_VARIABLE])


def will_write(file: object) -> None:
    """List a file that is about to get values which are not real. ``file`` may be a buffer."""
    if not isinstance(file, str | os.PathLike):
        file = getattr(file, "name", None)
        if not isinstance(file, str):
            return
        _add(Path(file), exists=False)  # it is open, so what it held is gone already
    else:
        _add(Path(file), exists=Path(file).is_file())


def has_entries() -> bool:
    """Return whether any process of this machine has listed a file since the last ``undo``."""
    return (scratch_folder() / JOURNAL).exists()


def undo() -> None:
    """Remove the listed files, and put back those that they replaced."""
    _listed.clear()
    _made_folders.clear()
    undo_journal(scratch_folder())


@functools.cache
def follow_copies() -> None:
    """From now on, list each copy of a listed file, and each new name that it gets."""
    sys.addaudithook(_audit)


def _add(path: Path, *, exists: bool) -> None:
    path = path.resolve()
    if path.is_relative_to(scratch_folder()) or path.is_char_device() or path in _listed:
        return
    backup = path.with_name(f".{path.name}.{os.urandom(6).hex()}.backup") if exists else None
    # A new folder with a config and no weights would break a later run that finds it.
    removed = path.parent if path.parent in _made_folders and not backup else path
    with (scratch_folder() / JOURNAL).open("a", encoding="ascii") as journal:
        journal.write(json.dumps([str(removed), backup and str(backup)]) + "\n")
    if backup:
        path.rename(backup)
    _listed.add(path)  # only now, or the backup would count as a copy of it


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if event not in ("os.mkdir", "os.rename", "os.link", "shutil.copyfile"):
        return
    paths = [
        Path(os.fsdecode(a)) for a in arguments[:2] if isinstance(a, str | bytes | os.PathLike)
    ]
    if event == "os.mkdir" and paths and not paths[0].exists():
        _made_folders.add(paths[0].resolve())
    elif len(paths) == 2 and _listed:
        source, target = (path.resolve() for path in paths)
        if source in _made_folders and not target.exists():
            _made_folders.add(target)
        for file in [file for file in _listed if file.is_relative_to(source) and file.exists()]:
            moved = target / file.relative_to(source)
            _add(moved, exists=moved.is_file())
