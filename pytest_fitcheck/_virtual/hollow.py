"""Hollow tensors on the host: those whose values were never written, so that they take no RAM."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence

import torch

from .._core.units import GIB
from . import runtime

_FLAG = "_fitcheck_hollow"

on_first: list[Callable[[], None]] = []
"""Called before any tensor becomes hollow. With none, this process keeps no hollow tensors."""
seen = False
"""Whether any tensor has become hollow. Until then, no storage has to be looked at."""


def is_hollow(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is on the host, and its values are not real."""
    if not seen or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    return is_hollow_storage(tensor.untyped_storage())


def is_hollow_storage(storage: object) -> bool:
    """Return whether a storage belongs to hollow tensors."""
    return _FLAG in getattr(storage, "__dict__", ())


def make_hollow(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a host tensor, and every view of its storage, as having no real values."""
    global seen
    if on_first and tensor.layout is torch.strided:
        if not seen:
            seen = True
            on_first[0]()
        vars(tensor.untyped_storage())[_FLAG] = True
    return tensor


def make_real(tensor: torch.Tensor) -> None:
    """Mark a host tensor as real if it covers its storage, since real values have replaced all."""
    storage = tensor.untyped_storage()
    if tensor.nbytes == storage.nbytes():
        vars(storage).pop(_FLAG, None)


def unwritten(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor of zeros on the host whose pages take no RAM until they are written."""
    size = torch.empty_strided(shape, stride, dtype=dtype, device="meta").untyped_storage().nbytes()
    if size < GIB:
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
        runtime.clear_host(tensor.data_ptr(), size)
        return tensor
    # Linux refuses an ordinary allocation that is larger than the RAM, even if it is never used.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, tuple(shape), tuple(stride))


_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on
