"""The dispatch mode under which meta tensors stand for a device's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _torch_compat as compat
from .._allocator.trace import EMPTY_CACHE, REDUCTION, WORKSPACE
from .._core.device import Device
from .._core.errors import Undecidable
from .._tracing.operators import (
    OperatorInfo,
    as_meta,
    blank,
    info_of,
    layout_of,
    map_tensors,
    result_layout,
    signature_key,
    tensors_in,
)
from .._tracing.releases import separate_lt_workspace
from .._tracing.tracker import Tracker
from . import scratch
from .shapes import SHAPES, in_cudnns_order, require_one_dtype, require_what_cuda_does
from .values import Values, is_small

_T = TypeVar("_T")
_META = torch.device("meta")
_MAX_EVENTS = 5_000_000
_MASKS = (torch.bool, torch.uint8)

Choice = tuple[Callable[..., Any], tuple[Any, ...]]


class Deferred(BaseException):
    """Ends a trace that the virtual GPU is to replace. No step can mistake it for its own error."""


class Tracer(Tracker):
    """Computes no large tensor: operators only give their results' shapes.

    CPU tensors stay real. If the simulated device is itself a CPU, they count as its memory too.
    """

    def __init__(self, hardware: Device, *, generous: bool = True, defers: bool = False) -> None:
        super().__init__("meta")
        self.hardware = hardware
        self.on_cpu = hardware.kind == "cpu"
        self.cuda_rules = hardware.kind in ("cuda", "rocm")
        self.values = Values(generous=generous, on_guess=self._guessed)
        self.notes: dict[str, None] = {}
        self.choices: dict[Choice, Any] = {}
        self.guesses: dict[str, int] = {}
        """Each line that read an unknown value, and how many events came before it first did."""
        self._defers = defers
        self._plans: dict[Any, tuple[Any, bool, scratch.Scratch]] = {}
        self._workspaces: set[bool] = set()
        self._lt_workspaces: set[bool] = set()

    def choose(self, rule: Callable[..., _T], *facts: Any) -> _T:
        """Ask something of the card. Any card that answers alike can share this trace."""
        if (rule, facts) not in self.choices:
            self.choices[rule, facts] = rule(self.hardware, *facts)
        answer: _T = self.choices[rule, facts]
        return answer

    def note(self, text: str) -> None:
        self.notes[text] = None

    def differs(self, cause: str) -> None:
        """Note that a card runs other code than this trace, or end it if it defers."""
        if self.cuda_rules and self._defers:
            raise Deferred(cause)
        if self.cuda_rules:
            self.note(f"{cause}, which only the virtual GPU follows")

    def empty_cache(self) -> None:
        self.allocate(0, EMPTY_CACHE)

    def holds(self, tensor: torch.Tensor) -> bool:
        return (tensor.is_meta or self.on_cpu) and compat.has_storage(tensor)

    def forget(self, key: int) -> None:
        self.values.forget(key)

    def execute(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.passes_on and info.name.startswith(("c10d::", "_c10d_functional::_wrap")):
            return info.operator(*args, **kwargs)  # they work in place
        device = kwargs.get("device")
        if device is not None and device.type not in ("cpu", "meta"):
            kwargs = {**kwargs, "device": (device := _META)}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        first = args[0] if args else None
        if not (isinstance(first, torch.Tensor) and first.is_meta and device in (None, _META)):
            has_meta = any(tensor.is_meta for tensor in tensors_in([*args, *kwargs.values()]))
            if device != _META and not has_meta:
                return self._on_host(info, args, kwargs)
            if device is not None and device != _META:
                return self._to_host(info, args, kwargs)
        if info.reads_values:
            if info.name != "index":
                return self._with_values(info, args, kwargs)
            args = (args[0], self._integer_indices(args[1]))
        if info.written:
            return self._write(info, args, kwargs)
        return self._make(info, args, kwargs)

    def _make(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        layout, small, extra = self._plan(info, args, kwargs)
        self.values.check_indices(info, args)
        busy = extra is not scratch.NONE and not self._paused
        held = [self.scratch(size) for size in extra.before] if busy else []
        result = blank(layout)
        for tensor in tensors_in(result)[:: -1 if extra.backwards else 1]:
            self.follow(tensor)
        if busy:
            held += [self.scratch(size) for size in extra.after]
            if extra.sums:
                held.append(self.scratch(extra.sums[0], REDUCTION))
                held[-1].columns = extra.sums[1]
            self._use(extra)
            for allocation in reversed(held):
                self.free(allocation)
        if small:
            self.values.follow(info, args, kwargs, result)
        return result

    def _plan(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        key = signature_key(info, args, kwargs)
        plan = self._plans.get(key)
        if plan is None:
            if len(self.trace.events) > _MAX_EVENTS:
                raise Undecidable(f"the step makes over {_MAX_EVENTS // 2:,} allocations")
            require_one_dtype(info.name, args)
            if self.cuda_rules:
                require_what_cuda_does(info.name, args)
            given = self._all_meta(args)
            if info.name in SHAPES:
                layout = map_tensors(layout_of, SHAPES[info.name](*given))
            else:
                layout = result_layout(info, given, kwargs, signature_key(info, given, kwargs))
            if self.cuda_rules and info.name in ("convolution", "convolution_backward"):
                layout = map_tensors(layout_of, in_cudnns_order(blank(layout), given))
            rule = scratch.RULES.get(info.name) if self.cuda_rules else None
            extra = rule(*args) if rule else scratch.NONE
            if extra.unless and self.choose(extra.unless[0], *extra.unless[1]):
                extra = extra.unless[2]
            plan = self._plans[key] = layout, is_small(layout), extra
        return plan

    def _use(self, extra: scratch.Scratch) -> None:
        if extra.note:
            self.note(extra.note)
        # Handles are per thread, and backward has a thread of its own.
        thread = compat.current_graph_task() >= 0
        if extra.blas and thread not in self._workspaces:
            self._workspaces.add(thread)
            self.scratch(0, WORKSPACE)
        if extra.fuses_bias and self.hardware.kind == "cuda" and thread not in self._lt_workspaces:
            self._lt_workspaces.add(thread)
            self.scratch(separate_lt_workspace())

    def _write(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        result = None
        if info.in_place:
            if info.name != "copy_" and not info.is_random:
                self._plan(info, args, kwargs)  # for its errors
            result = args[0]
        elif info.name == "_chunk_cat":  # its meta kernel takes longer with every rank
            result = kwargs["out"]
        elif not info.returns_nothing:
            result = info.operator(*self._all_meta(args), **kwargs)
            for tensor in tensors_in(result):
                self.follow(tensor)
        for tensor in info.written_tensors(args, kwargs)[:1]:
            if not tensor.is_meta:
                return info.operator(*map_tensors(self.values.demand, args), **kwargs)
        self.values.follow_write(info, args, kwargs)
        return result

    def _all_meta(self, args: Any) -> Any:
        """On a CPU, host tensors mix freely with the device's."""
        if not self.on_cpu:
            return args
        return map_tensors(lambda tensor: as_meta(tensor) if tensor.dim() else tensor, args)

    def _on_host(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run for real, unless the result is large and bound for the device."""
        if not info.written and not info.reads_values and (tensors_in(args) or "device" in kwargs):
            stand_ins = map_tensors(lambda t: as_meta(t) if t.dim() else t, args)
            to_meta = {**kwargs, "device": _META} if "device" in kwargs else kwargs
            key = signature_key(info, stand_ins, to_meta)
            try:
                large = not is_small(result_layout(info, stand_ins, to_meta, key))
            except NotImplementedError:
                large = False
            if large and (self.on_cpu or self._paused):
                return self._make(info, stand_ins, to_meta)
            if large:
                self.note("the step makes tensors on the CPU, which do not count against the card")
        return super().execute(info, args, kwargs)

    def _to_host(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        on_meta = {**kwargs, "device": _META}
        _, small, _ = self._plan(info, args, on_meta)
        if small:
            read = self.values.demand if info.name == "_to_copy" else _unread
            return super().execute(info, map_tensors(read, args), kwargs)
        if self.on_cpu:
            return self._make(info, args, on_meta)
        with self.paused():
            return self._make(info, args, on_meta)

    def _with_values(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator whose result, or its shape, depends on values."""
        source = args[0]
        if info.name in ("nonzero", "masked_select") and not is_small(layout_of(args[-1])):
            count = self.values.count_true(args[-1])
            if info.name == "nonzero":
                result = source.new_empty((count, source.dim()), dtype=torch.int64)
            else:
                result = source.new_empty(count * max(source.numel() // args[-1].numel(), 1))
            self.follow(result)
            return result
        if info.name == "masked_select":
            mask = self.values.demand(args[1])
            result = source.new_empty(int(torch.broadcast_tensors(mask, _unread(source))[0].sum()))
            self.follow(result)
            return result
        assumed = self.values.is_assumed(tensors_in(args))
        real = info.operator(*map_tensors(self.values.demand, args), **kwargs)

        def arrive(values: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty(values.shape, dtype=values.dtype, device=_META)
            self.follow(tensor)
            self.values.assign(tensor, values, assumed=assumed)
            return tensor

        return map_tensors(arrive, real)

    def _integer_indices(self, indices: list[Any]) -> list[Any]:
        """``expandTensors`` in ``IndexingUtils.h``: a mask becomes the positions it selects."""
        expanded: list[Any] = []
        for index in indices:
            if index is not None and index.dtype in _MASKS:
                positions = self._with_values(info_of(torch.ops.aten.nonzero.default), (index,), {})
                expanded += positions.unbind(1)
            else:
                expanded.append(index)
        return expanded

    def _guessed(self, place: str) -> None:
        if self.attribution.now()[0] != "optimizer":  # Adafactor reads norms, to scale by them
            self.guesses.setdefault(place, len(self.trace.events))


def _unread(tensor: torch.Tensor) -> torch.Tensor:
    """A real tensor for an operator that looks only at the shape and the dtype."""
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
