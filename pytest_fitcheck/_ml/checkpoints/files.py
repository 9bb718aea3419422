"""Finding and parsing the JSON files of a model's folder or Hub repository."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from ..._core.errors import FitcheckError, InvalidInput, Undecidable
from .hub import Pinned, cached_file, fetch_file, is_path, revision_file

CONFIG, ADAPTER, PIPELINE = "config.json", "adapter_config.json", "model_index.json"
GENERATION = "generation_config.json"
DENOISERS = ("unet", "transformer")
"""The names that a diffusers pipeline gives to its main model."""
_MAIN_FILES = (CONFIG, ADAPTER, PIPELINE)
_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "image_encoder", "safety_checker")
_PART_FILES = tuple(f"{part}/{CONFIG}" for part in (*DENOISERS, *_ENCODERS, "vae"))
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)


@dataclass(frozen=True)
class JsonFile:
    """One of a model's files, with its top-level object."""

    model: str
    path: Path
    values: dict[str, object]

    def error(self, problem: str) -> FitcheckError:
        """Return the error for a problem in this file. Only a local one is the user's mistake."""
        if is_path(self.model):
            return InvalidInput(f"{self.path} {problem}")
        return Undecidable(f"{self.model}'s cached {self.path} {problem}", transient=True)


def main_file(model: str) -> JsonFile:
    """Return the file that says what a model is: its config, or an adapter's or a pipeline's.

    Raise ``InvalidInput`` for a local path without one, and ``Undecidable`` if the Hub gives none.
    """
    if is_path(model) and (path := Path(model).expanduser().absolute()).is_file():
        return _parsed(model, path)
    for name in sorted(_MAIN_FILES, key=lambda name: _local_copy(model, name) is None):
        if found := read_file(model, name):
            return found
    if is_path(model):
        raise InvalidInput(f"model {model!r} is not a Hub id or a folder with a config.json")
    raise Undecidable(f"{model} has no config.json on the Hub", transient=True)


def read_file(model: str, name: str) -> JsonFile | None:
    """Return one of a model's files, or ``None`` if it has no such file."""
    path = _local_copy(model, name) if is_path(model) else fetch_file(model, name)
    return _parsed(model, path) if path else None


def adapter_file(model: str) -> JsonFile | None:
    """Return the model's adapter settings, if it has any. A silent Hub is taken to have none."""
    if not is_path(model):
        with contextlib.suppress(Undecidable):
            fetch_file(model, ADAPTER)
    path = _local_copy(model, ADAPTER)
    found = _parsed(model, path) if path else None
    beside_a_model = _local_copy(model, CONFIG) is not None
    return None if found and beside_a_model and "peft_type" not in found.values else found


def base_of(model: str) -> str:
    """Return the model whose config and weights an adapter builds on, or else the model itself."""
    main = main_file(model)
    if main.path.name != ADAPTER:
        return model
    base = main.values.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise main.error("names no base_model_name_or_path")
    if is_path(base) and not Path(base).expanduser().exists():
        raise Undecidable(f"the adapter's base model {base} is not here", transient=True)
    return _at_revision(base, main)


def _at_revision(base: str, adapter: JsonFile) -> str:
    """``from_pretrained`` in peft's ``auto.py`` loads the base at the adapter's ``revision``."""
    if is_path(base) or not adapter.values.get("revision"):
        return base
    pinned = Pinned(base)
    pinned.revision = str(adapter.values["revision"])
    return pinned


def folder_of(model: str) -> str:
    """Return what ``from_pretrained`` takes for a model: its Hub id, or its folder."""
    if not is_path(model):
        return model
    path = Path(model).expanduser().absolute()
    return str(path.parent if path.is_file() else path)


def watched_files(model: object, *, tokenizer: bool = False) -> list[str]:
    """Return the files to watch for a change in a model and, if asked, in its tokenizer."""
    if not isinstance(model, str):
        return []
    files = _own_files(model, tokenizer)
    if path := _local_copy(model, ADAPTER):
        with contextlib.suppress(FitcheckError):
            adapter = _parsed(model, path)
            if isinstance(base := adapter.values.get("base_model_name_or_path"), str):
                files += _own_files(_at_revision(base, adapter), tokenizer)
    return files


def _own_files(model: str, tokenizer: bool) -> list[str]:
    parts = _PART_FILES if _local_copy(model, PIPELINE) else ()
    names = (*_MAIN_FILES, GENERATION, *parts, *(_TOKENIZER_FILES if tokenizer else ()))
    if is_path(model):
        named = [str(path) for path in [Path(model).expanduser().absolute()] if path.is_file()]
        return [*named, *(str(Path(folder_of(model), name)) for name in names)]
    mains = filter(None, (cached_file(model, name) for name in _MAIN_FILES))
    return [revision_file(model), *(str(main.parent / name) for main in mains for name in names)]


def _local_copy(model: str, name: str) -> Path | None:
    if not is_path(model):
        return cached_file(model, name)
    path = Path(folder_of(model), name)
    return path if path.is_file() else None


def _parsed(model: str, path: Path) -> JsonFile:
    empty = JsonFile(model, path, {})
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise empty.error(f"is not valid JSON: {error}") from error
    return JsonFile(model, path, values) if isinstance(values, dict) else empty
