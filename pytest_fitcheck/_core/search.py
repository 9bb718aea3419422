"""Finding the largest value of a setting whose dry run passes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from math import isqrt

Measure = Callable[[int], tuple[bool, int | None]]
"""Tries a value. It returns whether the value passed, and the bytes that it needs if known."""


def divisors(number: int) -> list[int]:
    """Return a number's divisors in ascending order.

    To stay quick on a huge number, it leaves out pairs of divisors that are both over 10,000.
    """
    small = [d for d in range(1, min(isqrt(number), 10_000) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def largest_passing(
    values: Sequence[int],
    measure: Measure,
    *,
    budget: int | None,
    needs: Mapping[int, int] | None = None,
    guess: int | None = None,
    may_continue: Callable[[], bool] = lambda: True,
) -> int | None:
    """Return the largest of the ascending ``values`` that passes, or ``None`` if none does.

    A ``guess`` is tried first, and then its neighbour. Memory is close to linear in the value, so
    later tries are predicted from the two needs nearest the budget, those in ``needs`` included.
    The search ends when a value has passed and the next has failed. It bisects when there is
    nothing to predict from, and when three tries in a row have all passed or all failed.
    """
    known = dict(needs or {})
    low, high = -1, len(values)  # values[low] passes, values[high] does not
    streak = 0  # passes in a row if positive, failures in a row if negative
    tries = 0
    while high - low > 1 and may_continue():
        estimate: float | None = guess
        if guess is None or tries >= 2:
            estimate = _value_at_budget(known, budget)
        if estimate is None or abs(streak) >= 3:
            index, streak = (low + high) // 2, 0
        else:
            index = min(max(bisect_right(values, estimate) - 1, low + 1), high - 1)
        passed, need = measure(values[index])
        tries += 1
        if need is not None:
            known[values[index]] = need
        if passed:
            low, streak = index, max(streak, 0) + 1
        else:
            high, streak = index, min(streak, 0) - 1
    return values[low] if low >= 0 else None


def _value_at_budget(needs: Mapping[int, int], budget: int | None) -> float | None:
    """Estimate the value that needs exactly ``budget``, by a line through the two nearest needs."""
    if budget is None or len(needs) < 2:
        return None
    near, far = sorted(needs, key=lambda value: abs(needs[value] - budget))[:2]
    slope = (needs[far] - needs[near]) / (far - near)
    return near + (budget - needs[near]) / slope if slope > 0 else None
