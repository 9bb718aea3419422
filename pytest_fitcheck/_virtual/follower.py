"""Running one operator's kernel, and then settling what its results hold."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core.findings import listed_lines
from .._ml import torch_compat as compat
from .._ml.tracing.guesses import calling_line
from .._ml.tracing.operators import info_of, tensors_in
from . import bounds, card_reads, guessing, hollow, host_kernels, recorder, runtime, values
from .assumptions import HAS_ASSUMPTION, MAY_ASSERT, assume_result, would_assert
from .equivalents import EQUIVALENTS, UNREAD
from .readers import note_read
from .runtime import ASSUMED, INEXACT, UNKNOWN, UNWRITTEN, thread

Arguments = Sequence[object]
Keywords = dict[str, object]
Kernel = Callable[..., object]

_NO_VALUES = {"record_stream", "is_set_to", "_efficientzerotensor", "is_pinned", "_pin_memory"}
_ALLOCATORS = {"empty", "empty_strided"}
# These replace their first argument without reading it.
_OVERWRITERS = {"copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_"}
# These only move or repeat numbers, so a card gives the same bits even for floats.
_EXACT = {*_OVERWRITERS, "cat", "index", "index_select", "gather", "flip", "where", "masked_fill_"}
# Their host code reads no value that it has computed, so the operators within need no following.
_COVERING = ("_scaled_dot_product_", "index_select", "nll_loss_")
_RUNNING_STATISTICS = ("running_mean", "running_var")
# These outputs say whether a kernel met a singular matrix or an overflow. It is assumed not to.
_FAILURE_FLAGS = ("info", "found_inf")
CPU_ERRORS = (RuntimeError, IndexError, TypeError, ValueError)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def with_tensors(args: Arguments, positions: Sequence[int]) -> Arguments:
    """Wrap the numbers at these positions in tensors. torch had, but they reach Python bare."""
    for index in positions:
        if index < len(args) and type(number := args[index]) in _NUMBERS:
            other = next((each for each in args if isinstance(each, Tensor)), None)
            dtype, is_one = (None, False) if other is None else (other.dtype, not other.dim())
            tensor = _as_tensor(number, repr(number), dtype, is_one, torch.get_default_dtype())
            args = (*args[:index], tensor, *args[index + 1 :])
    return args


@functools.lru_cache(maxsize=1024)
def _as_tensor(
    number: complex, text: str, beside: torch.dtype | None, is_one: bool, usual: torch.dtype
) -> Tensor:
    """Return a number in the type that it takes ``beside`` a tensor, which may have one element.

    ``text`` and ``usual`` are for the cache: 0.0 equals -0.0, and the default type may change.
    """
    with compat.below_autograd():
        exact = torch.tensor(number, dtype=_NUMBERS[type(number)], device="cpu")
        if beside is None:
            return exact
        other = torch.empty(() if is_one else (1,), dtype=beside, device="cpu")
        return exact.to(torch.result_type(other, number))


class Follower:
    """Runs one operator's kernel, and then settles what its results hold."""

    def __init__(self, operator: compat.Operator, kernel: Kernel) -> None:
        schema, info = compat.schema(operator), info_of(operator)
        self._info, self.name, self._kernel = info, info.name, kernel
        self._names = [argument.name for argument in schema.arguments]
        self._tensor_positions = [
            index for index, each in enumerate(schema.arguments) if str(each.type) == "Tensor"
        ]
        overwrites = info.name in _OVERWRITERS or (info.is_random and info.in_place)
        self._first_read = int(overwrites)
        has_equivalent = info.name in EQUIVALENTS
        self._unread = {
            at for at, name in enumerate(self._names) if has_equivalent and name in UNREAD
        }
        self._outs = {argument.name for argument in schema.arguments if argument.is_out}
        self._updates_statistics = "running_mean" in self._names and "backward" not in info.name
        results = [result.name for result in schema.returns]
        self._flags = [name for name in _FAILURE_FLAGS if name in (*results, *self._names)]
        self._result_names = results
        self._is_extension = "::" in info.name
        self._may_assert = info.name.removesuffix("_") in MAY_ASSERT
        self._fact = b"" if info.is_view else card_reads.fact_used_by(operator, info.name)
        self._is_exact, self._takes_numbers = info.name in _EXACT, compat.takes_numbers(operator)
        self._covers = info.name.startswith(_COVERING) and not info.written
        self.run = self._choose_method()

    def _choose_method(self) -> Callable[[object, Arguments, Keywords], object]:
        name = self.name
        if name in _ALLOCATORS:
            return self._allocate
        if name == "_cudnn_rnn_flatten_weight":  # it only calls other operators
            return lambda keys, args, kwargs: self._kernel(keys, *args, **kwargs)
        if name == "resize_":
            return self._resize
        if name in _NO_VALUES or self._info.is_view or name in ("set_", "as_strided_"):
            return self._launch
        return {"_local_scalar_dense": self._read, "copy_": self._copy}.get(name, self._follow)

    def _launch(self, keys: object, args: Arguments, kwargs: Keywords) -> object:
        flags = thread.flags
        flags.in_operator += 1
        try:
            result = self._kernel(keys, *with_tensors(args, self._tensor_positions), **kwargs)
            if fact := self._fact(args, result) if callable(self._fact) else self._fact:
                runtime.report(b"used", fact)
            if flags.wants_workspace and flags.in_operator == 1:
                flags.wants_workspace = 0
                _take_workspace(self.name, tensors_in([args, result]))
            return result
        except torch.OutOfMemoryError:
            raise
        except Exception:  # another card may have the kernel
            runtime.report(b"used", b"capability" if self._fact == b"" else b"chip")
            raise
        finally:
            flags.in_operator -= 1

    def _allocate(self, keys: object, args: Arguments, kwargs: Keywords) -> object:
        tensor = self._kernel(keys, *args, **kwargs)
        return tensor if thread.is_covered else unwritten(tensor)

    def _resize(self, keys: object, args: Arguments, kwargs: Keywords) -> object:
        (tensor,) = tensors_in(args[:1])
        start, size, state = tensor.data_ptr(), values.span(tensor), values.state_of(tensor)
        result = self._kernel(keys, *args, **kwargs)
        if tensor.data_ptr() != start and (added := values.span(tensor) - size) > 0:
            # Any bytes will do after real ones. all_gather_object pads its pickles this way.
            pads = size and state >= ASSUMED and not thread.flags.in_operator
            if pads and values.is_small(tensor):
                ctypes.memset(tensor.data_ptr() + size, 0, added)
                runtime.mark(tensor.data_ptr() + size, added, state)
            else:
                runtime.mark(tensor.data_ptr() + size, added, UNKNOWN)
        return result

    def _read(self, keys: object, args: Arguments, kwargs: Keywords) -> object:
        """Run an operator that hands its last tensor's values to the program."""
        launch = functools.partial(self._launch_computed, keys, args, kwargs)
        return guessing.read(tensors_in(args)[-1], launch)

    def _copy(self, keys: object, args: Arguments, kwargs: Keywords) -> object:
        target, source = tensors_in(args[:2])
        if not target.is_cpu:
            return self._follow(keys, args, kwargs)
        if not values.is_small(source) and source.nbytes > values.MAX_FLOAT_BYTES:
            bounds.carry_to_host(source, hollow.make_hollow(target))
        return self._read(keys, args, kwargs)

    def _launch_computed(
        self, keys: object, args: Arguments, kwargs: Keywords, covers: bool = False
    ) -> object:
        """Launch a kernel whose own reads cannot change what the program gets.

        If it ``covers`` the operators within it, those are not followed.
        """
        outer = thread.computing, thread.is_covered
        thread.computing, thread.is_covered = True, thread.is_covered or covers
        try:
            return self._launch(keys, args, kwargs)
        finally:
            thread.computing, thread.is_covered = outer

    def _follow(self, keys: object, args: Arguments, kwargs: Keywords) -> object:
        if thread.is_covered:
            return self._launch(keys, args, kwargs)
        read = tensors_in(args[self._first_read :])
        if self._unread:
            read = tensors_in([each for at, each in enumerate(args) if at not in self._unread])
        if kwargs:
            read += tensors_in([value for key, value in kwargs.items() if key not in self._outs])
        written = self._written(args, kwargs)
        states = _states(read, written)
        state = min(states, default=runtime.REAL)
        asserts = False
        if self._may_assert:
            with compat.below_autograd():
                asserts = would_assert(self.name.removesuffix("_"), args)
        if state >= ASSUMED and not asserts and all(map(values.is_small, [*read, *written])):
            if self._info.reads_values and state <= INEXACT:
                self._demand_sizes(args)
            return self._launch_and_compute(keys, args, kwargs, written, state)
        result = self._launch(keys, args, kwargs)
        if self.name == "torchvision::nms" and isinstance(result, Tensor):
            result = _kept_boxes(result, len(read[0]))
        self._settle_unknown(args, kwargs, result, written, states)
        if asserts:
            recorder.current.device_assert = f"{self.name}, at {listed_lines([calling_line()])}"
            runtime.device_assert()
        return result

    def _settle_unknown(
        self,
        args: Arguments,
        kwargs: Keywords,
        result: object,
        written: list[Tensor],
        states: list[int],
    ) -> None:
        """Mark results that were not computed, with all that can still be said of them."""
        outputs = [t for t in written or tensors_in(result) if values.is_dense_on_card(t)]
        if self._updates_statistics:
            outputs += tensors_in(result)
        self._follow_bounds(args, kwargs, outputs)
        for tensor in outputs:
            runtime.mark(tensor.data_ptr(), values.span(tensor), UNKNOWN)
        if self._flags or (
            self.name in HAS_ASSUMPTION and outputs and _may_assume(outputs, states)
        ):
            with compat.below_autograd():
                self._assume(args, kwargs, result, outputs, states)

    def _demand_sizes(self, args: Arguments) -> None:
        """Log a read of the tensors by whose values an operator sizes its result."""
        tensors = tensors_in(args)
        if self.name in ("index", "masked_select"):
            tensors = [tensor for tensor in tensors[1:] if tensor.itemsize == 1]
        elif self.name not in ("bincount", "repeat_interleave"):
            return
        with compat.below_autograd():
            for tensor in tensors[: 1 if self.name == "bincount" else None]:
                guessing.demand(tensor, sets_size=True)

    def _follow_bounds(self, args: Arguments, kwargs: Keywords, outputs: list[Tensor]) -> None:
        if outputs and not outputs[-1].is_floating_point():
            with compat.below_autograd():
                bounds.follow(self.name, self._with_dimension(args, kwargs), kwargs, outputs)

    def _with_dimension(self, args: Arguments, kwargs: Keywords) -> Arguments:
        """Return the arguments of ``sort.stable`` in the order of ``sort``'s."""
        return (args[0], kwargs["dim"]) if self.name == "sort" and "dim" in kwargs else args

    def _written(self, args: Arguments, kwargs: Keywords) -> list[Tensor]:
        written = self._info.written_tensors(tuple(args), kwargs) if self._info.written else []
        if self._updates_statistics:  # batch norm's schemas do not say that they write these
            named = dict(zip(self._names, args, strict=False))
            if named.get("training", "no_training" not in self.name):
                written += tensors_in([named.get(name) for name in _RUNNING_STATISTICS])
        return written

    def _launch_and_compute(
        self, keys: object, args: Arguments, kwargs: Keywords, written: list[Tensor], state: int
    ) -> object:
        before = [values.state_of(tensor) for tensor in written]
        # Operators that the kernel calls may write these too, and the work must not be done twice.
        saved = [
            (tensor, tensor.data_ptr(), ctypes.string_at(tensor.data_ptr(), values.span(tensor)))
            for tensor, held in zip(written, before, strict=True)
            if held >= ASSUMED and tensor.numel()
        ]
        result = self._launch_computed(keys, args, kwargs, self._covers)
        made = [t for t in tensors_in(result) if not any(t is other for other in written)]
        if self._is_inexact([*made, *written]):
            state = min(state, INEXACT)
        dense = all(tensor.is_cpu or values.is_dense_on_card(tensor) for tensor in made)
        with compat.below_autograd():
            expected = None
            if dense and all(map(values.is_small, [*made, *written])):
                for tensor, address, content in saved:
                    if tensor.data_ptr() == address:
                        ctypes.memmove(address, content, len(content))
                expected = self._compute(args, kwargs)
            for tensor, held in zip(written, before, strict=True):
                if tensor.is_cuda:
                    values.set_state(tensor, UNKNOWN if expected is None else state, held)
            if made:
                pairs = zip(_positions(result), _positions(expected), strict=False)
                wanted = {id(ours): right for ours, right in pairs}
                store(made, [wanted.get(id(tensor)) for tensor in made], state)
            if expected is None or state == ASSUMED:
                self._follow_bounds(args, kwargs, [*written, *made])
            else:
                for tensor in (*written, *made):
                    bounds.forget(tensor)
            if expected is None:
                self._assume(args, kwargs, result, [*written, *made], [UNKNOWN])
            elif self._is_extension:
                result = _reshaped(result, expected, state)
        if not isinstance(result, int | float):
            return result
        return self._number(result, expected, state)

    def _is_inexact(self, outputs: list[Tensor]) -> bool:
        """Return whether a card would draw other numbers, or may round these otherwise."""
        if self._info.is_random or self.name in _EXACT:
            return self._info.is_random
        return any(tensor.is_floating_point() or tensor.is_complex() for tensor in outputs)

    def _compute(self, args: Arguments, kwargs: Keywords) -> object:
        """Return the CPU's result, or ``None`` if it has no such kernel or refuses the values."""
        exact = args if self._takes_numbers else with_tensors(args, self._tensor_positions)
        try:
            with runtime.following():
                result = host_kernels.compute(self._info, exact, kwargs)
        except CPU_ERRORS:
            return None
        return () if result is None else result

    def _number(self, result: object, expected: object, state: int) -> object:
        """Return the result of an operator, such as ``equal``, that gives no tensor."""
        if not self._info.reads_values:
            return result  # a choice of kernel, say
        if (expected is None or state == ASSUMED) and not thread.computing:
            answer = guessing.truth()
            return answer if isinstance(result, bool) else result
        if state == INEXACT and not thread.computing:
            note_read()
        return result if expected is None else expected

    def _assume(
        self,
        args: Arguments,
        kwargs: Keywords,
        result: object,
        outputs: list[Tensor],
        states: list[int],
    ) -> None:
        if self.name in HAS_ASSUMPTION and outputs:
            assume_result(self.name, self._with_dimension(args, kwargs), outputs, states)
        named = dict(zip(self._names, args, strict=False)) | kwargs
        named |= dict(zip(self._result_names, _positions(result), strict=False))
        for flag in tensors_in([named.get(name) for name in self._flags]):
            if flag.is_cuda and values.is_small(flag):
                values.assume(flag, 0)


