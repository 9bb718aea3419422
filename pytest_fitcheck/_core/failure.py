"""How a body failed, and the causes for which it can be ``unknown`` instead."""

from __future__ import annotations

from dataclasses import dataclass

from .str_enum import StrEnum


class Cause(StrEnum):
    """Why a body is ``unknown``. The values appear in reports, as a case's ``cause``."""

    DOWNLOAD = "download"
    FILE = "file"
    PACKAGE = "package"
    SANDBOX = "sandbox"
    GAP = "gap"
    VALUES = "values"
    ORDER = "order"
    PROCESS = "process"
    TIMEOUT = "timeout"
    CRASH = "crash"


CURES: dict[str, tuple[str, str]] = {
    Cause.DOWNLOAD: ("a download failed", "give the run the network, HF_TOKEN or a filled cache"),
    Cause.FILE: ("a file or a variable is missing", "provide it here, as the GPU job does"),
    Cause.PACKAGE: ("a package is missing", "install it here, as the GPU job does"),
    Cause.SANDBOX: ("the sandbox refused something", "give the --fitcheck-allow in its reason"),
    Cause.GAP: ("the virtual GPU differs from a card", "only a card can tell"),
    Cause.VALUES: ("it hangs on values that are not real", "use smaller tensors, or a card"),
    Cause.ORDER: ("it fails only in some runs", "seed it, and make it independent of other tests"),
    Cause.PROCESS: ("a process of the test failed", "rerun it to see its output"),
    Cause.TIMEOUT: ("it took too long", "raise --fitcheck-timeout, or the test's own limit"),
    Cause.CRASH: ("it crashed or ran out of RAM", "rerun it to see its output"),
}
"""Each cause in words, and what would cure it."""


@dataclass(frozen=True, kw_only=True)
class Failure:
    """An error that ended a body. Places are ``path:line``, from pytest's rootdir."""

    error: str
    test_line: str | None
    location: str | None
    """The user's deepest line."""
    traceback: str
