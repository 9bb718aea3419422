"""Following every storage that operators make, from its allocation to its release."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from .. import _torch_compat as compat
from .._allocator.trace import TEMPORARIES, TENSOR, WEIGHTS, Allocation, Trace
from .attribution import Attribution
from .operators import OperatorInfo, info_of, map_tensors, predicted_bytes, tensors_in

# With a dispatch mode active, autograd takes these out of place where it would otherwise write
# into a gradient that nothing else holds: see isTensorSubclassLike in
# torch/csrc/autograd/input_buffer.cpp and in the backward formulas.
_OTHERWISE_IN_PLACE = {"add", "scatter_add", "scatter", "index_add"}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class _Storage(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("allocation", "category", "key")
    allocation: Allocation | None
    category: str | None
    key: int


class Tracker(compat.DispatchMode):
    """Records a trace of the storages on one type of device. Views count once.

    It cannot see what a kernel allocates and frees within itself. With a ``limit``, it raises
    ``OutOfMemoryError`` before an operator would take the total over it.
    """

    def __init__(self, device_type: str, limit: int | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.attribution = Attribution(self.label)
        self.live_bytes = 0
        self.refused_bytes = 0
        """The total that the limit turned down."""
        self.passes_on = False
        """Whether to look out for DTensors and for torch's own fake tensors, which costs time."""
        self._device_type = device_type
        self._limit = limit
        self._storages: dict[int, _Storage] = {}
        self._paused = 0
        self._reusable: tuple[_Storage, _Storage] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.passes_on:
            if compat.shapes_only() or not hasattr(func, "tags"):
                return func(*args, **(kwargs or {}))
            if any(hasattr(kind, "__tensor_flatten__") for kind in types):
                return NotImplemented  # a DTensor comes back with its local operators
        info = info_of(func)
        self._reusable = None
        if info.decomposition is not None:  # only under inference_mode
            with self:
                return info.decomposition(*args, **(kwargs or {}))
        if info.is_view:
            if info.name == "lift_fresh" and self.holds(args[0]):  # made from Python data
                self.follow(args[0])
            return func(*args, **kwargs) if kwargs else func(*args)
        result = self.execute(info, args, kwargs or {})
        if info.name in _OTHERWISE_IN_PLACE and self._accumulates(args, result):
            old, new = (self._storages.get(compat.storage_id(t)) for t in (args[0], result))
            self._reusable = (old, new) if old is not None and new is not None else None
        return result

    def execute(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that may allocate, and follow what it made."""
        if self._limit is not None and not self._paused:
            fresh = info.name not in _OTHERWISE_IN_PLACE or compat.current_graph_task() < 0
            self.expect(predicted_bytes(info, args, kwargs) if fresh else 0)
        result = self.compute(info, args, kwargs)
        for tensor in tensors_in(result):
            if self.holds(tensor):
                self.follow(tensor)
        return result

    def compute(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        return info.operator(*args, **kwargs)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._device_type and compat.has_storage(tensor)

    def expect(self, size: int) -> None:
        if self._limit is not None and self.live_bytes + size > self._limit:
            self.refused_bytes = self.live_bytes + size
            raise torch.OutOfMemoryError(f"out of memory: {size} more bytes would pass the cap")

    def follow(self, tensor: torch.Tensor) -> int:
        """Note a tensor's storage, charging it if it is new or has grown. Returns its id."""
        storage = tensor.untyped_storage()
        key = compat.storage_id(tensor)
        known = self._storages.get(key)
        if known is None:
            known = self._storages[key] = _Storage(storage, self._released)
            known.key, known.allocation, known.category = key, None, None
            if not self._paused:
                known.allocation = self.allocate(storage.nbytes())
        elif known.allocation is not None and known.allocation.size != storage.nbytes():
            old, known.allocation = known.allocation, self.allocate(storage.nbytes())
            self.free(old)
        return key

    @contextlib.contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees and regains its gathered parameters without an operator."""
        resize = torch.UntypedStorage.resize_

        def resized(storage: Any, size: int) -> Any:
            self.expect(size - storage.nbytes())
            resize(storage, size)
            known = self._storages.get(compat.id_of_storage(storage))
            if known is not None and not self._paused:
                if known.allocation is not None:
                    self.free(known.allocation)
                known.allocation = self.allocate(size, category=WEIGHTS)
            return storage

        with mock.patch.object(torch.UntypedStorage, "resize_", resized):
            yield

    def charge(self, tensor: torch.Tensor) -> None:
        """Count a tensor that was made while paused as arriving on the device now."""
        if self.holds(tensor):
            self._charge(self._storages[self.follow(tensor)])

    def discharge(self, tensor: torch.Tensor) -> None:
        """Strike the latest allocation from the trace, if it is this tensor's."""
        known = self._storages.get(compat.storage_id(tensor))
        if known and known.allocation and self.trace.events[-1] is known.allocation:
            self.live_bytes -= self.trace.events.pop().size
            known.allocation = None

    def label(self, tensor: torch.Tensor, category: str) -> None:
        tensor = compat.local_part(tensor)
        known = self._storages.get(compat.storage_id(tensor)) if self.holds(tensor) else None
        if known is not None:
            known.category = category
            if known.allocation is not None:
                known.allocation.category = category

    def label_live(self, category: str) -> None:
        for known in list(self._storages.values()):
            if known.allocation is not None:
                known.allocation.category = category

    def allocate(self, size: int, kind: int = TENSOR, category: str | None = None) -> Allocation:
        phase, usual, module = self.attribution.now()
        allocation = Allocation(size, phase, category or usual, module, kind)
        self.trace.events.append(allocation)
        self.live_bytes += size
        return allocation

    def scratch(self, size: int, kind: int = TENSOR) -> Allocation:
        return self.allocate(size, kind, TEMPORARIES)

    def free(self, allocation: Allocation) -> None:
        self.trace.events.append(allocation)
        self.live_bytes -= allocation.size

    def mark_last_step(self) -> None:
        self.trace.last_step = len(self.trace.events)

    @contextlib.contextmanager
    def paused(self, *, keep_survivors: bool = False) -> Iterator[None]:
        """Leave what is made here uncharged: for good, or until the context ends."""
        before = dict(self._storages) if keep_survivors else {}
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1
        for known in list(self._storages.values()) if keep_survivors else ():
            if before.get(known.key) is not known:
                self._charge(known)

    @property
    def is_paused(self) -> bool:
        return self._paused > 0

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        paused, self._paused = self._paused, 0
        try:
            yield
        finally:
            self._paused = paused

    def finish(self) -> Trace:
        """The trace so far. Later releases are not part of it."""
        self._storages.clear()
        return self.trace

    def forget(self, key: int) -> None:
        """Called when the storage with this id is gone."""

    def _charge(self, known: _Storage) -> None:
        storage = known()
        if known.allocation is None and storage is not None:
            known.allocation = self.allocate(storage.nbytes(), category=known.category)

    def _accumulates(self, args: Any, result: torch.Tensor) -> bool:
        old = args[0]
        return (
            compat.current_graph_task() >= 0
            and not torch.is_grad_enabled()
            and (old.shape, old.dtype) == (result.shape, result.dtype)
            and not compat.is_view(old)
        )

    def _released(self, known: Any) -> None:
        self._storages.pop(known.key, None)
        self.forget(known.key)
        allocation, events = known.allocation, self.trace.events
        if allocation is None:
            return
        heir = self._reusable[1] if self._reusable and self._reusable[0] is known else None
        if heir and heir.allocation in events[-3:] and heir.allocation.size == allocation.size:
            # Nothing else held the operand, so without this mode it would have been reused.
            del events[len(events) - 1 - events[:-4:-1].index(heir.allocation)]
            heir.allocation = allocation
            self.live_bytes -= allocation.size
        else:
            self.free(allocation)


class CpuTracker(Tracker):
    """A CPU without 16-bit instructions multiplies such matrices some fifty times slower than
    fp32 ones. Both ways sum in fp32, so the dry run widens the operands within the kernel."""

    def compute(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        dtypes = {tensor.dtype for tensor in tensors_in(args)} if info.name in _PRODUCTS else ()
        if dtypes in ({torch.float16}, {torch.bfloat16}) and not info.written:
            return info.operator(*map_tensors(torch.Tensor.float, args), **kwargs).to(args[0].dtype)
        return info.operator(*args, **kwargs)
