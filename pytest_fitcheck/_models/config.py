"""Finding and reading a model's config."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers

from .._core.errors import InvalidInput, Undecidable, one_line
from .._core.fields import is_config, precision_name
from .hub import cached_config, fetch_config, is_path, revision_file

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
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")


def load_config(model: Any) -> Any:
    """A private copy of the config. Nothing but ``config.json`` is downloaded."""
    if isinstance(model, str):
        return _read(model, _config_file(model))
    _require_buildable(vars(model))
    return copy.deepcopy(model)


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
    return [revision_file(model), *filter(None, [cached_config(model)])]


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


def _require_buildable(settings: dict[Any, Any]) -> None:
    for name, value in settings.items():
        if isinstance(value, dict) or is_config(value):
            _require_buildable(value if isinstance(value, dict) else vars(value))
        elif _LAYER_COUNT.fullmatch(str(name)):
            counts = value if isinstance(value, list | tuple) else [value]
            layers = sum(count for count in counts if isinstance(count, int))
            if layers > _MAX_LAYERS:
                raise Undecidable(
                    f"{name} makes {layers:,} layers, over the {_MAX_LAYERS:,} that fitcheck builds"
                )


def _local_file(model: str) -> Path:
    path = Path(model).expanduser().absolute()
    return path if path.is_file() else path / "config.json"


def _config_file(model: str) -> Path:
    if not is_path(model):
        return fetch_config(model)
    if not _local_file(model).is_file():
        raise InvalidInput(f"model {model!r} is not a Hub id or a folder with a config.json")
    return _local_file(model)


def _read(model: str, file: Path) -> Any:
    def refuse(problem: str) -> Exception:
        if is_path(model):
            return InvalidInput(f"{file} {problem}")
        return Undecidable(f"{model}'s cached {file} {problem}", transient=True)

    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise refuse(f"is not valid JSON: {error}") from error
    if not isinstance(values, dict) or not isinstance(values.get("model_type"), str):
        raise refuse("has no model_type")
    _require_buildable(values)  # some config classes make a list with an entry for each layer
    kind = values["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in values:
            raise Undecidable(
                f"{model} needs remote code; load it in a model function to allow that"
            )
        raise Undecidable(f"transformers {transformers.__version__} has no model type {kind!r}")
    try:
        with tempfile.TemporaryDirectory() as folder:  # transformers refuses a byte-order mark
            Path(folder, "config.json").write_text(json.dumps(values), encoding="ascii")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:
        raise refuse(f"is not a valid {kind} config: {one_line(error)}") from error
    config.name_or_path = model
    return config
