"""Adding adapters with peft: new LoRA layers, or those of an adapter's checkpoint."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..._core.errors import InvalidInput, Undecidable, one_line, unknown_name
from ..._core.result import META
from ..._core.workload import Workload, training
from ..checkpoints.files import JsonFile
from .context import BuildContext
from .libraries import require
from .model_profile import linear_layers, lora_targets
from .pretrained import require_safetensors

if TYPE_CHECKING:
    from peft import LoraConfig, PeftConfig

_SHORT_NAMES = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
_TASK_TYPES = {
    "causal-lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "sequence-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
}


def lora_config(workload: Workload, model: nn.Module, notes: list[str]) -> LoraConfig:
    """Return the workload's ``LoraConfig``, with its targets checked against the model.

    Raise ``InvalidInput`` for an argument that peft refuses, or if no target is in the model.
    Targets that peft will ignore are added to ``notes``.
    """
    peft = require("peft", "LoRA")
    lora = workload.lora
    arguments: dict[str, Any] = {}  # the user's own, which peft checks
    if isinstance(lora, Mapping):
        arguments.update(lora)
    elif lora is not True:
        arguments["r"] = lora
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for name in arguments:
        if name in _SHORT_NAMES:
            raise InvalidInput(f"unknown LoraConfig argument {name!r}; use {_SHORT_NAMES[name]!r}")
        if name not in known:
            raise unknown_name("LoraConfig argument", name, known)
    targets = workload.lora_targets or arguments.get("target_modules")
    if targets or not arguments.get("target_parameters"):
        targets = _checked_targets(targets or lora_targets(model), model, notes)
        layers = [m for path, m in linear_layers(model).items() if _matches(targets, path)]
        # GPT-2's Conv1D stores its weight transposed, unless it is about to be quantized.
        transposed = any(isinstance(layer, Conv1D) for layer in layers)
        arguments = {"fan_in_fan_out": transposed, **arguments, "target_modules": targets}
    try:
        return peft.LoraConfig(**{"task_type": _TASK_TYPES.get(workload.task or ""), **arguments})
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"peft refuses lora={lora!r}: {one_line(error)}") from error


def task_of_adapter(file: JsonFile) -> str | None:
    """Return the task that a saved adapter was made for, if it names one."""
    return next(
        (t for t, kind in _TASK_TYPES.items() if kind == file.values.get("task_type")), None
    )


def saved_config(file: JsonFile, workload: Workload) -> PeftConfig:
    """Return a saved adapter's settings. Raise ``InvalidInput`` if the mark describes another."""
    peft = require("peft", "an adapter")
    if workload.lora not in (True, False) or workload.lora_targets:
        raise InvalidInput("the model is an adapter already; leave lora and lora_targets out")
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(file.values.get("peft_type"))
    if kind is None:
        raise Undecidable(f"peft has no adapter type {file.values.get('peft_type')!r}")
    # Like peft, drop the settings of newer releases. How weights began plays no part once saved.
    known = {field.name for field in dataclasses.fields(kind) if field.init} - {"init_lora_weights"}
    values = {name: value for name, value in file.values.items() if name in known}
    try:
        return kind(**values | {"inference_mode": not training(workload)})
    except (TypeError, ValueError) as error:
        raise file.error(f"is refused by peft: {one_line(error)}") from error


def load_adapter(model: nn.Module, source: str, config: PeftConfig) -> nn.Module:
    """Return the model with a saved adapter, or raise ``OSError`` if that is not in safetensors."""
    require_safetensors(source, "adapter_model.safetensors")
    adapted: nn.Module = require("peft", "an adapter").PeftModel.from_pretrained(
        model, source, is_trainable=not config.inference_mode
    )
    return adapted


def prepare_for_kbit_training(model: nn.Module) -> None:
    """Prepare a quantized model for training, without emptying the allocator's cache.

    Only newer releases of peft empty it, which would make the peak depend on the release.
    """
    peft = require("peft", "LoRA")
    prepare = peft.prepare_model_for_kbit_training
    options = {"auto_clear_cache"} & inspect.signature(prepare).parameters.keys()
    prepare(model, use_gradient_checkpointing=False, **dict.fromkeys(options, False))


def add_adapters(model: nn.Module, config: PeftConfig, context: BuildContext) -> nn.Module:
    """Return the model wrapped by peft, with its adapters on the device."""
    peft = require("peft", "LoRA")
    if hasattr(config, "fan_in_fan_out") and not any(
        isinstance(m, Conv1D) for m in model.modules()
    ):
        config.fan_in_fan_out = False
    with context.host():
        adapted: nn.Module = peft.get_peft_model(model, config)
    if context.engine == META:  # on a real device, peft has moved each adapter to its layer
        context.place(adapted)
    return adapted


def _checked_targets(
    targets: str | Sequence[str], model: nn.Module, notes: list[str]
) -> str | list[str]:
    """Return the targets as peft takes them: a pattern as a string, or names as a list."""
    if targets == "all-linear":
        return "all-linear"
    paths = [path for path, _ in model.named_modules()]
    if isinstance(targets, str) and not _is_pattern(targets):
        targets = [targets]
    wanted = [targets] if isinstance(targets, str) else [[name] for name in targets]
    missing = [name for name in wanted if not any(_matches(name, path) for path in paths)]
    missing_names = ", ".join(name if isinstance(name, str) else name[0] for name in missing)
    if len(missing) == len(wanted):
        found = list(lora_targets(model))
        if not found:
            raise InvalidInput("the model has no linear layer for LoRA; name lora_targets")
        leaves = dict.fromkeys(path.rpartition(".")[2] for path in linear_layers(model))
        raise InvalidInput(
            f"LoRA target {missing_names} is not in the model; use {', '.join(found)} "
            f"(its linear layers are {', '.join(list(leaves)[:12])})",
            fix={"lora_targets": found},
        )
    if missing:
        notes.append(f"LoRA target {missing_names} is not in the model, and peft ignores it")
    return targets if isinstance(targets, str) else list(targets)


def _is_pattern(text: str) -> bool:
    try:
        re.compile(text)
    except re.error as error:
        raise InvalidInput(f"lora_targets={text!r} is not a valid pattern: {error}") from error
    return not re.fullmatch(r"[\w.]+", text)


def _matches(targets: str | list[str], path: str) -> bool:
    if isinstance(targets, str):
        return targets == "all-linear" or re.fullmatch(targets, path) is not None
    return any(path == name or path.endswith(f".{name}") for name in targets)
