"""Facts about a model, read from its modules and its config and never from its name."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..._core.fields import is_config, precision_name
from ..._core.result import ModelProfile
from .. import torch_compat as compat
from ..checkpoints.config import own_precision, text_config

if TYPE_CHECKING:
    from transformers import PretrainedConfig

Copies = Callable[[str], int]
"""Says how many of the whole model's parameters the one with this name stands for."""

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
    model: nn.Module, task: str | None, *, stored: str | None = None, copies: Copies = lambda _: 1
) -> ModelProfile:
    """Return the profile of a model or its outline.

    ``stored`` is the checkpoint's precision, for a model that was built in another.
    """
    config = config_of(model)
    total = sum(_count_weights(p) * copies(name) for name, p in model.named_parameters())
    idle = _idle_experts(model, config, copies)
    return ModelProfile(
        model_type=getattr(config, "model_type", None),
        task=task,
        modality=_modality(model, config),
        precision=stored or _precision(model, config),
        total_parameters=total,
        trainable_parameters=count_trainable(model, copies),
        active_parameters=total - (idle or 0),
        mixture_of_experts=idle is not None,
        max_seq_len=_position_limit(model, config),
        lora_targets=lora_targets(model),
        has_batch_norm=any(isinstance(module, _BATCH_NORMS) for module in model.modules()),
        supports_checkpointing=bool(checkpointing_switch(model))
        and all(
            getattr(model, f"{prefix}supports_gradient_checkpointing", True) for prefix in ("", "_")
        ),
    )


def fused_kernel_packages(model: nn.Module) -> list[str]:
    """Return the packages whose kernels transformers prefers on a card, if they are installed.

    See ``use_kernel_func_from_hub_with_fallback`` in its ``integrations/hub_kernels.py``.
    """
    defined_in = {type(module).__module__ for module in model.modules()}
    modelling = (file for file in defined_in if file.startswith("transformers.models."))
    return sorted({name for file in modelling for name in _packages_named_in(file)})


@functools.cache
def _packages_named_in(module: str) -> list[str]:
    source = inspect.getsource(sys.modules[module])
    return re.findall(r"(?:from |\")(mamba_ssm|causal_conv1d|fla)\b[. \"]", source)


def config_of(model: nn.Module) -> PretrainedConfig | None:
    """Return the model's transformers config, or ``None`` if it has none."""
    config = getattr(model, "config", None)
    return config if is_config(config) else None


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside the wrappers of DDP, torch.compile and peft."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    model = compat.uncompiled(model)
    base: nn.Module = getattr(model, "get_base_model", lambda: model)()
    return base


def blocks(model: nn.Module) -> list[nn.Module]:
    """Return the model's repeated layers: the entries of its outermost module lists."""
    if isinstance(model, nn.ModuleList | nn.Sequential):
        return [child for child in model if next(child.parameters(), None) is not None]
    return [block for child in model.children() for block in blocks(child)]


def count_trainable(model: nn.Module, copies: Copies) -> int:
    """Return the number of weights that need a gradient."""
    named = model.named_parameters()
    return sum(_count_weights(p) * copies(name) for name, p in named if p.requires_grad)


def checkpointing_switch(model: nn.Module) -> Callable[..., object] | None:
    """Return the method that turns checkpointing on, under any of its usual names."""
    names = (
        "activation_checkpointing_enable",
        "gradient_checkpointing_enable",
        "enable_gradient_checkpointing",  # diffusers
        "set_grad_checkpointing",  # timm
    )
    return next((getattr(model, name) for name in names if hasattr(model, name)), None)


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that LoRA can adapt, by path, without the output head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        name: module
        for name, module in model.named_modules()
        if name and isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def lora_targets(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the layers that LoRA adapts by default.

    They are the query and value projections, fused or not, as in the LoRA paper. A model with none
    gets every linear layer.
    """
    paths = linear_layers(model)
    leaves = {path: path.rpartition(".")[2] for path in paths}
    chosen = [n for n in leaves.values() if _QUERY_OR_VALUE.fullmatch(n) or _FUSED.fullmatch(n)]
    every = [path if leaf.isdigit() else leaf for path, leaf in leaves.items()]
    return tuple(dict.fromkeys(chosen or every))


def declared_positions(config: PretrainedConfig) -> int | None:
    """Return the context length that a config states, which need not be a hard limit."""
    stated = (_setting(text_config(config), name) for name in _POSITION_SETTINGS)
    return next((value for value in stated if value), None)


def _precision(model: nn.Module, config: PretrainedConfig | None) -> str:
    if config is not None and getattr(model, "is_quantized", False):
        return own_precision(config)
    floating = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    return precision_name(floating) or "fp32"


def _position_limit(model: nn.Module, config: PretrainedConfig | None) -> int | None:
    """Return the usable rows of the model's table of positions, or ``None`` if it has none.

    Only a table of learned or precomputed positions makes a longer input fail.
    """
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


def _idle_experts(model: nn.Module, config: PretrainedConfig | None, copies: Copies) -> int | None:
    """Return how many expert parameters one token does not use, or ``None`` for a dense model."""
    if config is None:
        return None
    settings = text_config(config)
    count = next(filter(None, (_setting(settings, name) for name in _EXPERT_COUNTS)), 1)
    used = next(filter(None, (_setting(settings, name) for name in _EXPERTS_PER_TOKEN)), 1)
    routed = sum(
        _count_weights(parameter) * copies(name)
        for name, parameter in model.named_parameters()
        if "experts" in name.split(".") or (parameter.dim() == 3 and len(parameter) == count)
    )
    return routed * (count - used) // count if count > 1 and routed else None


def _modality(model: nn.Module, config: PretrainedConfig | None) -> str | None:
    if config is None:
        return "vision" if type(model).__module__.startswith(("timm.", "diffusers.")) else None
    parts = [name for name in config.sub_configs if getattr(config, name, None) is not None]
    main = str(getattr(model, "main_input_name", "input_ids"))
    if "text_config" in parts and any(re.search("vision|audio", name) for name in parts):
        return "multimodal"
    if main.startswith("pixel_values"):
        return "vision"
    return "audio" if main in ("input_values", "input_features") else "text"


def _setting(config: PretrainedConfig, name: str) -> int | None:
    """Return a config's setting if it is a positive integer."""
    try:
        value = getattr(config, name, None)
    except Exception:  # a config whose layers differ refuses to give one value for all
        return None
    return value if isinstance(value, int) and value > 0 else None


def _count_weights(parameter: torch.Tensor) -> int:
    """Return the number of weights in a parameter. A 4-bit one packs two in each byte."""
    packed = getattr(parameter, "quant_state", None)
    return int(torch.Size(packed.shape).numel()) if packed is not None else parameter.numel()
