"""The dispatch mode that records meta tensors as the allocations of a simulated device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from ..._core.allocator.trace import EMPTY_CACHE, REDUCTION, WORKSPACE
from ..._core.device import Device
from ..._core.errors import Undecidable
from ..._ml import torch_compat as compat
from ..._ml.tracing.operators import (
    OperatorInfo,
    as_meta,
    info_of,
    layout_of,
    map_tensors,
    meta_tensors_for,
    result_layout,
    signature_key,
    tensors_in,
)
from ..._ml.tracing.releases import separate_lt_workspace
from ..._ml.tracing.tracker import Tracker
from . import scratch
from .shapes import SHAPES, check_cuda_arguments, in_cudnn_format, require_one_dtype
from .values import Values, is_small

_T = TypeVar("_T")
_META = torch.device("meta")
MAX_EVENTS = 5_000_000  # an allocation and its release are one event each
_MASKS = (torch.bool, torch.uint8)
# These return what they are given, though their schemas do not say so.
_IN_PLACE_COLLECTIVES = ("c10d::", "_c10d_functional::_wrap", "fsdp::all_gather_copy_in")

Choice = tuple[Callable[..., object], tuple[object, ...]]
"""A rule that depends on the device, and its other arguments."""
_Plan = tuple[object, bool, scratch.Scratch]
"""The layouts of an operator's result, whether it is small, and its kernel's buffers."""


class Deferred(BaseException):
    """Ends a trace so that the virtual GPU can run the workload instead.

    It is no ``Exception``, so a step's own handlers let it through.
    """


class Tracer(Tracker):
    """Traces a simulated device's allocations, working out only the shapes of large tensors.

    CPU tensors stay real. If the simulated device is itself a CPU, they count as its memory too.
    """

    def __init__(self, hardware: Device, *, generous: bool = True, defers: bool = False) -> None:
        super().__init__("meta")
        self.hardware = hardware
        self.on_cpu = hardware.kind == "cpu"
        self.cuda_rules = hardware.kind in ("cuda", "rocm")
        self.values = Values(
            generous=generous, on_guess=self._record_guess, on_count=self.note_difference
        )
        self.notes: dict[str, None] = {}
        self.choices: dict[Choice, object] = {}
        self.guesses: dict[str, int] = {}
        """Each line that read an unknown value, and how many events came before it first did."""
        self._defers = defers
        self._plans: dict[Hashable, _Plan] = {}
        self._workspaces: set[tuple[int, bool]] = set()
        self._lt_workspaces: set[tuple[int, bool]] = set()

    def choose(self, rule: Callable[..., _T], *facts: object) -> _T:
        """Return ``rule(device, *facts)``, and record the answer.

        Any card that gives the same answers can share this trace.
        """
        if (rule, facts) not in self.choices:
            self.choices[rule, facts] = rule(self.hardware, *facts)
        return cast(_T, self.choices[rule, facts])

    def note(self, text: str) -> None:
        """Add a note for the result, unless it is there already."""
        self.notes[text] = None

    def note_difference(self, cause: str) -> None:
        """Note that a card runs other code than this trace, or raise ``Deferred`` if it defers."""
        if not self.cuda_rules:
            return
        if self._defers:
            raise Deferred(cause)
        self.note(f"{cause}, which only the virtual GPU follows")

    def empty_cache(self) -> None:
        """Record a call of ``torch.cuda.empty_cache``."""
        self.allocate(0, EMPTY_CACHE)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor counts as memory of the simulated device."""
        return (tensor.is_meta or self.on_cpu) and compat.has_storage(tensor)

    def forget(self, key: int) -> None:
        """Drop the known values of a storage that was freed."""
        self.values.forget(key)

    def execute(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> object:
        """Simulate one operator. Raise ``Undecidable`` if the trace has grown too long."""
        if len(self.trace.events) > MAX_EVENTS:
            raise Undecidable(f"the step makes over {MAX_EVENTS // 2:,} allocations")
        if self.defers_to_subclasses and info.name.startswith(_IN_PLACE_COLLECTIVES):
            return info.operator(*args, **kwargs)
        device = kwargs.get("device")
        if device is not None and device.type not in ("cpu", "meta"):
            kwargs = {**kwargs, "device": (device := _META)}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        # The common case, a first argument on meta and no other device, skips the search.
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

    def _make(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Allocate an operator's result on meta, with its kernel's buffers around it."""
        layout, small, buffers = self._plan(info, args, kwargs)
        self.values.check_indices(info, args)
        has_buffers = buffers is not scratch.NONE and not self._paused
        held = [self.scratch(size) for size in buffers.before] if has_buffers else []
        result = meta_tensors_for(layout)
        for tensor in tensors_in(result)[:: -1 if buffers.results_reversed else 1]:
            self.follow(tensor)
        if has_buffers:
            held += [self.scratch(size) for size in buffers.after]
            if buffers.reduction:
                held.append(self.scratch(buffers.reduction[0], REDUCTION))
                held[-1].columns = buffers.reduction[1]
            if buffers.note:
                self.note(buffers.note)
            self._allocate_workspaces(buffers)
            for allocation in reversed(held):
                self.free(allocation)
        if small:
            self.values.follow(info, args, kwargs, result)
        return result

    def _plan(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> _Plan:
        """Check the arguments and work out what the operator allocates, once per signature."""
        key = signature_key(info, args, kwargs)
        plan = self._plans.get(key)
        if plan is None:
            require_one_dtype(info.name, args)
            if self.cuda_rules:
                check_cuda_arguments(info.name, args)
            given = self._all_meta(args)
            if info.name in SHAPES:
                layout = map_tensors(layout_of, SHAPES[info.name](*given))
            else:
                with self.paused():  # a meta kernel may make tensors of its own
                    layout = result_layout(info, given, kwargs, signature_key(info, given, kwargs))
            if self.cuda_rules and info.name in ("convolution", "convolution_backward"):
                layout = map_tensors(layout_of, in_cudnn_format(meta_tensors_for(layout), given))
            rule = scratch.RULES.get(info.name) if self.cuda_rules else None
            buffers = rule(*args) if rule else scratch.NONE
            if buffers.unless and self.choose(buffers.unless[0], *buffers.unless[1]):
                buffers = buffers.unless[2]
            plan = self._plans[key] = layout, is_small(layout), buffers
        return plan

    def _allocate_workspaces(self, buffers: scratch.Scratch) -> None:
        """Allocate the cuBLAS and cuBLASLt workspaces that this thread does not have yet."""
        # Handles are per card and thread, and backward has a thread of its own.
        handle = self.card, compat.current_graph_task() >= 0
        if buffers.blas and handle not in self._workspaces:
            self._workspaces.add(handle)
            self.scratch(0, WORKSPACE)
        if (
            buffers.fuses_bias
            and self.hardware.kind == "cuda"
            and handle not in self._lt_workspaces
        ):
            self._lt_workspaces.add(handle)
            self.scratch(separate_lt_workspace())

    def _write(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Simulate an operator that writes into one of its arguments."""
        result: object = None
        if info.in_place:
            if info.name != "copy_" and not info.is_random:
                self._plan(info, args, kwargs)  # raises if the arguments are invalid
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

    def _all_meta(self, args: tuple[object, ...]) -> tuple[object, ...]:
        """Return the arguments on meta if the device is a CPU, where host tensors are its own."""
        if not self.on_cpu:
            return args
        return _to_meta_unless_scalar(args)

    def _on_host(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Run an operator on the CPU for real, unless its result is large and for the device."""
        if not info.written and not info.reads_values and (tensors_in(args) or "device" in kwargs):
            meta_args = _to_meta_unless_scalar(args)
            to_meta = {**kwargs, "device": _META} if "device" in kwargs else kwargs
            key = signature_key(info, meta_args, to_meta)
            try:
                large = not is_small(result_layout(info, meta_args, to_meta, key))
            except NotImplementedError:
                large = False
            if large and (self.on_cpu or self._paused):
                return self._make(info, meta_args, to_meta)
            if large:
                self.note("the step makes tensors on the CPU, which do not count against the card")
        return super().execute(info, args, kwargs)

    def _to_host(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Simulate an operator from meta tensors to the CPU. Only a small result is real."""
        on_meta = {**kwargs, "device": _META}
        _, small, _ = self._plan(info, args, on_meta)
        if small:
            read = self.values.demand if info.name == "_to_copy" else _zeros_view
            return super().execute(info, map_tensors(read, args), kwargs)
        if self.on_cpu:
            return self._make(info, args, on_meta)
        with self.paused():
            return self._make(info, args, on_meta)

    def _with_values(
        self, info: OperatorInfo, args: tuple[torch.Tensor, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Simulate an operator whose result, or its shape, depends on tensor values."""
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
            result = source.new_empty(
                int(torch.broadcast_tensors(mask, _zeros_view(source))[0].sum())
            )
            self.follow(result)
            return result
        assumed = self.values.is_assumed(tensors_in(args))
        real = info.operator(*map_tensors(self.values.demand, args), **kwargs)

        def to_meta(values: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty(values.shape, dtype=values.dtype, device=_META)
            self.follow(tensor)
            self.values.assign(tensor, values, assumed=assumed)
            return tensor

        return map_tensors(to_meta, real)

    def _integer_indices(self, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Replace each mask with the positions that it selects.

        Mirrors ``expandTensors`` in ``IndexingUtils.h``.
        """
        expanded: list[torch.Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in _MASKS:
                positions = self._with_values(info_of(torch.ops.aten.nonzero.default), (index,), {})
                expanded += cast(torch.Tensor, positions).unbind(1)
            else:
                expanded.append(index)
        return expanded

    def _record_guess(self, place: str) -> None:
        if self.attribution.now()[0] != "optimizer":  # Adafactor reads norms, to scale by them
            self.guesses.setdefault(place, len(self.trace.events))


def _to_meta_unless_scalar(args: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(map_tensors(lambda tensor: as_meta(tensor) if tensor.dim() else tensor, args))


def _zeros_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return CPU zeros of the tensor's shape and dtype, backed by a single element."""
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
