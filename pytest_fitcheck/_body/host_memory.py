"""Keeping a body's large host tensors out of RAM, by leaving them unwritten.

A model is often built or loaded on the CPU first, and a virtual card would not keep its values
anyway. torch's CPU kernels are wrapped, since a dispatch mode would change what autograd allocates
on the card. Until a tensor becomes hollow, only the kernels that fill a new tensor are wrapped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .._core import patches
from .._core.units import GIB, MIB
from .._ml import torch_compat as compat
from .._ml.tracing.operators import (
    Layout,
    bytes_in,
    info_of,
    map_tensors,
    predicted_layout,
    tensors_in,
)
from .._virtual import guessing, hollow, recorder, runtime, values
from .._virtual.follower import with_tensors
from .._virtual.readers import is_unused_read
from .._virtual.replaced_kernels import power_of_number

_FILLERS = {"normal_", "uniform_", "fill_", "zero_"}
_ALLOCATORS = {"empty", "empty_strided"}
_NO_VALUES = {"set_", "resize_", "as_strided_", "is_set_to", "is_pinned", "_efficientzerotensor"}
# A test's own data stays real up to these sizes: one tensor, and all that a test fills.
_MAX_FILL_BYTES, _FILL_BUDGET = 128 * MIB, 512 * MIB
_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may have no storage
_LARGE = values.MAX_FLOAT_BYTES
_NOTE = b"large tensors on the host, which were left unwritten"


@functools.cache
def install() -> None:
    """Wrap the kernels that make and fill host tensors, and all others once one is hollow."""
    hollow.on_first.append(lambda: _wrap_kernels(lambda name: name not in _FILLERS | _ALLOCATORS))
    _wrap_kernels(lambda name: name in _FILLERS | _ALLOCATORS)
    for target in ("torch:Tensor.tolist", "torch:Tensor.numpy"):
        patches.patch(target, _noting_hollow_reads(patches.original(target)))


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a hollow tensor that stands for a weight.

    A small one is computed with on the host, so it gets the values of a freshly made model.
    """
    strides = torch.empty(shape, device="meta").stride()
    with compat.below_autograd():
        tensor = hollow.unwritten(shape, strides, dtype)
        if tensor.nbytes <= _LARGE and dtype.is_floating_point:
            numbers = torch.ones(shape, device="cpu")
            if len(shape) > 1:  # the others are mostly scales and variances
                numbers.normal_(0, 0.02, generator=torch.Generator().manual_seed(numbers.numel()))
            tensor.copy_(numbers)
    return hollow.make_hollow(tensor)


def _noting_hollow_reads(method: Callable[..., object]) -> Callable[..., object]:
    """Wrap a method that hands a tensor's values to Python without calling a kernel."""

    @functools.wraps(method)
    def read(tensor: Tensor, *args: object, **kwargs: object) -> object:
        if (
            not torch.compiler.is_compiling()
            and type(tensor) in _PLAIN
            and hollow.is_hollow(tensor)
        ):
            _fill_with_guess(tensor)
        return method(tensor, *args, **kwargs)

    return read


def _fill_with_guess(tensor: Tensor) -> None:
    """Give a large hollow tensor the guess for its elements, as far as the RAM's budget goes."""
    if is_unused_read():
        return
    runtime.note_uncertain_read()
    state = recorder.current
    has_room = tensor.nbytes <= _MAX_FILL_BYTES and state.filled_bytes < _FILL_BUDGET
    if tensor.nbytes > _LARGE and has_room and all(tensor.stride()):
        state.filled_bytes += tensor.nbytes
        with compat.below_autograd(), runtime.following():
            value = guessing.truth() if tensor.dtype == torch.bool else guessing.elements(tensor)
            tensor.detach().copy_(torch.as_tensor(value, device="cpu"))


def _wrap_kernels(wanted: Callable[[str], bool]) -> None:
    for operator in compat.operators_for("CPU"):
        name = operator.__name__.partition(".")[0]
        has_values = operator.namespace == "aten" and name not in _NO_VALUES
        if has_values and wanted(name) and not info_of(operator).is_view:
            compat.override_kernel(operator, "CPU", functools.partial(_wrap, operator))


def _wrap(operator: compat.Operator, kernel: Callable[..., object]) -> Callable[..., object]:
    if operator in (torch.ops.aten.pow.Scalar, torch.ops.aten.pow.Scalar_out):
        kernel = power_of_number
    wrapped = _HostKernel(operator, kernel)

    def run(keys: object, *args: object, **kwargs: object) -> object:
        with compat.without_torch_function():
            return wrapped.run(keys, args, kwargs)

    compat.hide_from_dynamo(run)
    return run


