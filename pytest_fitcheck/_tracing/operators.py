"""What an operator does to storages, and the shapes that it gives, remembered by signature."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .. import _torch_compat as compat

_META = torch.device("meta")
_MEMO_LIMIT = 100_000
# They return their argument's storage although their schemas do not say so.
_UNDECLARED_VIEWS = {
    "_c10d_functional::wait_tensor",
    "aten::_unsafe_view",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
}


class OperatorInfo:
    """Facts about one operator overload, worked out once."""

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

    def written_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return tensors_in([args[i] if i < len(args) else kwargs.get(n) for i, n in self.written])


_INFO: dict[compat.Operator, OperatorInfo] = {}


def info_of(operator: compat.Operator) -> OperatorInfo:
    info = _INFO.get(operator)
    if info is None:
        info = _INFO[operator] = OperatorInfo(operator)
    return info


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(change: Any, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(change, item) for item in value]
    return tuple(map_tensors(change, item) for item in value) if isinstance(value, tuple) else value


def signature(values: Any) -> tuple[Any, ...]:
    """All about some arguments that can change the shapes, strides and dtypes of a result."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            parts += (value.shape, value.stride(), value.dtype, value.is_meta)
        elif type(value) is list:
            parts.append(signature(value))
        else:
            parts += (type(value), value)  # 1, 1.0 and True are equal, and promote differently
    return tuple(parts)


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())


def blank(layout: Any) -> Any:
    """New meta tensors in place of the layouts in a remembered result."""
    if type(layout) is Layout:
        return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=_META)
    if isinstance(layout, list | tuple):
        return type(layout)(blank(item) for item in layout)
    return layout


def bytes_in(layout: Any) -> int:
    if type(layout) is Layout:
        return layout.nbytes
    return sum(map(bytes_in, layout)) if isinstance(layout, list | tuple) else 0


_LAYOUTS: dict[Any, Any] = {}


def result_layout(info: OperatorInfo, args: Any, kwargs: dict[str, Any], key: Any) -> Any:
    """The operator's result with a ``Layout`` for each tensor.

    Meta kernels are mostly Python and slow, so each runs once for a signature.
    """
    layout = _LAYOUTS.get(key)
    if layout is None:
        if len(_LAYOUTS) > _MEMO_LIMIT:
            _LAYOUTS.clear()
        result = info.operator(*args, **kwargs)
        layout = _LAYOUTS[key] = map_tensors(layout_of, result)
    return layout


def signature_key(info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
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
    return tensor if tensor.is_meta else blank(layout_of(tensor))


def predicted_bytes(info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> int:
    """What an operator on real tensors is about to allocate; 0 if that cannot be told."""
    return bytes_in(predicted_layout(info, args, kwargs))


def predicted_layout(info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> object:
    """The layouts of what an operator on real tensors is about to make, if they can be told."""
    if info.written or (info.reads_values and info.name != "index"):
        return None
    try:
        key = signature_key(info, args, kwargs)
        if key not in _LAYOUTS:
            args, kwargs = map_tensors(as_meta, args), map_tensors(as_meta, kwargs)
            if "device" in kwargs or not tensors_in(args):
                kwargs["device"] = _META
        return result_layout(info, args, kwargs, key)
    except Exception:  # it has no meta kernel; the real one reports any mistake
        return None
