"""Getting the recordings that the judge asks for: from memory, from the cache, or from a child."""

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
from .._core.device import Accelerators, Device, Target, on_virtual_cards
from .._core.errors import Undecidable
from .._core.hardware.profile import Fingerprint
from .._core.protocol import Answer, Conditions, Question, Request, Step
from .._core.recording import Recording
from .._core.result import DEVICE, META, VIRTUAL, Outcome, Result
from .._core.user_code.dependencies import CURRENT_TEST, VARIABLE, Dependencies, state_of, unchanged
from .._core.user_code.encoding import encode_workload
from .._core.user_code.torch_settings import changed_settings
from .._core.workload import Workload, has_ranks, training
from .cache import Cache, digest, software
from .judge.one_pass import is_conclusive
from .judge.passes import settle
from .judge.verdict import result_of
from .launch.process import free_ram_for_child
from .launch.virtual_workers import VirtualWorkers
from .launch.worker import Worker

Progress = Callable[[str | None, float], None]
"""Told what is being waited for and for how many seconds, and ``None`` when the wait is over."""

_LOG = logging.getLogger("pytest_fitcheck")
_START_SECONDS = 300.0  # importing torch from a cold network drive is no fault of a dry run
_NO_CARDS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}  # Windows drops ""
# Every token takes time on a virtual card, so past this many ``Engines`` gets the need from meta.
_MOST_TOKENS_RUN_AGAIN = 32
_IN_WORDS: dict[object, str] = {
    META: "simulated",
    VIRTUAL: "virtual GPU",
    DEVICE: "measured",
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


class Prober:
    """Puts questions to the right worker, stores the recordings, and has them judged.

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
        self._recordings: dict[str, tuple[Recording, Dependencies]] = {}
        self._session = os.urandom(8).hex()

    def simulate(
        self, workload: Workload, target: Target, *, defers: bool = False, skewed: bool = False
    ) -> Result:
        """Dry-run on ``meta``. ``protocol.Request`` explains the options."""
        request = Request(self._subject(workload, target), META, defers=defers, skewed=skewed)
        return self._judged(request, workload, target)

    def run_virtually(
        self, workload: Workload, target: Target, *, learns_need: bool = True
    ) -> Result:
        """Dry-run on as many virtual cards as the mark asks for. One rank stands for them all."""
        subject, cards = (
            self._subject(workload, target),
            1 if has_ranks(workload) else workload.gpus,
        )
        request = Request(
            subject, VIRTUAL, cards=cards or 1, learns_need=learns_need and _runs_again(workload)
        )
        return self._judged(request, workload, target, lambda: Conditions(subject.device))

    def measure(
        self, workload: Workload, target: Target, take_device: Callable[[], Conditions]
    ) -> Result:
        """Dry-run on the device. ``take_device`` is called only if no recording is stored."""
        engine = VIRTUAL if target.device.kind == "cuda" and on_virtual_cards() else DEVICE
        subject = self._subject(workload, target)
        request = Request(subject, engine, local=True, learns_need=_runs_again(workload))
        result = self._judged(request, workload, target, take_device)
        if _uses_card(request) and result.outcome not in (Outcome.OK, Outcome.OOM):
            self.release_card()  # an error may have broken its context
        return result

    def profile_model(self, workload: Workload, target: Target) -> Result:
        """Return a result whose ``model`` describes the workload's model."""
        question = protocol.ProfileModel(self._subject(workload, target))
        return result_of(self._recording(question, workload, target))

    def check_safety(self, workload: Workload, target: Target) -> Result:
        """Return a result whose ``unsafe`` says which safe changes would alter the step."""
        question = protocol.CheckSafety(self._subject(workload, target))
        return result_of(self._recording(question, workload, target))

    def predict_batch(self, workload: Workload, target: Target, budget: int) -> int | None:
        """Estimate the largest batch, up to the workload's own, that needs at most ``budget``."""
        question = protocol.PredictBatch(self._subject(workload, target), budget)
        size = self._recording(question, workload, target).defaults.get("batch_size")
        return size if isinstance(size, int) else None

    def dataset_length(self, workload: Workload, target: Target) -> Result:
        """Return a result whose ``defaults`` hold the number that ``seq_len`` stands for."""
        question = protocol.DatasetLength(self._subject(workload, target))
        return result_of(self._recording(question, workload, target))

    def ask(
        self, question: Question, conditions: Conditions, tick: Callable[[], None] = lambda: None
    ) -> Answer:
        """Return the answer of the worker that takes such a question, with no look at the cache."""
        worker = self._worker_for(question)
        imports = protocol.ImportLibraries(protocol.step_of(question).workload)
        # Cards share a trace within one test only, since a test may change what it read.
        scope = f"{self._session} {state_of(CURRENT_TEST)}"
        try:
            with worker.turn:
                worker.ask(imports, protocol.Imported, timeout=_START_SECONDS, tick=tick)
                ram = free_ram_for_child()
                message = protocol.Ask(question, conditions, ram, scope)
                return worker.ask(message, Answer, timeout=self._timeout, ram_limit=ram, tick=tick)
        except Undecidable as error:
            return Answer(protocol.lost(question, str(error)))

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

    def _judged(
        self,
        asked: Request,
        workload: Workload,
        target: Target,
        take_device: Callable[[], Conditions] | None = None,
    ) -> Result:
        return settle(asked, lambda each: self._recording(each, workload, target, take_device))

    def _recording(
        self,
        question: Question,
        workload: Workload,
        target: Target,
        take_device: Callable[[], Conditions] | None = None,
    ) -> Recording:
        """Return the stored recording, or else ask a child while showing progress."""
        folder = str(Path.cwd()) if protocol.step_of(question).workload.has_user_code else None
        key = digest([question, folder, self._software])
        if recording := self._stored(key):
            return recording
        started = time.monotonic()
        way = _IN_WORDS[question.engine if isinstance(question, Request) else type(question)]
        what = f"dry run of {workload.describe()['model']} on {target.label} ({way})"
        _LOG.debug("cache miss %s: %s", key, what)

        def tick() -> None:
            self._progress(what, time.monotonic() - started)

        try:
            conditions = take_device() if take_device else Conditions(target.device)
            with (self._run_cache or self._cache).lock(key, self._timeout, tick):
                return self._stored(key) or self._store(key, self.ask(question, conditions, tick))
        finally:
            self._progress(None, 0)

    def _stored(self, key: str) -> Recording | None:
        if key in self._recordings and unchanged(self._recordings[key][1]):
            return self._recordings[key][0]
        for cache in filter(None, (self._cache, self._run_cache)):
            if entry := cache.get(key):
                self._recordings[key] = msgspec.convert(entry[0], Recording), entry[1]
                return self._recordings[key][0]
        return None

    def _store(self, key: str, answer: Answer) -> Recording:
        dependencies = _as_seen_next(answer)
        cached = dataclasses.replace(answer.recording, cached=True)
        self._recordings[key] = cached, dependencies
        if self._run_cache:
            self._run_cache.put(key, cached, dependencies)
        if answer.keyed and not cached.transient and is_conclusive(cached):
            self._cache.put(key, cached, dependencies)
        return answer.recording

    def _worker_for(self, question: Question) -> Worker:
        if _uses_card(question):
            return self._card_worker
        if isinstance(question, Request) and question.engine == VIRTUAL:
            return self._virtual_workers.on(question.subject.device, question.cards)
        return self._host_worker

    def _subject(self, workload: Workload, target: Target) -> Step | protocol.CollectedTest:
        return step_for(workload, plain_device(target.device), target.capacity_bytes)


def _as_seen_next(answer: Answer) -> Dependencies:
    """Return an answer's dependencies, as this process will find them while they hold."""
    # The worker's environment has variables of fitcheck's own, so this process's counts.
    variables = [name for name in answer.dependencies if name.startswith(VARIABLE)]
    if not answer.keyed:  # it holds for the running test alone
        variables.append(CURRENT_TEST)
    return {**answer.dependencies, **{name: state_of(name) for name in variables}}


def plain_device(device: Device) -> Device:
    """Return a device without its free memory, index and UUID, which change no result."""
    return dataclasses.replace(device, free_bytes=None, index=None, uuid=None)


def step_for(workload: Workload, device: Device, capacity: int | None) -> Step:
    """Return a workload as a worker takes it, with this process's settings of torch."""
    settings = changed_settings()
    if training(workload):  # a test that trains turns gradients on again
        settings.pop("gradients", None)
    return Step(device, capacity, encode_workload(workload), settings)


def _runs_again(workload: Workload) -> bool:
    return workload.mode != "generate" or workload.new_tokens <= _MOST_TOKENS_RUN_AGAIN


def _uses_card(question: Question) -> bool:
    return (
        isinstance(question, Request) and question.local and question.subject.device.kind != "cpu"
    )
