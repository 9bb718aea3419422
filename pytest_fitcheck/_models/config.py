"""Finding and reading a model's config."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import transformers

from .._core.errors import InvalidInput, Undecidable, one_line
from .._core.fields import is_config, precision_name
from .hub import cached_config, fetch_config, is_path, revision_file

if TYPE_CHECKING:
    from transformers import PretrainedConfig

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


def load_config(model: str | PretrainedConfig) -> PretrainedConfig:
    """Return a config that the caller may change, from a Hub id, a path or another config.

    Nothing but ``config.json`` is downloaded. Raise ``InvalidInput`` for a bad local file, and
    ``Undecidable`` if the Hub gives no config or the model cannot be built here.
    """
    if isinstance(model, str):
        return _read(model, _config_file(model))
    _require_buildable(vars(model))
    return copy.deepcopy(model)


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    """Return the config of the model's text part, or of its decoder if there are several."""
    try:
        return config.get_text_config()
    except ValueError:  # the model has several text configs
        return config.get_text_config(decoder=True)


def config_files(model: object, *, tokenizer: bool = False) -> list[str]:
    """Return the files to watch for a change in ``model``'s config and, if asked, its tokenizer."""
    if not isinstance(model, str):
        return []
    if is_path(model):
        file = _local_file(model)
        names = _TOKENIZER_FILES if tokenizer else ()
        return [str(file), *(str(file.with_name(name)) for name in names)]
    return [revision_file(model), *filter(None, [cached_config(model)])]


def own_precision(config: PretrainedConfig) -> str:
    """Return the precision that the checkpoint is stored in, or fp32 if it names none."""
    quantization = stored_quantization(config)
    if quantization.get("load_in_4bit") or quantization.get("_load_in_4bit"):
        return str(quantization.get("bnb_4bit_quant_type", "fp4"))
    if quantization.get("load_in_8bit") or quantization.get("_load_in_8bit"):
        return "int8"
    stored = getattr(config, "dtype", None) or getattr(text_config(config), "dtype", None)
    return precision_name(stored) or "fp32"


def stored_quantization(config: PretrainedConfig) -> dict[str, object]:
    """Return the quantization settings saved with the checkpoint; empty if there are none."""
    found = getattr(config, "quantization_config", None)
    found = found or getattr(text_config(config), "quantization_config", None) or {}
    return dict(found if isinstance(found, dict) else found.to_dict())


def _require_buildable(settings: Mapping[str, object]) -> None:
    """Raise ``Undecidable`` if the config, or one nested in it, has too many layers to build."""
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


def _read(model: str, file: Path) -> PretrainedConfig:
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