class _HostKernel:
    """Runs one operator on the CPU, unless it would work on large hollow tensors."""

    def __init__(self, operator: compat.Operator, kernel: Callable[..., object]) -> None:
        self._info, self._kernel = info_of(operator), kernel
        arguments = compat.schema(operator).arguments
        self._positions = [i for i, each in enumerate(arguments) if str(each.type) == "Tensor"]

    def run(self, keys: object, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if runtime.thread.following:
            return self._launch(keys, kwargs, args)
        name, launch = self._info.name, functools.partial(self._launch, keys, kwargs)
        if name in _ALLOCATORS:
            return self._allocate(launch, args, kwargs)
        if name in _FILLERS:
            return _fill(launch, args)
        tensors = tensors_in([*args[name == "copy_" :], *kwargs.values()])
        if not any(map(hollow.is_hollow, tensors)):
            result = launch(args)
            if name == "copy_" and isinstance(result, Tensor) and hollow.is_hollow(result):
                hollow.make_real(result)
            return result
        with compat.below_autograd():
            if self._info.reads_values and not (name == "index" and _has_no_mask(args[1])):
                return self._read(launch, args)
            result = self._without_values(args, kwargs, tensors)
            result = launch(args) if result is None else result
        for tensor in (*tensors_in(result), *self._info.written_tensors(args, kwargs)):
            if tensor.is_cpu:
                hollow.make_hollow(tensor)
        return None if self._info.returns_nothing else result

    def _launch(self, keys: object, kwargs: Mapping[str, object], args: Sequence[object]) -> object:
        args = with_tensors(args, self._positions)
        # This holds the GIL, which another thread's operator would need.
        return compat.in_one_thread(self._kernel, keys, *args, **kwargs)

    def _allocate(
        self, launch: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        shape = args[0]
        if isinstance(shape, Sequence) and math.prod(shape) >= GIB and not kwargs.get("pin_memory"):
            layout = predicted_layout(self._info, args, kwargs)
            if isinstance(layout, Layout):
                return hollow.unwritten(layout.shape, layout.stride, layout.dtype)
        return launch(args)

    def _without_values(
        self, args: Sequence[object], kwargs: Mapping[str, object], tensors: list[Tensor]
    ) -> object:
        """Return the result of a large operator, uncomputed. Return ``None`` to compute it."""
        if written := self._info.written_tensors(args, kwargs):
            if max(tensor.nbytes for tensor in written) <= _LARGE:
                return None
            return written[0] if len(written) == 1 else tuple(written)
        layouts = predicted_layout(self._info, args, kwargs)
        largest = max(bytes_in(layouts), *(tensor.nbytes for tensor in tensors))
        return _tensors_for(layouts) if layouts is not None and largest > _LARGE else None

    def _read(self, launch: Callable[..., object], args: Sequence[object]) -> object:
        """Run an operator that hands values to the program, or sizes its result by them."""
        if runtime.thread.computing:
            return launch(args)
        (first, *_), name = tensors_in(args), self._info.name
        if name == "_local_scalar_dense" and first.dtype != torch.bool:
            return type(launch(args))(guessing.number(first))  # type: ignore[call-arg]
        if name.startswith(("_unique", "unique", "bincount")) and first.nbytes > _LARGE:
            _fill_with_guess(first)
            with runtime.following():
                return map_tensors(hollow.make_hollow, launch(args))
        is_yes_or_no = name in ("_local_scalar_dense", "equal", "allclose")
        guess = guessing.truth(sets_size=not is_yes_or_no)

        def guessed(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.bool or not hollow.is_hollow(tensor):
                return tensor
            return torch.full((), guess, device="cpu").expand(tensor.shape)

        if name in ("equal", "allclose"):
            return guess
        result = launch(map_tensors(guessed, args))
        for tensor in tensors_in(result):
            hollow.make_hollow(tensor)
        return result


def _fill(launch: Callable[..., object], args: Sequence[object]) -> object:
    """Fill a tensor, or make it hollow if it is too large for that."""
    tensor = args[0]
    assert isinstance(tensor, Tensor)
    size = tensor.nbytes if tensor.layout is torch.strided else 0
    if size > _LARGE:
        recorder.current.filled_bytes += size
        over_budget = recorder.current.filled_bytes > _FILL_BUDGET
        if size > _MAX_FILL_BYTES or over_budget or hollow.is_hollow(tensor):
            if tensor.is_contiguous():
                runtime.clear_host(tensor.data_ptr(), size)
            runtime.report(b"unwritten", _NOTE)
            return hollow.make_hollow(tensor)
    return launch(args)


def _has_no_mask(indices: object) -> bool:
    return all(index.itemsize > 1 for index in tensors_in(indices))


def _tensors_for(layouts: object) -> object:
    if isinstance(layouts, Layout):
        return hollow.unwritten(layouts.shape, layouts.stride, layouts.dtype)
    if isinstance(layouts, list | tuple):
        return type(layouts)(map(_tensors_for, layouts))
    return layouts
