"""Acting once a module is imported, without importing it first."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, callback: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Call back now if the module is imported, and else when it is. Return a way to cancel that."""
    hook = _AfterImport(name, callback)
    if (module := sys.modules.get(name)) is not None:
        callback(module)
    else:
        sys.meta_path.insert(0, hook)
    return hook.remove


@contextlib.contextmanager
def when_torch_is_imported(callback: Callable[[], None]) -> Iterator[None]:
    """Call back now if torch is imported, and else if that happens within this context."""
    cancel = after_import("torch", lambda torch: callback())
    try:
        yield
    finally:
        cancel()


class _AfterImport:
    """An import hook that calls back once one module has loaded."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._armed = True

    def remove(self) -> None:
        self._armed = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or not self._armed:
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
                    self._callback(module)

            vars(loader)["exec_module"] = execute_then_call
        return spec
