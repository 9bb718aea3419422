"""Generating many tokens without tracing each of them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._steps import steps
from .tracer import Tracer

_TRACED_IN_FULL = 32
_STAGES = 8
_STEPS_PER_STAGE = 4


def generate(tracer: Tracer, model: nn.Module, batch: Any, new_tokens: int) -> None:
    """Trace the first few tokens, and a few more at evenly spaced lengths up to the last.

    A decoding step depends only on the length of the cache. Each later stage reaches its length
    with a longer prompt, of whose forward pass only what stays alive is counted.
    """
    decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if new_tokens <= _TRACED_IN_FULL or not (decoder or "input_ids" in batch):
        _decode(model, batch, new_tokens)
        return
    tracer.note(f"decoding is traced at {_STAGES + 1} lengths, so the reserved peak is approximate")
    _decode(model, batch, _STEPS_PER_STAGE)
    for stage in range(1, _STAGES + 1):
        done = new_tokens * stage // _STAGES - _STEPS_PER_STAGE
        with tracer.paused():
            longer = _continued(batch, done, decoder)
        _trace_after_prompt(tracer, model, longer)


class _Overrun(Exception):
    """The stopping test of a huge batch is too large to compute, and a guess may never end it."""


def _decode(
    model: nn.Module, batch: Any, count: int, on_second: Callable[[], None] = lambda: None
) -> None:
    tokens = itertools.count(1)

    def on_token(ids: Any, scores: Any) -> Any:
        number = next(tokens)
        if number > count:
            raise _Overrun
        if number == 2:
            on_second()
        return scores

    with contextlib.suppress(_Overrun):
        steps.generate(model, batch, count, logits_processor=[on_token])


def _trace_after_prompt(tracer: Tracer, model: nn.Module, batch: Any) -> None:
    """Counting starts one token late, when the prompt's logits are gone and a window is trimmed."""
    with contextlib.ExitStack() as uncounted:
        uncounted.enter_context(tracer.paused(keep_survivors=True))
        _decode(model, batch, _STEPS_PER_STAGE, uncounted.close)


def _continued(batch: Any, done: int, decoder: bool) -> dict[str, Any]:
    """The batch as it would be after ``done`` new tokens."""
    if decoder:
        first = next(iter(batch.values()))
        ids = torch.zeros((len(first), done + 1), dtype=torch.int64, device=first.device)
        return {**batch, "decoder_input_ids": batch.get("decoder_input_ids", ids)}
    length = batch["input_ids"].shape[1]

    def extend(value: Any) -> Any:
        per_token = isinstance(value, torch.Tensor) and value.shape == batch["input_ids"].shape
        return (
            torch.cat([value, value[:, length - 1 :].expand(-1, done)], 1) if per_token else value
        )

    return {name: extend(value) for name, value in batch.items()}
