"""Conditions written as text, such as ``"loss > 10"``."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from ..._core.errors import InvalidInput, unknown_name
from ..._core.units import format_size, parse_size
from .event import Event

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
# Each quantity's attribute of an event, and the moments at which it is known.
_QUANTITIES = {
    "loss": ("loss", ("forward", "gradients")),
    "grad_norm": ("grad_norm", ("gradients",)),
    "memory": ("memory_bytes", ("forward",)),
}


@dataclass(frozen=True)
class Condition:
    """A hook's ``when`` option, as ``parse_condition`` reads it."""

    test: Callable[[Event], str | None]
    """Returns the finding in words if the condition holds, and otherwise ``None``."""
    moments: tuple[str, ...] = ("forward",)
    """The default of ``on`` for a hook with this condition."""
    quantity: str = ""
    """The name that a comparison tests, such as ``loss``."""


def parse_condition(when: object) -> Condition:
    """Return the condition for a ``when`` option. Raise ``InvalidInput`` if it is not one."""
    if when is None:
        return Condition(lambda event: "")
    if callable(when):
        name = getattr(when, "__name__", "the condition")
        return Condition(lambda event: f"{name} is true" if when(event) else None)
    if when == "nonfinite":
        return Condition(_nonfinite, ("forward", "gradients"))
    parts = re.fullmatch(r"\s*(\w+)\s*([<>]=?)\s*(\S.*)", str(when))
    if parts is None:
        raise InvalidInput(
            f"cannot read when={when!r}; write 'nonfinite', a comparison such as 'loss > 10', "
            "or a function of the event"
        )
    name, sign, text = parts.groups()
    if name not in _QUANTITIES:
        raise unknown_name("quantity", name, _QUANTITIES)
    attribute, moments = _QUANTITIES[name]
    threshold = parse_size(text) if name == "memory" else _number(text)

    def test(event: Event) -> str | None:
        value = getattr(event, attribute)
        # NaN is past every threshold, or a run that diverged would look healthy.
        if value is None or not (value != value or _COMPARISONS[sign](value, threshold)):
            return None
        shown = format_size(value) if name == "memory" else f"{value:.6g}"
        return f"{name} is {shown} ({when})"

    return Condition(test, moments, name)


def _nonfinite(event: Event) -> str | None:
    if not event.nonfinite:
        return None
    floats = [t for t in event.inputs if t.is_floating_point() and t.numel()]
    sizes = [float(tensor.nan_to_num(0, 0, 0).abs().max()) for tensor in floats]
    what = "output" if event.on == "forward" else "loss or gradient"
    if any(tensor.isnan().any() or tensor.isposinf().any() for tensor in floats):
        return f"non-finite {what}, from inputs that were not finite either"
    return f"non-finite {what}" + (f", from inputs up to {max(sizes):.4g}" if sizes else "")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InvalidInput(f"{text!r} is not a number") from None
