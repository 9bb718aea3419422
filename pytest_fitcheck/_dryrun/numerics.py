"""Noticing values that are not finite in a real dry run, and finding where they arose."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch_compat as compat
from .._tracing.attribution import Attribution
from .._tracing.operators import info_of, tensors_in


def extremes(value: Any) -> tuple[float, float]:
    """The least and the greatest number in some tensors, found without a large temporary."""
    low = high = 0.0
    with compat.outside_modes(), torch.no_grad():
        for tensor in map(compat.local_part, tensors_in(compat.tree_leaves(value))):
            plain = compat.has_storage(tensor) and tensor.is_floating_point()
            if plain and tensor.numel() and tensor.element_size() > 1 and not tensor.is_meta:
                least, most = map(float, torch.aminmax(tensor))
                if math.isnan(least):
                    return least, most
                low, high = min(low, least), max(high, most)
    return low, high


def _finite(value: Any) -> bool:
    return all(map(math.isfinite, extremes(value)))


class NonFiniteDetector:
    """Looks only at outputs, losses and gradients, so that the run's memory stays as it is."""

    def __init__(self) -> None:
        self.alarmed = False
        self.certain = False
        """It has seen what no mask would explain."""
        self.terms: dict[str, float] = {}
        """The latest value of each term, if the loss is a dict."""
        self._scaled = False

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        backward, scaler = torch.autograd.backward, torch.amp.GradScaler.__init__

        def check(value: Any, *, may_mask: bool = False) -> None:
            low, high = extremes(value)
            self.alarmed = self.alarmed or not (math.isfinite(low) and math.isfinite(high))
            self.certain = self.certain or not (
                math.isfinite(high) and (may_mask or math.isfinite(low))
            )

        def check_output(module: nn.Module, args: Any, output: Any) -> None:
            check(output, may_mask=True)
            own = (
                output.get("loss", output)
                if type(output) is dict
                else getattr(output, "loss", None)
            )
            named = own.items() if isinstance(own, dict) else ()
            scalars = ((k, v) for k, v in named if isinstance(v, torch.Tensor) and not v.dim())
            self.terms = {str(name): sum(extremes(value)) for name, value in scalars}

        def check_gradients(*_: Any) -> None:
            if not self._scaled:
                check([parameter.grad for parameter in model.parameters()])

        def check_loss(tensors: Any, *args: Any, **kwargs: Any) -> None:
            check(tensors)
            backward(tensors, *args, **kwargs)

        def gentle_scaler(instance: Any, *args: Any, **kwargs: Any) -> None:
            """Its first steps overflow by design, and skipping them would hide their memory."""
            self._scaled = True
            scaler(instance, *args[:1], **{**kwargs, "init_scale": 1.0})

        with (
            model.register_forward_hook(check_output),
            register_optimizer_step_pre_hook(check_gradients),
            mock.patch.object(torch.autograd, "backward", check_loss),
            mock.patch.object(torch.amp.GradScaler, "__init__", gentle_scaler),
        ):
            yield
        check_gradients()


class Found(BaseException):
    """Ends the search. No step can mistake it for an error of its own."""


class NonFiniteLocator(compat.DispatchMode):
    """Raises ``Found`` at the first operator that turns finite values into others.

    A mask's ``-inf`` is written there on purpose, and so is no fault.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._attribution = Attribution(lambda tensor, category: None)
        self._entered: dict[str, float] = {}
        self._suspect: tuple[str, str] | None = None

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        def enter(module: nn.Module, args: Any) -> None:
            self._entered[self._attribution.now()[2]] = _magnitude(args)

        def permissions(module: nn.Module, args: Any, output: Any) -> None:
            """A module may deal with its own infinities, as a sigmoid does."""
            if self._suspect and self._suspect[0] == self._attribution.now()[2]:
                if not _finite(output):
                    raise Found(self._suspect[1])
                self._suspect = None

        for name, parameter in model.named_parameters():
            if not _finite(parameter):
                raise Found(f"the weight {name} is not finite once it is loaded")
        with (
            register_module_forward_hook(permissions),
            self._attribution.running(model),
            register_module_forward_pre_hook(enter),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = info_of(func), kwargs or {}
        if info.is_view or "empty" in info.name or info.name == "scalar_tensor":
            return func(*args, **kwargs)
        read = args[1:] if info.name in ("copy_", "fill_", "zero_") or info.is_random else args
        literals = [value for value in args if isinstance(value, float) and math.isinf(value)]
        low, high = extremes(read)
        went_in = _magnitude(tensors_in(read)[:1])
        result = func(*args, **kwargs)
        made = info.written_tensors(args, kwargs) or tensors_in(result)[:1]
        least, most = extremes(made)
        masks = bool(literals) or low == -math.inf
        nan_or_plus = math.isnan(least) or (most == math.inf and math.inf not in literals)
        if (
            math.isfinite(high)
            and not math.isnan(low)
            and (nan_or_plus or (least == -math.inf and not masks))
        ):
            phase, _, module = self._attribution.now()
            if phase != "forward" or module == "(step)":
                raise Found(self._describe(went_in))
            self._suspect = self._suspect or (module, self._describe(went_in))
        return result

    def _describe(self, went_in: float) -> str:
        phase, _, module = self._attribution.now()
        if phase == "optimizer":
            return "the optimizer's step made values that are not finite"
        if phase == "forward":
            went_in = self._entered.get(module) or went_in
        where = "the step's own code" if module == "(step)" else module
        size = f"inputs up to {went_in:.4g}"
        return f"non-finite values first came from {where} in {phase}, from {size}"


def locate(run: Callable[[Callable[[nn.Module], Any]], None], *, certain: bool) -> str | None:
    """Repeat a run under the locator. ``None`` if all that it meets is a mask."""
    try:
        with contextlib.suppress(Exception):  # the first run stands, and its alarm with it
            run(NonFiniteLocator().watching)
    except Found as found:
        return str(found)
    return (
        "it gave non-finite values that no operator made: look at its inputs" if certain else None
    )


def _magnitude(value: Any) -> float:
    return max(filter(math.isfinite, map(abs, extremes(value))), default=0.0)
