"""torch's process-wide settings that change a run's memory. This module never imports torch."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator, Mapping

# Each setting's getter and setter under ``torch``, and its value in a new process.
_SETTINGS: dict[str, tuple[str, str, bool | str]] = {
    "dtype": ("get_default_dtype", "set_default_dtype", "float32"),
    "gradients": ("is_grad_enabled", "set_grad_enabled", True),
    "deterministic": (
        "are_deterministic_algorithms_enabled",
        "use_deterministic_algorithms",
        False,
    ),
    "fast_path": ("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled", True),
    **{
        kernel: (f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp", True)
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}


def changed_settings() -> dict[str, bool | str]:
    """Return the settings that this process has changed. There are none before torch's import."""
    if not hasattr(sys.modules.get("torch"), "backends"):
        return {}
    return {
        name: value for name, value in current_settings().items() if value != _SETTINGS[name][2]
    }


@contextlib.contextmanager
def settings_kept() -> Iterator[dict[str, bool | str]]:
    """Yield the current settings, and set them back afterwards."""
    before = current_settings()
    try:
        yield before
    finally:
        apply_settings(before)


def apply_settings(settings: Mapping[str, bool | str]) -> None:
    """Give torch these settings. It has to be imported already."""
    torch, current = sys.modules["torch"], current_settings()
    for name, value in settings.items():
        if value != current[name]:
            setter = operator.attrgetter(_SETTINGS[name][1])(torch)
            setter(getattr(torch, value) if isinstance(value, str) else value)


def current_settings() -> dict[str, bool | str]:
    """Return all the settings. torch has to be imported already."""
    values = {n: operator.attrgetter(s[0])(sys.modules["torch"])() for n, s in _SETTINGS.items()}
    return values | {"dtype": str(values["dtype"]).removeprefix("torch.")}
