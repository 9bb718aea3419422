"""Running a user's own model or step on the CPU, to see what healing would change."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import nn

from ..._core.device import Device
from ..._core.errors import one_line
from ..._core.fields import QUANTIZED
from ..._core.search import divisors
from ..._core.units import GIB
from ..._core.workload import Workload, arithmetic
from ..._ml import torch_compat as compat
from ..._ml.models.abilities import enable_checkpointing
from ..._ml.models.build import Builder
from ..._ml.models.context import BuildContext
from ..._ml.models.weightless import loading_no_weights
from ..._ml.steps import steps
from ..._ml.steps.inputs import InputSpec, make_batch
from ..._ml.tracing.operators import tensors_in
from ..._ml.tracing.tracker import CpuTracker

_MAX_BYTES = GIB * 2  # beside the gradients
_GRADIENT_COPIES = 5
_LONGEST, _SHORT = 128, 16  # tokens: rows that are longer are tried short, to save minutes
_MAX_TRIES = 3
# The relative differences that rounding explains, well above each format's precision.
_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}
_RANDOM_RATES = ("dropout", "drop_prob", "drop_path", "layerdrop", "pdrop", "jitter_noise")


class _RandomWeights(BuildContext):
    """Gives ``from_pretrained`` in a model function random weights, and downloads none."""

    def host(self) -> contextlib.AbstractContextManager[object]:
        return loading_no_weights(self)

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        yield


def compare_gradients(workload: Workload) -> dict[str, str]:
    """Return why splitting the batch or checkpointing may alter the gradients, by field name.

    A field is left out if its change was seen to keep them, up to rounding.
    """
    dense = {"precision": "fp32", "compute_dtype": None} if workload.precision in QUANTIZED else {}
    context = _RandomWeights(Device(kind="cpu", name="", total_bytes=None))
    builder, failure = Builder(workload.replace(**dense, attention=None), context), ""
    unsafe: dict[str, str] | None = None
    torch.manual_seed(0)
    # Some losses differ only on few rows and some only on many, and a step may refuse a number.
    sizes = [size for size in divisors(workload.batch_size) if 1 < size < workload.batch_size]
    few = [(2 * rows, rows) for rows in sizes[:_MAX_TRIES] or [1]]
    try:
        model = builder.build(pretrained=False)
        _switch_off_dropout(model)
        _add_noise(list(model.parameters()))
        asked = builder.workload
        short = asked.replace(seq_len=_SHORT) if asked.seq_len > _LONGEST else asked
        trials = [(short.replace(batch_size=whole), part) for whole, part in few]
        trials += [(asked, rows) for rows in sizes[-1:] or ([] if short is asked else [1])]
        trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        for whole, part in trials:
            try:
                with CpuTracker("cpu", _MAX_BYTES + _GRADIENT_COPIES * trained):
                    unsafe = _compare(model, builder, whole, part) | (unsafe or {})
            except Exception as error:
                failure = one_line(error, 100)
    except Exception as error:
        failure = one_line(error, 100)
    if unsafe is None:
        return {"batch_size": f"its gradients could not be compared on a CPU: {failure}"}
    return unsafe


def _compare(
    model: nn.Module, builder: Builder, workload: Workload, part_rows: int
) -> dict[str, str]:
    """Return the fields whose change alters the gradients of the workload's batch, with why."""
    rows, profile = workload.batch_size, builder.profile
    batch = make_batch(workload, InputSpec(model), torch.device("cpu"))
    batch = compat.tree_map_only(torch.Tensor, torch.clone, batch)
    _add_noise(tensors_in(compat.tree_leaves(batch)))
    tolerance, unsafe = _TOLERANCES[arithmetic(workload) or "fp32"], {}

    def gradients(start: int, count: int) -> torch.Tensor:
        def cut(value: torch.Tensor) -> torch.Tensor:
            return value[start : start + count] if value.shape[:1] == (rows,) else value

        torch.manual_seed(0)
        return steps.gradients_of(model, workload, compat.tree_map_only(torch.Tensor, cut, batch))

    def differ(other: torch.Tensor) -> bool:
        return not (other - whole).norm() <= tolerance * whole.norm()

    whole, starts = gradients(0, rows), range(0, rows, part_rows)
    parts = (gradients(start, part_rows) for start in starts)
    if differ(sum(parts, torch.zeros(())) / len(starts)):
        unsafe["batch_size"] = (
            "the mean of its parts' gradients is not the whole batch's, as with a summed loss, "
            "rows that interact, clipping or random draws"
        )
    if profile and profile.supports_checkpointing and not workload.gradient_checkpointing:
        enable_checkpointing(model := copy.deepcopy(model))
        if differ(gradients(0, rows)):
            unsafe["gradient_checkpointing"] = "its checkpointing changes the gradients"
    return unsafe


def _add_noise(tensors: list[torch.Tensor]) -> None:
    """Add noise to constant inputs and weights, which would hide how rows affect each other."""
    for tensor in map(torch.Tensor.detach, tensors):
        if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
            tensor.add_(torch.rand_like(tensor) * (-0.5 if tensor.max() > 0 else 0.1))


def _switch_off_dropout(model: nn.Module) -> None:
    """Disable dropout and its like, since a split batch draws other random masks.

    That changes the gradients only as another seed would, so it must not count as a difference.
    """
    for module in model.modules():
        if "drop" in type(module).__name__.lower():
            module.eval()
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in _RANDOM_RATES):
                setattr(module, name, 0.0)
