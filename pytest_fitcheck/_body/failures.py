"""Logging the error that ends a rank, since its launcher reports only that something failed."""

from __future__ import annotations

import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from types import TracebackType

import torch.distributed as dist

from .._core import patches
from .._core.error_kinds import ErrorKind, classify_error
from .._core.errors import one_line
from .._core.project import is_users_module
from .._ml import torch_compat as compat
from .._virtual import runtime


def install() -> None:
    """Log this process's uncaught error, if torchrun or torch's ``spawn`` started it."""
    show = sys.excepthook

    def log_and_show(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if "RANK" in os.environ and isinstance(error, Exception):
            _log(error, os.environ["RANK"])
        show(kind, error, frames)

    patches.patch("sys:excepthook", log_and_show)
    if multiprocessing.parent_process() or "--multiprocessing-fork" in sys.orig_argv:
        compat.on_spawned_error(_log)


def _log(error: BaseException, rank: object) -> None:
    if dist.is_available() and dist.is_initialized():
        rank = dist.get_rank()
    lines = list(traceback.walk_tb(error.__traceback__))
    own = [place for place in lines if is_users_module(place[0].f_globals)] or lines
    where = f", at {Path(own[-1][0].f_code.co_filename).name}:{own[-1][1]}" if own else ""
    full = classify_error(error) is ErrorKind.OOM
    text = f"rank {rank} {'ran out of memory' if full else f'raised {one_line(error, 220)}'}{where}"
    runtime.report(b"failed", text.encode("utf-8", "replace"))
