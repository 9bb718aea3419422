"""The errors that fitcheck raises, and the wording that they share."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Mapping

LARGEST_SIZE = 2**63 - 1
"""The most that torch accepts for a tensor's dimension, or for its storage in bytes."""


class FitcheckError(Exception):
    """Base of the errors that fitcheck raises on purpose.

    ``fix`` holds the change of workload fields that removes the cause, if one is known.
    """

    def __init__(self, message: str, *, fix: Mapping[str, object] | None = None) -> None:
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
    """Whether the workload fits cannot be told. If ``transient``, a retry may tell."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


def nearest(value: object, choices: Iterable[str], *, count: int = 1) -> list[str]:
    """Return up to ``count`` choices that look most like ``value``, best first."""
    return difflib.get_close_matches(str(value).lower(), list(choices), n=count, cutoff=0.5)


def unknown_name(what: str, value: object, choices: Iterable[str]) -> InvalidInput:
    """Return the error for a misspelt name, offering the nearest choice or else all of them."""
    names = list(choices)
    close = nearest(value, names)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    return InvalidInput(f"unknown {what} {value!r}; {hint}")


def one_line(error: BaseException, limit: int = 300) -> str:
    """Return ``Type: message`` on one line, with the message cut to ``limit`` characters."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def require_count(name: str, value: object) -> int:
    """Return ``value`` as a positive int, or raise ``InvalidInput``.

    numpy's integers are accepted, and booleans are not.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InvalidInput(f"{name} must be a whole number of at least 1, not {value!r}")
    if operator.index(value) > LARGEST_SIZE:
        raise InvalidInput(f"{name} is over {LARGEST_SIZE:,}, the largest size that torch takes")
    return operator.index(value)
