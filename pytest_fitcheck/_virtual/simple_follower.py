"""A short way for the operators that make up most of a run: arithmetic, products and copies.

The operators within them are not followed. Any call that is not plain goes the general way.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._ml import torch_compat as compat
from .._ml.tracing.operators import info_of, tensors_in
from . import bounds, recorder, values
from .equivalents import EQUIVALENTS
from .follower import CPU_ERRORS, Arguments, Follower, Kernel, Keywords, with_tensors
from .runtime import INEXACT, REAL, UNKNOWN, mark, state_at, thread
from .values import Layout, are_small, layout_of, with_gaps

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_OTHERS = {*_PRODUCTS, "cat", "copy_", "fill_", "zero_", "sum", "mean"}
_SEQUENCES = (list, tuple)
_HALF = (torch.float16, torch.bfloat16)


def is_simple(operator: compat.Operator) -> bool:
    """Return whether an operator writes only its results or its first argument, from the others."""
    info, schema = info_of(operator), compat.schema(operator)
    is_of_that_kind = torch.Tag.pointwise in operator.tags or info.name in _OTHERS
    return (
        (is_of_that_kind or info.name.startswith("_foreach_"))
        and not (info.is_random or info.reads_values or info.name in EQUIVALENTS)
        and [index for index, _ in info.written] in ([], [0])
        and not any(each.name == "out_dtype" for each in schema.arguments)
        and not any(each.kwarg_only and "Tensor" in str(each.type) for each in schema.arguments)
    )


class SimpleFollower(Follower):
    """Gives the same values and states as ``Follower``. Each line here is paid for on each call."""

    def __init__(self, operator: compat.Operator, kernel: Kernel) -> None:
        super().__init__(operator, kernel)
        self._writes, self._on_cpu = bool(self._info.written), compat.unwrapped(operator)
        self._into = compat.with_out(operator)

    def _follow(self, keys: object, args: Arguments, kwargs: Keywords) -> object:
        if thread.is_covered:
            return self._launch(keys, args, kwargs)
        layouts: list[Layout] = []
        found = _gather(args, layouts)
        count = (len(args[0]) if type(args[0]) is list else 1) if self._writes else 0
        if found is None or (count and not _is_on_card(found[0])):
            return super()._follow(keys, args, kwargs)
        read = layouts[count:] if self._first_read else layouts
        states = [state_at(each.address, each.size) for each in read]
        state = min(states) if states else REAL
        if UNKNOWN < state < INEXACT or (self._writes and not count):
            return super()._follow(keys, args, kwargs)
        outputs = layouts[:count]
        before = {e: state_at(e.address, e.size) for e in outputs if e.has_gaps} if count else {}
        result = self._launch_computed(keys, args, kwargs, True)
        is_plain = count or _gather((result,), outputs) is not None
        is_small = state and is_plain and are_small(layouts + outputs)
        if is_small and self._compute_into(args, found, kwargs, outputs):
            self._mark(outputs, state, before)
            if recorder.current.bounds:
                for tensor in tensors_in(args[0] if count else result):
                    bounds.forget(tensor)
        elif is_plain and all(each.is_float for each in outputs):
            self._mark(outputs, UNKNOWN, {})
        else:
            changed = tensors_in(args[0]) if count else []
            self._settle_unknown(
                args, kwargs, result, changed, [*states, UNKNOWN] if state else states
            )
        return result

    def _mark(self, outputs: list[Layout], state: int, before: dict[Layout, int]) -> None:
        for each in outputs:
            held = INEXACT if state > INEXACT and each.is_float and not self._is_exact else state
            mark(each.address, each.size, with_gaps(held, before[each]) if each in before else held)

    def _compute_into(
        self, args: Arguments, found: list[object], kwargs: Keywords, outputs: list[Layout]
    ) -> bool:
        """Run the CPU's kernel over the same bytes, and return whether it has one."""
        hosts: Arguments = _on_host(found)
        if not self._takes_numbers:
            hosts = with_tensors(hosts, self._tensor_positions)
        outer, thread.following = thread.following, True
        try:
            with compat.below_autograd():
                if self._writes:
                    self._on_cpu(*hosts, **kwargs)
                elif self.name in _PRODUCTS and outputs and outputs[0].dtype in _HALF:
                    return _store(self._compute(args, kwargs), outputs)  # quicker, through fp32
                elif self._into and len(outputs) == 1:
                    self._into(*hosts, **kwargs, out=outputs[0].host)
                else:
                    return _store(self._on_cpu(*hosts, **kwargs), outputs)
        except CPU_ERRORS:  # the CPU has fewer kernels for 16 bits
            with compat.below_autograd():
                return not self._writes and _store(self._compute(args, kwargs), outputs)
        finally:
            thread.following = outer
        return True


def _gather(arguments: Arguments, layouts: list[Layout]) -> list[object] | None:
    """Return the arguments with layouts for tensors on cards, or ``None`` if one is not plain."""
    found: list[object] = []
    for each in arguments:
        if isinstance(each, Tensor):
            if layout := layout_of(each):
                layouts.append(each := layout)
            elif not (each.is_cpu and values.state_of(each) == REAL and values.is_small(each)):
                return None
        elif isinstance(each, _SEQUENCES) and (each := _gather(each, layouts)) is None:
            return None
        found.append(each)
    return found


def _is_on_card(found: object) -> bool:
    return type(found) is Layout or (type(found) is list and all(map(_is_on_card, found)))


def _on_host(found: list[object]) -> list[object]:
    return [e.host if type(e) is Layout else _on_host(e) if type(e) is list else e for e in found]


def _store(computed: object, outputs: list[Layout]) -> bool:
    results = tensors_in(computed)
    if [each.shape for each in results] != [each.shape for each in outputs]:
        return False
    for layout, right in zip(outputs, results, strict=True):
        layout.host.copy_(right)
    return True
