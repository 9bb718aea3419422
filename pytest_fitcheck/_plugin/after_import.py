"""Acting once a test has imported torch, without importing it first."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


@contextlib.contextmanager
def when_torch_is_imported(callback: Callable[[], None]) -> Iterator[None]:
    """Call back now if torch is imported, and else if that happens within this context."""
    if sys.modules.get("torch") is not None:
        callback()
        yield
        return
    hook = _AfterImport(callback)
    sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        hook.remove()


class _AfterImport:
    """An import hook that calls back once torch has loaded."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._armed = True

    def remove(self) -> None:
        self._armed = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or not self._armed:
            return None
        self._armed = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._armed = True
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if self._armed:
                    self._callback()

            vars(loader)["exec_module"] = execute_then_call
        return spec
