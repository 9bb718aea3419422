"""Patches for the gradient scaler and for paged optimizers, which ask what device they are on."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .tracer import Tracer

_LEAST_PAGED = 100_000  # elements


def scaler_patches(tracer: Tracer) -> dict[str, object]:
    """Return patches that disable a gradient scaler, but keep its refusal of fp16 gradients.

    A scaler adds no memory, and would skip steps on values that do not exist.
    """
    start, step = GradScaler.__init__, GradScaler.step
    enabled: weakref.WeakSet[GradScaler] = weakref.WeakSet()

    def disabled(self: GradScaler, device: str = "cuda", *args: object, **options: object) -> None:
        start(self, enabled=False)
        wanted = args[4] if len(args) > 4 else options.get("enabled", True)
        if wanted and (device == "cpu" or not tracer.on_cpu):
            enabled.add(self)

    def unscale(self: GradScaler, optimizer: Optimizer) -> None:
        """Mirror ``_unscale_grads_`` in ``torch/amp/grad_scaler.py``."""
        gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        if self in enabled and any(g is not None and g.dtype == torch.float16 for g in gradients):
            raise ValueError("Attempting to unscale FP16 gradients.")

    def checked_step(self: GradScaler, optimizer: Optimizer, *args: object) -> object:
        if not optimizer.defaults.get("fused"):  # a fused optimizer unscales them itself
            unscale(self, optimizer)
        return step(self, optimizer, *args)

    methods = {"__init__": disabled, "unscale_": unscale, "step": checked_step}
    return {f"torch:amp.GradScaler.{name}": method for name, method in methods.items()}


def paging_patches(tracer: Tracer) -> dict[str, object]:
    """Return patches that keep paged state out of the trace, as it is out of torch's allocator.

    This mirrors ``get_state_buffer`` in bitsandbytes' ``optim/optimizer.py``.
    """
    module = sys.modules.get("bitsandbytes.optim.optimizer")
    if module is None:
        return {}
    on_card: Callable[..., torch.Tensor] = module.Optimizer8bit.get_state_buffer

    def state_buffer(
        self: Optimizer, parameter: torch.Tensor, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        if not vars(self)["is_paged"] or parameter.numel() < _LEAST_PAGED:
            return on_card(self, parameter, dtype)
        with tracer.paused():
            state = torch.empty_like(parameter, dtype=dtype)
        vars(state)["is_paged"] = True
        return state

    owner = f"{module.__name__}:Optimizer8bit"
    return {
        f"{owner}.get_state_buffer": state_buffer,
        f"{owner}.prefetch_state": lambda self, parameter: None,
    }
