"""Refusing a workload that asks for more than its model can do."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from ..._core.errors import InvalidInput
from ..._core.result import ModelProfile
from ..._core.workload import Workload, training
from .model_profile import checkpointing_switch, config_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def longest_prompt(workload: Workload, config: PretrainedConfig | None, limit: int) -> int:
    """Return the longest prompt that leaves room for the new tokens in ``limit`` positions.

    The last generated token is never fed back, so it needs no position.
    """
    decoder_only = not getattr(config, "is_encoder_decoder", False)
    generating = workload.mode == "generate" and decoder_only
    return max(limit - workload.new_tokens + 1, 1) if generating else limit


def check_length(workload: Workload, config: PretrainedConfig | None, limit: int) -> None:
    """Raise ``InvalidInput`` if the tokens do not fit the model's ``limit`` positions."""
    if workload.mode == "generate" and workload.new_tokens > limit:
        raise InvalidInput(
            f"new_tokens={workload.new_tokens} is over the model's {limit} positions"
        )
    longest = longest_prompt(workload, config, limit)
    if (workload.seq_len or 0) > longest:
        more = f" with new_tokens={workload.new_tokens}" if longest != limit else ""
        raise InvalidInput(
            f"seq_len={workload.seq_len}{more} is over the model's {limit} positions",
            fix={"seq_len": longest},
        )


def check_abilities(workload: Workload, model: nn.Module, profile: ModelProfile) -> None:
    """Raise ``InvalidInput`` if the model is to checkpoint or to generate, and cannot."""
    name = type(model).__name__
    checkpoints = training(workload) and workload.gradient_checkpointing
    if checkpoints and not profile.supports_checkpointing:
        raise InvalidInput(f"{name} has no gradient checkpointing; leave that field out")
    generates = getattr(model, "can_generate", lambda: hasattr(model, "generate"))
    if workload.mode == "generate" and not workload.step and not generates():
        raise InvalidInput(f"{name} cannot generate; set another task or mode, or a step")


def enable_checkpointing(model: nn.Module) -> None:
    """Turn on gradient checkpointing: the non-reentrant kind for a transformers model."""
    switch = checkpointing_switch(model)
    if switch is None:
        raise TypeError(f"{type(model).__name__} has no gradient checkpointing")
    if config_of(model) is None:
        switch()
    else:
        switch({"use_reentrant": False})
