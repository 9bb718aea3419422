"""Running a user's own model or step on a few rows on the CPU, to see what healing would change."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from .._core.device import Device
from .._core.errors import one_line
from .._core.fields import QUANTIZED
from .._core.search import divisors
from .._core.units import GIB
from .._core.workload import Workload, arithmetic
from . import private, steps
from .build import Builder, enable_checkpointing
from .inputs import InputSpec, make_batch
from .site import Site
from .tracker import CpuTracker
from .weightless import loading_no_weights

_MAX_BYTES = 4 * GIB
_MAX_TRIES = 3
# The relative differences that rounding explains, well above each format's precision.
_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}
_RANDOM_RATES = ("dropout", "drop_prob", "drop_path", "layerdrop", "pdrop", "jitter_noise")


class _RandomWeights(Site):
    """Gives ``from_pretrained`` in a model function random weights, and downloads none."""

    def host(self) -> contextlib.AbstractContextManager[object]:
        return loading_no_weights(self)

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        yield


def compare_gradients(workload: Workload) -> dict[str, str]:
    """Return a cause for each of the two safe changes that alters the gradients, or may."""
    dense = {"precision": "fp32", "compute_dtype": None} if workload.precision in QUANTIZED else {}
    site = _RandomWeights(Device(kind="cpu", name="", total_bytes=None))
    builder, failure = Builder(workload.replace(**dense, attention=None), site), ""
    torch.manual_seed(0)
    # A step may refuse some numbers of rows, as one that takes pairs does.
    sizes = [size for size in divisors(workload.batch_size) if 1 < size < workload.batch_size]
    try:
        model = builder.build(pretrained=False)
        _switch_off_dropout(model)
        for rows in sizes[:_MAX_TRIES] or [1]:
            try:
                with CpuTracker("cpu", _MAX_BYTES):
                    return _compare(model, builder, rows)
            except Exception as error:
                failure = failure or one_line(error, 100)
    except Exception as error:
        failure = one_line(error, 100)
    return {"batch_size": f"its gradients could not be compared on a CPU: {failure}"}


def _compare(model: nn.Module, builder: Builder, rows: int) -> dict[str, str]:
    """Compare a batch of twice ``rows`` rows with its halves, and with checkpointing."""
    workload, profile = builder.workload.replace(batch_size=2 * rows), builder.profile
    batch = make_batch(workload, InputSpec(model), torch.device("cpu"))
    tolerance, unsafe = _TOLERANCES[arithmetic(workload) or "fp32"], {}

    def gradients(part: object) -> torch.Tensor:
        torch.manual_seed(0)
        return steps.gradients_of(model, workload, part)

    def half(start: int) -> object:
        def cut(value: torch.Tensor) -> torch.Tensor:
            return value[start : start + rows] if value.shape[:1] == (2 * rows,) else value

        return private.tree_map_only(torch.Tensor, cut, batch)

    def differ(other: torch.Tensor) -> bool:
        return not (other - whole).norm() <= tolerance * whole.norm()

    whole = gradients(batch)
    if differ((gradients(half(0)) + gradients(half(rows))) / 2):
        unsafe["batch_size"] = "the mean of its parts' gradients is not the whole batch's"
    if profile and profile.supports_checkpointing and not workload.gradient_checkpointing:
        enable_checkpointing(model)
        if differ(gradients(batch)):
            unsafe["gradient_checkpointing"] = "its checkpointing changes the gradients"
    return unsafe


def _switch_off_dropout(model: nn.Module) -> None:
    """A split batch draws other masks, which is no more a change than another seed is."""
    for module in model.modules():
        if "drop" in type(module).__name__.lower():
            module.eval()
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in _RANDOM_RATES):
                setattr(module, name, 0.0)
