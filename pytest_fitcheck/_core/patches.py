"""Replacing what other libraries define. Every such patch goes through here.

A target is written ``module:attribute.path``, and has a row in ``patches.tsv``: the parameters that
the replacement relies on, the releases that have it if not all do, and why it is replaced.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

ADDED = "none"
"""In the place of releases: no library has the target, and the patch adds it."""


class Declaration(NamedTuple):
    """The columns of a row, after its target."""

    parameters: str
    releases: str
    reason: str


@functools.cache
def declarations() -> dict[str, Declaration]:
    """Return every patch, by its target."""
    with open(os.path.splitext(__file__)[0] + ".tsv", encoding="utf-8") as table:  # noqa: PTH122, PTH123 (a sandbox's every process would import pathlib)
        rows = [line.rstrip("\n").split("\t") for line in table]
    return {target: Declaration(*columns) for target, *columns in rows[1:]}


def locate(target: str) -> tuple[object, str]:
    """Import a declared target's module, and return its owner and its name."""
    if target not in declarations():
        raise KeyError(f"{target} is patched, but has no row in patches.tsv")
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def is_present(target: str) -> bool:
    """Return false for a target that only other releases than the installed one have."""
    try:
        return declarations()[target].releases in ("", ADDED) or hasattr(*locate(target))
    except AttributeError:  # its owner is missing too
        return False


def original(target: str) -> Callable[..., object]:
    """Return the function that a target is now."""
    function: Callable[..., object] = getattr(*locate(target))
    return function


@contextlib.contextmanager
def patched(replacements: Mapping[str, object]) -> Iterator[None]:
    """Replace some targets within this context."""
    from unittest import mock

    with contextlib.ExitStack() as stack:
        for target in filter(is_present, replacements):
            may_add = bool(declarations()[target].releases)
            owner, name = locate(target)
            stack.enter_context(
                mock.patch.object(owner, name, replacements[target], create=may_add)
            )
        yield


def around(target: str, wrapper: Callable[..., object]) -> Callable[..., object]:
    """Return a replacement that calls ``wrapper`` with the original before the arguments."""
    function = original(target)

    @functools.wraps(function)
    def replacement(*args: object, **kwargs: object) -> object:
        return wrapper(function, *args, **kwargs)

    return replacement


def patch(target: str, replacement: object) -> None:
    """Replace a target for the life of the process."""
    setattr(*locate(target), replacement)


def patch_everywhere(target: str, replacement: object) -> None:
    """Do the same, also in every module that has imported it under its own name."""
    function, name = original(target), locate(target)[1]
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is function:
            setattr(module, name, replacement)
