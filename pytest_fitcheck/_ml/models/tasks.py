"""Choosing the transformers class and the task for a config."""

from __future__ import annotations

from typing import TYPE_CHECKING

import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from ..._core.errors import InvalidInput, Undecidable
from ..._core.fields import TASKS
from .model_profile import unwrapped

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_MAPPINGS = {
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "speech-seq2seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "feature-extraction": "MODEL",
}


def offered_classes(config: PretrainedConfig) -> dict[str, tuple[str, ...]]:
    """Return the names of transformers' classes for this type of model, by task."""
    return {task: names for task in TASKS if (names := _class_names(task, config))}


def model_class(config: PretrainedConfig, task: str | None) -> tuple[type[PreTrainedModel], str]:
    """Return the class for ``task``, or for the config's own architecture, and the class's task.

    Raise ``InvalidInput`` if the model lacks that task, and ``Undecidable`` if it has no class.
    """
    offered = offered_classes(config)
    named = next(iter(config.architectures or ()), "")
    if task is None:
        task = next((name for name, classes in offered.items() if named in classes), None)
    if task is None:
        if hasattr(transformers, named):  # a head that no task covers
            return getattr(transformers, named), "feature-extraction"
        task = next((name for name in offered if _can_be_default(name, config)), None)
    if task is None or task not in offered:
        return _registered_class(config, task, list(offered))
    return getattr(transformers, named if named in offered[task] else offered[task][0]), task


def _class_names(task: str, config: PretrainedConfig) -> tuple[str, ...]:
    stem = _MAPPINGS.get(task) or f"MODEL_FOR_{task.upper().replace('-', '_')}"
    names = getattr(modeling_auto, f"{stem}_MAPPING_NAMES").get(config.model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


def _can_be_default(task: str, config: PretrainedConfig) -> bool:
    return not (task == "masked-lm" and getattr(config, "is_decoder", False))


def _registered_class(
    config: PretrainedConfig, task: str | None, offered: list[str]
) -> tuple[type[PreTrainedModel], str]:
    """Return a class that the user registered with a transformers auto class, and its task."""
    for name in [task] if task else TASKS:
        mapping = getattr(transformers, TASKS[name])._model_mapping
        if type(config) in mapping:
            return mapping[type(config)], name
    if offered:
        raise InvalidInput(f"{config.model_type} has no task {task!r}; it has {', '.join(offered)}")
    raise Undecidable(f"transformers has no model class for {type(config).__name__}")


def task_of(model: nn.Module, config: PretrainedConfig) -> str | None:
    """Return the task whose class a built model has, if any."""
    classes = {base.__name__ for base in type(unwrapped(model)).__mro__}
    return next((t for t, names in offered_classes(config).items() if classes & set(names)), None)
