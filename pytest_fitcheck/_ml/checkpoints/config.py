"""Reading a transformers model's config."""

from __future__ import annotations

import copy
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import transformers

from ..._core.errors import Undecidable, one_line
from ..._core.fields import is_config, precision_name
from .files import GENERATION, JsonFile, main_file, read_file

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_MAX_LAYERS = 4096
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?")


def load_config(model: str | PretrainedConfig) -> PretrainedConfig:
    """Return a config that the caller may change, from a Hub id, a path or another config.

    Nothing but ``config.json`` is downloaded. Raise ``InvalidInput`` for a bad local file, and
    ``Undecidable`` if the Hub gives no config or the model cannot be built here.
    """
    if isinstance(model, str):
        return _read(main_file(model))
    _require_buildable(vars(model))
    return copy.deepcopy(model)


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    """Return the config of the model's text part, or of its decoder if there are several."""
    try:
        return config.get_text_config()
    except ValueError:  # the model has several text configs
        return config.get_text_config(decoder=True)


def own_precision(config: PretrainedConfig) -> str:
    """Return the precision that the checkpoint is stored in, or its usual one if it names none."""
    quantization = stored_quantization(config)
    if quantization.get("load_in_4bit") or quantization.get("_load_in_4bit"):
        return str(quantization.get("bnb_4bit_quant_type", "fp4"))
    if quantization.get("load_in_8bit") or quantization.get("_load_in_8bit"):
        return "int8"
    stored = getattr(config, "dtype", None) or getattr(text_config(config), "dtype", None)
    named, method = precision_name(stored), quantization.get("quant_method")
    if (method in ("awq", "gptq") and named is None) or (method, named) == ("awq", "bf16"):
        return "fp16"  # AwqQuantizer.update_dtype
    return named or ("bf16" if method else "fp32")


def generation_config(
    model: str, built: transformers.GenerationConfig
) -> transformers.GenerationConfig:
    """Return the settings that ``from_pretrained`` gives a model, as in ``adjust_generation_fn``.

    ``built`` has those of a model made from its config, with the defaults of the config's class.
    Raise ``Undecidable`` if the Hub does not say whether the model has any.
    """
    file = read_file(model, GENERATION)
    if file is None:
        values = built.to_diff_dict() | main_file(model).values | {"_from_model_config": True}
        settings = transformers.GenerationConfig.from_dict(values)
        settings._original_object_hash = hash(settings)  # as its from_pretrained does
        return settings
    try:
        return transformers.GenerationConfig.from_dict(file.values)
    except (TypeError, ValueError) as error:
        raise file.error(f"is not a valid generation config: {one_line(error)}") from error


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


def _read(file: JsonFile) -> PretrainedConfig:
    model, values, kind = file.model, file.values, file.values.get("model_type")
    if not isinstance(kind, str):
        raise file.error("has no model_type")
    _require_buildable(values)  # some config classes make a list with an entry for each layer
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
        raise file.error(f"is not a valid {kind} config: {one_line(error)}") from error
    config.name_or_path = str(model)
    return config
