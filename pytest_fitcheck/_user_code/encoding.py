"""What crosses the pipe to the worker: JSON, one message a line, and never a pickle."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .._core.device import on_virtual_cards
from .._core.errors import InvalidInput
from .._core.fields import is_config
from .._core.result import DEVICE, MEASURED, META, VIRTUAL, Outcome, Result, source_of
from .._core.workload import Workload
from .reads import MAIN_IN_WORKER, Place, Value, list_reads

PREFIX = b"fitcheck:"
"""Starts each reply, which tells it from whatever a start-up script has printed."""

# These choose a target or a fallback. They cannot change what one dry run finds.
_NOT_SENT = ("heal", "device", "memory", "exclusive")
_CODE = ("model", "inputs", "step")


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
    functions = functions_of(workload)
    data |= {name: _reference(function, name) for name, function in functions.items()}
    reads = list_reads(functions).values if functions else {}
    return data | {"reads": [[*place, *value] for place, value in reads.items()]}


def functions_of(workload: Workload) -> dict[str, object]:
    """Return the user's functions that a workload names, by field."""
    values = {name: getattr(workload, name) for name in _CODE}
    return {name: value for name, value in values.items() if callable(value)}


def decode_reads(rows: Sequence[Sequence[Any]]) -> dict[Place, Value]:
    return {Place(module, file, tuple(steps)): Value(*rest) for module, file, steps, *rest in rows}


def import_functions(data: Mapping[str, Any]) -> dict[str, object]:
    """Import the functions that an encoded workload names, or the class of its config."""
    references = {name: data[name] for name in _CODE if isinstance(data[name], dict)}
    return {name: _resolve(value.get("class", value)) for name, value in references.items()}


def decode_workload(data: Mapping[str, Any], functions: Mapping[str, Any]) -> Workload:
    """Return the workload, given what ``import_functions`` returned for it."""
    fields = {name: value for name, value in data.items() if name != "reads"} | dict(functions)
    if isinstance(model := data["model"], dict) and "config" in model:
        fields["model"] = functions["model"].from_dict(model["config"])
        if model["attention"]:
            fields["model"]._attn_implementation = model["attention"]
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
    references = [data[name] for name in _CODE if isinstance(data[name], dict)]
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
        wrapper = "<locals>" in name and any(map(callable, _closed_over(function)))
        raise InvalidInput(
            f"{field} must be defined at the top level of a file, so that the dry run can "
            f"import it; {getattr(function, '__qualname__', type(function).__name__)} is not"
            + (" (a decorator needs functools.wraps)" if wrapper else "")
        )
    return {"module": function.__module__, "name": name, "file": str(Path(file).resolve())}


def _closed_over(function: object) -> list[object]:
    return (
        list(inspect.getclosurevars(function).nonlocals.values())
        if inspect.isfunction(function)
        else []
    )


def _resolve(reference: Mapping[str, str]) -> Any:
    found: Any = import_file(reference["module"], Path(reference["file"]))
    for part in reference["name"].split("."):
        found = getattr(found, part)
    return found


def import_file(name: str, file: Path) -> ModuleType:
    """The module in ``file``, under the name that pytest gave it, in any import mode."""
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
