"""Facts about a model, read from its modules and its config and never from its name."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .. import _torch_compat as compat
from .._core.fields import is_config, precision_name
from .._core.result import ModelProfile
from .config import own_precision, text_config

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_POSITION_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = (
    "num_experts_per_tok",
    "num_selected_experts",
    "moe_topk",
    "moe_k",
    "top_k_experts",
)
_QUERY_OR_VALUE = re.compile(r"(q|v|query|value)(_(proj|lin))?|(q|kv)_[ab]_proj")
_FUSED = re.compile(r".*qkv.*|query_key_value|c_attn|w_pack|in_proj", re.IGNORECASE)


def profile_modules(
    model: nn.Module, task: str | None, *, stored: str | None = None
) -> ModelProfile:
    """``stored`` is the checkpoint's precision, for a model that was built in another."""
    config = config_of(model)
    total = sum(_count(parameter) for parameter in model.parameters())
    idle = _idle_experts(model, config)
    floating = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    quantized = config is not None and getattr(model, "is_quantized", False)
    return ModelProfile(
        model_type=getattr(config, "model_type", None),
        task=task,
        modality=_modality(model, config),
        precision=stored
        or (own_precision(config) if quantized else precision_name(floating) or "fp32"),
        total_parameters=total,
        trainable_parameters=count_trainable(model),
        active_parameters=total - (idle or 0),
        mixture_of_experts=idle is not None,
        max_seq_len=_position_limit(model, config),
        lora_targets=lora_targets(model),
        has_batch_norm=any(isinstance(module, _BATCH_NORMS) for module in model.modules()),
        supports_checkpointing=bool(
            getattr(model, "supports_gradient_checkpointing", checkpointing_switch(model))
        ),
    )


def fused_kernel_packages(model: nn.Module) -> list[str]:
    """Return the packages whose kernels transformers prefers on a card, if they are installed.

    See ``use_kernel_func_from_hub_with_fallback`` in its ``integrations/hub_kernels.py``.
    """
    homes = {type(module).__module__ for module in model.modules()}
    modelling = (home for home in homes if home.startswith("transformers.models."))
    return sorted({name for home in modelling for name in _packages_named_in(home)})


@functools.cache
def _packages_named_in(module: str) -> list[str]:
    source = inspect.getsource(sys.modules[module])
    return re.findall(r"(?:from |\")(mamba_ssm|causal_conv1d|fla)\b[. \"]", source)


def config_of(model: nn.Module) -> Any:
    config = getattr(model, "config", None)
    return config if is_config(config) else None


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of DDP, torch.compile and peft."""
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    model = compat.uncompiled(model)
    return getattr(model, "get_base_model", lambda: model)()


def count_trainable(model: nn.Module) -> int:
    return sum(_count(parameter) for parameter in model.parameters() if parameter.requires_grad)


def checkpointing_switch(model: nn.Module) -> Any:
    """The method that turns checkpointing on, under its newer or its older name."""
    names = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    return next((getattr(model, name) for name in names if hasattr(model, name)), None)


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that LoRA can adapt, without the output head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        name: module
        for name, module in model.named_modules()
        if name and isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def lora_targets(model: nn.Module) -> tuple[str, ...]:
    """The query and value projections, fused or not, as in the LoRA paper; else every linear."""
    paths = linear_layers(model)
    leaves = {path: path.rpartition(".")[2] for path in paths}
    chosen = [n for n in leaves.values() if _QUERY_OR_VALUE.fullmatch(n) or _FUSED.fullmatch(n)]
    every = [path if leaf.isdigit() else leaf for path, leaf in leaves.items()]
    return tuple(dict.fromkeys(chosen or every))


def declared_positions(config: Any) -> int | None:
    """The context length that a config states, which need not be a hard limit."""
    stated = (_setting(text_config(config), name) for name in _POSITION_SETTINGS)
    return next((value for value in stated if value), None)


def _position_limit(model: nn.Module, config: Any) -> int | None:
    """The rows of the table of learned or precomputed positions, less those that it skips."""
    declared = declared_positions(config) if config is not None else None
    if declared is None:
        return None
    limits = []
    for name, module in model.named_modules():
        leaf = name.rpartition(".")[2]
        grows = hasattr(module, "make_weight") or hasattr(module, "make_weights")
        if isinstance(module, nn.Embedding) and re.search("pos|wpe", leaf) and not grows:
            # RoBERTa counts from after its padding index; BART and OPT add an offset.
            after_padding = 0 if module.padding_idx is None else module.padding_idx + 1
            if declared <= module.num_embeddings <= declared + 2:
                limits.append(module.num_embeddings - getattr(module, "offset", after_padding))
        for key, table in module.named_buffers(recurse=False):
            if key in ("embed_positions", "pos_encoding") and table.shape[:1] == (declared,):
                limits.append(declared)
    return min(limits, default=None)


def _idle_experts(model: nn.Module, config: Any) -> int | None:
    """Parameters of the routed experts that one token does not visit; ``None`` if it is dense."""
    if config is None:
        return None
    settings = text_config(config)
    count = next(filter(None, (_setting(settings, name) for name in _EXPERT_COUNTS)), 1)
    used = next(filter(None, (_setting(settings, name) for name in _EXPERTS_PER_TOKEN)), 1)
    routed = sum(
        _count(parameter)
        for name, parameter in model.named_parameters()
        if "experts" in name.split(".") or (parameter.dim() == 3 and len(parameter) == count)
    )
    return routed * (count - used) // count if count > 1 and routed else None


def _modality(model: nn.Module, config: Any) -> str | None:
    if config is None:
        return None
    parts = [name for name in config.sub_configs if getattr(config, name, None) is not None]
    main = str(getattr(model, "main_input_name", "input_ids"))
    if "text_config" in parts and any(re.search("vision|audio", name) for name in parts):
        return "multimodal"
    if main.startswith("pixel_values"):
        return "vision"
    return "audio" if main in ("input_values", "input_features") else "text"


def _setting(config: Any, name: str) -> int | None:
    try:
        value = getattr(config, name, None)
    except Exception:  # a config whose layers differ refuses to give one value for all
        return None
    return value if isinstance(value, int) and value > 0 else None


def _count(parameter: torch.Tensor) -> int:
    """A 4-bit parameter packs two weights in a byte, and remembers its true shape."""
    packed = getattr(parameter, "quant_state", None)
    return int(torch.Size(packed.shape).numel()) if packed is not None else parameter.numel()
