"""Simulate a long generation without tracing every token."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import nn

from ..._ml.steps import steps
from .tracer import Tracer

_TRACED_IN_FULL = 32
_STAGES = 8
_STEPS_PER_STAGE = 4


def generate(
    tracer: Tracer, model: nn.Module, batch: Mapping[str, torch.Tensor], new_tokens: int
) -> None:
    """Trace the first few tokens, and a few more at evenly spaced lengths up to the last.

    A decoding step depends only on the length of the cache. Each later stage reaches its length
    with a longer prompt, of whose forward pass only what stays alive is counted.
    """
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    cache = getattr(getattr(model, "generation_config", None), "cache_implementation", None)
    sized_at_start = "static" in (cache or "")
    if new_tokens <= _TRACED_IN_FULL or sized_at_start or not (has_encoder or "input_ids" in batch):
        _decode(model, batch, new_tokens)
        return
    tracer.note(f"decoding is traced at {_STAGES + 1} lengths, so the reserved peak is approximate")
    _decode(model, batch, _STEPS_PER_STAGE)
    for stage in range(1, _STAGES + 1):
        done = new_tokens * stage // _STAGES - _STEPS_PER_STAGE
        with tracer.paused():
            longer = _continued(batch, done, has_encoder)
        _trace_after_prompt(tracer, model, longer)


class _TooManyTokens(Exception):
    """Stops a generation that has gone past its number of tokens.

    A huge batch's stopping test is too large to compute, and its guessed result may never be true.
    """


def _decode(
    model: nn.Module,
    batch: Mapping[str, torch.Tensor],
    count: int,
    on_second_token: Callable[[], None] = lambda: None,
) -> None:
    """Generate ``count`` tokens, calling ``on_second_token`` before the second is picked."""
    tokens = itertools.count(1)

    def on_token(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        number = next(tokens)
        if number > count:
            raise _TooManyTokens
        if number == 2:
            on_second_token()
        return scores

    with contextlib.suppress(_TooManyTokens):
        steps.generate(model, batch, count, logits_processor=[on_token])


def _trace_after_prompt(
    tracer: Tracer, model: nn.Module, batch: Mapping[str, torch.Tensor]
) -> None:
    """Generate a few tokens, and count allocations from the second on.

    By then the prompt's logits are freed, and a sliding-window cache is trimmed.
    """
    with contextlib.ExitStack() as uncounted:
        uncounted.enter_context(tracer.paused(keep_survivors=True))
        _decode(model, batch, _STEPS_PER_STAGE, uncounted.close)


def _continued(
    batch: Mapping[str, torch.Tensor], done: int, has_encoder: bool
) -> dict[str, torch.Tensor]:
    """Return the batch as it would be after ``done`` new tokens."""
    if has_encoder:
        first = next(iter(batch.values()))
        ids = torch.zeros((len(first), done + 1), dtype=torch.int64, device=first.device)
        return {**batch, "decoder_input_ids": batch.get("decoder_input_ids", ids)}
    length = batch["input_ids"].shape[1]

    def extend(value: torch.Tensor) -> torch.Tensor:
        # A user's batch may hold options as well as tensors.
        if isinstance(value, torch.Tensor) and value.shape == batch["input_ids"].shape:
            return torch.cat([value, value[:, length - 1 :].expand(-1, done)], 1)
        return value

    return {name: extend(value) for name, value in batch.items()}
