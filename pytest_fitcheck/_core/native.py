"""Compiling C at first use, into a folder that only the user can write."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .errors import Unsupported


def find_compiler() -> tuple[str, ...]:
    """Return the C compiler's command, or raise ``Unsupported`` saying how to get one."""
    if sys.platform != "linux":
        raise Unsupported(f"it needs Linux, and this is {sys.platform}; use a Linux container")
    named = shlex.split(os.environ.get("CC", ""))
    for compiler in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(compiler[0]):
            return (path, *compiler[1:])
    cause = f"CC names {named[0]}, which is not there" if named else "there is no C compiler"
    raise Unsupported(f"{cause}; install gcc or clang, and name it in CC if it is not on the PATH")


def built_once(
    name: str, sources: Sequence[Path], build: Callable[[Path], None], options: Sequence[str] = ()
) -> Path:
    """Return a cached folder of compiled code, calling ``build`` to fill it if there is none.

    The cache key covers the sources, the options and the platform. The folder is renamed into
    place, so no process sees it half built. Raise ``Unsupported`` if it cannot be made.
    """
    import filelock

    key = hashlib.sha256(repr([options, platform.machine(), platform.libc_ver()]).encode())
    for path in sources:
        key.update(path.read_bytes())
    folder = _private_folder() / f"{name}-{key.hexdigest()[:16]}"
    try:
        if not any(folder.glob("*.so")):
            with filelock.FileLock(folder.with_suffix(".lock")):
                if not any(folder.glob("*.so")):
                    draft = folder.with_suffix(".draft")
                    shutil.rmtree(draft, ignore_errors=True)
                    draft.mkdir(mode=0o700)
                    build(draft)
                    shutil.rmtree(folder, ignore_errors=True)
                    draft.rename(folder)
    except OSError as error:
        raise Unsupported(
            f"it cannot be built in {folder.parent} ({error}); set XDG_CACHE_HOME to another folder"
        ) from error
    return folder


def compile_c(compiler: Sequence[str], folder: Path, *arguments: str) -> None:
    """Run the compiler in a folder. If it fails, raise ``Unsupported`` with its first error."""
    command = [*compiler, "-std=gnu11", "-D_GNU_SOURCE", "-fPIC", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        first = next((line for line in lines if "error" in line), lines[-1])
        raise Unsupported(
            f"{compiler[0]} could not compile it ({first.strip()}); install gcc with the "
            "C library's headers, or name another compiler in CC"
        )


def _private_folder() -> Path:
    """Return a folder that only this user can write, since code will be loaded from it."""
    assert sys.platform == "linux"
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    choices = [
        Path(cache, "pytest-fitcheck"),
        Path(tempfile.gettempdir(), f"pytest-fitcheck-{os.getuid()}"),
    ]
    for folder in choices:
        # LD_PRELOAD cannot quote a space or a colon.
        if not folder.is_absolute() or re.search(r"[\s:;]", str(folder)):
            continue
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            private = status.st_uid == os.getuid() and not status.st_mode & 0o022
            runnable = not os.statvfs(folder).f_flag & (os.ST_NOEXEC | os.ST_RDONLY)
            if stat.S_ISDIR(status.st_mode) and private and runnable:
                return folder
    raise Unsupported(
        f"neither {choices[0]} nor {choices[1]} is a folder that you alone can write and run code "
        "from; set XDG_CACHE_HOME to one, with no space in its path"
    )
