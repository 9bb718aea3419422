"""Building a model for a virtual card, without weights and without the RAM for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from .._core.device import Device
from .._core.result import VIRTUAL
from .._ml import torch_compat as compat
from .._ml.models.context import BuildContext
from .._ml.models.weightless import loading_no_weights
from .._ml.tracing.operators import Layout, info_of, predicted_layout, tensors_in
from .._virtual.values import MAX_FLOAT_BYTES
from .simulator.parallel.ranks import replicate_alone


class VirtualBuildContext(BuildContext):
    """Builds on the host and moves to the card, as a real load does."""

    engine = VIRTUAL

    def staging(self) -> BuildContext:
        return VirtualBuildContext(Device(kind="cpu", name="", total_bytes=None))

    @contextlib.contextmanager
    def host(self) -> Iterator[None]:
        with _UnwrittenWeights(), loading_no_weights(self):
            yield

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        with _UnwrittenWeights():
            yield

    def replicate(self, model: nn.Module) -> nn.Module:
        return replicate_alone(model)

    def fill(self, model: nn.Module) -> None:
        """An outline is all that the card needs."""

    def stand_in(self, weight: torch.Tensor) -> torch.Tensor:
        view = compat.card_view(weight, self.device)
        vars(view)["source"] = weight  # the view does not own its address
        return view

    def fetch_uncounted(self, tensor: torch.Tensor) -> torch.Tensor:
        return compat.card_view(tensor, self.device)


class _UnwrittenWeights(compat.DispatchMode):
    """Leaves large floating-point tensors on the CPU unwritten, so that they take no RAM.

    A virtual card would not keep their values anyway.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self,
        func: compat.Operator,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        options, info = dict(kwargs or {}), info_of(func)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor comes back with its local operators
        device = options.get("device")
        on_cpu = all(tensor.is_cpu and compat.has_storage(tensor) for tensor in tensors_in(args))
        if on_cpu and not info.is_view and (device is None or str(device) == "cpu"):
            large = [tensor for tensor in tensors_in(args) if _is_large(tensor)]
            if info.in_place and large and large[0] is args[0]:
                return args[0]
            made = predicted_layout(info, args, options)
            if isinstance(made, Layout) and _is_large(made):
                return torch.empty_strided(made.shape, made.stride, dtype=made.dtype, device="cpu")
            if isinstance(made, Layout) and large:  # trunc_normal_ asks which are out of its range
                return torch.zeros(made.shape, dtype=made.dtype, device="cpu")
        return func(*args, **options)


def _is_large(tensor: torch.Tensor | Layout) -> bool:
    return tensor.dtype.is_floating_point and tensor.nbytes > MAX_FLOAT_BYTES
