"""The errors that fitcheck raises, and the wording that they share."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Mapping
from typing import Any

LARGEST_SIZE = 2**63 - 1
"""Of a tensor's dimension, and of its storage in bytes."""


class FitcheckError(Exception):
    """Base of the errors that fitcheck raises on purpose.

    ``fix`` holds the change of workload fields that removes the cause, if one is known.
    """

    def __init__(self, message: str, *, fix: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.fix = dict(fix or {})


class InvalidInput(FitcheckError, ValueError):
    """The caller's own mistake. The message names the fix."""


class Unsupported(FitcheckError):
    """The device or the installed packages cannot do what was asked."""


class DoesNotFit(FitcheckError):
    """Even the smallest batch runs out of memory."""


class WaitExpired(FitcheckError):
    """The memory that a test or a dry run needs did not come free in time."""


class Undecidable(FitcheckError):
    """There is no answer. ``transient`` says that asking again may give one."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


def nearest(value: object, choices: Iterable[str], *, count: int = 1) -> list[str]:
    """The valid names that look most like ``value``, best first."""
    return difflib.get_close_matches(str(value).lower(), list(choices), n=count, cutoff=0.5)


def unknown_name(what: str, value: object, choices: Iterable[str]) -> InvalidInput:
    """The error for a misspelt name: it offers the nearest valid one, or else all of them."""
    names = list(choices)
    close = nearest(value, names)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    return InvalidInput(f"unknown {what} {value!r}; {hint}")


def one_line(error: BaseException, limit: int = 300) -> str:
    """``Type: message`` on a single line of bounded length."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def require_count(name: str, value: Any) -> int:
    """``value`` as an int. numpy's integers pass, and booleans do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InvalidInput(f"{name} must be a whole number of at least 1, not {value!r}")
    if operator.index(value) > LARGEST_SIZE:
        raise InvalidInput(f"{name} is over {LARGEST_SIZE:,}, the largest size that torch takes")
    return operator.index(value)
