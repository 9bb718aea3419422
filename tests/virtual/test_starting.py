"""Building the virtual GPU, and the machines on which it cannot start."""

import shutil
import subprocess
import sys
import tempfile

import pytest
import torch
from support import on_cards, virtual_gpu

from pytest_fitcheck import InvalidInput, Unsupported, Workload, check
from pytest_fitcheck._control.launch import build, toolchain
from pytest_fitcheck._core import native


@virtual_gpu
def test_two_runs_that_start_together_compile_once_into_a_private_folder(tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\necho >> {tmp_path}/calls\nexec {shutil.which("cc")} "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runs = [subprocess.Popen(on_cards("t4", "true"), umask=0) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert (tmp_path / "calls").read_text() == "\n" * 4  # two for the cards, two for the sandbox
    assert (tmp_path / "pytest-fitcheck").stat().st_mode & 0o777 == 0o700


@virtual_gpu
@pytest.mark.parametrize("fault", ["shared", "link", "space"])
def test_a_folder_that_cannot_be_trusted_is_passed_over(tmp_path, monkeypatch, fault):
    cache = tmp_path / ("my cache" if fault == "space" else "cache")
    cache.mkdir()
    if fault == "link":
        (cache / "pytest-fitcheck").symlink_to(tmp_path)
    elif fault == "shared":
        (cache / "pytest-fitcheck").mkdir()
        (cache / "pytest-fitcheck").chmod(0o777)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fallback = native._private_folder()
    assert fallback.parent == tmp_path
    fallback.chmod(0o777)
    with pytest.raises(Unsupported, match="set XDG_CACHE_HOME"):
        build.built_folder()


@virtual_gpu
@pytest.mark.parametrize(
    ("prefix", "cause", "cure"),
    [
        ("ulimit -v 8000000;", "'ulimit -v' limits", "ulimit -v unlimited"),
        ("PATH=/nowhere", "no C compiler", "install gcc"),
        ("CC=/bin/false XDG_CACHE_HOME=$PWD", "could not compile it", "another compiler in CC"),
    ],
)
def test_the_command_names_the_cause_and_the_cure(tmp_path, monkeypatch, prefix, cause, cure):
    monkeypatch.delenv("CC", raising=False)
    command = ["/bin/sh", "-c", f'{prefix} "$@"', "sh", *on_cards("t4", "true")]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr
    assert cure in done.stderr


@virtual_gpu
def test_strict_overcommit_is_named(tmp_path, monkeypatch):
    (tmp_path / "setting").write_text("2\n")
    monkeypatch.setattr(toolchain, "_OVERCOMMIT", tmp_path / "setting")
    with pytest.raises(Unsupported, match=r"overcommit is strict; run 'sysctl"):
        toolchain.find_toolchain()


def test_macos_is_named(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(Unsupported, match="needs Linux, and this is darwin; use a Linux container"):
        toolchain.find_toolchain()


@pytest.fixture
def cause(monkeypatch):
    """Keeps the virtual GPU from starting, unless something does already."""
    monkeypatch.setenv("CC", "no-such-compiler")
    if sys.platform != "linux":
        return "it needs Linux"
    return "CC names no-such-compiler" if torch.version.cuda else "torch is a CPU build; install"


def test_without_it_meta_stands_and_the_header_says_why(run, llama_8b, cause):
    source = f"import pytest\n@pytest.mark.fits({llama_8b!r}, heal=False)\ndef test_it(): pass"
    done = run("--fitcheck-plan", "--fitcheck-target=t4", source=source)
    assert (done.case["verdict"], done.case["engine"]) == ("too_big", "meta")
    assert f"not confirmed on a virtual GPU: {cause}" in done.text


def test_asking_for_it_is_then_a_usage_error(run, tiny, cause):
    done = run("--fitcheck-probe=virtual", "--fitcheck-target=t4", source="def test_it(): pass")
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert f"the virtual GPU cannot start: {cause}" in done.text
    with pytest.raises(InvalidInput, match=cause):
        check(Workload(tiny), target="t4", probe="virtual")
