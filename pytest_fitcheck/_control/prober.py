"""Getting a dry run's result: from memory, from the cache, or from a worker."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from .._core import protocol
from .._core.device import Accelerators, Target
from .._core.errors import Undecidable
from .._core.hardware import host
from .._core.hardware.profile import Fingerprint
from .._core.protocol import Answer, Conditions, Question, Subject
from .._core.result import Outcome, Result
from .._core.units import MIB
from .._core.user_code.dependencies import CURRENT_TEST, VARIABLE, Dependencies, state_of, unchanged
from .._core.user_code.encoding import encode_workload
from .._core.user_code.torch_settings import changed_settings
from .._core.workload import Workload, has_ranks, training
from .cache import Cache, digest, software
from .launch.virtual_workers import VirtualWorkers
from .launch.worker import Worker

Progress = Callable[[str | None, float], None]
"""Told what is being waited for and for how many seconds, and ``None`` when the wait is over."""

_LOG = logging.getLogger("pytest_fitcheck")
_START_SECONDS = 300.0  # importing torch from a cold network drive is no fault of a dry run
_RAM_MARGIN = 256 * MIB
_NO_CARDS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}  # Windows drops ""
_IN_WORDS: dict[type, str] = {
    protocol.Simulate: "simulated",
    protocol.RunVirtually: "virtual GPU",
    protocol.Measure: "measured",
    protocol.ProfileModel: "profile",
    protocol.CheckSafety: "safety",
    protocol.PredictBatch: "predict",
    protocol.DatasetLength: "dataset",
}


def host_worker(threads: int | None = None) -> Worker:
    """Return a worker for simulations and CPU runs. It sees no card, so it can stay alive."""
    environ = dict(_NO_CARDS)
    if threads and "OMP_NUM_THREADS" not in os.environ:
        environ["OMP_NUM_THREADS"] = str(threads)
    return Worker(environ)


def free_ram_for_worker() -> int:
    """Return the bytes by which a worker may grow now, which leaves the machine a margin."""
    return max(host.ram()[1] - _RAM_MARGIN, _RAM_MARGIN)


class Prober:
    """Puts questions about workloads to the right worker, and stores their results.

    ``run_cache`` is shared with this run's other processes on the host, and ends with the run.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        timeout: float,
        progress: Progress | None = None,
        worker: Worker | None = None,
        virtual_workers: VirtualWorkers | None = None,
        run_cache: Cache | None = None,
    ) -> None:
        self._run_cache = run_cache
        self._cache = cache
        self._timeout = timeout
        self._progress = progress or (lambda what, seconds: None)
        self._host_worker = worker or host_worker()
        self._card_worker = Worker()
        self._virtual_workers = virtual_workers or VirtualWorkers()
        self._results: dict[str, tuple[Result, Dependencies]] = {}
        self._session = os.urandom(8).hex()

    def simulate(
        self, workload: Workload, target: Target, *, defers: bool = False, skewed: bool = False
    ) -> Result:
        """Dry-run on ``meta``. ``protocol.Simulate`` explains the options."""
        question = protocol.Simulate(_subject(workload, target), defers, skewed)
        return self._result(question, workload, target)

    def run_virtually(self, workload: Workload, target: Target) -> Result:
        """Dry-run on as many virtual cards as the mark asks for. One rank stands for them all."""
        cards = 1 if has_ranks(workload) else workload.gpus or 1
        question = protocol.RunVirtually(_subject(workload, target), cards)
        return self._result(question, workload, target, lambda: Conditions(question.subject.device))

    def measure(
        self, workload: Workload, target: Target, take_device: Callable[[], Conditions]
    ) -> Result:
        """Dry-run on the device. ``take_device`` is called only if no result is stored."""
        question = protocol.Measure(_subject(workload, target))
        return self._result(question, workload, target, take_device)

    def profile_model(self, workload: Workload, target: Target) -> Result:
        """Return a result whose ``model`` describes the workload's model."""
        return self._result(protocol.ProfileModel(_subject(workload, target)), workload, target)

    def check_safety(self, workload: Workload, target: Target) -> Result:
        """Return a result whose ``unsafe`` says which safe changes would alter the step."""
        return self._result(protocol.CheckSafety(_subject(workload, target)), workload, target)

    def predict_batch(self, workload: Workload, target: Target, budget: int) -> int | None:
        """Estimate the largest batch, up to the workload's own, that needs at most ``budget``."""
        question = protocol.PredictBatch(_subject(workload, target), budget)
        size = self._result(question, workload, target).defaults.get("batch_size")
        return size if isinstance(size, int) else None

    def dataset_length(self, workload: Workload, target: Target) -> Result:
        """Return a result whose ``defaults`` hold the number that ``seq_len`` stands for."""
        return self._result(protocol.DatasetLength(_subject(workload, target)), workload, target)

    def inspect(self, fingerprint: Fingerprint, *, fresh: bool = False) -> Accelerators:
        """Return the accelerators that torch can use. One that failed is tried again next time."""
        key = digest(["hardware", fingerprint, self._software])
        if not fresh and (stored := self._cache.get(key)):
            return msgspec.convert(stored[0], Accelerators)
        try:
            reply = self._card_worker.ask(
                protocol.Inspect(), protocol.Inspected, timeout=_START_SECONDS
            )
        except Undecidable as error:
            return Accelerators(unusable=(f"no device could be tried: {error}",))
        finally:
            self.release_card()
        found = reply.accelerators
        if not (found.unusable or found.busy) and (found.working or fingerprint.has_no_card):
            lasting = (dataclasses.replace(device, free_bytes=None) for device in found.working)
            self._cache.put(key, Accelerators(tuple(lasting)), {})
        return found

    def release_card(self) -> None:
        """End the worker that holds a device context."""
        self._card_worker.close()

    def close(self) -> None:
        """End every worker."""
        self._host_worker.close()
        self._virtual_workers.close()
        self.release_card()

    @functools.cached_property
    def _software(self) -> str:
        return software()

    def _result(
        self,
        question: Question,
        workload: Workload,
        target: Target,
        take_device: Callable[[], Conditions] | None = None,
    ) -> Result:
        """Return the stored result, or else ask a worker while showing progress."""
        folder = str(Path.cwd()) if question.subject.workload.has_user_code else None
        key = digest([question, folder, self._software])
        if result := self._stored(key):
            return result
        started, way = time.monotonic(), _IN_WORDS[type(question)]
        what = f"dry run of {workload.describe()['model']} on {target.label} ({way})"
        _LOG.debug("cache miss %s: %s", key, what)

        def tick() -> None:
            self._progress(what, time.monotonic() - started)

        try:
            conditions = take_device() if take_device else Conditions(target.device)
            with (self._run_cache or self._cache).lock(key, self._timeout, tick):
                result = self._stored(key) or self._store(
                    key, self._ask(question, conditions, tick)
                )
        finally:
            self._progress(None, 0)
        if _uses_card(question) and result.outcome not in (Outcome.OK, Outcome.OOM):
            self.release_card()  # an error may have broken its context
        return result

    def _stored(self, key: str) -> Result | None:
        if key in self._results and unchanged(self._results[key][1]):
            return self._results[key][0]
        entry = self._cache.get(key) or (self._run_cache.get(key) if self._run_cache else None)
        if entry is None:
            return None
        self._results[key] = msgspec.convert(entry[0], Result), entry[1]
        return self._results[key][0]

    def _store(self, key: str, answer: Answer) -> Result:
        # The worker's environment has variables of fitcheck's own, so this process's counts.
        variables = [name for name in answer.dependencies if name.startswith(VARIABLE)]
        if not answer.keyed:  # it holds for the running test alone
            variables.append(CURRENT_TEST)
        dependencies = answer.dependencies | {name: state_of(name) for name in variables}
        cached = dataclasses.replace(answer.result, cached=True)
        self._results[key] = cached, dependencies
        if self._run_cache:
            self._run_cache.put(key, cached, dependencies)
        if answer.keyed and not cached.transient:
            self._cache.put(key, cached, dependencies)
        return answer.result

    def _ask(self, question: Question, conditions: Conditions, tick: Callable[[], None]) -> Answer:
        try:
            worker = self._worker_for(question)
            imports = protocol.ImportLibraries(question.subject.workload)
            worker.ask(imports, protocol.Imported, timeout=_START_SECONDS, tick=tick)
            ram = free_ram_for_worker()
            # Cards share a trace within one test only, since a test may change what it read.
            scope = f"{self._session} {state_of(CURRENT_TEST)}"
            request = protocol.Ask(question, conditions, ram, scope)
            return worker.ask(request, Answer, timeout=self._timeout, ram_limit=ram, tick=tick)
        except Undecidable as error:
            return Answer(protocol.unanswered(question, str(error)))

    def _worker_for(self, question: Question) -> Worker:
        if isinstance(question, protocol.RunVirtually):
            return self._virtual_workers.on(question.subject.device, question.cards)
        return self._card_worker if _uses_card(question) else self._host_worker


def _subject(workload: Workload, target: Target) -> Subject:
    settings, device = changed_settings(), target.device
    if training(workload):  # a test that trains turns gradients on again
        settings.pop("gradients", None)
    device = dataclasses.replace(device, free_bytes=None, index=None, uuid=None)
    return Subject(encode_workload(workload), device, target.capacity_bytes, settings)


def _uses_card(question: Question) -> bool:
    return isinstance(question, protocol.Measure) and question.subject.device.kind != "cpu"
