"""Showing that a slow dry run or a wait is under way."""

from __future__ import annotations

import contextlib
import sys

import pytest

_LIVE_AFTER_SECONDS = 1.0
_FIRST_LOG_SECONDS, _LOG_EVERY_SECONDS = 10.0, 30.0
_SAVE_CURSOR, _RESTORE_AND_ERASE = "\x1b7", "\x1b8\x1b[K"


class ProgressLine:
    """Shows what is being waited for: on a terminal until it ends, and in a log now and then."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._shown = ""
        self._next_log = _FIRST_LOG_SECONDS

    def __call__(self, what: str | None, seconds: float) -> None:
        remote = hasattr(self._config, "workerinput")
        if not remote and not self._config.pluginmanager.has_plugin("terminalreporter"):
            return
        writer = None if remote else self._config.get_terminal_writer()
        if writer and writer.hasmarkup and sys.__stdout__ and self._is_terminal():
            room = writer.fullwidth - writer.width_of_current_line - 1
            wanted = what is not None and seconds >= _LIVE_AFTER_SECONDS
            text = f"{seconds:.0f} s: {what}"[: max(room, 0)] if wanted else ""
            if text != self._shown:
                self._write((_RESTORE_AND_ERASE if self._shown else _SAVE_CURSOR) + text, remote)
                self._shown = text
        elif what is None:
            self._next_log = _FIRST_LOG_SECONDS
        elif seconds >= self._next_log:
            self._next_log += _LOG_EVERY_SECONDS
            self._write(f"\nfitcheck: {what}, {seconds:.0f} s so far\n", remote)

    def _is_terminal(self) -> bool:
        return bool(
            getattr(self._config.pluginmanager.get_plugin("terminalreporter"), "isatty", False)
        )

    def _write(self, text: str, remote: bool) -> None:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            stream = sys.stderr if remote else sys.stdout  # an xdist worker's output goes nowhere
            stream.write(text.encode("ascii", "replace").decode())
            stream.flush()