def _take_workspace(name: str, tensors: list[Tensor]) -> None:
    """Allocate the guess for a workspace of cuSOLVER or cuSPARSE, which publish no sizes.

    The most is four times the largest matrix, as ``gesdd`` in LAPACK takes with all its vectors.
    """
    with compat.below_autograd():
        dense = [each for each in tensors if values.is_dense_on_card(each)]
        largest = max((each.nbytes for each in dense), default=0)
        if size := runtime.guess_workspace(name.encode(), 4 * largest):
            dense[0].new_empty(size, dtype=torch.uint8)


def _states(tensors: list[Tensor], written: list[Tensor]) -> list[int]:
    """Return the tensors' states, up to the first that is unknown."""
    states = []
    for tensor in tensors:
        state = values.state_of(tensor)
        if state == UNWRITTEN and any(tensor is other for other in written):
            continue  # a buffer for the result, which the schema does not mark as one
        states.append(state)
        if state == UNKNOWN:
            break
    return states


def _may_assume(outputs: list[Tensor], states: list[int]) -> bool:
    """Return false for plain arithmetic on unknown numbers, which is most of a run."""
    return not outputs[-1].is_floating_point() or states[-1:] == [runtime.ALL_FALSE]


def _positions(result: object) -> list[object]:
    """Return an operator's results in order, with ``None`` for one that it left out."""
    if isinstance(result, list | tuple):
        return [item for part in result for item in _positions(part)]
    return [result]


