"""The CPU and the RAM that this process may use."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..device import Device

_ROOT = Path("/")
# Per cgroup version: the limit, the usage, and the part of the usage that can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def profile_cpu(root: Path = _ROOT) -> Device:
    """Return the CPU as a device whose memory is the RAM that this process may use."""
    info = _read(root / "proc/cpuinfo")
    name = re.search(r"^model name\s*:\s*(.+)", info, re.MULTILINE)
    native = re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", info)
    total, available = ram(root)
    return Device(
        kind="cpu",
        name=name[1].strip() if name else platform.machine() or "CPU",
        total_bytes=total,
        free_bytes=available,
        bf16=("native" if native else "emulated") if info else None,
    )


def ram(root: Path = _ROOT) -> tuple[int, int]:
    """Return total and available bytes, within the limits of this cgroup and its ancestors."""
    physical = psutil.virtual_memory()
    total, available = physical.total, physical.available
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            limit = _read(folder / limit_file).strip()
            if not limit.isdigit():
                continue
            usage = _read(folder / usage_file).strip()
            cache = re.search(rf"^{reclaimable} (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
            used = (int(usage) if usage.isdigit() else 0) - (int(cache[1]) if cache else 0)
            total = min(total, int(limit))
            available = min(available, max(int(limit) - max(used, 0), 0))
    return total, available


def cpu_cores(root: Path = _ROOT) -> int | None:
    """Return the cores within this process's affinity mask and its cgroup's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    counts = [len(affinity(0)) if affinity else os.cpu_count()]
    for folder in _cgroups(root, "cpu"):
        version_1 = [_read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        quota = _read(folder / "cpu.max").split() or version_1
        if len(quota) == 2 and all(part.isdigit() and int(part) for part in quota):
            counts.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(filter(None, counts), default=None)


def boot_id() -> str:
    """Return text that changes when the machine restarts, and so when its cards may have."""
    return _read(_ROOT / "proc/sys/kernel/random/boot_id").strip() or str(int(psutil.boot_time()))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders whose limits bind this process, from the mount point down to its own."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield folder
            for part in filter(None, path.split("/")):
                yield (folder := folder / part)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
