"""Waiting out a server's short rate limit, which a plan over many models invites."""

from __future__ import annotations

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

_T = TypeVar("_T")
_MOST_SECONDS = 15.0


def patiently(request: Callable[[], _T]) -> _T:
    """Return a request's result. Send it again after a 429, within a bounded wait in all."""
    waited = 0.0
    while True:
        try:
            return request()
        except Exception as error:
            response = getattr(error, "response", error)  # urllib's error is its own response
            status = getattr(response, "status_code", None) or getattr(response, "code", None)
            asked = str(getattr(response, "headers", {}).get("Retry-After", ""))
            wait = max(float(asked) if asked.isdecimal() else 0, waited, 1)
            if status != HTTPStatus.TOO_MANY_REQUESTS or waited + wait > _MOST_SECONDS:
                raise
        time.sleep(wait)
        waited += wait
