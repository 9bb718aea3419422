"""The values that each workload field accepts, and their canonical spellings."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from typing import TYPE_CHECKING, TypeGuard

from .backends import BACKENDS, CARD_TYPES
from .errors import InvalidInput, require_count, unknown_name
from .units import parse_size

if TYPE_CHECKING:
    from transformers import PretrainedConfig

FLOATS = ("fp32", "fp16", "bf16")
MIXED = ("fp16-mixed", "bf16-mixed")
FOUR_BIT = ("nf4", "fp4")
QUANTIZED = ("int8", *FOUR_BIT)
PRECISIONS = (*FLOATS, *MIXED, *QUANTIZED, "qlora4bit")
TORCH_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

# Each task and its transformers auto class. A config that names no architecture
# gets the first task that its model type supports.
TASKS = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "speech-seq2seq": "AutoModelForSpeechSeq2Seq",
    "masked-lm": "AutoModelForMaskedLM",
    "image-text-to-text": "AutoModelForImageTextToText",
    "causal-lm": "AutoModelForCausalLM",
    "image-classification": "AutoModelForImageClassification",
    "ctc": "AutoModelForCTC",
    "audio-classification": "AutoModelForAudioClassification",
    "feature-extraction": "AutoModel",
    "sequence-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
}
# The Trainer's names for bitsandbytes' optimizers, each with its class and the bits of its state.
BITSANDBYTES_OPTIMIZERS = {
    **{
        f"{paged}{kind.lower()}_{bits}bit": (kind, bits)
        for kind in ("AdamW", "Lion", "AdEMAMix")
        for paged in ("", "paged_")
        for bits in (8, 32)
    },
    **{f"rmsprop_bnb_{bits}bit": ("RMSprop", bits) for bits in (8, 32)},
}
_OPTIMIZER_SPELLINGS = {
    "adamw-torch": "adamw",
    "adamw-torch-fused": "adamw_fused",
    "adamw-bnb-8bit": "adamw_8bit",
    "ademamix": "ademamix_32bit",
    "rmsprop-bnb": "rmsprop_bnb_32bit",
}
DEVICES = ("any", "gpu", *BACKENDS, "mps", "cpu")
HEALABLE = (
    "batch_size",
    "grad_accum",
    "gradient_checkpointing",
    "seq_len",
    "precision",
    "lora",
    "lora_targets",
    "attention",
    "compile",
)

_PRECISION_SPELLINGS = {
    "fp32": ("float32", "float", "f32", "32", "32-true", "full", "single"),
    "fp16": ("float16", "half", "f16", "16", "16-true", "fp16-true"),
    "bf16": ("bfloat16", "bf16-true"),
    "fp16-mixed": ("16-mixed", "float16-mixed", "mixed-float16", "mixed-fp16", "amp"),
    "bf16-mixed": ("bfloat16-mixed", "mixed-bfloat16", "mixed-bf16"),
    "int8": ("8bit", "8-bit", "llm.int8"),
    "nf4": ("4bit", "4-bit"),
    "qlora4bit": ("qlora", "qlora-4bit"),
}
_PRECISION_NAMES = {
    **{name: name for name in PRECISIONS},
    **{other: name for name, others in _PRECISION_SPELLINGS.items() for other in others},
}
_TASK_SPELLINGS = {
    "text-generation": "causal-lm",
    "fill-mask": "masked-lm",
    "seq2seq-lm": "seq2seq",
    "text2text-generation": "seq2seq",
    "text-classification": "sequence-classification",
}

Parser = Callable[[str, object], object]
"""Takes a field's name and value, and returns the canonical value or raises ``InvalidInput``."""


def is_config(value: object) -> TypeGuard[PretrainedConfig]:
    """Return whether ``value`` is a transformers config, without importing transformers."""
    return any(base.__name__.lower() == "pretrainedconfig" for base in type(value).__mro__)


