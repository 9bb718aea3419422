"""Caching the results of bodies whose every input is known."""

from __future__ import annotations

import dataclasses
import os

import msgspec
import pytest

from .._control.cache import Cache, digest, software
from .._core.device import Target
from .._core.result import Outcome, Result
from .._core.user_code.dependencies import FILE, state_of
from .._core.user_code.reads import list_reads
from .._core.user_code.sources import Sources
from .._core.workload import Workload
from .._frontend.plugin.settings import Settings

_MAX_DEPENDENCIES = 500


class BodyCache:
    """Make it once the tests are collected. All that collecting has read goes into every key."""

    def __init__(
        self, config: pytest.Config, settings: Settings, target: Target, sources: Sources
    ) -> None:
        self._cache, self._sources = Cache(settings.checker.cache_folder), sources
        self._collected = sources.collect(user_code=True, data=[])
        arguments = [a for a in map(str, config.invocation_params.args) if "--fitcheck" not in a]
        options = [arguments, os.environ.get("PYTEST_ADDOPTS"), state_of(f"{FILE}{config.inipath}")]
        card = dataclasses.replace(target.device, free_bytes=None, index=None, uuid=None)
        place = [card, target.count, target.capacity_bytes, str(config.invocation_params.dir)]
        self._run = digest([software(), self._collected, options, place, settings.allowed])

    def get(self, item: pytest.Item, workload: Workload) -> Result | None:
        entry = self._cache.get(self._key(item, workload))
        return msgspec.convert(entry[0], Result) if entry else None

    def put(self, item: pytest.Item, workload: Workload, result: Result) -> None:
        """Store a result, unless the test, or one before it, could read something unseen."""
        if result.outcome not in (Outcome.OK, Outcome.OOM) or self._sources.left_the_process:
            return
        fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
        code = {name: definitions[-1].func for name, definitions in fixtures.items()}
        code |= {"": getattr(item, "function", None), ".": getattr(item, "cls", None)}
        code |= {"[]": getattr(getattr(item, "callspec", None), "params", None)}
        if not isinstance(item, pytest.Function) or not self._sources.can_key(list_reads(code)):
            return
        read = self._sources.collect(user_code=True, data=[])
        later = {name: state for name, state in read.items() if name not in self._collected}
        if len(later) <= _MAX_DEPENDENCIES:
            self._cache.put(
                self._key(item, workload), dataclasses.replace(result, cached=True), later
            )

    def _key(self, item: pytest.Item, workload: Workload) -> str:
        return digest([self._run, item.nodeid, workload.describe()])
