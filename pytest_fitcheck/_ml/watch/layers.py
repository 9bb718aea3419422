"""Choosing a model's layers by name, pattern or class."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence, Set

from torch import nn

from ..._core.errors import InvalidInput

ROOT = "(model)"
Selector = str | re.Pattern[str] | type[nn.Module]
Layers = Selector | Sequence[Selector] | Set[Selector]
"""What a test may pass as ``layers``."""


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return every module of a model by name, with the model itself under ``ROOT``."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"the model must be an nn.Module, not {type(model).__name__}")
    return {name or ROOT: module for name, module in model.named_modules()}


def leaves(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have no children, by name."""
    layers = named_layers(model).items()
    return {name: module for name, module in layers if next(module.children(), None) is None}


def select(model: nn.Module, wanted: object) -> dict[str, nn.Module]:
    """Return the selected layers. Raise ``InvalidInput`` if a selector matches none."""
    layers = named_layers(model)
    selectors = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted]
    if not selectors:
        raise InvalidInput("layers is empty; leave it out to get the default")
    chosen: set[str] = set()
    for selector in selectors:
        found = _matching(selector, layers)
        if not found:
            raise InvalidInput(f"no layer matches {selector!r}; near: {_near(selector, layers)}")
        chosen.update(found)
    return {name: module for name, module in layers.items() if name in chosen}


def _matching(selector: object, layers: dict[str, nn.Module]) -> list[str]:
    if isinstance(selector, type):
        return [name for name, module in layers.items() if isinstance(module, selector)]
    if isinstance(selector, re.Pattern):
        return [name for name in layers if selector.search(name)]
    if not isinstance(selector, str):
        raise InvalidInput(f"a layer is a name, a pattern or a module class, not {selector!r}")
    if selector in layers:
        return [selector]
    try:
        pattern = re.compile(rf"(?:.*\.)?(?:{selector})")
    except re.error as error:
        raise InvalidInput(f"{selector!r} is no layer's name and no pattern: {error.msg}") from None
    return [name for name in layers if pattern.fullmatch(name)]


def _near(selector: object, layers: dict[str, nn.Module]) -> str:
    """Return the names of layers or classes that most resemble a selector."""
    if isinstance(selector, type):
        text, names = selector.__name__, {type(module).__name__ for module in layers.values()}
    else:
        text = selector.pattern if isinstance(selector, re.Pattern) else str(selector)
        names = {*layers, *(name.rpartition(".")[2] for name in layers)}
    return ", ".join(difflib.get_close_matches(text, sorted(names), n=5, cutoff=0))
