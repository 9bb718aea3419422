"""One machine's profile, its prober and the heal loop, put together."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .core.decide import decide
from .core.decision import Decision
from .core.device import Device, Hardware, Target
from .core.errors import FitcheckError, InvalidInput, Unsupported
from .core.ladder import Limits
from .core.permissions import Permissions
from .core.result import DECLARED, Memory, Outcome, Result
from .core.support import require_support
from .core.units import MIB
from .core.workload import Workload, require_trainable
from .probe.cache import Cache
from .probe.client import Worker
from .probe.prober import Prober, Progress
from .profiles import hardware, host, nvml
from .profiles.catalogue import catalogue, parse_target

PROBES = ("auto", "simulate", "real")
_CLEAR_MISS = 1.5  # a simulated need of this many capacities is not worth a real run
_RETURN_SECONDS = 10.0
_NOISE = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class CheckerSettings:
    probe: str = "auto"
    cap_bytes: int | None = None
    cards: Sequence[str] = ()
    timeout: float = 300.0
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    cache_folder: Path | None = None


class Checker:
    def __init__(
        self,
        settings: CheckerSettings,
        *,
        progress: Progress | None = None,
        worker: Worker | None = None,
    ) -> None:
        self.settings = settings
        self.prober = Prober(
            Cache(settings.cache_folder),
            timeout=settings.timeout,
            free_ram=lambda: host.ram()[1],
            progress=progress,
            worker=worker,
        )
        self._held_before: dict[str | None, int | None] = {}

    @functools.cached_property
    def hardware(self) -> Hardware:
        return hardware.profile(self.prober.inspect)

    def local_target(self, wanted: str | None = "any") -> Target:
        """This machine's accelerator, or its CPU if it has none or the CPU is ``wanted``."""
        device = self._cpu if wanted == "cpu" else self.hardware.device
        count = 1 if device.kind == "cpu" else self.hardware.count
        cap = self.settings.cap_bytes
        return Target(label=device.kind, device=device, count=count, local=True, cap_bytes=cap)

    def named_target(self, name: str) -> Target:
        if name.strip().lower() == "cpu":
            return self.local_target("cpu")
        target = parse_target(name, catalogue(self.settings.cards))
        return dataclasses.replace(target, cap_bytes=self.settings.cap_bytes)

    def decide(self, workload: Workload, target: Target, leave: Permissions) -> Decision:
        if workload.device == "cpu":  # every machine with a card has a CPU too
            target = dataclasses.replace(self.local_target("cpu"), label=target.label)
        try:
            return decide(
                workload,
                target,
                lambda candidate: self.probe(candidate, target),
                leave=leave,
                limits=self.settings.limits,
                explore=lambda candidate: self.probe(candidate, target, "simulate"),
            )
        finally:
            self.release_card()

    def probe(self, workload: Workload, target: Target, how: str | None = None) -> Result:
        """One attempt. Cards that this machine lacks are always simulated."""
        capacity = target.capacity_bytes
        try:
            require_trainable(workload)
            require_support(workload, target, self._versions)
            declared = _declared(workload, capacity)
            if workload.model is None or declared.outcome is Outcome.OOM:
                return declared
            how = (how or self.settings.probe) if target.local else "simulate"
            result = self._dry_run(workload, target, how)
        except (InvalidInput, Unsupported) as error:
            return refusal(error)
        if declared.memory and result.memory and workload.memory > result.memory.required_bytes:
            return dataclasses.replace(result, memory=declared.memory, source=DECLARED)
        return result

    def release_card(self) -> None:
        """End the worker on the card, and wait a while for the driver to free what it held."""
        self.prober.release_card()
        deadline = time.monotonic() + _RETURN_SECONDS
        while self._held_before:
            uuid, before = self._held_before.popitem()
            while before is not None and time.monotonic() < deadline:
                if (_held_on(uuid) or 0) <= before + _NOISE:
                    break
                time.sleep(0.05)

    def close(self) -> None:
        self.prober.close()

    @functools.cached_property
    def _cpu(self) -> Device:
        return host.profile_cpu()

    @functools.cached_property
    def _versions(self) -> dict[str, str | None]:
        names = ("peft", "bitsandbytes", "flash_attn", "kernels")
        return {name: hardware.installed_version(name) for name in names}

    def _dry_run(self, workload: Workload, target: Target, how: str) -> Result:
        simulate = functools.partial(self.prober.simulate, workload, target)
        if how == "simulate" or (how == "auto" and target.device.kind == "cpu"):
            return simulate()
        if how == "auto" and _settles(simulate(), target):
            return simulate()
        measured = self._measure(workload, target)
        if measured.outcome is Outcome.OOM and simulate().outcome is Outcome.OOM:
            # A run that stopped cannot tell how much more it needed.
            return dataclasses.replace(measured, memory=simulate().memory)
        if how == "auto" and measured.outcome is Outcome.UNKNOWN and measured.transient:
            note = f"not confirmed on the device: {measured.message}"
            return dataclasses.replace(simulate(), notes=(*simulate().notes, note))
        return measured

    def _measure(self, workload: Workload, target: Target) -> Result:
        uuid = target.device.uuid
        if target.device.kind == "cuda" and uuid not in self._held_before:
            self._held_before[uuid] = _held_on(uuid)
        return self.prober.measure(workload, target, others_bytes=self._held_before.get(uuid))


def refusal(error: FitcheckError) -> Result:
    """The result for a workload that was turned down without a dry run."""
    outcome = Outcome.UNSUPPORTED if isinstance(error, Unsupported) else Outcome.INVALID
    return Result(outcome=outcome, source=DECLARED, message=str(error), fix=error.fix)


def _declared(workload: Workload, capacity: int | None) -> Result:
    if workload.memory is None:
        if workload.device == "any":
            message = "the mark gives no model, memory or device to check"
            return Result(outcome=Outcome.UNKNOWN, source=DECLARED, message=message)
        return Result(outcome=Outcome.OK, source=DECLARED, message="the device is present")
    if capacity is None:
        message = "the device's capacity cannot be read"
        return Result(outcome=Outcome.UNKNOWN, source=DECLARED, message=message)
    memory = Memory(source=DECLARED, required_bytes=workload.memory)
    outcome = Outcome.OK if workload.memory <= capacity else Outcome.OOM
    return Result(outcome=outcome, source=DECLARED, memory=memory)


def _settles(simulated: Result, target: Target) -> bool:
    """Whether a simulation leaves a real run nothing to add."""
    memory, capacity = simulated.memory, target.capacity_bytes
    if simulated.outcome is Outcome.OOM and memory and capacity:
        return memory.required_bytes > capacity * _CLEAR_MISS
    return simulated.outcome in (Outcome.INVALID, Outcome.UNSUPPORTED)


def _held_on(uuid: str | None) -> int | None:
    card = nvml.read_driver().card(uuid)
    return card.used_bytes if card else None
