"""Facts about operators, and the layouts of their results, cached by argument signature."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, overload

import torch

from .. import torch_compat as compat

_META = torch.device("meta")
_MEMO_LIMIT = 100_000
_SEQUENCES = (list, tuple)
_Change = Callable[[torch.Tensor], object]
# They return their argument's storage although their schemas do not say so.
_UNDECLARED_VIEWS = {
    "_c10d_functional::wait_tensor",
    "aten::_unsafe_view",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
}


class OperatorInfo:
    """What an operator overload's schema and tags say about it. Get one from ``info_of``."""

    def __init__(self, operator: compat.Operator) -> None:
        schema = compat.schema(operator)
        self.operator = operator
        self.name: str = schema.name.removeprefix("aten::")
        self.decomposition = compat.decomposition(operator)
        self.written = [
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        aliases = any(result.alias_info is not None for result in schema.returns)
        self.is_view = (aliases and not self.written) or schema.name in _UNDECLARED_VIEWS
        self.returns_nothing = not schema.returns
        self.in_place = (
            [index for index, _ in self.written] == [0]
            and len(schema.returns) == 1
            and torch.Tag.inplace_view not in operator.tags
        )
        self.reads_values = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        )
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags

    def written_tensors(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> list[torch.Tensor]:
        """Return the tensors among the arguments that the operator writes to."""
        return tensors_in([args[i] if i < len(args) else kwargs.get(n) for i, n in self.written])


_INFO: dict[compat.Operator, OperatorInfo] = {}


def info_of(operator: compat.Operator) -> OperatorInfo:
    """Return an operator's ``OperatorInfo``, which is built only once."""
    info = _INFO.get(operator)
    if info is None:
        info = _INFO[operator] = OperatorInfo(operator)
    return info


def storage_address(tensor: torch.Tensor) -> int:
    """Return where a tensor's storage starts, without making an object for the storage."""
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors in a value and its nested lists and tuples. Dicts are not searched."""
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    for item in value if isinstance(value, _SEQUENCES) else ():
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            found += tensors_in(item)
    return found


@overload
def map_tensors(change: _Change, value: tuple[object, ...]) -> tuple[object, ...]: ...
@overload
def map_tensors(change: _Change, value: Sequence[object]) -> Sequence[object]: ...
@overload
def map_tensors(change: _Change, value: Mapping[str, object]) -> Mapping[str, object]: ...
@overload
def map_tensors(change: _Change, value: object) -> object: ...
def map_tensors(change: _Change, value: object) -> object:
    """Return ``value`` with ``change`` applied to each tensor in its lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(change, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(change, item) for item in value)
    return value


def signature(values: Iterable[object]) -> tuple[object, ...]:
    """Return all that can affect a result's shapes, strides and dtypes in these arguments."""
    parts: list[object] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            parts += (value.shape, value.stride(), value.dtype, value.is_meta)
        elif type(value) is list:
            parts.append(signature(value))
        else:
            parts += (type(value), value)  # 1, 1.0 and True are equal, and promote differently
    return tuple(parts)


class Layout(NamedTuple):
    """A tensor without its values. ``nbytes`` is the size of its whole storage."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


def layout_of(tensor: torch.Tensor) -> Layout:
    """Return a tensor's shape, strides, dtype and storage size."""
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())


@overload
def meta_tensors_for(layout: Layout) -> torch.Tensor: ...
@overload
def meta_tensors_for(layout: object) -> object: ...
def meta_tensors_for(layout: object) -> object:
    """Return a cached result with a new meta tensor in place of each ``Layout``."""
    if type(layout) is Layout:
        return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=_META)
    if isinstance(layout, list | tuple):
        return type(layout)(meta_tensors_for(item) for item in layout)
    return layout


def bytes_in(layout: object) -> int:
    """Return the total storage size of the layouts in a cached result."""
    if type(layout) is Layout:
        return layout.nbytes
    return sum(map(bytes_in, layout)) if isinstance(layout, list | tuple) else 0


_LAYOUTS: dict[Hashable, object] = {}


def result_layout(
    info: OperatorInfo, args: Sequence[object], kwargs: Mapping[str, object], key: Hashable
) -> object:
    """Return the operator's result on meta arguments, with a ``Layout`` for each tensor.

    Meta kernels are mostly Python and slow, so each runs once for each ``signature_key``.
    """
    layout = _LAYOUTS.get(key)
    if layout is None:
        if len(_LAYOUTS) > _MEMO_LIMIT:
            _LAYOUTS.clear()
        result = info.operator(*args, **kwargs)
        layout = _LAYOUTS[key] = map_tensors(layout_of, result)
    return layout


def signature_key(
    info: OperatorInfo, args: Sequence[object], kwargs: Mapping[str, object]
) -> Hashable:
    """Return a key that is equal for calls whose results have the same layouts."""
    if kwargs:
        return (
            info,
            signature(args),
            tuple(kwargs),
            signature(kwargs.values()),
            torch.get_default_dtype(),
        )
    return info, signature(args), torch.get_default_dtype()


def as_meta(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor with the same layout, or the tensor itself if it is one."""
    return tensor if tensor.is_meta else meta_tensors_for(layout_of(tensor))


def predicted_bytes(
    info: OperatorInfo, args: Sequence[object], kwargs: Mapping[str, object]
) -> int:
    """Return the bytes that an operator on real tensors will allocate, or 0 if unknown."""
    return bytes_in(predicted_layout(info, args, kwargs))


def predicted_layout(
    info: OperatorInfo, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Return the layouts that an operator on real tensors will give, or ``None`` if unknown."""
    if info.written or (info.reads_values and info.name != "index"):
        return None
    try:
        key = signature_key(info, args, kwargs)
        if key not in _LAYOUTS:
            args, kwargs = map_tensors(as_meta, args), map_tensors(as_meta, kwargs)
            if "device" in kwargs or not tensors_in(args):
                kwargs = {**kwargs, "device": _META}
        return result_layout(info, args, kwargs, key)
    except Exception:  # there is no meta kernel, or a mistake that the real kernel will report
        return None
