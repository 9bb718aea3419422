"""Measuring a test's own memory, in the pytest process, without changing what the test does."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol
from unittest import mock

import torch

from . import private
from .operators import tensors_in

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Meter(Protocol):
    def running(self) -> contextlib.AbstractContextManager[Any]: ...

    def restart(self) -> None:
        """Measure the peak from what is live now."""

    def peak(self) -> int:
        """The most that was held on one device, over what was live at the restart."""

    def live(self) -> int: ...

    def resident(self) -> dict[int, int]:
        """What this process keeps from others, on each device by index."""


def meter_for(device_type: str, context_bytes: int) -> Meter:
    if device_type in ("cuda", "xpu"):
        return CounterMeter(getattr(torch, device_type), device_type, context_bytes)
    return TensorMeter(device_type)


class TensorMeter(private.PassiveMode):
    """For devices with no counters: the storages that operators return, in this thread."""

    def __init__(self, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type = device_type
        self._storages: dict[int, weakref.ref[Any]] = {}
        self._live = self._base = self._peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:
            # torch hands a mode its wrapped numbers bare, as while tracing, and then refuses them.
            wanted = (str(argument.type) for argument in private.schema(func).arguments)
            wrapped = [
                _wrapped(value) if kind == "Tensor" else value
                for value, kind in zip(args, wanted, strict=False)
            ]
            if all(new is old for new, old in zip(wrapped, args, strict=True)):
                raise
            result = func(*wrapped, **(kwargs or {}))
        for tensor in filter(self._counts, tensors_in(result)):
            key = private.storage_id(tensor)
            if key in self._storages:
                continue
            given = (private.storage_id(t) for t in tensors_in(args) if self._counts(t))
            if func is torch.ops.aten.lift_fresh.default or key not in given:
                storage = tensor.untyped_storage()
                released = functools.partial(self._released, key, storage.nbytes())
                self._storages[key] = weakref.ref(storage, released)
                self._live += storage.nbytes()
                self._peak = max(self._peak, self._live)
        return result

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return self

    def restart(self) -> None:
        self._base = self._peak = self._live

    def peak(self) -> int:
        return self._peak - self._base

    def live(self) -> int:
        return self._live

    def resident(self) -> dict[int, int]:
        return {0: self._live}

    def _counts(self, tensor: torch.Tensor) -> bool:
        plain = type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter)
        return plain and tensor.device.type == self._device_type and private.has_storage(tensor)

    def _released(self, key: int, size: int, reference: Any) -> None:
        self._storages.pop(key, None)
        self._live -= size


def _wrapped(value: Any) -> Any:
    return torch.tensor(value, dtype=_NUMBERS[type(value)]) if type(value) in _NUMBERS else value


class CounterMeter:
    """Reads torch's peak counters, also just before a test resets them. It starts no device."""

    def __init__(self, backend: Any, device_type: str, context_bytes: int) -> None:
        self._backend = backend
        self._device_type = device_type
        self._context_bytes = context_bytes
        self._base: dict[int, int] = {}
        self._peak = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def reading_first(reset: Any) -> Any:
            return lambda *args, **kwargs: (self.peak(), reset(*args, **kwargs))[1]

        with contextlib.ExitStack() as stack:
            for owner, name in private.peak_resets(self._device_type):
                stack.enter_context(
                    mock.patch.object(owner, name, reading_first(getattr(owner, name)))
                )
            yield

    def restart(self) -> None:
        self._base = self._read("memory_allocated")
        for index, reserved in self._read("memory_reserved").items():
            if reserved or self._backend.max_memory_allocated(index):
                self._backend.reset_peak_memory_stats(index)
        self._peak = 0

    def peak(self) -> int:
        for index, size in self._read("max_memory_allocated").items():
            self._peak = max(self._peak, size - self._base.get(index, 0))
        return self._peak

    def live(self) -> int:
        return sum(self._read("memory_allocated").values())

    def resident(self) -> dict[int, int]:
        used = self._read("max_memory_reserved")
        reserved = self._read("memory_reserved")
        return {
            index: size + self._context_bytes for index, size in reserved.items() if used[index]
        }

    def _read(self, counter: str) -> dict[int, int]:
        count = self._backend.device_count() if self._backend.is_initialized() else 0
        return {index: getattr(self._backend, counter)(index) for index in range(count)}
