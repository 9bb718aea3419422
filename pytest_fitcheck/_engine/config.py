"""Finding a model's config, and the class and the task that go with it."""

from __future__ import annotations

import copy
import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from transformers.models.auto import modeling_auto

from .._core.error_kinds import causes
from .._core.errors import InvalidInput, Undecidable, one_line
from .._core.fields import TASKS, precision_name

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_MAX_LAYERS = 4096
_MAPPINGS = {
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "speech-seq2seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "feature-extraction": "MODEL",
}


def load_config(model: Any) -> Any:
    """A private copy of the config. Nothing but ``config.json`` is downloaded."""
    config = _read(model, _config_file(model)) if isinstance(model, str) else copy.deepcopy(model)
    layers = getattr(text_config(config), "num_hidden_layers", 0)
    if isinstance(layers, int) and layers > _MAX_LAYERS:
        raise Undecidable(f"{layers:,} layers are over the {_MAX_LAYERS:,} that fitcheck builds")
    return config


def text_config(config: Any) -> Any:
    try:
        return config.get_text_config()
    except ValueError:  # it has several
        return config.get_text_config(decoder=True)


def config_files(model: Any, *, tokenizer: bool = False) -> list[str]:
    """The files whose change would give ``model`` another config, or another tokenizer."""
    if not isinstance(model, str):
        return []
    if is_path(model):
        file = _local_file(model)
        return [str(file), *(str(file.with_name(name)) for name in _TOKENIZER_FILES if tokenizer)]
    repository = f"models--{model.replace('/', '--')}"
    revision = Path(huggingface_hub.constants.HF_HUB_CACHE, repository, "refs", "main")
    cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
    return [str(revision), *([cached] if isinstance(cached, str) else [])]


def offered_classes(config: Any) -> dict[str, tuple[str, ...]]:
    """The names of transformers' classes for this type of model, by task."""
    return {task: names for task in TASKS if (names := _class_names(task, config))}


def model_class(config: Any, task: str | None) -> tuple[Any, str]:
    """The transformers class for ``task``, or for the config's own architecture, and its task."""
    offered = offered_classes(config)
    named = next(iter(config.architectures or ()), "")
    if task is None:
        task = next((name for name, classes in offered.items() if named in classes), None)
    if task is None:
        if hasattr(transformers, named):  # a head that no task covers
            return getattr(transformers, named), "feature-extraction"
        task = next((name for name in offered if _suits(name, config)), None)
    if task is None or task not in offered:
        return _registered_class(config, task, list(offered))
    return getattr(transformers, named if named in offered[task] else offered[task][0]), task


def own_precision(config: Any) -> str:
    """The precision that the checkpoint is stored in."""
    quantization = stored_quantization(config)
    if quantization.get("load_in_4bit") or quantization.get("_load_in_4bit"):
        return str(quantization.get("bnb_4bit_quant_type", "fp4"))
    if quantization.get("load_in_8bit") or quantization.get("_load_in_8bit"):
        return "int8"
    stored = getattr(config, "dtype", None) or getattr(text_config(config), "dtype", None)
    return precision_name(stored) or "fp32"


def stored_quantization(config: Any) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None)
    found = found or getattr(text_config(config), "quantization_config", None) or {}
    return dict(found if isinstance(found, dict) else found.to_dict())


def _class_names(task: str, config: Any) -> tuple[str, ...]:
    stem = _MAPPINGS.get(task) or f"MODEL_FOR_{task.upper().replace('-', '_')}"
    names = getattr(modeling_auto, f"{stem}_MAPPING_NAMES").get(config.model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


def _suits(task: str, config: Any) -> bool:
    return not (task == "masked-lm" and getattr(config, "is_decoder", False))


def _registered_class(config: Any, task: str | None, offered: list[str]) -> tuple[Any, str]:
    """A class that the user has registered with one of transformers' auto classes."""
    for name in [task] if task else TASKS:
        mapping = getattr(transformers, TASKS[name])._model_mapping
        if type(config) in mapping:
            return mapping[type(config)], name
    if offered:
        raise InvalidInput(f"{config.model_type} has no task {task!r}; it has {', '.join(offered)}")
    raise Undecidable(f"transformers has no model class for {type(config).__name__}")


def is_path(model: str) -> bool:
    return Path(model).expanduser().exists() or not _HUB_ID.fullmatch(model)


def _local_file(model: str) -> Path:
    path = Path(model).expanduser().absolute()
    return path if path.is_file() else path / "config.json"


def _config_file(model: str) -> Path:
    if is_path(model):
        if not _local_file(model).is_file():
            raise InvalidInput(f"model {model!r} is not a Hub id or a folder with a config.json")
        return _local_file(model)
    try:
        cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
        if isinstance(cached, str):
            return Path(cached)
        # The download retries for minutes after a refusal. This asks once.
        url = huggingface_hub.hf_hub_url(model, "config.json")
        huggingface_hub.get_hf_file_metadata(
            url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        )
        return Path(huggingface_hub.hf_hub_download(model, "config.json"))
    except Exception as error:
        raise Undecidable(hub_trouble(model, error), transient=True) from error


def hub_trouble(model: str, error: BaseException) -> str:
    chain = list(causes(error))
    kinds = {base.__name__ for link in chain for base in type(link).__mro__}
    statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}
    if "GatedRepoError" in kinds:
        return f"{model} is gated: accept its terms on the Hub and set HF_TOKEN"
    if 429 in statuses:
        return f"the Hub is rate-limiting requests, and {model} is not in the local cache"
    if "RepositoryNotFoundError" in kinds or statuses & {401, 404}:
        return f"{model} was not found: it is no folder, and no model on the Hub that you can see"
    if 403 in statuses:
        return f"the Hub refused access to {model} (403)"
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return f"{model} is not in the local cache, and offline mode is on"
    return f"the Hub is unreachable, and {model} is not cached ({one_line(chain[-1], 100)})"


def _read(model: str, file: Path) -> Any:
    def refuse(problem: str) -> Exception:
        if is_path(model):
            return InvalidInput(f"{file} {problem}")
        return Undecidable(f"the config.json of {model} {problem}", transient=True)

    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise refuse(f"is not valid JSON: {error}") from error
    if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
        raise refuse("has no model_type")
    kind = values["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in values:
            raise Undecidable(
                f"{model} needs remote code; load it in a model function to allow that"
            )
        raise Undecidable(f"transformers {transformers.__version__} has no model type {kind!r}")
    try:
        config = transformers.AutoConfig.from_pretrained(str(file), trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:
        raise refuse(f"is not a valid {kind} config: {one_line(error)}") from error
    config.name_or_path = model
    return config
