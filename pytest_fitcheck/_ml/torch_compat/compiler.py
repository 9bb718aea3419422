"""Private interfaces of dynamo and inductor. They are imported only when a mark compiles."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..._core import patches

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import SympyBoolean

_C: Any = torch._C  # its stubs are incomplete, and differ between the supported releases


def is_compiled(module: nn.Module) -> bool:
    """Return whether the module came from ``torch.compile`` or was compiled in place."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that ``torch.compile`` wrapped, or else the module itself."""
    original = module._modules.get("_orig_mod")
    return module if original is None else original


def before_compiled_call(
    module: nn.Module, hook: Callable[[tuple[object, ...], dict[str, object]], None]
) -> None:
    """Call ``hook(args, kwargs)`` before each call of a compiled module, outside its graph."""
    if module._compiled_call_impl is not None:
        # FSDP's own hook goes first, and replaces the inputs that need a gradient.
        last = torch.compiler.disable(lambda _, args, kwargs: hook(args, kwargs))
        module.register_forward_pre_hook(last, with_kwargs=True)
        return
    compiled = module.forward

    def call(*args: object, **kwargs: object) -> object:
        hook(args, kwargs)
        return compiled(*args, **kwargs)

    module.forward = call


def meta_literals() -> contextlib.AbstractContextManager[object]:
    """Make fake mode accept tensors that are not fake.

    ``torch.tensor(data, device="meta")`` bypasses fake mode, which would then refuse the result.
    """
    state = "torch._subclasses.fake_tensor:fake_tensor_tls"
    return patches.patched({f"{state}.allow_non_fake_inputs_override": True})


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Ask dynamo to treat a dimension's size as variable, where the code allows it."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def backend(name: str) -> Callable[..., Callable[..., object]]:
    """Return the ``torch.compile`` backend with this name."""
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend(name)


def is_graph_break(error: BaseException) -> bool:
    """Return whether the error is dynamo's refusal to capture some code."""
    return isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)


@contextlib.contextmanager
def graph_breaks_to(handler: logging.Handler) -> Iterator[None]:
    """Send dynamo's graph-break messages to ``handler``, including those it has logged before."""
    log = logging.getLogger("torch._dynamo.symbolic_convert.__graph_breaks")
    torch._dynamo.utils.graph_break_dup_warning_checker.reset()
    level, propagates, log.propagate = log.level, log.propagate, False
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.propagate = propagates
        log.removeHandler(handler)
        log.setLevel(level)


def visible_allocations() -> contextlib.AbstractContextManager[object]:
    """Make inductor's code allocate through the dispatcher, where a tracker sees it."""

    def allocate(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device="cpu")

    return patches.patched({"torch:_C._dynamo.guards._empty_strided_cpu": allocate})


@dataclass(frozen=True)
class LengthGuard:
    """A condition on dynamic sizes under which a graph was captured."""

    condition: SympyBoolean
    place: str

    @property
    def text(self) -> str:
        """Return the condition as text for people, with each dynamic size called "length"."""
        named = re.sub(r"\bs\d+\b", "length", str(self.condition))
        return re.sub(r"^Eq\((.*), (.*)\)$", r"\1 == \2", named)

    def first_failure(self, lengths: Iterable[int]) -> int | None:
        """Return the first length that breaks the condition, with every dynamic size set to it."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
        from torch.utils._sympy.printers import PythonPrinter

        code = compile(PythonPrinter().doprint(self.condition), "<guard>", "eval")
        names = [str(symbol) for symbol in self.condition.free_symbols]
        holds = functools.partial(eval, code, dict(SYMPY_INTERP))
        return next((n for n in lengths if not holds(dict.fromkeys(names, n))), None)


def length_guards() -> list[LengthGuard]:
    """Return the guards on dynamic sizes of the graph that dynamo is handing to its backend."""
    context: Any = torch._guards.TracingContext.get()
    guards = []
    for guard in context.fake_mode.shape_env.guards:
        if all(re.fullmatch(r"s\d+", str(symbol)) for symbol in guard.expr.free_symbols):
            line = re.search(r"(\S+):(\d+) in ", str(guard.sloc.maybe_user_loc or guard.sloc))
            place = f"{Path(line[1]).name}:{line[2]}" if line else "the model"
            guards.append(LengthGuard(guard.expr, place))
    return guards
