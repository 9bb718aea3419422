"""Attributing each allocation to a phase, a module and a category of memory."""

from __future__ import annotations

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..._core import patches
from ..._core.allocator.trace import (
    ACTIVATIONS,
    BUCKETS,
    GATHERED,
    GRADIENTS,
    KV_CACHE,
    OPTIMIZER_STATE,
    TEMPORARIES,
)
from .. import torch_compat as compat
from .operators import tensors_in

OUTSIDE_MODULES = "(step)"
"""Stands for the module while the step runs code of its own. Compare with this name only."""
_PHASE_LABELS = {"load": "(loading)", "optimizer": "(optimizer)"}
_CACHES = ("cache", "past_key_values", "cache_params")


class Attribution:
    """Follows module and optimizer hooks to know what the program is doing at any moment.

    ``label`` is called for a tensor whose category becomes known after it was allocated, such as a
    gradient. ``on_change`` is called when a module or an optimizer's step starts or ends.
    """

    def __init__(
        self,
        label: Callable[[torch.Tensor, str], None],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._label = label
        self._on_change = on_change
        self._phase = "load"
        self._transfer: str | None = None
        self._names: dict[nn.Module, str] = {}
        self._stack: list[str] = []
        # Autograd numbers its nodes in order, which says in which module each one was made.
        self._node_numbers, self._node_modules = [0], [""]

    def now(self) -> tuple[str, str, str]:
        """Return the current phase, the default category of its allocations, and the module."""
        doing = self._doing()
        return (doing[0], self._transfer, doing[2]) if self._transfer else doing

    @contextlib.contextmanager
    def naming_transfers(self) -> Iterator[None]:
        """Give what FSDP and DDP allocate for their collectives categories of their own."""

        def call(
            category: str, function: Callable[..., object], /, *args: object, **kwargs: object
        ) -> object:
            outer, self._transfer = self._transfer, category
            self._on_change()
            try:
                return function(*args, **kwargs)
            finally:
                self._transfer = outer
                self._on_change()

        categories = dict.fromkeys(compat.GATHERING, GATHERED) | dict.fromkeys(
            compat.REDUCING, BUCKETS
        )
        replacements = {
            target: patches.around(target, functools.partial(call, category))
            for target, category in categories.items()
        }
        with patches.patched(replacements):
            yield

    def _doing(self) -> tuple[str, str, str]:
        if compat.current_graph_task() < 0:
            category = ACTIVATIONS if self._phase == "forward" else TEMPORARIES
            if self._stack:
                return self._phase, category, self._stack[-1]
            return self._phase, category, _PHASE_LABELS.get(self._phase, OUTSIDE_MODULES)
        if self._stack:  # a checkpoint is recomputing
            return "backward", ACTIVATIONS, self._stack[-1]
        index = bisect_right(self._node_numbers, compat.running_node_number()) - 1
        return "backward", TEMPORARIES, self._node_modules[index]

    @contextlib.contextmanager
    def running(self, model: nn.Module, *, modules: bool = True) -> Iterator[None]:
        """Follow the steps of a loaded model.

        Pass ``modules=False`` for a compiled model, since module hooks would break its graph.
        """
        self._names = {
            module: name or type(module).__name__ for name, module in model.named_modules()
        }
        self._phase, nothing = "forward", contextlib.nullcontext()
        self._on_change()
        try:
            with (
                register_module_forward_pre_hook(self._enter) if modules else nothing,
                register_module_forward_hook(self._leave, always_call=True) if modules else nothing,
                register_optimizer_step_pre_hook(self._start_update),
                register_optimizer_step_post_hook(self._end_update),
            ):
                yield
            self._label_gradients(model.parameters())
        finally:
            self._names = {}

    def _enter(self, module: nn.Module, args: object) -> None:
        unnamed = self._stack[-1] if self._stack else type(module).__name__
        self._stack.append(self._names.get(module, unnamed))
        self._note_nodes()

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        del self._stack[-1:]
        self._note_nodes()
        if isinstance(output, dict):
            self._label_cache([value for name, value in output.items() if name in _CACHES])

    def _note_nodes(self) -> None:
        """Record that the autograd nodes made from here on belong to the current module."""
        self._on_change()
        if torch.is_grad_enabled():
            self._node_numbers.append(compat.next_node_number())
            self._node_modules.append(self._stack[-1] if self._stack else OUTSIDE_MODULES)

    def _label_cache(self, cache: object, depth: int = 6) -> None:
        """Label every tensor within ``depth`` levels of ``cache`` as KV cache."""
        if isinstance(cache, torch.Tensor):
            self._label(cache, KV_CACHE)
        elif depth and not isinstance(cache, type):
            for part in _contents(cache):
                self._label_cache(part, depth - 1)

    def _start_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._phase = "optimizer"
        self._on_change()
        self._label_gradients([p for group in optimizer.param_groups for p in group["params"]])

    def _end_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._phase = "forward"
        self._on_change()
        for state in optimizer.state.values():
            for tensor in tensors_in(list(state.values())):
                self._label(tensor, OPTIMIZER_STATE)

    def _label_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._label(parameter.grad, GRADIENTS)


def _contents(value: object) -> Iterable[object]:
    """Return the items of a container, or the attributes of another object."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    attributes = getattr(value, "__dict__", ())
    return attributes.values() if isinstance(attributes, dict) else attributes
