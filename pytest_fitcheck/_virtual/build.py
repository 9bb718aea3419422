"""Compiling the virtual GPU at first use, into a folder that only the user can write."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock

from .._core.errors import Unsupported
from .stubs import generate_stubs
from .toolchain import Toolchain, find_toolchain

LIBRARY = "libcuda.so.1"
_NATIVE = Path(__file__).with_name("native")
# Each version's header, and the macros that make it up, with their weights.
_VERSIONS = {
    "CUDA": ("cuda_runtime_api.h", {"CUDART_VERSION": 1}),
    "NCCL": ("nccl.h", {"NCCL_VERSION_CODE": 1}),
    "CUBLAS": (
        "cublas_api.h",
        {"CUBLAS_VER_MAJOR": 10000, "CUBLAS_VER_MINOR": 100, "CUBLAS_VER_PATCH": 1},
    ),
    "CUDNN": ("cudnn_version.h", {"CUDNN_MAJOR": 10000, "CUDNN_MINOR": 100, "CUDNN_PATCHLEVEL": 1}),
}
# torch calls this as it is imported, in any process that has the folder on its path.
_ENTRY_POINTS = (
    "[torch.backends]\nfitcheck_virtual_gpu = pytest_fitcheck._virtual.kernels:install\n"
)


def built_folder() -> Path:
    """Return the folder that holds ``LIBRARY``, and build it if no run has yet.

    Raise ``Unsupported`` with the cause and the cure if that cannot be done.
    """
    toolchain = find_toolchain()
    versions = [f"-DFITCHECK_{name}_VERSION={_version(toolchain, name)}" for name in _VERSIONS]
    sources = [*sorted(_NATIVE.rglob("*.[ch]")), Path(__file__), _NATIVE.with_name("stubs.py")]
    key = hashlib.sha256(repr([versions, platform.machine(), platform.libc_ver()]).encode())
    for path in sources:
        key.update(path.read_bytes())
    folder = _private_folder() / f"virtual-gpu-{key.hexdigest()[:16]}"
    try:
        if not (folder / LIBRARY).exists():
            with filelock.FileLock(folder.with_suffix(".lock")):
                if not (folder / LIBRARY).exists():
                    _build(toolchain, versions, folder)
    except OSError as error:
        raise Unsupported(
            f"it cannot be built in {folder.parent} ({error}); set XDG_CACHE_HOME to another folder"
        ) from error
    return folder


def _version(toolchain: Toolchain, name: str) -> int:
    header, weights = _VERSIONS[name]
    path = toolchain.header(header)
    text = path.read_text(encoding="latin-1") if path else ""
    numbers = dict(re.findall(r"^# *define +(\w+) +(\d+)", text, re.MULTILINE))
    return sum(int(numbers.get(macro, 0)) * weight for macro, weight in weights.items())


def _private_folder() -> Path:
    """Return a folder for code that will be preloaded, so nobody else may be able to change it."""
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


def _build(toolchain: Toolchain, versions: list[str], folder: Path) -> None:
    """Build beside ``folder`` and then rename, so that it is either whole or absent."""
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700)
    (draft / "stubs.c").write_text(generate_stubs(toolchain), encoding="ascii")
    includes = [f"-I{path}" for path in (_NATIVE, *toolchain.include_folders)]
    _compile(toolchain, draft, "-c", "stubs.c")
    linking = ["-shared", f"-Wl,-soname,{LIBRARY},-Bsymbolic", "-pthread", "-ldl", "-o", LIBRARY]
    sources = map(str, sorted(_NATIVE.glob("*.c")))
    _compile(toolchain, draft, "-O2", *versions, *includes, *sources, "stubs.o", *linking)
    for name in ("stubs.c", "stubs.o"):
        (draft / name).unlink()
    (draft / "libcuda.so").symlink_to(LIBRARY)  # for linking Triton's launcher
    metadata = draft / "fitcheck_virtual_gpu-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: fitcheck-virtual-gpu\nVersion: 0\n", encoding="ascii")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS, encoding="ascii")
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def _compile(toolchain: Toolchain, folder: Path, *arguments: str) -> None:
    command = [*toolchain.compiler, "-std=gnu11", "-fPIC", "-w", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        first = next((line for line in lines if "error" in line), lines[-1])
        raise Unsupported(
            f"{toolchain.compiler[0]} could not compile it ({first.strip()}); install gcc with the "
            "C library's headers, or name another compiler in CC"
        )