def is_torch_dtype(value: object) -> bool:
    """Return whether ``value`` is a ``torch.dtype``, without importing torch."""
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def precision_name(value: object) -> str | None:
    """Return the canonical name of a precision or a floating torch dtype, or else ``None``."""
    name = _PRECISION_NAMES.get(str(value).strip().lower().removeprefix("torch.").replace("_", "-"))
    if is_torch_dtype(value) and name not in FLOATS:  # torch.int8 does not mean LLM.int8
        return None
    return name


def _precision(*allowed: str) -> Parser:
    def parse(field: str, value: object) -> str:
        name = precision_name(value)
        if name is None or name not in allowed:
            raise unknown_name(field, value, allowed)
        return name

    return parse


def _choice(*allowed: str, spellings: Mapping[str, str] | None = None) -> Parser:
    """Return a parser for one of some names, which ignores case and takes ``-`` for ``_``."""
    names = {name.replace("_", "-"): name for name in allowed} | dict(spellings or {})

    def parse(field: str, value: object) -> str:
        word = value.value if isinstance(value, Enum) else value
        name = names.get(str(word).lower().replace("_", "-"))
        if name is None:
            raise unknown_name(field, value, allowed)
        return name

    return parse


def _count_or(*words: str) -> Parser:
    """Return a parser for a positive whole number or one of ``words``."""

    def parse(field: str, value: object) -> int | str:
        if not isinstance(value, str):
            return require_count(field, value)
        if value not in words:
            others = " or ".join(map(repr, words))
            raise InvalidInput(f"{field} must be a whole number or {others}, not {value!r}")
        return value

    return parse


