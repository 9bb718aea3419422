"""The profile of this machine, made without importing torch here."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._core.device import Device, Hardware, device_from_json
from . import host, nvml
from .catalogue import with_context

LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")
_VISIBILITY = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "NVIDIA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "ONEAPI_DEVICE_SELECTOR",
)
_OTHER_BACKEND = r"^(hip|xpu)\b[^=\n]*=\s*['\"]"

Inspect = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""Has torch try each device in another process. Its argument is all that the answer depends on."""


def profile(inspect: Inspect) -> Hardware:
    driver = nvml.read_driver()
    present = nvml.visible(driver.cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
    build = _torch_build()
    found: Mapping[str, Any] = {"devices": [], "busy": [], "unusable": []}
    if present or sys.platform == "darwin" or not _is_cpu_build(build):
        found = inspect(
            {
                "boot": host.boot_id(),
                "driver": driver.version,
                "cards": [card.uuid for card in driver.cards],
                "visibility": {name: os.environ.get(name) for name in _VISIBILITY},
                "torch": build,
                # NVML lists only NVIDIA's cards, so only their absence is known to last.
                "has_none": not driver.cards and not re.search(_OTHER_BACKEND, build, re.MULTILINE),
            }
        )
    listed = (*found["devices"], *found["busy"])
    accelerators = tuple(_refresh(device_from_json(data), driver) for data in listed)
    unusable = list(found["unusable"])
    if present and not accelerators and not unusable:
        cause = "torch is a CPU build" if _is_cpu_build(build) else "torch does not find it"
        unusable = [f"{card.name or 'an NVIDIA card'}: {cause}" for card in present]
    return Hardware(
        accelerators=accelerators,
        cpu=host.profile_cpu(),
        cpu_cores=host.cpu_cores(),
        versions={name: installed_version(name) for name in LIBRARIES},
        unusable=tuple(unusable),
        busy=tuple(data["index"] for data in found["busy"]),
    )


def installed_version(name: str) -> str | None:
    """From package metadata, since importing bitsandbytes is slow and may contact the Hub."""
    try:
        return importlib.metadata.version(name) if importlib.util.find_spec(name) else None
    except (ImportError, ValueError):
        return None


def _refresh(device: Device, driver: nvml.Driver) -> Device:
    card = driver.card(device.uuid)
    if card is not None and card.free_bytes is not None:
        device = dataclasses.replace(device, free_bytes=card.free_bytes)
    return with_context(device)


def _torch_build() -> str:
    """The text of ``torch/version.py``, which names the release and its backends."""
    try:
        spec = importlib.util.find_spec("torch")
        if spec and spec.origin:
            return Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    except (OSError, ValueError):
        pass
    return ""


def _is_cpu_build(build: str) -> bool:
    backends = re.findall(r"^(?:cuda|hip|xpu)\b[^=\n]*=\s*(\S+)", build, re.MULTILINE)
    return set(backends) == {"None"}
