"""Workers that were started on virtual cards."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..._core.device import Device
from ..._core.errors import Undecidable, Unsupported
from .worker import Worker

# torch reads a card's properties once, so each kind of card takes a process, of about 1 GiB.
_MAX_KEPT = 3


class VirtualWorkers:
    """Keeps a worker for each of the kinds of card that were used last."""

    def __init__(self) -> None:
        self._workers: dict[tuple[Device, int], tuple[Worker, Callable[[], None]]] = {}

    def on(self, card: Device, count: int) -> Worker:
        """Return the worker that has ``count`` such cards to itself.

        Raise ``Undecidable`` if the virtual GPU cannot start.
        """
        entry = self._workers.pop((card, count), None) or _start(card, count)
        self._keep(_MAX_KEPT - 1)
        self._workers[card, count] = entry
        return entry[0]

    def close(self) -> None:
        """End every worker, and remove its cards."""
        self._keep(0)

    def _keep(self, count: int) -> None:
        while len(self._workers) > count:
            worker, remove_cards = self._workers.pop(next(iter(self._workers)))
            worker.close()
            remove_cards()


def _start(card: Device, count: int) -> tuple[Worker, Callable[[], None]]:
    from .machine import VirtualMachine

    try:
        machine = VirtualMachine(card, count)
    except (Unsupported, OSError) as error:
        raise Undecidable(f"the virtual GPU cannot start: {error}", transient=True) from error
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
    return Worker(machine.environment(os.environ) | visible), machine.close
