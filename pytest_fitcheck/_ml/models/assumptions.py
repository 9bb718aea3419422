"""Notes on a built model, where a test may use other memory or numbers than its user expects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import transformers
from torch import nn

from ..._core.workload import Workload

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def own_classes(config: PretrainedConfig, model: nn.Module) -> tuple[str | None, bool]:
    """Return a note if the config names other code than was built, and whether it needs it."""
    named = next(iter(config.architectures or ()), "")
    built, has_code = type(model).__name__, bool(getattr(config, "auto_map", None))
    if not type(model).__module__.startswith("transformers."):
        return None, False  # the user has registered the class
    foreign = named and not hasattr(transformers, named)
    if has_code and foreign:
        cure = "load it in a model function to allow that"
        return f"{named} is remote code (auto_map), and is not transformers' {built}; {cure}", True
    if has_code:
        return (
            f"the config has an auto_map; the figures are for {built}, not its remote code",
            False,
        )
    if foreign:
        return f"transformers has no {named}, which the config names; {built} stands in", False
    return None, False


def fp16_training(model: nn.Module, workload: Workload) -> Iterator[str]:
    """Yield a note if fp16 weights are trained, with the cures that the run does not use yet."""
    trained = {name: p.dtype for name, p in model.named_parameters() if p.requires_grad}
    if torch.float16 in trained.values():
        risks = ["torch's gradient scaler refuses fp16 gradients"]
        if "adamw" in workload.optimizer:
            risks.append("AdamW on fp16 weights often gives NaN")
        adapted = any("lora_" in name for name in trained) or hasattr(model, "peft_config")
        cures = "fp16-mixed or bf16" if adapted else "fp16-mixed, bf16 or LoRA"
        if workload.precision == "fp16-mixed":
            cures = "fp32 for the weights that are trained"
        yield f"{', and '.join(risks)}; use {cures}"
