"""What a test asks of the hardware."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .errors import InvalidInput, unknown_name
from .fields import PARSERS, QUANTIZED, is_config

DEFAULT_SEQ_LEN = 128


@dataclass(frozen=True)
class Workload:
    """A model and the way that it is run: the fields of ``@pytest.mark.fits``.

    Values are checked and given their canonical spelling. ``None`` leaves a field to its
    default, which for some depends on the model or the device. docs/reference.md lists them.
    """

    model: Any = None
    _: KW_ONLY
    task: str | None = None
    mode: str | None = None
    precision: Any = None
    compute_dtype: Any = None
    double_quant: bool = False
    batch_size: Any = 1
    grad_accum: int = 1
    seq_len: Any = None
    new_tokens: int = 32
    lora: bool | int | Mapping[str, Any] = False
    lora_targets: str | Sequence[str] | None = None
    optimizer: str = "adamw"
    gradient_checkpointing: bool = False
    attention: str | None = None
    probe_weights: str = "random"
    dataset: Any = None
    text_field: str | None = None
    inputs: Callable[..., Any] | None = None
    step: Callable[..., object] | None = None
    device: Any = None
    memory: Any = None
    gpus: int | None = None
    exclusive: bool = False
    compile: bool | str = False
    parallel: str | None = None
    tp_size: int | None = None
    loss_parallel: bool = False
    heal: bool | str | Sequence[str] | None = None
    body: bool = False
    image_size: int | Sequence[int] | None = None
    ep_size: int | None = None
    overlap: bool = False

    def __post_init__(self) -> None:
        self._set_fields(dict(vars(self)))

    def _set_fields(self, given: Mapping[str, object]) -> None:
        """Validate and store the ``given`` values, then fill in the fields that depend on them."""
        values = vars(self)
        for name, value in given.items():
            if name == "device_map":
                raise InvalidInput('there is no field device_map; write parallel="device_map"')
            if name not in DEFAULTS:
                raise unknown_name("field", name, [*DEFAULTS, "params"])
            default = DEFAULTS[name]
            if value is None or value is default:
                values[name] = default
            else:
                values[name] = PARSERS[name](name, value)
        if self.precision == "qlora4bit":
            values.update(precision="nf4", lora=self.lora or True)
        if isinstance(self.seq_len, str) and self.dataset is None:
            raise InvalidInput(f"seq_len={self.seq_len!r} needs a dataset to take the length from")
        _check_mesh(self)
        values["mode"] = self.mode or ("train" if self.lora else "inference")
        values["device"] = self.device or ("gpu" if self.gpus else "any")

    def __hash__(self) -> int:
        return hash(json.dumps(self.describe(), sort_keys=True))

    def replace(self, **changes: object) -> Workload:
        """Return a copy with some fields changed."""
        return _copy_with(vars(self), changes) if changes else self

    def describe(self) -> dict[str, Any]:
        """Return every field as plain JSON data, with functions and configs given by name."""
        fields = vars(self)
        return fields | {name: _as_json_data(fields[name]) for name in _NOT_PLAIN}


_NOT_PLAIN = ("model", "inputs", "step", "lora_targets", "device", "heal", "image_size")
DEFAULTS: dict[str, object] = {field.name: field.default for field in dataclasses.fields(Workload)}


def from_fields(fields: Mapping[str, object]) -> Workload:
    """Build a workload. For a misspelt field, raise ``InvalidInput`` with the nearest name."""
    return _copy_with(DEFAULTS, fields)


def _copy_with(checked: Mapping[str, object], given: Mapping[str, object]) -> Workload:
    """Build a workload from ``checked`` values and ``given`` ones, validating only the latter.

    Every case makes several copies, and validating all fields each time would be slow.
    """
    workload = object.__new__(Workload)
    vars(workload).update(checked)
    workload._set_fields(given)
    return workload


def changes(before: Workload, after: Workload) -> dict[str, object]:
    """Return the fields of ``after`` that differ from ``before``."""
    pairs = zip(vars(before).values(), vars(after).items(), strict=True)
    # Identity goes first, because some configs raise when they are compared.
    return {name: new for old, (name, new) in pairs if new is not old and new != old}


def open_sizes(workload: Workload) -> dict[str, str]:
    """Return the sizes that are given as a word, such as ``"max"``, and not yet as a number."""
    sizes = {"batch_size": workload.batch_size, "seq_len": workload.seq_len}
    return {name: value for name, value in sizes.items() if isinstance(value, str)}


def format_fields(fields: Mapping[str, object]) -> str:
    """Return fields as keyword arguments that can be pasted into a mark."""
    parts = []
    for name, value in fields.items():
        if isinstance(value, str | tuple | list):  # JSON gives double quotes and square brackets
            parts.append(f"{name}={json.dumps(_as_json_data(value))}")
        else:
            parts.append(f"{name}={value!r}")
    return ", ".join(parts)


def training(workload: Workload) -> bool:
    """Return whether the workload trains its model."""
    return workload.mode == "train"


def arithmetic(workload: Workload) -> str | None:
    """Return the floating-point format of the matrix products, or ``None`` if it is not set."""
    precision: str | None = workload.precision
    if precision in QUANTIZED:
        precision = workload.compute_dtype
    return precision.removesuffix("-mixed") if precision else None


def has_ranks(workload: Workload) -> bool:
    """Return whether the workload runs as one process for each device."""
    return workload.parallel not in (None, "device_map")


def splits(workload: Workload, *ways: str) -> bool:
    """Return whether ``parallel`` includes one of these ways, such as ``"fsdp"`` or ``"ep"``."""
    return any(way in ways for way in (workload.parallel or "").split("+"))


def is_sharded(workload: Workload) -> bool:
    """Return whether each rank holds only a part of the weights."""
    return splits(workload, "fsdp", "tp", "ep")


def on_one_device(workload: Workload) -> Workload:
    """Return the workload without its fields about several devices."""
    names = ("parallel", "gpus", "tp_size", "ep_size", "loss_parallel", "overlap")
    return workload.replace(**dict.fromkeys(names))


def inner_ranks(workload: Workload) -> int:
    """Return the number of ranks that split each tensor, or that share out the experts."""
    if workload.parallel in ("tp", "ep"):
        return workload.gpus or 1
    return workload.tp_size or workload.ep_size or 1


def _check_mesh(workload: Workload) -> None:
    """Raise ``InvalidInput`` if the fields about parallelism contradict each other."""
    parallel = workload.parallel or ""
    if parallel and workload.gpus is None:
        counted = "ranks" if has_ranks(workload) else "cards"
        raise InvalidInput(f"parallel={parallel!r} needs gpus, the number of {counted}")
    for way, size, meaning in (
        ("tp", workload.tp_size, "split each tensor"),
        ("ep", workload.ep_size, "share out the experts"),
    ):
        if size is None:
            if parallel == f"fsdp+{way}":
                raise InvalidInput(
                    f'parallel="{parallel}" needs {way}_size, the ranks that {meaning}'
                )
        elif parallel != f"fsdp+{way}":
            raise InvalidInput(
                f'{way}_size is only for parallel="fsdp+{way}"; remove it, or set that'
            )
        elif (workload.gpus or 1) % size:
            raise InvalidInput(f"{way}_size={size} does not divide gpus={workload.gpus}")
    if workload.loss_parallel and not splits(workload, "tp"):
        raise InvalidInput('loss_parallel needs parallel="tp" or "fsdp+tp"')
    if workload.overlap and not has_ranks(workload):
        raise InvalidInput('overlap needs ranks that communicate, as with parallel="fsdp"')
    if parallel == "device_map" and workload.device in ("cpu", "mps"):
        raise InvalidInput(f'parallel="device_map" needs cards, not device="{workload.device}"')


def require_trainable(workload: Workload, packed_by: str | None = None) -> None:
    """Raise ``InvalidInput`` if the workload trains quantized weights without adapters.

    ``packed_by`` is the ``quant_method`` of a checkpoint whose weights stay packed.
    """
    if training(workload) and (packed_by or workload.precision in QUANTIZED) and not workload.lora:
        kind = packed_by or workload.precision
        raise InvalidInput(f"{kind} weights cannot be trained; add lora=True to train adapters")


def _as_json_data(value: object) -> object:
    if value is None or isinstance(value, str | int | dict):
        return value
    if isinstance(value, tuple | list):
        return list(value)
    if is_config(value):
        return os.fspath(value.name_or_path or "") or type(value).__name__
    return getattr(value, "__qualname__", type(value).__name__)