def store(outputs: list[Tensor], expected: Sequence[object], state: int) -> None:
    """Copy in the CPU's results. An output without one of its shape is unknown."""
    for index, tensor in enumerate(outputs):
        right = expected[index] if index < len(expected) else None
        if not values.is_dense_on_card(tensor):
            continue
        if isinstance(right, Tensor) and right.shape == tensor.shape and values.is_small(tensor):
            values.on_host(tensor).copy_(right)
            values.set_state(tensor, state, UNWRITTEN)
        else:
            values.set_state(tensor, UNKNOWN)


def _reshaped(result: object, expected: object, state: int) -> object:
    """Return an extension's result, made anew if its size hangs on values, as that of nms does."""
    if (
        isinstance(result, Tensor)
        and isinstance(expected, Tensor)
        and result.shape != expected.shape
    ):
        result = result.new_empty(expected.shape)
        store([result], [expected], state)
    return result


def _kept_boxes(result: Tensor, boxes: int) -> Tensor:
    """Return the result of nms for unknown boxes, of which it keeps all, or only the best."""
    return result.new_empty(boxes if guessing.truth(sets_size=True) else min(boxes, 1))


def unwritten(tensor: object) -> object:
    """Forget what an earlier tensor left in a new one's memory."""
    if isinstance(tensor, Tensor):
        followed = not thread.flags.in_operator and values.is_small(tensor)
        runtime.mark(tensor.data_ptr(), values.span(tensor), UNWRITTEN if followed else UNKNOWN)
        bounds.forget(tensor)
    return tensor
