"""Tensor parallelism: applying a model's ``tp_plan`` with torch's own styles."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from ...._core.errors import InvalidInput, Undecidable, Unsupported
from ...._core.workload import Workload, inner_ranks
from ...checkpoints.config import text_config
from ..context import BuildContext
from ..model_profile import config_of

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle
    from transformers import PreTrainedModel

_HEADS = ("num_attention_heads", "num_key_value_heads")
_UNSHARDED = "replicated_with_grad_allreduce"


def check_tensors(model: nn.Module, workload: Workload) -> None:
    """Raise if the model has no plan, or if the ranks do not divide its heads."""
    if not getattr(model, "tp_plan", None):
        raise Unsupported(f"{type(model).__name__} has no tensor-parallel plan")
    ranks = inner_ranks(workload)
    for name in _HEADS:
        heads = getattr(text_config(config_of(model)), name, None)
        if heads and heads % ranks:
            raise InvalidInput(f"{ranks} tensor-parallel ranks do not divide {name}={heads}")


def step_context(workload: Workload) -> contextlib.AbstractContextManager[object]:
    """Return the context to run steps in: torch's ``loss_parallel``, if the workload asks."""
    if not workload.loss_parallel:
        return contextlib.nullcontext()
    from torch.distributed.tensor.parallel import loss_parallel

    context: contextlib.AbstractContextManager[object] = loss_parallel()
    return context


class TensorSplitter:
    """Splits the layers that a model's plan names, one at a time, as each moves to the device."""

    def __init__(
        self, model: PreTrainedModel, mesh: DeviceMesh, workload: Workload, context: BuildContext
    ) -> None:
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        gathered = functools.partial(ColwiseParallel, output_layouts=Replicate())
        scattered = functools.partial(RowwiseParallel, input_layouts=Replicate())
        # transformers' names for the styles, in its releases 4 and 5.
        self._styles: Mapping[str, Callable[[], ParallelStyle]] = {
            "colwise": ColwiseParallel,
            "rowwise": RowwiseParallel,
            **dict.fromkeys(("colwise_gather_output", "colwise_rep"), gathered),
            **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), scattered),
            "colwise_logits": functools.partial(ColwiseParallel, use_local_output=False),
        }
        self._mesh, self._context = mesh, context
        self._plan = {m: (n, _style_of(n, model.tp_plan)) for n, m in model.named_modules()}
        head, table = model.get_output_embeddings(), model.get_input_embeddings()
        self._tied = (head, table) if head is not None and head.weight is table.weight else None
        if self._tied:
            self._plan[head] = self._plan[head][0], "colwise_gather_output"
            self._plan[table] = self._plan[table][0], "embedding_rowwise"
        self._feeds_compiled = table if workload.compile else None
        if head is not None and workload.loss_parallel:
            self._plan[head] = self._plan[head][0], "colwise_logits"

    def split(self, modules: list[nn.Module]) -> None:
        """Split those of the modules that the plan names."""
        for module in modules:
            name, style = self._plan.get(module, ("", ""))
            if style == _UNSHARDED:  # each rank sees only its own heads' share of the gradient
                self._context.place(module)
                hook = functools.partial(_sum_over_ranks, self._mesh.get_group())
                for parameter in (p for p in module.parameters() if p.requires_grad):
                    parameter.register_hook(hook)
            elif style not in ("", *self._styles):
                raise Undecidable(f"the tensor-parallel style {style!r} of {name} is not modelled")
            elif style and hasattr(module, "base_layer"):
                self._split_adapted(module, name, style)
            elif style:
                self._split_layer(module, style)
        if self._tied and self._tied[0] in modules:
            self._tied[0].weight = self._tied[1].weight

    def _split_layer(self, layer: nn.Module, style: str) -> None:
        from torch.distributed.tensor.parallel import parallelize_module

        self._context.place(layer)
        trained = {name: p.requires_grad for name, p in layer.named_parameters()}
        parallelize_module(layer, self._mesh, self._styles[style]())
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(trained[name])
        if layer is self._feeds_compiled:
            # A compiled block that is given a pending collective's tensor breaks its backward.
            layer.register_forward_hook(lambda module, args, output: output.clone())

    def _split_adapted(self, layer: LoraLinear, name: str, style: str) -> None:
        """Split a layer and the half of each LoRA adapter that shares its split dimension."""
        plain = isinstance(layer.base_layer, nn.Linear) and hasattr(layer, "lora_A")
        if not plain or getattr(layer, "lora_variant", None) or any(layer.use_dora.values()):
            raise Undecidable(
                f"only plain LoRA on a linear layer is modelled under TP, and {name} has DoRA or "
                "another variant, or is not linear"
            )
        halves = layer.lora_B if style.startswith("colwise") else layer.lora_A
        for each in (layer.base_layer, *halves.values()):
            self._split_layer(each, style)


def _style_of(name: str, plan: Mapping[str, str]) -> str:
    """Return the plan's style for the module ``name``, or an empty string.

    transformers 4's plans leave out the norms that follow a split projection, so those are added.
    """
    style = next((style for pattern, style in plan.items() if fnmatchcase(name, pattern)), "")
    if not style and name.endswith((".q_norm", ".k_norm")):
        split = _style_of(name.removesuffix("norm") + "proj", plan) == "colwise"
        return _UNSHARDED if split else ""
    return style


def _sum_over_ranks(group: dist.ProcessGroup, gradient: torch.Tensor) -> torch.Tensor:
    total = gradient.clone()
    dist.all_reduce(total, group=group)
    return total
