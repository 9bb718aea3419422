"""A stand-in for ``nvidia-smi``, through which tests find and read their cards.

It has the list, the two queries and a short table. It reads the virtual cards through NVML.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import pynvml

from .._core.units import MIB
from .._sandbox.noting import note
from . import runtime

_NOT_AVAILABLE = 3  # nvidia-smi's status for an operation that the device does not have
_Field = tuple[str, Callable[[object], object]]


def _memory(part: str) -> _Field:
    return "MiB", lambda card: getattr(pynvml.nvmlDeviceGetMemoryInfo(card), part) // MIB


def _capability(card: object) -> str:
    return "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(card))


_FIELDS: dict[str, _Field] = {
    "index": ("", pynvml.nvmlDeviceGetIndex),
    "count": ("", lambda card: pynvml.nvmlDeviceGetCount()),
    "name": ("", pynvml.nvmlDeviceGetName),
    "uuid": ("", pynvml.nvmlDeviceGetUUID),
    "pci.bus_id": ("", lambda card: f"00000000:{pynvml.nvmlDeviceGetIndex(card):02X}:00.0"),
    "driver_version": ("", lambda card: pynvml.nvmlSystemGetDriverVersion()),
    "compute_cap": ("", _capability),
    "memory.total": _memory("total"),
    "memory.used": _memory("used"),
    "memory.free": _memory("free"),
    "utilization.gpu": ("%", lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).gpu),
    "utilization.memory": ("%", lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).memory),
    "temperature.gpu": ("", lambda card: pynvml.nvmlDeviceGetTemperature(card, 0)),
    "power.draw": ("W", lambda card: f"{pynvml.nvmlDeviceGetPowerUsage(card) / 1000:.2f}"),
    "clocks.sm": ("MHz", lambda card: pynvml.nvmlDeviceGetClockInfo(card, 1)),
}
_PROCESS_UNITS = {"pid": "", "uuid": "", "used_memory": "MiB", "used_gpu_memory": "MiB"}


def main() -> int:
    """Print what the arguments ask for, or else fail and log them as lacking."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    for names in (["-i", "--id"], ["--query-gpu"], ["--query-compute-apps"], ["--format"]):
        parser.add_argument(*names, default="")
    options, others = parser.parse_known_args()
    query = options.query_gpu or options.query_compute_apps
    fields = [name.strip().removeprefix("gpu_") for name in query.split(",") if name]
    others += [
        name for name in fields if name not in (_FIELDS if options.query_gpu else _PROCESS_UNITS)
    ]
    if others:
        runtime.report(b"lacks", f"nvidia-smi's {others[0]}".encode(errors="replace"))
        print(f"the virtual GPU lacks nvidia-smi's {others[0]}", file=sys.stderr)
        return _NOT_AVAILABLE
    pynvml.nvmlInit()
    cards = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    if chosen := set(filter(None, options.id.split(","))):
        cards = [card for card in cards if chosen & {_read(card, "index"), _read(card, "uuid")}]
    if options.query_gpu:
        rows = [[_read(card, name) for name in fields] for card in cards]
        _print_csv({name: _FIELDS[name][0] for name in fields}, rows, options.format)
    elif options.query_compute_apps:
        rows = [[each[name] for name in fields] for card in cards for each in _processes(card)]
        _print_csv({name: _PROCESS_UNITS[name] for name in fields}, rows, options.format)
    else:
        _print_cards(cards, briefly=options.list_gpus)
    return 0


def _read(card: object, name: str) -> str:
    return str(_FIELDS[name][1](card))


def _processes(card: object) -> list[dict[str, str]]:
    return [
        dict.fromkeys(_PROCESS_UNITS, str(each.usedGpuMemory // MIB))
        | {"pid": str(each.pid), "uuid": _read(card, "uuid")}
        for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    ]


def _print_csv(units: dict[str, str], rows: list[list[str]], style: str) -> None:
    if "noheader" not in style:
        print(", ".join(f"{name} [{unit}]" if unit else name for name, unit in units.items()))
    shown = ["" if "nounits" in style else unit for unit in units.values()]
    for row in rows:
        print(", ".join(f"{value} {unit}".strip() for value, unit in zip(row, shown, strict=False)))


def _print_cards(cards: list[object], *, briefly: bool) -> None:
    if not briefly:
        driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
        versions = f"Driver Version: {driver}  CUDA Version: {cuda // 1000}.{cuda % 1000 // 10}"
        print(f"| NVIDIA-SMI {driver}  {versions} |")
    for card in cards:
        index, name = _read(card, "index"), _read(card, "name")
        memory = f"{_read(card, 'memory.used')}MiB / {_read(card, 'memory.total')}MiB"
        listed = f"GPU {index}: {name} (UUID: {_read(card, 'uuid')})"
        print(listed if briefly else f"| {index}  {name} | {memory} |")


if __name__ == "__main__":
    try:
        sys.exit(main())
    finally:
        note(")")  # up to here, what it has read is no part of a test's key