def _text(field: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InvalidInput(f"{field} must be text, not {value!r}")
    return str(os.fspath(value))


def _flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{field} must be True or False, not {value!r}")
    return value


def _function(*parameters: str) -> Parser:
    """Return a parser for a function that can be called with these positional parameters."""

    def parse(field: str, value: object) -> object:
        expected = f"{field} must be a module-level function of ({', '.join(parameters)})"
        if not callable(value):
            raise InvalidInput(f"{expected}, not {value!r}")
        if inspect.isfunction(value):
            signature = inspect.signature(value, follow_wrapped=False)
            try:
                signature.bind(*parameters)
            except TypeError:
                raise InvalidInput(f"{expected}, not {value.__name__}{signature}") from None
        return value

    return parse


def _model(field: str, value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if (isinstance(value, str) and value.strip()) or is_config(value):
        return value
    if (callable(value) and not hasattr(value, "state_dict")) or isinstance(value, type):
        return _function()(field, value)
    found = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
    raise InvalidInput(
        f"{field} must be a Hub id, a folder, a transformers config, or a module-level "
        f"function that returns an nn.Module, not {found}"
    )


def _lora(field: str, value: object) -> bool | int | dict[str, object]:
    if isinstance(value, bool):
        return value
    if hasattr(value, "__index__"):
        return require_count("the lora rank", value)
    if not isinstance(value, Mapping):
        raise InvalidInput(
            f"{field} must be True, False, a rank or a dict of LoraConfig arguments, not {value!r}"
        )
    try:  # The round trip copies the arguments, and turns sets and tuples into lists.
        arguments: dict[str, object] = json.loads(json.dumps(dict(value), default=sorted))
    except TypeError:
        raise InvalidInput(f"{field} may hold only numbers, text, lists and dicts") from None
    return arguments or True


def _lora_targets(field: str, value: object) -> str | tuple[str, ...]:
    if isinstance(value, str) and value:
        return value
    if isinstance(value, Collection) and value and all(isinstance(v, str) for v in value):
        return tuple(sorted(value) if isinstance(value, set | frozenset) else value)
    raise InvalidInput(f"{field} must be a list of module names or one pattern, not {value!r}")


def _image_size(field: str, value: object) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple) and len(value) == 2:
        return tuple(require_count(f"each side in {field}", side) for side in value)
    if not hasattr(value, "__index__"):
        raise InvalidInput(f"{field} must be a side or (height, width), in pixels, not {value!r}")
    return require_count(field, value)


def _heal(field: str, value: object) -> bool | str | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        words: dict[str, bool | str] = {"safe": "safe", "all": True, "off": False}
        if value in words:
            return words[value]
        if value not in HEALABLE:
            raise unknown_name(field, value, [*words, *HEALABLE])
        return (value,)
    if not isinstance(value, Collection):
        raise InvalidInput(f"{field} must be 'safe', True, False or a list of fields")
    for name in value:
        if name not in HEALABLE:
            raise unknown_name("field in heal", name, HEALABLE)
    return tuple(name for name in HEALABLE if name in value)


_one_device = _choice(*DEVICES, spellings={f"{name}:0": name for name in (*CARD_TYPES, "mps")})


def _device(field: str, value: object) -> str | tuple[str, ...]:
    if index := re.fullmatch(rf"({'|'.join(CARD_TYPES)}):([1-9]\d*)", str(value)):
        better = f'device="{index[1]}", gpus={int(index[2]) + 1}'
        raise InvalidInput(f"{field} names a kind of device; for {index[0]}, write {better}")
    if not isinstance(value, list | tuple | set | frozenset):
        return str(_one_device(field, value))
    named = {_one_device(field, name) for name in value}
    kinds = tuple(kind for kind in DEVICES if kind in named)
    if len(kinds) == 1:
        return kinds[0]
    if not kinds or named & {"any", "gpu", "cpu"}:
        allowed = ", ".join(f'"{kind}"' for kind in BACKENDS)
        raise InvalidInput(f'a list of devices takes {allowed} and "mps", not {value!r}')
    return kinds


def _compile(field: str, value: object) -> bool | str:
    if isinstance(value, bool | str) and value in (True, False, "fullgraph", "dynamic"):
        return value
    raise InvalidInput(f'{field} must be True, False, "fullgraph" or "dynamic", not {value!r}')


PARSERS: dict[str, Parser] = {
    "model": _model,
    "task": _choice(*TASKS, spellings=_TASK_SPELLINGS),
    "mode": _choice("inference", "generate", "train"),
    "precision": _precision(*PRECISIONS),
    "compute_dtype": _precision(*FLOATS),
    "double_quant": _flag,
    "batch_size": _count_or("max"),
    "grad_accum": require_count,
    "seq_len": _count_or("p95", "max"),
    "new_tokens": require_count,
    "lora": _lora,
    "lora_targets": _lora_targets,
    "optimizer": _choice(
        *("adamw", "adamw_fused", "adafactor", "sgd", "adagrad", "rmsprop"),
        *BITSANDBYTES_OPTIMIZERS,
        spellings=_OPTIMIZER_SPELLINGS,
    ),
    "gradient_checkpointing": _flag,
    "attention": _choice("eager", "sdpa", "flash_attention_2"),
    "probe_weights": _choice("random", "pretrained"),
    "dataset": _text,
    "text_field": _text,
    "inputs": _function("workload", "device"),
    "step": _function("model", "batch", "optimizer"),
    "device": _device,
    "memory": lambda _, value: parse_size(value),
    "gpus": require_count,
    "exclusive": _flag,
    "compile": _compile,
    "parallel": _choice(
        *("ddp", "fsdp", "tp", "fsdp+tp", "ep", "fsdp+ep", "device_map"),
        spellings={"fsdp2": "fsdp", "tp+fsdp": "fsdp+tp", "ep+fsdp": "fsdp+ep"},
    ),
    "tp_size": require_count,
    "loss_parallel": _flag,
    "heal": _heal,
    "body": _flag,
    "image_size": _image_size,
    "ep_size": require_count,
    "overlap": _flag,
}
