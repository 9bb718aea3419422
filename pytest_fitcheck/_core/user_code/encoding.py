"""A workload as data that can cross to the worker. Functions travel as a file and a name."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import msgspec

from ..errors import InvalidInput
from ..fields import is_config
from ..workload import Workload, from_fields
from .reads import MAIN_IN_WORKER, Place, Value, list_reads

_CODE = ("model", "inputs", "step")
# These choose a target or a fallback. They cannot change what one dry run finds.
_NOT_SENT = ("heal", "device", "memory", "exclusive", "body")


class Reference(msgspec.Struct, frozen=True):
    """Where a function or a class is defined."""

    module: str
    name: str
    file: str


class EncodedConfig(msgspec.Struct, frozen=True):
    """The contents of a transformers config."""

    values: dict[str, object]
    attention: str | dict[str, str] | None


class EncodedWorkload(msgspec.Struct, frozen=True):
    """Made by ``encode_workload``, and turned back by ``decode_workload``."""

    fields: dict[str, object]
    """The fields that hold plain values."""
    code: dict[str, Reference]
    """The fields that hold a function. For a config, ``model`` has its class."""
    config: EncodedConfig | None
    reads: list[tuple[Place, Value]]
    """The values that the functions reach in the test's process."""

    @property
    def has_user_code(self) -> bool:
        """Whether it names a function or a class from outside transformers."""
        return any(not code.module.startswith("transformers.") for code in self.code.values())

    def without_code(self) -> Workload:
        """Return the workload without its functions or config, which takes no import."""
        return from_fields(self.fields)


def encode_workload(workload: Workload) -> EncodedWorkload:
    """Return a workload as data. Raise ``InvalidInput`` for a function that cannot be imported."""
    functions, model, config = functions_of(workload), workload.model, None
    code = {name: _reference(function, name) for name, function in functions.items()}
    fields = dict(vars(workload), gpus=workload.gpus if workload.parallel else None)
    if is_config(model):
        code["model"] = _reference(type(model), "the config's class")
        values = json.loads(json.dumps(model.to_dict(), default=str))
        config = EncodedConfig(values, getattr(model, "_attn_implementation", None))
    elif isinstance(model, str) and os.path.exists(folder := os.path.expanduser(model)):  # noqa: PTH110, PTH111
        fields["model"] = os.path.abspath(folder)  # noqa: PTH100 (pathlib is several times slower)
    if workload.dataset:
        fields["dataset"] = str(Path(workload.dataset).expanduser().absolute())
    for name in (*_NOT_SENT, *code):
        del fields[name]
    reads = list(list_reads(functions).values.items()) if functions else []
    return EncodedWorkload(fields, code, config, reads)


def functions_of(workload: Workload) -> dict[str, object]:
    """Return the user's functions that a workload names, by field."""
    values = {name: getattr(workload, name) for name in _CODE}
    return {name: value for name, value in values.items() if callable(value)}


def import_functions(encoded: EncodedWorkload) -> dict[str, object]:
    """Import the functions that an encoded workload names, or the class of its config."""
    return {name: _resolve(reference) for name, reference in encoded.code.items()}


def decode_workload(encoded: EncodedWorkload, functions: Mapping[str, object]) -> Workload:
    """Return the workload, given what ``import_functions`` returned for it."""
    fields = {**encoded.fields, **functions}
    if encoded.config:
        config = fields["model"] = getattr(functions["model"], "from_dict")(encoded.config.values)  # noqa: B009
        if encoded.config.attention:
            config._attn_implementation = encoded.config.attention
    return from_fields(fields)


def _reference(function: object, field: str) -> Reference:
    name = getattr(function, "__qualname__", "<")
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    # Of two test files with one name, only the later is in sys.modules.
    file = getattr(function, "__globals__", {}).get("__file__")
    if file is None or hasattr(function, "__wrapped__"):
        file = getattr(module, "__file__", None)
    bound = getattr(function, "__self__", None)
    if "<" in name or file is None or not (bound is None or isinstance(bound, type)):
        wrapper = "<locals>" in name and any(map(callable, _closed_over(function)))
        raise InvalidInput(
            f"{field} must be defined at the top level of a file, so that the dry run can "
            f"import it; {getattr(function, '__qualname__', type(function).__name__)} is not"
            + (" (a decorator needs functools.wraps)" if wrapper else "")
        )
    return Reference(function.__module__, name, str(Path(file).resolve()))


def _closed_over(function: object) -> list[object]:
    if not inspect.isfunction(function):
        return []
    return list(inspect.getclosurevars(function).nonlocals.values())


def _resolve(reference: Reference) -> object:
    module: object = import_file(reference.module, Path(reference.file))
    return functools.reduce(getattr, reference.name.split("."), module)


def import_file(name: str, file: Path) -> ModuleType:
    """Import the module in ``file`` under the name that pytest gave it, in any import mode."""
    if name == "__main__":
        name = MAIN_IN_WORKER
    elif name.startswith("transformers."):
        return importlib.import_module(name)
    module = sys.modules.get(name)
    if module is not None and Path(module.__file__ or "").resolve() == file:
        return module
    parent = name.rpartition(".")[0]
    if parent and parent not in sys.modules:
        folder = file.parent.parent if file.name == "__init__.py" else file.parent
        import_file(parent, folder / "__init__.py")
        return import_file(name, file)  # the package may have imported it
    folders = [str(file.parent)] if file.name == "__init__.py" else None
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python module")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if file.exists():  # a folder with no __init__.py is an empty package
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
