"""Loading a checkpoint with ``from_pretrained``, using the memory that the dry run assumed."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import transformers
from torch import nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ..._core import patches
from ..._core.errors import Undecidable
from ..._core.units import format_size
from ..checkpoints.files import folder_of
from ..checkpoints.hub import revision_of
from .context import BuildContext


def load_pretrained(
    outline: nn.Module,
    source: str,
    context: BuildContext,
    *,
    quantized: bool,
    converts: bool,
    **options: object,
) -> nn.Module:
    """Return the model that ``outline`` stands for, on the device. ``options`` go to transformers.

    ``converts`` says that the weights are stored in another dtype. Raise ``OSError`` if there are
    no safetensors weights.
    """
    cls: type[transformers.PreTrainedModel] = type(outline)
    source, options["revision"] = folder_of(source), revision_of(source)
    require_safetensors(source, getattr(options["config"], "transformers_weights", None))
    if "use_kernels" in inspect.getsource(cls.from_pretrained) and not hub_kernels_asked_for():
        options["use_kernels"] = False
    # transformers maps a file that it need not convert. Otherwise the whole model lands in RAM.
    in_ram = converts and not quantized and context.hardware.kind != "cpu"
    direct = quantized or (in_ram and importlib.util.find_spec("accelerate") is not None)
    if context.layer_map:
        direct = True
        options["device_map"], options["max_memory"] = "auto", context.layer_map.max_memory.copy()
    elif direct:
        options["device_map"] = {"": context.hardware.torch_device}
    elif in_ram:
        _require_ram(sum(parameter.nbytes for parameter in outline.parameters()))
    with _one_tensor_at_a_time(warms_up=quantized) if direct else contextlib.nullcontext():
        model: nn.Module = cls.from_pretrained(source, use_safetensors=True, **options)
    if context.layer_map:
        found = getattr(model, "hf_device_map", None) or {"": context.layer_map.cards[0]}
        context.layer_map.accept(found, sum(p.nbytes for p in model.parameters()))
    if not direct:
        context.place(model)
    return model


def hub_kernels_asked_for() -> bool:
    """Return whether the user has switched on transformers' kernels from the Hub."""
    return os.environ.get("USE_HUB_KERNELS", "").lower() in ("1", "on", "true", "y", "yes")


def require_safetensors(source: str, named: str | None) -> None:
    """Raise ``FileNotFoundError`` if the checkpoint has no safetensors weights.

    Without them, transformers asks the Hub to open a pull request that converts the checkpoint. See
    ``auto_conversion`` in its ``safetensors_conversion.py``.
    """
    if Path(source).exists():
        found = any(Path(source).glob(named or "*.safetensors"))
    else:
        names = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        found = any(
            ".safetensors" in name
            and cached_file(
                source,
                name,
                revision=revision_of(source),
                _raise_exceptions_for_missing_entries=False,
            )
            for name in names
        )
    if not found:
        raise FileNotFoundError(
            f'{source} has no safetensors weights; load(weights="random") does without them'
        )


def _require_ram(size: int) -> None:
    if size > (free := psutil.virtual_memory().available):
        raise Undecidable(
            f"converting the checkpoint takes {format_size(size)} of RAM, and {format_size(free)} "
            "is free; install accelerate, so that it loads straight to the card",
            transient=True,
        )


def _skip_warm_up(*args: object) -> None:
    """Do nothing. Unlike a mock, this keeps no reference to the model that it is given."""


@contextlib.contextmanager
def _one_tensor_at_a_time(*, warms_up: bool) -> Iterator[None]:
    """Make transformers load tensors one at a time, and warm the allocator only if ``warms_up``.

    transformers 5.0 to 5.3 send dense tensors to the card ahead of the quantizer, in threads. A
    dense model is dry-run without the block that warms the allocator, so it loads without one.
    """
    name, before = "HF_DEACTIVATE_ASYNC_LOAD", os.environ.get("HF_DEACTIVATE_ASYNC_LOAD")
    no_warm_up = patches.patched(
        {"transformers.modeling_utils:caching_allocator_warmup": _skip_warm_up}
    )
    os.environ[name] = "1"
    try:
        with contextlib.nullcontext() if warms_up else no_warm_up:
            yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
