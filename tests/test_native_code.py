"""The C compiles with no warning, and the calls between the files of a program go in no circle."""

import graphlib
import subprocess

import pytest
from support import virtual_gpu

from pytest_fitcheck._control.launch.toolchain import find_toolchain
from pytest_fitcheck._core.project import PACKAGE

FOLDERS = sorted({path.parent for path in PACKAGE.rglob("*.c")})


def symbols(path, *options):
    lines = subprocess.check_output(["nm", "--extern-only", *options, path], text=True).splitlines()
    return {line.split()[-1] for line in lines}


@virtual_gpu
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: str(folder.relative_to(PACKAGE)))
def test_a_program_is_clean(folder, tmp_path):
    import torch

    toolchain, cuda = find_toolchain(), int(torch.version.cuda.partition(".")[0]) * 1000
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{folder}"]
    flags += [f"-DFITCHECK_{name}_VERSION={cuda}" for name in ("CUDA", "NCCL", "CUBLAS", "CUDNN")]
    flags += [f"-isystem{each}" for each in toolchain.include_folders]
    command = [*toolchain.compiler, *flags, "-c", *folder.glob("*.c")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    defined = {path: symbols(path, "--defined-only") for path in tmp_path.iterdir()}
    calls = {path: symbols(path, "--undefined-only") for path in defined}
    graph = {path: [other for other in defined if calls[path] & defined[other]] for path in calls}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(defined)
