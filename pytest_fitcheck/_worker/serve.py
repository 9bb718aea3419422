"""The worker process: it reads requests from its input and answers each with one line."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import sys
from typing import Any

from .._allocator.runtime import with_collectives
from .._core.device import device_from_json
from .._core.errors import Undecidable, one_line
from .._core.fields import QUANTIZED
from .._core.result import DEVICE, MEASURED, META, SIMULATED, VIRTUAL, Result
from .._core.workload import Workload
from .._user_code import encoding as wire
from .._user_code.sources import Sources
from .._user_code.torch_settings import apply_settings, settings_kept


def main() -> None:
    # From here on, whatever a model prints goes to the log, and it reads no request by mistake.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sources = Sources()
    for line in requests:
        request = json.loads(line)
        for name in os.environ.keys() - request["environ"].keys():
            del os.environ[name]
        os.environ.update(request.pop("environ"))
        folder, *sys.path[:] = request.pop("place")
        os.chdir(folder)
        reply = _answer(request, sources)
        replies.write(b"\n" + wire.PREFIX + json.dumps(reply).encode() + b"\n")
        replies.flush()
        gc.collect()  # while nobody is waiting


def _answer(request: dict[str, Any], sources: Sources) -> dict[str, Any]:
    if request["do"] == "inspect":
        from .._hardware.devices import inspect_devices

        return inspect_devices()
    if request["do"] == "import":
        _import_libraries(request["workload"])
        return {}
    if wire.engine_of(request) == DEVICE and request["workload"]["parallel"]:
        from .ranks import run_on_ranks

        reply = run_on_ranks(_answer_on_rank, request)
        if isinstance(reply, dict):
            return reply
        result = dataclasses.asdict(wire.unanswered(request, reply))
        return {"result": result, "dependencies": {}, "keyed": True, "spent": False}
    return _answer_here(request, sources)


def _answer_on_rank(request: dict[str, Any]) -> dict[str, Any]:
    return _answer_here(request, Sources())


def _answer_here(request: dict[str, Any], sources: Sources) -> dict[str, Any]:
    from .._models.config import config_files
    from .._user_code.importing import imported

    encoded, engine = request["workload"], wire.engine_of(request)
    user_code, keyed, spent = wire.runs_user_code(encoded), True, False
    cuda = request["device"]["kind"] in ("cuda", "rocm") if engine == META else None
    try:
        with (
            sources.watching() if user_code else contextlib.nullcontext(),
            settings_kept() as settings,
            imported(encoded, cuda=cuda, local=request["do"] == MEASURED) as code,
        ):
            apply_settings(settings | request["settings"])
            result = _dry_run(request, code.workload)
        keyed, spent = not user_code or sources.can_key(code.reads), code.left_state
    except Undecidable as error:
        result = wire.unanswered(request, str(error))
    except Exception as error:
        result, spent = wire.unanswered(request, f"fitcheck itself failed: {one_line(error)}"), True
    model, dataset = encoded["model"], encoded["dataset"]
    data = [*config_files(model, tokenizer=bool(dataset)), *([dataset] if dataset else [])]
    if result.engine == VIRTUAL and not spent:
        from .._virtual.dry_run import is_spent

        spent = is_spent(device_from_json(request["device"]))
    return {
        "result": dataclasses.asdict(result),
        "dependencies": sources.collect(user_code=user_code, data=data),
        "keyed": keyed,
        "spent": spent,
    }


def _import_libraries(workload: dict[str, Any]) -> None:
    """Import ahead of a dry run, so that the time does not count against its limit."""
    names = ["pytest_fitcheck._dryrun.real", "pytest_fitcheck._simulator.simulated"]
    if workload["lora"]:
        names.append("peft")
    if workload["precision"] in QUANTIZED or workload["optimizer"] == "adamw_8bit":
        names.append("bitsandbytes")
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # the dry run meets it again, and reports it
                importlib.import_module(name)
            gc.freeze()  # collections need not walk the libraries again


def _dry_run(request: dict[str, Any], workload: Workload) -> Result:
    from .._dryrun import real
    from .._dryrun.counters import Others
    from .._simulator import simulated

    how, engine, capacity = request["do"], wire.engine_of(request), request["capacity"]
    device = device_from_json(request["device"])
    if request["workload"]["parallel"]:
        device = with_collectives(device)
    others = Others(request.get("others_bytes"), request.get("own_bytes", 0))
    if engine == VIRTUAL:
        from .._virtual import dry_run

        return dry_run.simulate(workload, device, capacity, others)
    if engine == DEVICE:
        return real.measure(workload, device, capacity, request["free_ram"], others)
    if how == SIMULATED:
        identity = json.dumps([request[name] for name in ("session", "workload", "settings")])
        return simulated.simulate(workload, device, capacity, identity, defers=request["defers"])
    if how == "predict":
        return simulated.predict_batch(workload, device, capacity, request["budget"])
    if how == "safety":
        from .._simulator.safety import check_safety

        return check_safety(workload, device)
    if how == "dataset":
        from .dataset_length import dataset_length

        return dataset_length(workload, device)
    return simulated.profile(workload, device)
