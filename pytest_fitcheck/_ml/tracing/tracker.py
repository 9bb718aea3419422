"""Following every storage that operators make, from its allocation to its release."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._core import patches
from ..._core.allocator.trace import TEMPORARIES, TENSOR, TRANSFERS, Allocation, Trace
from .. import torch_compat as compat
from .attribution import Attribution
from .operators import OperatorInfo, info_of, map_tensors, predicted_bytes, tensors_in

# With a dispatch mode active, autograd takes these out of place where it would otherwise write
# into a gradient that nothing else holds: see isTensorSubclassLike in
# torch/csrc/autograd/input_buffer.cpp and in the backward formulas.
_OTHERWISE_IN_PLACE = {"add", "scatter_add", "scatter", "index_add"}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class Storage(weakref.ref[torch.UntypedStorage]):
    """A weak reference to a storage, with its entry in the trace if it is counted."""

    __slots__ = ("allocation", "category", "key")
    allocation: Allocation | None
    category: str | None
    key: int


class Tracker(compat.DispatchMode):
    """Records a trace of the storages on one type of device. Views add nothing to it.

    It cannot see what a kernel allocates and frees internally. With a ``limit``, it raises
    ``OutOfMemoryError`` before an operator would take the total over it.
    """

    def __init__(self, device_type: str, limit: int | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.attribution = Attribution(self.label)
        self.live_bytes = 0
        self.stream = self.card = 0
        """Where the next allocation goes."""
        self.refused_bytes = 0
        """The total that would have passed the limit, once an allocation has been refused."""
        self.defers_to_subclasses = False
        """Whether to let DTensors and torch's fake tensors through. The check costs time."""
        self._device_type = device_type
        self._limit = limit
        self._storages: dict[int, Storage] = {}
        self._paused = 0
        # The operand and the result of the latest operator, if autograd could have run it in place.
        self._reusable: tuple[Storage, Storage] | None = None

    def __torch_dispatch__(
        self,
        func: compat.Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),  # torch's dispatcher is untyped, and checks cost time here
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if self.defers_to_subclasses:
            if compat.shapes_only() or not hasattr(func, "tags"):
                return func(*args, **(kwargs or {}))
            if any(hasattr(kind, "__tensor_flatten__") for kind in types):
                return NotImplemented  # the DTensor then dispatches on its local tensors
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
        if info.name in _OTHERWISE_IN_PLACE:
            self._note_reusable(args[0], result)
        return result

    def execute(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Run an operator that may allocate, and record the storages of its results."""
        if self._limit is not None and not self._paused:
            fresh = info.name not in _OTHERWISE_IN_PLACE or compat.current_graph_task() < 0
            self.expect(predicted_bytes(info, args, kwargs) if fresh else 0)
        result = self.compute(info, args, kwargs)
        for tensor in tensors_in(result):
            if self.holds(tensor):
                self.follow(tensor)
        return result

    def compute(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Return an operator's result. A subclass may compute it in another way."""
        return info.operator(*args, **kwargs)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has a storage on the tracked device."""
        return tensor.device.type == self._device_type and compat.has_storage(tensor)

    def expect(self, size: int) -> None:
        """Raise ``OutOfMemoryError`` if ``size`` more bytes would pass the limit."""
        if self._limit is not None and self.live_bytes + size > self._limit:
            self.refused_bytes = self.live_bytes + size
            raise torch.OutOfMemoryError(f"out of memory: {size} more bytes would pass the cap")

    def follow(self, tensor: torch.Tensor) -> int:
        """Record a tensor's storage if it is new or has changed size, and return its id."""
        storage = tensor.untyped_storage()
        key = compat.storage_id(tensor)
        known = self._storages.get(key)
        if known is None:
            known = self._storages[key] = Storage(storage, self._released)
            known.key, known.allocation, known.category = key, None, None
            if not self._paused:
                known.allocation = self.allocate(storage.nbytes())
        elif known.allocation is not None and known.allocation.size != storage.nbytes():
            old, known.allocation = known.allocation, self.allocate(storage.nbytes())
            self.free(old)
        return key

    @contextlib.contextmanager
    def following_resizes(self) -> Iterator[None]:
        """Record calls of ``UntypedStorage.resize_`` within the context.

        FSDP frees and reallocates its gathered parameters this way, which dispatches no operator.
        """
        resize = torch.UntypedStorage.resize_

        def resized(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            self.expect(size - storage.nbytes())
            resize(storage, size)
            known = self._storages.get(compat.id_of_storage(storage))
            if known is not None and not self._paused:
                if known.allocation is not None:
                    self.free(known.allocation)
                known.allocation = self.allocate(size)
            return storage

        with patches.patched({"torch:UntypedStorage.resize_": resized}):
            yield

    def charge(self, tensor: torch.Tensor) -> None:
        """Record a tensor that was made while paused as allocated now."""
        if self.holds(tensor):
            self._charge(self._storages[self.follow(tensor)])

    def discharge(self, tensor: torch.Tensor) -> None:
        """Remove the latest allocation from the trace, if it is this tensor's."""
        known = self._storages.get(compat.storage_id(tensor))
        if known and known.allocation and self.trace.events[-1] is known.allocation:
            self.live_bytes -= self.trace.events.pop().size
            known.allocation = None

    def allocation_of(self, tensor: torch.Tensor) -> Allocation | None:
        """Return the entry of a tensor's storage in the trace, if it is counted."""
        known = self._storages.get(compat.storage_id(tensor)) if self.holds(tensor) else None
        return known.allocation if known is not None else None

    def label(self, tensor: torch.Tensor, category: str) -> None:
        """Set the category of a tensor's storage, if it is tracked."""
        tensor = compat.local_part(tensor)
        known = self._storages.get(compat.storage_id(tensor)) if self.holds(tensor) else None
        if known is not None:
            known.category = category
            if known.allocation is not None:
                known.allocation.category = category

    def label_live(self, category: str) -> None:
        """Set the category of every storage that is allocated now, except for buckets."""
        for known in list(self._storages.values()):
            if known.allocation is not None and known.allocation.category not in TRANSFERS:
                known.allocation.category = category

    def allocate(self, size: int, kind: int = TENSOR, category: str | None = None) -> Allocation:
        """Add an allocation to the trace, in the current phase and module, and return it."""
        phase, usual, module = self.attribution.now()
        allocation = Allocation(size, phase, category or usual, module, kind, self.stream)
        allocation.card = self.card
        self.trace.events.append(allocation)
        self.live_bytes += size
        return allocation

    def scratch(self, size: int, kind: int = TENSOR) -> Allocation:
        """Add an allocation for a kernel's temporary buffer to the trace, and return it."""
        return self.allocate(size, kind, TEMPORARIES)

    def free(self, allocation: Allocation) -> None:
        """Add the release of an allocation to the trace."""
        self.trace.events.append(allocation)
        self.live_bytes -= allocation.size

    def mark_last_step(self) -> None:
        """Record that the last step, over which peaks are reported, starts here."""
        self.trace.last_step = len(self.trace.events)

    @contextlib.contextmanager
    def paused(self, *, keep_survivors: bool = False) -> Iterator[None]:
        """Leave the storages made within the context out of the trace.

        With ``keep_survivors``, those still alive at its end are recorded as allocated then.
        """
        before = dict(self._storages) if keep_survivors else {}
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1
        if keep_survivors:
            for known in list(self._storages.values()):
                if before.get(known.key) is not known:
                    self._charge(known)

    @property
    def is_paused(self) -> bool:
        return self._paused > 0

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Record allocations again within a ``paused`` context."""
        paused, self._paused = self._paused, 0
        try:
            yield
        finally:
            self._paused = paused

    def finish(self) -> Trace:
        """Stop following the live storages, and return the trace without their releases."""
        self._storages.clear()
        return self.trace

    def forget(self, key: int) -> None:
        """Drop what is kept about the freed storage with this id. Subclasses override it."""

    def _charge(self, known: Storage) -> None:
        storage = known()
        if known.allocation is None and storage is not None:
            known.allocation = self.allocate(storage.nbytes(), category=known.category)

    def _note_reusable(self, operand: torch.Tensor, result: object) -> None:
        """Remember a gradient sum that autograd might have done in place without this mode."""
        if (
            compat.current_graph_task() >= 0
            and not torch.is_grad_enabled()
            and isinstance(result, torch.Tensor)
            and (operand.shape, operand.dtype) == (result.shape, result.dtype)
            and not compat.is_view(operand)
        ):
            old, new = (self._storages.get(compat.storage_id(t)) for t in (operand, result))
            self._reusable = (old, new) if old is not None and new is not None else None

    def _released(self, known: Storage) -> None:
        self._storages.pop(known.key, None)
        self.forget(known.key)
        allocation, events = known.allocation, self.trace.events
        if allocation is None:
            return
        result = self._reusable[1] if self._reusable and self._reusable[0] is known else None
        made = result.allocation if result else None
        if result and made and made in events[-3:] and made.size == allocation.size:
            # Nothing else held the operand, so without this mode it would have been reused.
            del events[len(events) - 1 - events[:-4:-1].index(made)]
            result.allocation = allocation
            self.live_bytes -= allocation.size
        else:
            self.free(allocation)


class CpuTracker(Tracker):
    """A tracker that multiplies 16-bit matrices in fp32, without counting the wider copies.

    A CPU without 16-bit instructions multiplies such matrices some fifty times slower than fp32
    ones. Both ways sum in fp32.
    """

    def compute(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        dtypes = {tensor.dtype for tensor in tensors_in(args)} if info.name in _PRODUCTS else ()
        if dtypes in ({torch.float16}, {torch.bfloat16}) and not info.written:
            product = info.operator(*map_tensors(torch.Tensor.float, args), **kwargs)
            return product.to(*dtypes)
        return info.operator(*args, **kwargs)
