"""The rule for which process gets memory on a host's devices, and which has to wait."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_IDLE_SECONDS = 5.0  # between tests for this long, a worker is waiting for more of them


@dataclass
class Holder:
    """One process in the ledger."""

    name: str
    activity: str = ""
    resident: dict[str, int] = field(default_factory=dict)
    """What stays between its tests."""
    share: dict[str, int] = field(default_factory=dict)
    exclusive: bool = False
    waiting_since: float | None = None
    waiting_for: list[str] = field(default_factory=list)
    idle_since: float | None = None

    def holds(self, device: str) -> int:
        return self.resident.get(device, 0) + self.share.get(device, 0)


@dataclass(frozen=True)
class Claim:
    """A request for ``size`` bytes on each of ``count`` devices, or for the devices whole."""

    capacities: Mapping[str, int]
    """The devices that would do."""
    size: int
    count: int = 1
    exclusive: bool = False


def grant(me: Holder, claim: Claim, others: Sequence[Holder], now: float) -> list[str] | None:
    """Return the devices that ``me`` gets, all at once, or ``None`` if it has to wait.

    Claims are served in the order that they were made, so that none starves.
    """
    assert me.waiting_since is not None
    for other in others:
        earlier = other.waiting_since is not None and other.waiting_since < me.waiting_since
        if earlier and claim.capacities.keys() & set(other.waiting_for):
            return None

    def free(device: str) -> int:
        return claim.capacities[device] - sum(holder.holds(device) for holder in (me, *others))

    def available(device: str) -> bool:
        users = [other for other in others if device in other.share]
        if users and (claim.exclusive or any(user.exclusive for user in users)):
            return False
        return free(device) >= claim.size or not any(_may_release(o, device, now) for o in others)

    # A worker stays where its fixtures are, and otherwise goes where there is most room.
    ready = sorted(
        filter(available, claim.capacities),
        key=lambda device: (free(device) < claim.size, not me.resident.get(device), -free(device)),
    )
    return ready[: claim.count] if len(ready) >= claim.count else None


def _may_release(holder: Holder, device: str, now: float) -> bool:
    """Return whether waiting could free a holder's memory. If all wait, the oldest has to run."""
    idle = holder.idle_since is not None and now - holder.idle_since > _IDLE_SECONDS
    return holder.holds(device) > 0 and holder.waiting_since is None and not idle
