"""Noticing values that are not finite in a real dry run, and finding where they arose."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._core import patches
from ..._ml import torch_compat as compat
from ..._ml.tracing.attribution import OUTSIDE_MODULES, Attribution
from ..._ml.tracing.operators import info_of, tensors_in
from .dry_run import Observer


def extremes(value: object) -> tuple[float, float]:
    """Return the least and the greatest of 0 and the floats in the tensors within ``value``.

    Both are NaN if any is. It makes no large temporary, which would add to the run's peak.
    """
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


def _finite(value: object) -> bool:
    return all(map(math.isfinite, extremes(value)))


class NonFiniteDetector:
    """Checks a run's outputs, losses and gradients for NaN and infinity.

    It looks at no single operator, so that the run's memory stays as it is.
    """

    def __init__(self) -> None:
        self.saw_nonfinite = False
        """True after any NaN or infinity."""
        self.certain = False
        """True after NaN, +inf, or a -inf that cannot come from a mask."""
        self.terms: dict[str, float] = {}
        """The latest value of each term, if the loss is a dict."""
        self._scaled = False

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Check the model's steps within the context."""
        backward: Callable[..., None] = torch.autograd.backward
        init_scaler: Callable[..., None] = torch.amp.GradScaler.__init__

        def check(value: object, *, may_mask: bool = False) -> None:
            low, high = extremes(value)
            if math.isfinite(low) and math.isfinite(high):
                return
            self.saw_nonfinite = True
            if not (may_mask and math.isfinite(high)):
                self.certain = True

        def check_output(module: nn.Module, args: object, output: object) -> None:
            check(output, may_mask=True)
            if type(output) is dict:
                loss = output.get("loss", output)
            else:
                loss = getattr(output, "loss", None)
            named = loss.items() if isinstance(loss, dict) else ()
            scalars = ((k, v) for k, v in named if isinstance(v, torch.Tensor) and not v.dim())
            self.terms = {str(name): sum(extremes(value)) for name, value in scalars}

        def check_gradients(*_: object) -> None:
            if not self._scaled:
                check([parameter.grad for parameter in model.parameters()])

        def check_loss(tensors: object, *args: object, **kwargs: object) -> None:
            check(tensors)
            backward(tensors, *args, **kwargs)

        def init_at_scale_one(
            instance: torch.amp.GradScaler, *args: object, **kwargs: object
        ) -> None:
            """Start at a scale of 1. The default overflows, and skipped steps hide their memory."""
            self._scaled = True
            init_scaler(instance, *args[:1], **{**kwargs, "init_scale": 1.0})

        with (
            model.register_forward_hook(check_output),
            register_optimizer_step_pre_hook(check_gradients),
            patches.patched({"torch:autograd.backward": check_loss}),
            patches.patched({"torch:amp.GradScaler.__init__": init_at_scale_one}),
        ):
            yield
        check_gradients()


class NonFiniteFound(BaseException):
    """Ends the search with a finding. A step's ``except Exception`` does not catch it."""


class NonFiniteLocator(compat.DispatchMode):
    """Raises ``NonFiniteFound`` for the first operator that makes NaN or infinity.

    A mask's ``-inf`` is written on purpose, and so does not count.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._attribution = Attribution(lambda tensor, category: None)
        self._entered: dict[str, float] = {}  # each module's largest input
        # The module that made such a value and is still running, and the finding to report.
        self._suspect: tuple[str, str] | None = None

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Check the model's weights, and then every operator within the context."""

        def enter(module: nn.Module, args: object) -> None:
            self._entered[self._attribution.now()[2]] = _magnitude(args)

        def leave(module: nn.Module, args: object, output: object) -> None:
            """Blame a module only if its output is not finite: a sigmoid overflows harmlessly."""
            if self._suspect and self._suspect[0] == self._attribution.now()[2]:
                if not _finite(output):
                    raise NonFiniteFound(self._suspect[1])
                self._suspect = None

        for name, parameter in model.named_parameters():
            if not _finite(parameter):
                raise NonFiniteFound(f"the weight {name} is not finite once it is loaded")
        with (
            register_module_forward_hook(leave),
            self._attribution.running(model),
            register_module_forward_pre_hook(enter),
            self,
        ):
            yield

    def __torch_dispatch__(
        self,
        func: compat.Operator,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        info, kwargs = info_of(func), kwargs or {}
        if info.is_view or "empty" in info.name or info.name == "scalar_tensor":
            return func(*args, **kwargs)
        read = args[1:] if info.name in ("copy_", "fill_", "zero_") or info.is_random else args
        literals = [value for value in args if isinstance(value, float) and math.isinf(value)]
        low, high = extremes(read)
        largest_input = _magnitude(tensors_in(read)[:1])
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
            if phase != "forward" or module == OUTSIDE_MODULES:
                raise NonFiniteFound(self._describe(largest_input))
            self._suspect = self._suspect or (module, self._describe(largest_input))
        return result

    def _describe(self, largest_input: float) -> str:
        phase, _, module = self._attribution.now()
        if phase == "optimizer":
            return "the optimizer's step made values that are not finite"
        if phase == "forward":
            largest_input = self._entered.get(module) or largest_input
        where = "the step's own code" if module == OUTSIDE_MODULES else module
        size = f"inputs up to {largest_input:.4g}"
        return f"non-finite values first came from {where} in {phase}, from {size}"


def locate(run: Callable[[Observer], None], *, certain: bool) -> str | None:
    """Repeat a run operator by operator, and describe where NaN or infinity first arose.

    Return ``None`` if no operator is to blame, unless it is ``certain`` that no mask is the cause.
    """
    try:
        with contextlib.suppress(Exception):  # the first run's result still holds
            run(NonFiniteLocator().watching)
    except NonFiniteFound as found:
        return str(found)
    if certain:
        return "it gave non-finite values that no operator made: look at its inputs"
    return None


def _magnitude(value: object) -> float:
    """Return the larger absolute value of the finite extremes in ``value``, or 0."""
    return max(filter(math.isfinite, map(abs, extremes(value))), default=0.0)
