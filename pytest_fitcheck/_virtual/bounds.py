"""The least and the most that an integer tensor can hold, where its values are not known.

A count or an index that the program reads is guessed at both ends, so that the passes enclose
what any values would need. An operator with no rule here gives no bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from .._ml.tracing.operators import storage_address, tensors_in
from . import recorder, runtime, values

Bounds = tuple[int, int]
_Arguments = Sequence[object]
_ON_HOST = "_fitcheck_bounds"

# Their first result holds some of their first argument's elements.
_SELECTING = {"index", "index_select", "gather", "take", "masked_select", "flip", "roll", "all"}
_SELECTING |= {"max", "min", "amax", "amin", "median", "mode", "kthvalue", "sort", "topk", "any"}
_SELECTING |= {"aminmax"}  # and so does its second
_CHOOSING_ONE = {"argmax", "argmin", "max", "min", "median", "mode", "kthvalue"}
# Each of these is monotonic in each argument, so its extremes lie at the corners.
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "maximum": max,
    "minimum": min,
    "clamp_min": max,
    "clamp_max": min,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
}


def of(value: object) -> Bounds | None:
    """Return the bounds of a whole number or of a tensor's elements, if there are any."""
    if isinstance(value, int):
        return value, value
    if not isinstance(value, Tensor) or not is_whole(value) or not value.numel():
        return None
    if values.state_of(value) >= runtime.INEXACT and values.is_small(value):
        known = values.on_host(value).long()
        return int(known.min()), int(known.max())
    if value.is_cuda:
        dtype, found = recorder.current.bounds.get(storage_address(value), (None, None))
    else:
        dtype, found = vars(value.untyped_storage()).get(_ON_HOST, (None, None))
    if found and dtype == value.dtype:
        return found
    return (0, 1) if value.dtype == torch.bool else None


def is_whole(tensor: Tensor) -> bool:
    """Return whether a tensor holds plain integers or truth values."""
    is_plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return is_plain and not (tensor.is_floating_point() or tensor.is_complex())


def follow(name: str, args: _Arguments, options: dict[str, object], outputs: list[Tensor]) -> None:
    """Note the bounds of an operator's results. Its arguments must still have their states."""
    for position, output in enumerate(outputs):
        if is_whole(output) and output.is_cuda and output.numel():
            plain = options.get("alpha", 1) == 1
            _note(
                output, _result(name.removesuffix("_"), args, output, position) if plain else None
            )


def carry_to_host(source: Tensor, copy: Tensor) -> None:
    """Give a hollow copy on the host the bounds of the tensor that it was copied from."""
    if copy.layout is torch.strided:
        vars(copy.untyped_storage())[_ON_HOST] = source.dtype, of(source)


def forget(tensor: Tensor) -> None:
    """Drop the bounds of all that shares a tensor's storage."""
    if recorder.current.bounds and is_whole(tensor):
        recorder.current.bounds.pop(storage_address(tensor), None)


def _note(tensor: Tensor, found: Bounds | None) -> None:
    table, address = recorder.current.bounds, storage_address(tensor)
    dtype, before = table.pop(address, (None, None))
    if found and tensor.nbytes < tensor.untyped_storage().nbytes():  # the rest keeps its values
        found = _union([found, before if dtype == tensor.dtype else None])
    limits = (0, 1) if tensor.dtype == torch.bool else _limits(tensor.dtype)
    if found and limits[0] <= found[0] <= found[1] <= limits[1]:  # else it may have wrapped around
        table[address] = tensor.dtype, (int(found[0]), int(found[1]))


def _result(name: str, args: _Arguments, output: Tensor, position: int) -> Bounds | None:
    first, second, third = (*args, None, None, None)[:3]
    if name in ("fill", "copy"):
        return of(second)
    if name == "zero":
        return 0, 0
    if name == "random" and isinstance(second, int):
        return (second, third - 1) if isinstance(third, int) else (0, second - 1)
    if name == "arange" and isinstance(first, int) and isinstance(second, int):
        return min(first, second), max(first, second)
    if name in ("cat", "where"):
        return _union([of(part) for part in tensors_in(first if name == "cat" else args[1:])])
    if not isinstance(first, Tensor):
        return None
    each = first.numel() // output.numel()  # how many elements a reduction takes for each result
    if name in _CHOOSING_ONE and (position or name.startswith("arg")):
        return 0, each - 1
    if name in ("sort", "topk") and position:
        dim = third if name == "topk" else second
        return 0, (first.shape[dim if isinstance(dim, int) else -1] if first.dim() else 1) - 1
    if name in _SELECTING:
        return of(first)
    if name in ("count_nonzero", "bincount", "histc"):
        return 0, each if name == "count_nonzero" else first.numel()
    if name == "sum":
        return _corners(_ARITHMETIC["mul"], of(first), (each, each))
    if name == "cumsum" and isinstance(second, int) and first.dim():
        return _corners(_ARITHMETIC["mul"], of(first), (1, first.shape[second]))
    if name == "masked_fill":
        return _union([of(first), of(third)])
    if name == "clamp":
        return _clamped(of(first), second, third)
    if name in ("remainder", "floor_divide") and (by := of(second)) and by[0] > 0:
        return (0, by[1] - 1) if name == "remainder" else _corners(int.__floordiv__, of(first), by)
    if name in _ARITHMETIC and is_whole(first):
        return _corners(_ARITHMETIC[name], of(first), of(second))
    return None


def _corners(
    function: Callable[[int, int], int], one: Bounds | None, other: Bounds | None
) -> Bounds | None:
    results = [function(*pair) for pair in product(one or (), other or ())]
    return (min(results), max(results)) if results else None


def _clamped(found: Bounds | None, least: object, most: object) -> Bounds | None:
    ends: list[float] = [*(found or (-math.inf, math.inf))]
    for function, limit in ((max, least), (min, most)):
        if isinstance(limit, int):
            ends = [function(end, limit) for end in ends]
        elif limit is not None:
            return None
    return (int(ends[0]), int(ends[1])) if all(map(math.isfinite, ends)) else None


def _union(parts: list[Bounds | None]) -> Bounds | None:
    ends = [end for part in parts if part for end in part]
    return (min(ends), max(ends)) if parts and all(parts) else None


def _limits(dtype: torch.dtype) -> Bounds:
    info = torch.iinfo(dtype)
    return info.min, info.max
