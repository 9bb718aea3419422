"""Finding what the virtual GPU is built from, and saying why it cannot start on a machine."""

from __future__ import annotations

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ..._core.errors import Unsupported
from ..._core.native import find_compiler

_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")
_STRICT = "2"
_GET_CUDA_BUILD = "install a CUDA build, as with 'pip install --force-reinstall torch' from PyPI"


@dataclass(frozen=True)
class Toolchain:
    """A C compiler, and the folders of the headers that pip installed with torch."""

    compiler: tuple[str, ...]
    include_folders: tuple[Path, ...]

    def header(self, name: str) -> Path | None:
        """Return the path of an installed header, if there is one."""
        paths = (folder / name for folder in self.include_folders)
        return next((path for path in paths if path.is_file()), None)


def find_toolchain() -> Toolchain:
    """Return the toolchain. Raise ``Unsupported`` with the cause and the cure if it cannot serve.

    This imports no library and compiles nothing, so every run can afford it.
    """
    compiler, folders = find_compiler(), _include_folders(_cuda_major())
    _require_address_space()
    return Toolchain(compiler, folders)


def _cuda_major() -> int:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise Unsupported(f"torch is not installed; {_GET_CUDA_BUILD}")
    build = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    version = re.search(r"^cuda\b[^=\n]*=\s*['\"](\d+)", build, re.MULTILINE)
    if version is None:
        other = re.search(r"^(hip|xpu)\b[^=\n]*=\s*['\"]", build, re.MULTILINE)
        kind = {"hip": "a ROCm", "xpu": "an XPU"}[other[1]] if other else "a CPU"
        raise Unsupported(f"torch is {kind} build; {_GET_CUDA_BUILD}")
    if version[1] not in ("12", "13"):
        raise Unsupported(f"torch is built for CUDA {version[1]}; use a build for CUDA 12 or 13")
    return int(version[1])


def _include_folders(major: int) -> tuple[Path, ...]:
    """Return the folders for one CUDA release. An upgrade can leave another's packages behind."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations or () if spec else ()
    folders = sorted(folder for root in roots for folder in Path(root).glob("*/include"))
    # CUDA 13 puts most libraries in one folder, and CUDA 12 gives each its own.
    shared = [folder for folder in folders if folder.parent.name == f"cu{major}"]
    separate = [folder for folder in folders if not re.fullmatch(r"cu\d+", folder.parent.name)]
    runtime = shared if major >= 13 else separate
    if not any((folder / "driver_types.h").is_file() for folder in runtime):
        raise Unsupported(
            f"the CUDA {major} runtime's pip package, whose headers it needs, is missing; "
            f"{_GET_CUDA_BUILD}"
        )
    return (*shared, *separate)


def _require_address_space() -> None:
    """A card's memory is mapped but never touched, which these settings forbid."""
    if sys.platform == "linux":
        import resource

        for limit, flag in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
            if resource.getrlimit(limit)[0] != resource.RLIM_INFINITY:
                raise Unsupported(
                    f"'ulimit {flag}' limits the address space; run 'ulimit {flag} unlimited'"
                )
    if _OVERCOMMIT.exists() and _OVERCOMMIT.read_text(encoding="ascii").strip() == _STRICT:
        raise Unsupported(
            "the kernel's overcommit is strict; run 'sysctl vm.overcommit_memory=0' as root"
        )
