"""Compiling the virtual GPU at first use."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from ..._core.native import built_once, compile_c
from ..._core.project import PACKAGE
from .stubs import generate_stubs, nvml_bindings
from .toolchain import Toolchain, find_toolchain

LIBRARY = "libcuda.so.1"
_NATIVE = PACKAGE / "_virtual" / "native"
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
    "fitcheck_body = pytest_fitcheck._body.startup:install\n"
)


def built_folder() -> Path:
    """Return the folder that holds ``LIBRARY``, and build it if no run has yet.

    Raise ``Unsupported`` with the cause and the cure if that cannot be done.
    """
    toolchain = find_toolchain()
    versions = [f"-DFITCHECK_{name}_VERSION={_version(toolchain, name)}" for name in _VERSIONS]
    sources = [
        *sorted(_NATIVE.rglob("*.[ch]")),
        Path(__file__),
        Path(__file__).with_name("stubs.py"),
        *nvml_bindings(),
    ]
    return built_once(
        "virtual-gpu", sources, functools.partial(_build, toolchain, versions), versions
    )


def _version(toolchain: Toolchain, name: str) -> int:
    header, weights = _VERSIONS[name]
    path = toolchain.header(header)
    text = path.read_text(encoding="latin-1") if path else ""
    numbers = dict(re.findall(r"^# *define +(\w+) +(\d+)", text, re.MULTILINE))
    return sum(int(numbers.get(macro, 0)) * weight for macro, weight in weights.items())


def _build(toolchain: Toolchain, versions: list[str], draft: Path) -> None:
    (draft / "stubs.c").write_text(generate_stubs(toolchain), encoding="ascii")
    includes = [f"-I{path}" for path in (_NATIVE, *toolchain.include_folders)]
    compile_c(toolchain.compiler, draft, "-c", "stubs.c")
    linking = ["-shared", f"-Wl,-soname,{LIBRARY},-Bsymbolic", "-pthread", "-ldl", "-o", LIBRARY]
    sources = map(str, sorted(_NATIVE.glob("*.c")))
    options = ["-O2", "-fexceptions", *versions, *includes]  # torch's exceptions pass facts.c
    compile_c(toolchain.compiler, draft, *options, *sources, "stubs.o", *linking)
    for name in ("stubs.c", "stubs.o"):
        (draft / name).unlink()
    (draft / "libcuda.so").symlink_to(LIBRARY)  # for linking Triton's launcher
    metadata = draft / "fitcheck_virtual_gpu-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: fitcheck-virtual-gpu\nVersion: 0\n", encoding="ascii")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS, encoding="ascii")
