"""Deciding where transformers' ``generate`` stops, when the tokens that it picks are not real."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._core import patches
from .._core.after_import import after_import
from .._core.recording import END_OF_GENERATION
from .._virtual import guessing, runtime, values


@functools.cache
def install() -> None:
    """Patch transformers, now or once it is imported."""
    after_import("transformers.generation.utils", _patch)


def _patch(module: ModuleType) -> None:
    def with_guesses(
        criteria_for: Callable[..., Any],
        model: object,
        generation_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        criteria = criteria_for(model, generation_config, *args, **kwargs)
        for each in criteria:
            if type(each).__name__ in ("EosTokenCriteria", "StopStringCriteria"):
                criterion: type = type(each)
                each.__class__ = _guessing(criterion)
                each.fitcheck_min_length = generation_config.min_length or 0
        return criteria

    target = f"{module.__name__}:GenerationMixin._get_stopping_criteria"
    patches.patch(target, patches.around(target, with_guesses))


@functools.cache
def _guessing(criterion: type) -> type:
    """Return a criterion that never stops under one guess, and at once under the other."""

    def stops(self: Any, input_ids: Tensor, *args: object, **kwargs: object) -> Tensor:
        real: Tensor = criterion.__call__(self, input_ids, *args, **kwargs)
        if values.state_of(input_ids) >= runtime.INEXACT:
            return real
        goes_on = (
            guessing.guess(END_OF_GENERATION) or input_ids.shape[-1] < self.fitcheck_min_length
        )
        return torch.full_like(real, not goes_on)

    return type(criterion.__name__, (criterion,), {"__call__": stops})
