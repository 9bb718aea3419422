"""Workers that were started on virtual cards."""

from __future__ import annotations

import os
import threading

from ..._core.device import Device
from .worker import Worker

# torch reads a card's properties once, so each kind of card takes a process, of about 1 GiB.
MAX_KEPT = 3


class VirtualWorkers:
    """Keeps a worker for each of the kinds of card that were used last."""

    def __init__(self) -> None:
        self._workers: dict[tuple[Device, int], Worker] = {}
        self._lock = threading.Lock()

    def on(self, card: Device, count: int) -> Worker:
        """Return the worker that has ``count`` such cards to itself."""
        environ = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
        # Only small tensors are computed, and OpenMP's threads wait long for a core that is in use.
        environ["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
        with self._lock:
            worker = self._workers.pop((card, count), None) or Worker(environ, card, count)
            self._keep(MAX_KEPT - 1)
            self._workers[card, count] = worker
        return worker

    def close(self) -> None:
        """End every worker, and remove its cards."""
        self._keep(0)

    def _keep(self, count: int) -> None:
        while len(self._workers) > count:
            self._workers.pop(next(iter(self._workers))).close()
