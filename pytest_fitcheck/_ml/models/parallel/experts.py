"""Expert parallelism: each rank holds some experts, and tokens travel to them by all-to-all."""

from __future__ import annotations

import inspect
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...._core.errors import InvalidInput, Undecidable, Unsupported
from ...._core.workload import Workload, inner_ranks
from ..context import BuildContext, Routing
from ..model_profile import unwrapped

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_BY_EXPERT = "grouped_gemm"  # transformers' style for a parameter whose rows are the experts


def check_experts(model: nn.Module, workload: Workload, is_mixture: bool) -> None:
    """Raise unless the model's ``ep_plan`` names experts that the ranks can share equally."""
    name, ranks = type(model).__name__, inner_ranks(workload)
    found = _planned(unwrapped(model))
    if not found and is_mixture:
        raise Unsupported(f"{name} has no expert-parallel plan")
    if not found:
        raise InvalidInput(f'{name} has no experts to share out; use parallel="fsdp" or "tp"')
    for module, names in found.items():
        if (count := len(module.get_parameter(names[0]))) % ranks:
            raise InvalidInput(f"{ranks} expert-parallel ranks do not divide the {count} experts")
        if len(inspect.signature(module.forward).parameters) != 3:
            kind = type(module).__name__
            raise Undecidable(f"{kind} does not take tokens with their experts and weights")


def _planned(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Return each module of experts in the model's plan, with its parameters' names."""
    plan = getattr(model, "ep_plan", None) or {}
    patterns = [pattern for pattern, style in plan.items() if style == _BY_EXPERT]
    found: dict[nn.Module, list[str]] = {}
    for name, _ in model.named_parameters():
        if any(fnmatchcase(name.replace(".base_layer", ""), pattern) for pattern in patterns):
            if ".base_layer" in name:
                raise Undecidable("adapters on experts are not modelled under expert parallelism")
            path, _, leaf = name.rpartition(".")
            found.setdefault(model.get_submodule(path), []).append(leaf)
    return found


class ExpertSplitter:
    """Leaves each rank its share of the experts that a model's plan names."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, context: BuildContext) -> None:
        self._planned, self._mesh, self._context = _planned(model), mesh, context

    def split(self, modules: list[nn.Module]) -> list[nn.Module]:
        """Move this rank's experts among ``modules`` to the device, and return their modules."""
        from torch.distributed.tensor import DTensor, Shard

        mesh, found = self._mesh, [module for module in modules if module in self._planned]
        for module in found:
            names = self._planned[module]
            for name in names:
                whole = module.get_parameter(name)
                with self._context.host():
                    own = whole.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
                shard = DTensor.from_local(self._context.fetch(own), mesh, [Shard(0)])
                setattr(module, name, nn.Parameter(shard, whole.requires_grad))
            vars(module)["num_experts"] = len(own)
            dispatch = _Dispatch(module, names, mesh.get_group(), self._context.routing)
            module.forward = torch.compiler.disable(dispatch.forward)  # its sizes hang on values
        return found


class _Dispatch:
    """Sends each token to its experts' ranks, runs the module's own code there, and sums up."""

    def __init__(
        self, experts: nn.Module, names: list[str], group: dist.ProcessGroup, routing: Routing
    ) -> None:
        self._experts, self._names, self._group, self._routing = experts, names, group, routing
        self._own_forward = experts.forward
        self._signature = inspect.signature(experts.forward)
        self._count: int = vars(experts)["num_experts"]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        tokens, choices, weights = self._signature.bind(*args, **kwargs).arguments.values()
        rows, per_token = tokens.reshape(-1, tokens.shape[-1]), choices.shape[-1]
        wanted, order = choices.reshape(-1).sort()
        sent, received, real = self._sizes(wanted, per_token)
        local_ids = _all_to_all(wanted % self._count, sent, received, self._group)
        if not real:
            torch.arange(len(local_ids), out=local_ids).remainder_(self._count)
        # An expert's gradient sums over all ranks' losses, and is to be their mean.
        ranks = self._group.size()
        rows = _Exchange.apply(rows[order // per_token], sent, received, self._group, ranks)
        rows = self._compute(rows, local_ids)
        rows = _Exchange.apply(rows, received, sent, self._group, 1 / ranks)
        rows = rows[order.argsort()].view(-1, per_token, rows.shape[-1])
        total: Tensor = (rows * weights.reshape(-1, per_token, 1).to(rows.dtype)).sum(dim=1)
        return total.to(tokens.dtype).view(tokens.shape)

    def _sizes(self, wanted: Tensor, per_token: int) -> tuple[list[int], list[int], bool]:
        """Return the rows to send to each rank, those to receive, and whether the router chose."""
        ranks, rank, total = self._group.size(), self._group.rank(), len(wanted)
        counts = wanted.new_zeros(2, ranks)
        counts[0].scatter_add_(0, wanted // self._count, torch.ones_like(wanted))
        dist.all_to_all_single(counts[1], counts[0], group=self._group)
        if self._routing is Routing.REAL:
            sent, received = counts.tolist()
            if sum(sent) == total:  # it is not on a virtual GPU, which computes no large tensor
                return sent, received, True
        even = [total // ranks + (offset < total % ranks) for offset in range(ranks)]
        sent = [even[(other - rank) % ranks] for other in range(ranks)]
        if self._routing is Routing.SKEWED:  # no token goes to one expert twice
            return sent, [total // per_token * min(per_token, self._count)] * ranks, False
        return sent, [even[(rank - other) % ranks] for other in range(ranks)], False

    def _compute(self, rows: Tensor, local_ids: Tensor) -> Tensor:
        """Return each row's result from its one expert, unweighted."""
        local = {name: getattr(self._experts, name).to_local() for name in self._names}
        if not len(rows):  # this rank still has to take part in the others' backward
            return rows + torch.stack([each.sum() for each in local.values()]).sum().to(rows.dtype)
        vars(self._experts).update(local)  # these hide the parameters from the module's own code
        try:
            result: Tensor = self._own_forward(
                rows, local_ids[:, None], rows.new_ones(len(rows), 1)
            )
            return result.to(rows.dtype)
        finally:
            for name in local:
                del vars(self._experts)[name]


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows, whose gradients travel back and are multiplied by a factor."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        sent: list[int],
        received: list[int],
        group: dist.ProcessGroup,
        factor: float,
    ) -> Tensor:
        ctx.way_back, ctx.factor = (received, sent, group), factor
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(gradients[0], *ctx.way_back).mul_(ctx.factor), None, None, None, None


def _all_to_all(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
    return result
