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

from ..backends import BACKENDS
from ..device import Accelerators, Device, Hardware
from . import host, nvml
from .catalogue import with_context

LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")
_VISIBILITY = [name for backend in BACKENDS.values() for name in backend.visibility]
_OTHER_BACKEND = r"^(hip|xpu)\b[^=\n]*=\s*['\"]"


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """All that decides which accelerators torch finds, so that the answer can be cached."""

    boot: str
    driver: str | None
    card_uuids: list[str | None]
    visibility: Mapping[str, str | None]
    torch_build: str
    packages: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The release of each installed package that adds a backend to torch."""

    @property
    def has_no_card(self) -> bool:
        """Whether it is certain that there is none. NVML lists only NVIDIA's cards."""
        other_backend = self.packages or re.search(_OTHER_BACKEND, self.torch_build, re.MULTILINE)
        return not self.card_uuids and not other_backend


Inspect = Callable[[Fingerprint], Accelerators]
"""Has torch try each device in another process."""


def profile(inspect: Inspect) -> Hardware:
    """Return this machine's profile. ``inspect`` is called only if torch could use a card."""
    driver = nvml.read_driver()
    present = nvml.visible(driver.cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
    build, found = _torch_build(), Accelerators()
    names = filter(None, (backend.package for backend in BACKENDS.values()))
    packages = {
        n: installed_version(n) for n in names if n in sys.modules or importlib.util.find_spec(n)
    }
    if present or packages or sys.platform == "darwin" or _may_find_a_card(build):
        visibility = {name: os.environ.get(name) for name in _VISIBILITY}
        uuids = [card.uuid for card in driver.cards]
        found = inspect(
            Fingerprint(host.boot_id(), driver.version, uuids, visibility, build, packages)
        )
    accelerators = tuple(_refresh(device, driver) for device in (*found.working, *found.busy))
    unusable = list(found.unusable)
    if present and not accelerators and not unusable:
        cause = "torch is a CPU build" if _is_cpu_build(build) else "torch does not find it"
        unusable = [f"{card.name or 'an NVIDIA card'}: {cause}" for card in present]
    return Hardware(
        accelerators=accelerators,
        cpu=host.profile_cpu(),
        cpu_cores=host.cpu_cores(),
        versions={name: installed_version(name) for name in LIBRARIES},
        unusable=tuple(unusable),
        busy=tuple(device.index or 0 for device in found.busy),
    )


def installed_version(name: str) -> str | None:
    """Return a package's release without importing it: bitsandbytes may contact the Hub."""
    try:
        return importlib.metadata.version(name) if importlib.util.find_spec(name) else None
    except (ImportError, ValueError):
        return None


def _refresh(device: Device, driver: nvml.Driver) -> Device:
    """Return a device with its free memory as of now, and with its context's size."""
    card = driver.card(device.uuid)
    if card is not None and card.free_bytes is not None:
        device = dataclasses.replace(device, free_bytes=card.free_bytes)
    return with_context(device)


def _torch_build() -> str:
    """Return the text of ``torch/version.py``, which names the release and its backends."""
    try:
        spec = importlib.util.find_spec("torch")
        if spec and spec.origin:
            return Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    except (OSError, ValueError):
        pass
    return ""


def _may_find_a_card(build: str) -> bool:
    """Return whether torch could find a card that NVML does not list, which takes seconds to try.

    On Linux, CUDA reaches a card through a device file: ``/dev/nvidia*``, ``/dev/nv*`` on a
    Jetson, or ``/dev/dxg`` under WSL.
    """
    if _is_cpu_build(build):
        return False
    if sys.platform != "linux" or re.search(_OTHER_BACKEND, build, re.MULTILINE):
        return True
    return any(re.match("nv(?!me|ram)|dxg", path.name) for path in Path("/dev").iterdir())


def _is_cpu_build(build: str) -> bool:
    backends = re.findall(r"^(?:cuda|hip|xpu)\b[^=\n]*=\s*(\S+)", build, re.MULTILINE)
    return set(backends) == {"None"}
