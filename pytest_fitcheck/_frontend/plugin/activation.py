"""Building the parts that a run with fitcheck needs, and registering their hooks."""

from __future__ import annotations

import dataclasses
import os

import pytest

from ..._control.checker import Checker, make_machine, make_prober
from ..._control.engines import require_virtual_gpu
from ..._control.scheduling.lease import DeviceLease
from ..._core.errors import InvalidInput
from ..._core.hardware.machine import Machine
from .hooks.busy_cards import BusyCardHooks
from .hooks.current_card import CurrentCardHooks
from .hooks.failure_cleanup import FailureCleanupHooks
from .hooks.fit_check import BeforeSkipMarksHooks, FitCheckHooks
from .hooks.metering import MeteringHooks
from .hooks.neighbours import LastFailedHooks, TimeoutHooks
from .hooks.reporting import ReportingHooks
from .hooks.requirement import RequirementHooks
from .hooks.xdist import ControllerHooks, WorkerHooks, host_folder, switch_off_xdist
from .lazy_meter import LazyMemoryMeter
from .marked_bodies import MarkedBodies
from .progress import ProgressLine
from .settings import Settings, read_settings
from .state import MACHINE
from .threads import Threads


def activate(config: pytest.Config) -> None:
    """Build each part from those before it, and register the hooks that this process needs."""
    settings, progress = read_settings(config), ProgressLine(config)
    xdist_worker = getattr(config, "workerinput", None)
    options, queue = settings.checker, None
    if xdist_worker:
        folder = host_folder(xdist_worker["testrunuid"])
        folder.mkdir(mode=0o700, exist_ok=True)
        threads = max((os.cpu_count() or 1) // xdist_worker["workercount"], 1)
        options = dataclasses.replace(options, host_folder=folder, threads=threads)
    side_by_side = Threads(progress)
    prober = make_prober(options, progress=side_by_side.show)
    config.add_cleanup(prober.close)
    machine = config.stash[MACHINE] = make_machine(options, prober)
    if xdist_worker:
        from ..._control.scheduling.device_queue import DeviceQueue
        from ..._control.scheduling.ledger import Ledger

        queue = DeviceQueue(
            machine, Ledger(folder, xdist_worker["workerid"]), settings.wait, progress
        )
    checker = Checker(options, machine, prober, DeviceLease(prober, queue))
    meter = LazyMemoryMeter(lambda: machine.hardware.device)
    config.add_cleanup(meter.stop)
    if options.probe == "virtual" or settings.body:
        _require_virtual_gpu(settings, machine)
    if settings.body and not config.option.collectonly:
        from ..._control.launch.sandbox import why_no_sandbox

        if cause := why_no_sandbox(settings.allowed, "--fitcheck-allow"):
            raise pytest.UsageError(f"--fitcheck-body: {cause}")

    # pytest calls the last of these first, so a test is set up from the bottom of the list.
    hooks = [TimeoutHooks(), MeteringHooks(settings, machine, meter), CurrentCardHooks()]
    if queue:
        from .hooks.scheduling import SchedulingHooks

        hooks.append(SchedulingHooks(settings, machine, queue, meter))
    bodies = MarkedBodies(config, settings, checker, progress)
    fit_check = FitCheckHooks(settings, checker, bodies, side_by_side)
    hooks.append(fit_check)
    if settings.body and not config.option.collectonly:
        from .body_planner import BodyPlanner
        from .hooks.body_plan import BodyPlanHooks

        planner = BodyPlanner(config, settings, machine, side_by_side, switch_off_xdist(config))
        hooks.append(BodyPlanHooks(planner, machine))
    elif settings.plan:
        hooks.append(BeforeSkipMarksHooks(fit_check))
    hooks.append(FailureCleanupHooks(queue.holders if queue else list))
    if settings.require:
        hooks.append(RequirementHooks(settings.require, machine))
    if not (xdist_worker or settings.plan):
        hooks.append(BusyCardHooks(machine, settings.wait, progress))
    hooks += filter(None, (settings.lane, settings.shard))
    if xdist_worker:
        hooks.append(WorkerHooks(machine))
    else:
        hooks += [ReportingHooks(settings, checker), ControllerHooks(config)]
        if getattr(config, "cache", None):
            hooks.append(LastFailedHooks(config.cache))
    for each in hooks:
        name = type(each).__name__.removesuffix("Hooks").lower()
        config.pluginmanager.register(each, f"fitcheck-{name}")


def _require_virtual_gpu(settings: Settings, machine: Machine) -> None:
    targets = [machine.named_target(name) for name in settings.targets]
    try:
        require_virtual_gpu(targets or [machine.local_target()])
    except InvalidInput as error:
        option = "--fitcheck-body" if settings.body else "--fitcheck-probe"
        raise pytest.UsageError(f"{option}: {error}") from None
