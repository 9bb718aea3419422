"""Running a command, and all that it starts, on virtual cards."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from types import FrameType

import psutil

from .._core.device import Target
from .._core.units import format_size
from .findings import listed, read_findings, take_waits
from .machine import VirtualMachine

_PR_SET_CHILD_SUBREAPER = 36
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


def run_command(command: Sequence[str], target: Target) -> int:
    """Run it, print each card's peak, and return its status: negative if a signal ended it.

    Raise ``Unsupported`` if the virtual GPU cannot start, and ``OSError`` if the command cannot.
    """
    with contextlib.closing(VirtualMachine(target.device, target.count)) as machine:
        # Orphans become this process's children, so that none can slip away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            status = _run(command, {**os.environ, **machine.environment(os.environ)})
        finally:
            _end_children(spared=machine.guard.pid)
        for line in _summary(machine, target):
            print(f"fitcheck: {line}", file=sys.stderr)
    return status


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if child is None:
            early.append(number)
        # A terminal sends its keys' signals to the command too.
        elif not (signal.Signals(number).name in _FROM_THE_KEYBOARD and _in_foreground()):
            os.kill(child.pid, number)

    for number in (getattr(signal, name) for name in _PASSED_ON):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    started = child = subprocess.Popen(command, env=environment, close_fds=False)
    for number in early:
        started.send_signal(number)
    while (ended := os.waitpid(-1, 0))[0] != started.pid:
        pass  # an orphan
    child, started.returncode = None, os.waitstatus_to_exitcode(ended[1])
    return started.returncode


def _in_foreground() -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _end_children(spared: int) -> None:
    """Kill what the command left running. A killed process's own children come up next."""
    while children := [child for child in psutil.Process().children() if child.pid != spared]:
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
                child.wait()


def _summary(machine: VirtualMachine, target: Target) -> list[str]:
    card, findings = target.device, read_findings(machine.folder)
    lines = [
        f"virtual GPU {index} ({card.short_name}): peak {format_size(peak)} of "
        f"{format_size(card.total_bytes)}"
        + (", with contexts" if peak else "")
        + ("; it refused an allocation for lack of memory" if index in findings.full else "")
        for index, peak in enumerate(machine.peaks())
    ]
    lines += [*findings.notes(), *findings.stuck]
    lines += [f"{wait} when it was ended" for wait in take_waits(machine.folder)]
    if findings.assumed:
        lines.append(f"values that are not real were read at {listed(findings.assumed)}")
    if findings.timed:
        lines.append("times taken on a virtual card are not real")
    return [*lines, "nothing ran on a real GPU, so this does not show that the command works"]
