"""The figures of a card, besides its memory, by which libraries choose their kernels."""

from __future__ import annotations

from typing import NamedTuple

from ..device import Device


class Chip(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    """bitsandbytes chooses its 4-bit product by these, and torch sizes its reductions."""
    gigabytes_per_second: int
    """The memory's bandwidth. transformers chooses its experts' kernel by it."""

    @property
    def threads_per_multiprocessor(self) -> int:
        """From the table of compute capabilities in the CUDA C++ Programming Guide."""
        if self.capability == (7, 5):
            return 1024
        return 1536 if (8, 0) < self.capability < (9, 0) or self.capability >= (11, 0) else 2048


# The makers' nominal figures. None has been read from a card.
_CHIPS = {
    "Tesla V100-SXM2-16GB": Chip((7, 0), 80, 900),
    "Tesla T4": Chip((7, 5), 40, 320),
    "NVIDIA GeForce RTX 2080 SUPER": Chip((7, 5), 48, 496),
    "NVIDIA A100-SXM4-40GB": Chip((8, 0), 108, 1555),
    "NVIDIA A100 80GB PCIe": Chip((8, 0), 108, 1935),
    "NVIDIA A10": Chip((8, 6), 72, 600),
    "NVIDIA A10G": Chip((8, 6), 80, 600),
    "NVIDIA GeForce RTX 3060": Chip((8, 6), 28, 360),
    "NVIDIA GeForce RTX 3080": Chip((8, 6), 68, 760),
    "NVIDIA GeForce RTX 3090": Chip((8, 6), 82, 936),
    "NVIDIA RTX A4000": Chip((8, 6), 48, 448),
    "NVIDIA RTX A6000": Chip((8, 6), 84, 768),
    "NVIDIA L40": Chip((8, 9), 142, 864),
    "NVIDIA L40S": Chip((8, 9), 142, 864),
    "NVIDIA L4": Chip((8, 9), 58, 300),
    "NVIDIA GeForce RTX 4070 Ti": Chip((8, 9), 60, 504),
    "NVIDIA GeForce RTX 4080 SUPER": Chip((8, 9), 80, 736),
    "NVIDIA GeForce RTX 4090": Chip((8, 9), 128, 1008),
    "NVIDIA H100 80GB HBM3": Chip((9, 0), 132, 3350),
    "NVIDIA H200": Chip((9, 0), 132, 4800),
    "NVIDIA B200": Chip((10, 0), 148, 8000),
    "NVIDIA GeForce RTX 5090": Chip((12, 0), 170, 1792),
}
_MI300X = Chip((9, 4), 304, 5300)


def chip_of(device: Device) -> Chip:
    """Return a card's own figures, or else those of the first with the nearest capability."""
    if device.compute_capability is None:
        return _MI300X
    major, minor = device.compute_capability

    def distance(chip: Chip) -> int:
        return abs((chip.capability[0] - major) * 10 + chip.capability[1] - minor)

    return _CHIPS.get(device.name) or min(_CHIPS.values(), key=distance)
