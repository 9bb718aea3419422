"""The ``run`` command, which runs any command on virtual cards."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

from ..._core.errors import InvalidInput, Unsupported
from ..._core.hardware.catalogue import catalogue, parse_target

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell


def main(arguments: list[str]) -> int:
    """Return the command's exit status. A usage error exits with 2."""
    run = argparse.ArgumentParser(
        prog="python -m pytest_fitcheck run",
        usage="%(prog)s --target CARDS [--allow LIST] -- COMMAND...",
        description="Run a command and its children on virtual cards, and print each card's peak. "
        "The files that it writes are dropped, and of the network it gets only downloads.",
    )
    run.add_argument("--target", required=True, metavar="CARDS", help="such as t4 or 2xl4")
    run.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="LIST",
        help="paths, HOST:PORTs and socket files that the command may really use; or all",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    options = run.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        run.error("give the command to run, as in: --target t4 -- python train.py")
    if "," in options.target or options.target.strip().lower() == "cpu":
        run.error("--target takes one kind of NVIDIA card, such as t4 or 2xl4")

    from ..._control.launch.allowed import parse_allowed
    from ..._control.launch.build import built_folder
    from ..._control.launch.command import run_command
    from ..._control.launch.sandbox import why_no_sandbox
    from ..plugin.ini_cards import cards_in_ini_file
    from ..plugin.reading import name_list

    try:
        target = parse_target(options.target, catalogue(cards_in_ini_file()))
        entries = name_list(",".join(options.allow))
        allowed = parse_allowed(entries, lambda path: Path(path).expanduser())
        built_folder()  # a missing compiler is not to be blamed on the sandbox
        if cause := why_no_sandbox(allowed, "--allow"):
            run.error(f"{cause} (under pytest, that is --fitcheck-allow=all)")
        status = run_command(command, target, allowed)
    except InvalidInput as error:
        run.error(str(error))
    except Unsupported as error:
        run.error(f"the virtual GPU cannot start: {error}")
    except OSError as error:
        print(f"fitcheck: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    if status < 0:  # a caller can then tell that a signal ended the command
        if signal.getsignal(-status) not in (None, signal.SIG_DFL):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status
