"""Dropping the files that a test wrote before the next one runs, but not those of live fixtures."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from .._sandbox import inside


@dataclass
class _Mark:
    """The sandbox's mark after collection, or after a wide fixture that wrote files."""

    level: int
    is_alive: bool = True


class Leftovers:
    """Make it once the tests are collected, since what collecting wrote serves them all.

    Without a sandbox it does nothing.
    """

    def __init__(self, config: pytest.Config, *, sandboxed: bool) -> None:
        if factory := getattr(config, "_tmp_path_factory", None):
            _prepare_temporary_folders(factory)
        self._marks = [_Mark(inside.set_mark())] if sandboxed else []
        self._mixed = False
        """A fixture's mark holds files that are not the fixture's."""

    @contextlib.contextmanager
    def keeping_files_of(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Keep what is written within this context until a wide fixture is torn down."""
        if not self._marks:
            yield
            return
        # A fixture with parameters is torn down only now, as it is set up for the next.
        if not all(mark.is_alive for mark in self._marks):
            self._mixed |= not self.drop()
        differed = inside.differs_from_mark()
        try:
            yield
        finally:
            self._mixed |= differed
            if inside.differs_from_mark():
                mark = _Mark(inside.set_mark())
                self._marks.append(mark)
                request.addfinalizer(lambda: setattr(mark, "is_alive", False))

    def drop(self) -> bool:
        """Drop all but the live fixtures' files. Return false if those fixtures have to go too."""
        while self._marks and not self._marks[-1].is_alive:
            self._marks.pop()
        if self._mixed or not all(mark.is_alive for mark in self._marks):
            return False
        return not self._marks or inside.roll_back(self._marks[-1].level)

    def drop_all(self) -> bool:
        """Drop the fixtures' files too. Return false if a file from collection cannot be mended."""
        del self._marks[1:]
        self._mixed = False
        return self.drop()


def _prepare_temporary_folders(factory: pytest.TempPathFactory) -> None:
    """Make their parent before the first mark, and keep their names from coming back.

    pytest numbers a folder by those that exist, and libraries cache what they read by its path.
    """
    factory.getbasetemp()
    make, numbers = factory.mktemp, itertools.count()

    def make_new(basename: str, numbered: bool = True) -> Path:
        return make(f"{basename}{next(numbers)}_" if numbered else basename, numbered)

    vars(factory)["mktemp"] = make_new
