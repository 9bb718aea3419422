"""Supply values for meta tensors, which have none.

Masks, positions and ids are small, so they are also computed for real on the CPU. Whatever depends
on weights has no value. If the program asks for one anyway, it gets a guess, and the simulation is
repeated with the opposite guesses.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._core.errors import Undecidable
from ..._core.findings import listed_lines
from ..._ml import torch_compat as compat
from ..._ml.tracing.guesses import MAX_GUESSES, calling_line, chosen_indices
from ..._ml.tracing.operators import Layout, OperatorInfo, map_tensors, tensors_in
from ..dryrun.diagnosis import BadIndex

_MAX_INTEGERS, _MAX_FLOATS = 1 << 20, 1 << 14
_CPU = torch.device("cpu")
_UNINITIALISED = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty"}
# Their result does not depend on the values of their tensor argument.
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_LOOKUPS = {"embedding", "index_select", "gather", "index"}


def is_small(layout: object) -> bool:
    """Return whether every tensor in a result is cheap enough to compute."""
    if type(layout) is Layout:
        limit = _MAX_FLOATS if layout.dtype.is_floating_point else _MAX_INTEGERS
        return layout.nbytes <= limit * layout.dtype.itemsize
    return all(map(is_small, layout)) if isinstance(layout, list | tuple) else True


class Values:
    """The values of meta tensors, by storage id.

    ``generous`` picks the guesses: true, one and evenly spread indices, or else false, zero and
    bunched indices. ``on_guess`` is called with each line of code that reads a guess,
    and ``on_count`` with words on each guess of an integer, which may be far too small.
    """

    def __init__(
        self, *, generous: bool, on_guess: Callable[[str], None], on_count: Callable[[str], None]
    ) -> None:
        self._on_count = on_count
        self._generous = generous
        self._on_guess = on_guess
        self._known: dict[int, torch.UntypedStorage] = {}
        self._assumed: set[int] = set()
        """The known storages whose values follow from a guess."""
        self._guess_counts = Counter[str]()
        self._uniform: dict[int, bool] = {}
        """The boolean storages that are taken to be all true or all false."""

    def forget(self, key: int) -> None:
        """Drop all that is known of the storage with this id."""
        self._known.pop(key, None)
        self._uniform.pop(key, None)
        self._assumed.discard(key)

    def peek(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return a CPU view of the tensor's stored values, or None if they are unknown."""
        if not tensor.is_meta:
            return tensor
        storage = self._known.get(compat.storage_id(tensor))
        if storage is None:
            return None
        view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def demand(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor's values, guessing them if they are unknown.

        Raise ``Undecidable`` if one line keeps asking, as a loop that guesses cannot end does.
        """
        known = self.peek(tensor)
        key = compat.storage_id(tensor)
        if key in self._uniform:
            return torch.tensor(self._uniform[key], device=_CPU).expand(tensor.shape)
        if known is None or key in self._assumed:
            self._on_guess(calling_line())
        if known is not None:
            return known
        place = calling_line()
        if not tensor.is_floating_point() and tensor.dtype != torch.bool:
            self._on_count(f"a count or an index at {listed_lines([place])} has bounds")
        self._guess_counts[place] += 1
        if self._guess_counts[place] > MAX_GUESSES:
            raise Undecidable(
                f"the loop at {listed_lines([place])} ends on values that are not known"
            )
        guess = torch.tensor(int(self._generous), dtype=tensor.dtype, device=_CPU)
        return guess.expand(tensor.shape)

    def count_true(self, mask: torch.Tensor) -> int:
        """Return how many elements of a mask are true, without scanning a guessed one."""
        values = self.demand(mask)
        if values.numel() and not any(values.stride()):
            return mask.numel() if values[(0,) * mask.dim()] else 0
        return int(torch.count_nonzero(values))

    def assign(self, tensor: torch.Tensor, values: torch.Tensor, *, assumed: bool = False) -> None:
        """Give a new meta tensor its values."""
        key = compat.storage_id(tensor)
        size = tensor.untyped_storage().nbytes()
        self._known[key] = torch.zeros(size, dtype=torch.uint8, device=_CPU).untyped_storage()
        view = self.peek(tensor)
        assert view is not None
        view.copy_(values)
        if assumed:
            self._assumed.add(key)

    def assume_uniform(self, tensor: torch.Tensor, value: bool) -> None:
        """Unless it is known, take a boolean tensor of any size to be all true or all false."""
        key = compat.storage_id(tensor)
        if key not in self._known:
            self._uniform[key] = value

    def is_assumed(self, tensors: list[torch.Tensor]) -> bool:
        """Return whether the values of any of these tensors follow from a guess."""
        return any(compat.storage_id(tensor) in self._assumed for tensor in tensors)

    def follow(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: Mapping[str, object], result: Any
    ) -> None:
        """Compute the values of a small result, if those of the arguments are known."""
        if info.name in _UNINITIALISED:
            self.assign(result, torch.zeros((), device=_CPU))
            return
        inputs = tensors_in([*args, *kwargs.values()])
        if self._uniform and info.name in ("any", "all", "bitwise_not", "logical_not"):
            uniform = self._uniform.get(compat.storage_id(args[0]))
            if uniform is not None:
                self.assume_uniform(result, uniform != info.name.endswith("not"))
        if info.name in _SHAPE_ONLY:
            args, inputs = (self._cpu_template(args[0], info.name), *args[1:]), []
        if not self._all_known(inputs):
            self._assume_indices(info, args, result)
            return
        outputs = tensors_in(result)
        if info.is_random and any(tensor.is_floating_point() for tensor in outputs):
            return
        values = tensors_in(self._evaluate(info, args, kwargs))
        for tensor, value in zip(outputs, values, strict=False):
            self.assign(tensor, value, assumed=self.is_assumed(inputs))

    def follow_write(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        """Repeat an in-place operator on the known values, or else drop them."""
        if not (self._known or self._uniform):
            return
        keys = [compat.storage_id(tensor) for tensor in info.written_tensors(args, kwargs)]
        if not any(key in self._known or key in self._uniform for key in keys):
            return
        inputs = tensors_in([*args, *kwargs.values()])
        known = info.in_place and not info.is_random and self._all_known(inputs)
        if known and self._evaluate(info, args, kwargs) is not None:
            if self.is_assumed(inputs):
                self._assumed.update(keys)
        else:
            for key in keys:
                self.forget(key)

    def check_indices(self, info: OperatorInfo, args: tuple[Any, ...]) -> None:
        """Raise where a real kernel would, such as at a position past the end of its table."""
        if info.name not in _LOOKUPS:
            return
        if info.name == "index":
            pairs = [(i, args[0].shape[d]) for d, i in enumerate(args[1]) if i is not None]
        elif info.name == "embedding":
            pairs = [(args[1], args[0].shape[0])]
        else:
            pairs = [(args[2], args[0].shape[args[1]] if args[0].dim() else 1)]
        for index, size in pairs:
            values = None if self.is_assumed([index]) else self.peek(index)
            if values is not None and values.numel() and (top := int(values.max())) >= size:
                raise BadIndex(
                    f"index {top} is out of range for {size} entries, "
                    f"in {listed_lines([calling_line()])}"
                )

    def _all_known(self, tensors: list[torch.Tensor]) -> bool:
        known = self._known
        return all(not t.is_meta or compat.storage_id(t) in known for t in tensors)

    def _cpu_template(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        shape = tensor.shape if name.endswith("_like") else ()
        return torch.empty(shape, dtype=tensor.dtype, device=_CPU)

    def _evaluate(
        self, info: OperatorInfo, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Run the operator on the known values. Return None if it fails on the CPU."""
        kwargs = {**kwargs, "device": _CPU} if "device" in kwargs else kwargs
        try:
            return info.operator(*map_tensors(self.peek, args), **map_tensors(self.peek, kwargs))
        except (RuntimeError, IndexError):  # no CPU kernel, or an assumed index out of range
            return None

    def _assume_indices(self, info: OperatorInfo, args: tuple[object, ...], result: object) -> None:
        """Assume the indices that a router or a decoder picks from unknown scores."""
        if choice := chosen_indices(info.name, args, tensors_in(result), generous=self._generous):
            self.assign(*choice, assumed=True)
