"""Dry runs on request: from memory, from the cache, or from a worker."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._core.device import Target, device_from_json
from .._core.errors import Undecidable
from .._core.result import MEASURED, SIMULATED, VIRTUAL, Outcome, Result
from .._core.units import MIB
from .._core.workload import Workload, training
from .._user_code.dependencies import CURRENT_TEST, VARIABLE, Dependencies, state_of, unchanged
from .._user_code.encoding import encode_workload, runs_user_code, unanswered
from .._user_code.torch_settings import changed_settings
from .cache import Cache, digest, software
from .client import Worker
from .virtual_workers import VirtualWorkers

Progress = Callable[[str | None, float], None]
"""Told what is being waited for and for how many seconds, and ``None`` when the wait is over."""

Prepare = Callable[[], Mapping[str, Any]]
"""Called only if a dry run is needed. What it returns joins the request, but not the cache key."""

_START_SECONDS = 300.0  # importing torch from a cold network drive is no fault of a dry run
_RAM_MARGIN = 256 * MIB
_NO_CARDS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}  # Windows drops ""


def host_worker(threads: int | None = None) -> Worker:
    """A worker for simulations and CPU runs. It sees no card, so it can stay alive."""
    limit = (
        {"OMP_NUM_THREADS": str(threads)} if threads and "OMP_NUM_THREADS" not in os.environ else {}
    )
    return Worker({**_NO_CARDS, **limit})


class Prober:
    def __init__(
        self,
        cache: Cache,
        *,
        timeout: float,
        free_ram: Callable[[], int],
        progress: Progress | None = None,
        worker: Worker | None = None,
        virtual_workers: VirtualWorkers | None = None,
        run_cache: Cache | None = None,
    ) -> None:
        """``run_cache`` is shared with this run's other processes on the host, and ends with it."""
        self._run_cache = run_cache
        self._cache = cache
        self._timeout = timeout
        self._free_ram = free_ram
        self._progress = progress or (lambda what, seconds: None)
        self._host_worker = worker or host_worker()
        self._card_worker = Worker()
        self._virtual_workers = virtual_workers or VirtualWorkers()
        self._results: dict[str, tuple[Result, Dependencies]] = {}
        self._session = os.urandom(8).hex()

    def simulate(self, workload: Workload, target: Target, *, defers: bool = False) -> Result:
        """On ``meta``. One that ``defers`` stops at code that a card would run otherwise."""
        return self._dry_run(SIMULATED, workload, target, defers=defers)

    def run_virtually(self, workload: Workload, target: Target) -> Result:
        """On as many virtual cards as the mark asks for. One rank stands for all of its kind."""
        cards = 1 if workload.parallel else workload.gpus or 1
        return self._dry_run(VIRTUAL, workload, target, cards=cards)

    def measure(self, workload: Workload, target: Target, prepare: Prepare) -> Result:
        return self._dry_run(MEASURED, workload, target, prepare)

    def profile_model(self, workload: Workload, target: Target) -> Result:
        return self._dry_run("profile", workload, target)

    def check_safety(self, workload: Workload, target: Target) -> Result:
        """Return a result whose ``unsafe`` says which safe changes would alter the step."""
        return self._dry_run("safety", workload, target)

    def predict_batch(self, workload: Workload, target: Target, budget: int) -> int | None:
        """A guess at the largest batch, up to the workload's own, that needs at most ``budget``."""
        result = self._dry_run("predict", workload, target, budget=budget)
        return result.defaults["batch_size"] if result.outcome is Outcome.OK else None

    def dataset_length(self, workload: Workload, target: Target) -> Result:
        """Its ``defaults`` hold the number that ``seq_len`` stands for."""
        return self._dry_run("dataset", workload, target)

    def inspect(self, identity: Mapping[str, Any], *, fresh: bool = False) -> Mapping[str, Any]:
        """The accelerators that torch can use. A device that failed is tried again next time."""
        key = digest(["hardware", identity, self._software])
        if not fresh and (stored := self._cache.get(key)):
            return dict(stored[0])
        try:
            found = self._card_worker.ask({"do": "inspect"}, timeout=_START_SECONDS)
        except Undecidable as error:
            return {"devices": [], "busy": [], "unusable": [f"no device could be tried: {error}"]}
        finally:
            self.release_card()
        whole = not found["unusable"] and not found["busy"]
        if whole and (found["devices"] or identity["has_none"]):
            devices = [{**device, "free_bytes": None} for device in found["devices"]]
            self._cache.put(key, {**found, "devices": devices}, {})
        return found

    def release_card(self) -> None:
        """End the worker that holds a device context."""
        self._card_worker.close()

    def close(self) -> None:
        self._host_worker.close()
        self._virtual_workers.close()
        self.release_card()

    @functools.cached_property
    def _software(self) -> str:
        return software()

    def _dry_run(
        self, how: str, workload: Workload, target: Target, prepare: Prepare = dict, **more: int
    ) -> Result:
        device = vars(target.device)
        request: dict[str, Any] = {
            "do": how,
            "workload": encode_workload(workload),
            "device": {**device, "free_bytes": None, "index": None, "uuid": None},
            "capacity": target.capacity_bytes,
            "settings": changed_settings(),
            **more,
        }
        if training(workload):  # a test that trains turns gradients on again
            request["settings"].pop("gradients", None)
        folder = str(Path.cwd()) if runs_user_code(request["workload"]) else None
        key = digest([request, folder, self._software])
        result = self._stored(key)
        if result is None:
            started = time.monotonic()
            way = "virtual GPU" if how == VIRTUAL else how
            what = f"dry run of {workload.describe()['model']} on {target.label} ({way})"

            def tick() -> None:
                self._progress(what, time.monotonic() - started)

            on_card = how == MEASURED and target.device.kind != "cpu"
            try:
                full = request if how == VIRTUAL else {**request, "device": device, **prepare()}
                with (self._run_cache or self._cache).turn(key, self._timeout, tick):
                    result = self._stored(key) or self._ask(key, full, tick)
            finally:
                self._progress(None, 0)
            if on_card and result.outcome not in (Outcome.OK, Outcome.OOM):
                self.release_card()  # its context may be poisoned
        return result

    def _stored(self, key: str) -> Result | None:
        if key in self._results and unchanged(self._results[key][1]):
            return self._results[key][0]
        entry = self._cache.get(key) or (self._run_cache.get(key) if self._run_cache else None)
        if entry is None:
            return None
        self._results[key] = Result.from_json({**entry[0], "cached": True}), entry[1]
        return self._results[key][0]

    def _worker_for(self, request: Mapping[str, Any]) -> Worker:
        if request["do"] == VIRTUAL:
            return self._virtual_workers.on(device_from_json(request["device"]), request["cards"])
        on_card = request["do"] == MEASURED and request["device"]["kind"] != "cpu"
        return self._card_worker if on_card else self._host_worker

    def _ask(self, key: str, request: dict[str, Any], tick: Callable[[], None]) -> Result:
        try:
            worker = self._worker_for(request)
            worker.ask({**request, "do": "import"}, timeout=_START_SECONDS, tick=tick)
            ram = max(self._free_ram() - _RAM_MARGIN, _RAM_MARGIN)
            # Cards share a trace within one test only, since a test may change what it read.
            request = {
                **request,
                "free_ram": ram,
                "session": [self._session, state_of(CURRENT_TEST)],
            }
            reply = worker.ask(request, timeout=self._timeout, ram_limit=ram, tick=tick)
            result, seen, keyed = (
                Result.from_json(reply["result"]),
                reply["dependencies"],
                reply["keyed"],
            )
        except Undecidable as error:
            result, seen, keyed = unanswered(request, str(error)), {}, True
        # The worker's environment has variables of fitcheck's own, so this process's counts.
        variables = [name for name in seen if name.startswith(VARIABLE)]
        variables += [] if keyed else [CURRENT_TEST]
        dependencies = seen | {name: state_of(name) for name in variables}
        self._results[key] = dataclasses.replace(result, cached=True), dependencies
        for cache in (self._run_cache, self._cache if keyed and not result.transient else None):
            if cache:
                cache.put(key, dataclasses.asdict(result), dependencies)
        return result
