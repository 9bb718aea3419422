"""What crosses the pipe to the worker: JSON, one message a line, and never a pickle."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .._core.device import on_virtual_cards
from .._core.errors import InvalidInput
from .._core.fields import is_config
from .._core.result import DEVICE, MEASURED, META, VIRTUAL, Outcome, Result, source_of
from .._core.workload import Workload

PREFIX = b"fitcheck:"
"""Starts each reply, which tells it from whatever a start-up script has printed."""

# These choose a target or a fallback. They cannot change what one dry run finds.
_NOT_SENT = ("heal", "device", "memory", "exclusive")


def encode_workload(workload: Workload) -> dict[str, Any]:
    data = {name: value for name, value in vars(workload).items() if name not in _NOT_SENT}
    data["gpus"] = workload.gpus if workload.parallel else None
    model = workload.model
    if is_config(model):
        data["model"] = {
            "class": _reference(type(model), "the config's class"),
            "config": json.loads(json.dumps(model.to_dict(), default=str)),
            "attention": getattr(model, "_attn_implementation", None),
        }
    elif isinstance(model, str) and os.path.exists(folder := os.path.expanduser(model)):  # noqa: PTH110, PTH111
        data["model"] = os.path.abspath(folder)  # noqa: PTH100 (pathlib is several times slower)
    if workload.dataset:
        data["dataset"] = str(Path(workload.dataset).expanduser().absolute())
    for name in ("model", "inputs", "step"):
        if callable(data[name]):
            data[name] = _reference(data[name], name)
    return data


def decode_workload(data: Mapping[str, Any]) -> Workload:
    fields = dict(data)
    for name in ("model", "inputs", "step"):
        value = fields[name]
        if isinstance(value, dict) and "config" in value:
            config = _resolve(value["class"]).from_dict(value["config"])
            if value["attention"]:
                config._attn_implementation = value["attention"]
            fields[name] = config
        elif isinstance(value, dict):
            fields[name] = _resolve(value)
    return Workload(**fields)


def engine_of(request: Mapping[str, Any]) -> str:
    """Return the engine that answers a request. On virtual cards, no run on a card is real."""
    if request["do"] != MEASURED:
        return VIRTUAL if request["do"] == VIRTUAL else META
    return VIRTUAL if on_virtual_cards() and request["device"]["kind"] == "cuda" else DEVICE


def unanswered(request: Mapping[str, Any], message: str) -> Result:
    """Return the result of a dry run that was lost for a cause that may pass."""
    engine = engine_of(request)
    return Result(
        outcome=Outcome.UNKNOWN,
        source=source_of(engine),
        engine=engine,
        message=message,
        transient=True,
    )


def runs_user_code(data: Mapping[str, Any]) -> bool:
    """Whether an encoded workload names a function or a class from outside transformers."""
    references = [
        data[name] for name in ("model", "inputs", "step") if isinstance(data[name], dict)
    ]
    return any(not r.get("class", r)["module"].startswith("transformers.") for r in references)


def _reference(function: Any, field: str) -> dict[str, str]:
    name = getattr(function, "__qualname__", "<")
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    # Of two test files with one name, only the later is in sys.modules.
    file = getattr(function, "__globals__", {}).get("__file__")
    if file is None or hasattr(function, "__wrapped__"):
        file = getattr(module, "__file__", None)
    bound = getattr(function, "__self__", None)
    if "<" in name or file is None or not (bound is None or isinstance(bound, type)):
        raise InvalidInput(
            f"{field} must be defined at the top level of a file, so that the dry run can "
            f"import it; {getattr(function, '__qualname__', type(function).__name__)} is not"
        )
    return {"module": function.__module__, "name": name, "file": str(Path(file).resolve())}


def _resolve(reference: Mapping[str, str]) -> Any:
    found: Any = _import(reference["module"], Path(reference["file"]))
    for part in reference["name"].split("."):
        found = getattr(found, part)
    return found


def _import(name: str, file: Path) -> ModuleType:
    """The module in ``file``, under the name that pytest gave it, in any import mode."""
    if name == "__main__":
        name = "__fitcheck_main__"
    elif name.startswith("transformers."):
        return importlib.import_module(name)
    module = sys.modules.get(name)
    if module is not None and Path(module.__file__ or "").resolve() == file:
        return module
    parent = name.rpartition(".")[0]
    if parent and parent not in sys.modules:
        folder = file.parent.parent if file.name == "__init__.py" else file.parent
        _import(parent, folder / "__init__.py")
        return _import(name, file)  # the package may have imported it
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
