"""Tell whether a smaller batch or checkpointing changes what a training step computes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.autograd.graph import Node

from ..._core.device import Device
from ..._core.recording import Ending, Recording
from ..._core.result import META
from ..._core.workload import Workload, on_one_device
from ..._ml import torch_compat as compat
from ..._ml.models.model_profile import config_of, unwrapped
from ..dryrun.dry_run import DryRun
from ..dryrun.same_gradients import compare_gradients
from .context import SimulatedBuildContext
from .layers.short_model import LayerTracer, ShortBuildContext, may_shorten
from .simulated import simulating
from .tracer import Tracer

_MEAN_LOSSES = ("NllLoss", "MseLoss", "BinaryCrossEntropy")
_MEAN_PRESERVING = ("ToCopy", "Div", "Mul", "Add", "Clone", "View", "Squeeze")
_MAX_PARAMETERS = 200_000_000  # a step of such a model takes seconds on a CPU


class _Finished(BaseException):
    """Ends a trace early. It is no ``Exception``, so a step's own handlers let it through."""


@dataclasses.dataclass
class _Observations:
    """What one forward pass in training mode showed."""

    is_stock: bool = False
    """The model's class comes from transformers, and the workload has no step of its own."""
    changed_buffer: str | None = None
    why_not_split: str | None = "its loss could not be traced"
    """Why splitting the batch would change the loss, or None if it would not."""


def check_safety(workload: Workload, device: Device) -> Recording:
    """Return a recording whose ``unsafe`` has a cause for each change not known to be safe."""
    workload = on_one_device(workload).replace(compile=False, grad_accum=1)
    contexts = [SimulatedBuildContext(Tracer(device))]
    if may_shorten(workload):
        contexts.insert(0, ShortBuildContext(LayerTracer(device, generous=True, defers=False)))
    for context in contexts:
        run, seen = DryRun(workload, context), _Observations()
        with contextlib.suppress(Exception, _Finished), simulating(context.tracker):
            run.run(
                lambda: None, observer=functools.partial(_observing, workload=workload, seen=seen)
            )
        if run.builder.profile:  # else the model could not be shortened
            break
    profile, unsafe = run.builder.profile, {}
    if seen.changed_buffer:
        cause = f"each forward pass updates {seen.changed_buffer}"
        unsafe = {"batch_size": cause, "gradient_checkpointing": cause}
    elif run.builder.workload.precision == "int8":
        unsafe = {"batch_size": "int8 picks its outlier columns from the whole batch"}
    elif seen.is_stock:
        if seen.why_not_split:
            unsafe = {"batch_size": seen.why_not_split}
    elif profile is None or profile.total_parameters > _MAX_PARAMETERS:
        unsafe = {"batch_size": "the model is too large to compare its gradients on a CPU"}
    else:
        unsafe = compare_gradients(workload)
    return Recording(ending=Ending.COMPLETED, engine=META, unsafe=unsafe)


@contextlib.contextmanager
def _observing(model: nn.Module, workload: Workload, seen: _Observations) -> Iterator[None]:
    """Record in ``seen`` which buffer the step changes, and what kind of loss it has.

    A stock model is stopped after one forward pass, which shows both.
    """
    seen.is_stock = not workload.step and type(unwrapped(model)).__module__.startswith(
        "transformers."
    )
    before = _buffer_versions(model)
    # Instance norm writes its statistics inside the kernel, where no version shows it.
    norms = (n for n, m in model.named_modules() if getattr(m, "track_running_stats", False))
    seen.changed_buffer = next((f"{name}.running_mean".lstrip(".") for name in norms), None)

    def stop(module: nn.Module, args: object, output: object) -> None:
        if seen.is_stock:
            seen.why_not_split = _why_not_split(model, output)
            raise _Finished

    try:
        with model.register_forward_hook(stop):
            yield
    finally:
        after = _buffer_versions(model)
        changed = (name for name in after if after[name][1:] != before.get(name, ())[1:])
        seen.changed_buffer = seen.changed_buffer or next(changed, None)


def _buffer_versions(model: nn.Module) -> dict[str, tuple[torch.Tensor, int, int]]:
    """Return each saved buffer with its storage id and write count, by name.

    Buffers outside the state dict, such as rotary tables, are caches and are left out. The buffer
    itself is returned to keep it alive, so that a new one cannot get its id.
    """
    buffers, saved = dict(model.named_buffers()), model.state_dict(keep_vars=True)
    return {
        name: (buffer, compat.storage_id(buffer), compat.write_count(buffer))
        for name, buffer in buffers.items()
        if name in saved and compat.has_storage(buffer)
    }


def _why_not_split(model: nn.Module, output: object) -> str | None:
    """Return why the weighted losses of a batch's parts would not add up to the whole's."""
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if not isinstance(loss, torch.Tensor) or loss.grad_fn is None:
        return "the model gives no loss, and the test's own may compare rows"
    if getattr(config_of(unwrapped(model)), "expert_capacity", None):
        return "its experts drop tokens by how full the batch is"
    predicts_spans = isinstance(output, Mapping) and "start_logits" in output
    expected = 2 if predicts_spans else 1  # a span has one loss for each end
    if _means_in(loss.grad_fn) != expected:
        return "its loss is not a plain mean over labels"
    return None


def _means_in(node: Node) -> int:
    """Return how many mean losses this node adds up, or 0 if it has any other term."""
    sources = [source for source, _ in node.next_functions if source is not None]
    if node.name().startswith(_MEAN_LOSSES):
        return int(compat.is_unweighted_mean(node))
    if node.name().startswith("Mean"):  # ctc_loss_impl in LossCTC.cpp divides, then takes the mean
        inner = [source for each in sources for source, _ in each.next_functions if source]
        return int(any("CtcLoss" in source.name() for source in inner))
    if node.name().startswith(_MEAN_PRESERVING) and (len(sources) == 1 or "Add" in node.name()):
        counts = [_means_in(source) for source in sources]
        return sum(counts) if all(counts) else 0
    return 0
