"""``pytest.mark.fits``, with a lone function as the model. PYTEST_DONT_REWRITE

pytest takes a mark's lone callable argument for the thing to mark. ``@pytest.mark.fits(build)``
would then call ``build`` on the test, and the test would be lost. The worker imports test files
too, so it installs this as the plugin does.
"""

from __future__ import annotations

import inspect

import pytest

from .. import patches


def install() -> None:
    """Give ``pytest.mark`` this decorator under the name ``fits``."""
    decorator = object.__new__(_FitsDecorator)
    decorator.mark = pytest.Mark("fits", (), {}, _ispytest=True)
    patches.patch("pytest:mark.fits", decorator)


class _FitsDecorator(pytest.MarkDecorator):
    def __call__(self, *args: object, **kwargs: object) -> pytest.MarkDecorator:  # type: ignore[override]
        if len(args) == 1 and _is_defined_already(args[0]):
            return self.with_args(*args, **kwargs)
        return super().__call__(*args, **kwargs)


def _is_defined_already(value: object) -> bool:
    """Return whether this is a model's function, and not a test that is being decorated.

    A model's function has its name before the mark is written, and a test gets its name after.
    """
    name = getattr(value, "__name__", "")
    if not callable(value) or name.startswith("test") or hasattr(value, "pytestmark"):
        return False
    found: object = inspect.getmodule(value)
    for part in getattr(value, "__qualname__", name).split("."):
        found = getattr(found, part, None)
    return found == value
