"""Giving a test that goes offline what earlier tests downloaded, as the Hub's cache would.

The sandbox drops each test's files, downloads too. Some suites go offline once they have fetched a
model, so its downloads are made again. Their content is in fitcheck's cache by then.
"""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping

from .._core import patches
from .folders import private_folder

_Call = Callable[[], object]


class DownloadHistory:
    """The calls of the Hub's client that this process has made online, by repository."""

    def __init__(self) -> None:
        self._calls: dict[object, dict[str, _Call]] = defaultdict(dict)

    def before(self, kind: str, call: _Call, given: Mapping[str, object]) -> None:
        """Note a call that is made online. Before one made offline, repeat the repository's."""
        calls = self._calls[given["repo_id"]]
        if not (given.get("local_files_only") or _constants()["HF_HUB_OFFLINE"]):
            in_shared_cache = str(given.get("cache_dir")) in ("None", _constants()["HF_HUB_CACHE"])
            if in_shared_cache and not given.get("local_dir"):
                names = ("subfolder", "filename", "revision", "repo_type", "allow_patterns")
                calls[repr([kind, *map(given.get, names)])] = call
            return
        # This folder is dropped together with the downloads.
        done = (
            private_folder() / "hub" / hashlib.sha256(repr(given["repo_id"]).encode()).hexdigest()
        )
        if calls and not done.exists():
            done.mkdir(parents=True, exist_ok=True)
            with patches.patched({"huggingface_hub.constants:HF_HUB_OFFLINE": False}):
                for earlier in list(calls.values()):
                    with contextlib.suppress(Exception):  # as for a file that it lacks
                        earlier()


def _constants() -> Mapping[str, object]:
    return vars(sys.modules["huggingface_hub.constants"])
