"""Storing the collections and the recordings of bodies, with what they depend on.

A test depends on all that its process has read so far. So dependencies are stored as a chain, in
which each link has those that one pass added. A recording serves every card on which its chain
holds, so the same look-up shares it among the cards of one run.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from .._core.device import Target
from .._core.failure import Cause
from .._core.protocol import Collected
from .._core.recording import Ending, Recording
from .._core.user_code import dependencies as kinds
from .._core.user_code.dependencies import Dependencies
from .body_states import NEVER, States
from .cache import Cache, digest

_MAX_VERSIONS = 12  # of one entry: for other cards, and for other branches
_NEW = "it is new, or so is an option, a setting or an installed release"
_Value = TypeVar("_Value")


class _Version(msgspec.Struct):
    """One answer to a question."""

    link: str
    text: str
    """The answer as JSON, in which the rootdir has a placeholder."""
    context_bytes: int = 0
    most_bytes: int = 0
    """The room on a card below which the answer would be another."""
    is_stored: bool = True


class BodyCache:
    """Shared by all the children of a run. ``key`` has all that no dependency covers."""

    def __init__(self, cache: Cache, states: States, key: object) -> None:
        self._cache, self._states, self._key = cache, states, key
        self._links: dict[str, tuple[str, Dependencies]] = {}
        self._changes: dict[tuple[str, str], str] = {}
        self._versions: dict[str, list[_Version]] = {}
        self._own: set[str] = set()
        """The links that this run has made. They hold throughout it, but for the card's facts."""
        self._downloads: dict[str, set[str | None]] = {}

    def key(self, *parts: object) -> str:
        """Return the key for plain data, dataclasses and requests."""
        return digest(self._text([self._key, *parts]))

    def link(self, before: str, added: Dependencies, target: Target) -> str:
        """Return the chain that has some more dependencies, whose missing states are read now."""
        if not added:
            return before
        named = {self._states.portable(name): state for name, state in added.items()}
        states = {name: state or self._states.of(name, target) for name, state in named.items()}
        link = digest([before, states])
        downloads = {state for name, state in states.items() if name.startswith(kinds.HUB)}
        self._downloads[link] = downloads | self._downloads.get(before, set())
        if link not in self._own:
            self._links[link] = before, states
            self._own.add(link)
            self._cache.put(link, before, states)
        return link

    def collection(self, key: str, target: Target) -> Collected | None:
        """Return the tests as they would be collected on a target, if that is known."""
        version = next((each for each, why in self._find(key, target) if not why), None)
        return self._decoded(version, Collected) if version else None

    def put_collection(self, key: str, collected: Collected, target: Target, stores: bool) -> None:
        link = self.link("", collected.dependencies, target)
        text = self._text(msgspec.structs.replace(collected, dependencies={}, shared={}))
        self._put(key, _Version(link, text), stores)

    def recording(self, key: str, target: Target, *, has_limit: bool) -> Recording | str:
        """Return a recording that holds on a target, or else why there is none."""
        reasons, context = [], target.device.context_bytes
        for version, why in self._find(key, target):
            more = context - version.context_bytes if version.most_bytes else 0
            if not why and has_limit and version.most_bytes + more > (target.capacity_bytes or 0):
                why = "it depends on the card's memory"
            if not why:
                found = _with_context(self._decoded(version, Recording), more)
                return dataclasses.replace(found, cached=version.is_stored)
            reasons.append(why)
        return min(reasons, key=lambda why: "the card" in why, default=_NEW)

    def put_recording(self, key: str, link: str, recording: Recording, target: Target) -> None:
        """Keep a recording for this run, and for later ones unless it may come out otherwise."""
        findings, body = recording.findings, recording.body
        if recording.ending is Ending.LOST or not findings or not body:
            return
        facts = {*findings.used, *(["memory"] if findings.full else [])}
        facts |= {"context"} if body.started_processes or findings.has_nccl else set()
        link = self.link(
            link, dict.fromkeys(f"{kinds.CARD}{fact}" for fact in sorted(facts)), target
        )
        # A download may work next time, unless the Hub has refused it or was never asked.
        downloads = self._downloads.get(link)
        is_refused = not downloads or any(str(each).startswith(kinds.REFUSED) for each in downloads)
        stores = is_refused or not (findings.unavailable or recording.cause is Cause.DOWNLOAD)
        stores &= recording.cause not in (Cause.TIMEOUT, Cause.CRASH)
        most, context = 0 if findings.full else body.most_bytes, target.device.context_bytes
        self._put(key, _Version(link, self._text(recording), context, most), stores)

    def _text(self, value: object) -> str:
        return self._states.portable(json.dumps(msgspec.to_builtins(value), ensure_ascii=False))

    def _put(self, key: str, new: _Version, stores: bool) -> None:
        others = [each for each in self._versions_of(key) if each.link != new.link]
        self._versions[key] = [msgspec.structs.replace(new, is_stored=False), *others]
        if stores:
            stored = self._cache.get(key)
            earlier = msgspec.convert(stored[0], list[_Version]) if stored else []
            kept = [new, *(each for each in earlier if each.link != new.link)]
            self._cache.put(key, kept[:_MAX_VERSIONS], {})

    def _versions_of(self, key: str) -> list[_Version]:
        if key in self._versions:
            return self._versions[key]
        stored = self._cache.get(key)
        return msgspec.convert(stored[0], list[_Version]) if stored else []

    def _find(self, key: str, target: Target) -> Iterator[tuple[_Version, str]]:
        """Yield each version of an entry, with why it does not hold."""
        for version in self._versions_of(key):
            yield version, self._change_in(version.link, target, version.is_stored)

    def _change_in(self, link: str, target: Target, is_stored: bool) -> str:
        """Return the first dependency of a chain that has changed, in words."""
        chain, scope = [], f"{target.label} {is_stored}"
        while link and (link, scope) not in self._changes:
            if link not in self._links:
                if not (stored := self._cache.get(link, lambda _: True)):
                    return _NEW
                self._links[link] = str(stored[0]), stored[1]
            chain.append(link)
            link = self._links[link][0]
        why = self._changes.get((link, scope), "")
        for link in reversed(chain):
            states = self._links[link][1].items()
            counted = (each for each in states if is_stored or each[0].startswith(kinds.CARD))
            changed = (each for each in counted if not self._states.holds(*each, target))
            why = self._changes[link, scope] = why or next((_words(*each) for each in changed), "")
        return why

    def _decoded(self, version: _Version, kind: type[_Value]) -> _Value:
        root = json.dumps(self._states.local("<rootdir>"))[1:-1]
        return msgspec.convert(json.loads(version.text.replace("<rootdir>", root)), kind)


def _with_context(recording: Recording, more: int) -> Recording:
    """Return a recording as it would be on a card whose context is larger by so much."""
    memory = recording.memory
    if not more or not memory or not memory.required_bytes:
        return recording
    breakdown = {name: size + more * (name == "context") for name, size in memory.breakdown.items()}
    memory = dataclasses.replace(
        memory, required_bytes=memory.required_bytes + more, breakdown=breakdown
    )
    return dataclasses.replace(recording, memory=memory)


def _words(name: str, state: str | None) -> str:
    kind, colon, rest = name.partition(":")
    rest = rest.removeprefix("<rootdir>/")
    if kind + colon == kinds.CARD:
        return f"it depends on the card's {rest}"
    if kind + colon == kinds.UNKEYED:
        return f"it cannot be kept, since {rest}"
    subject = {
        kinds.VARIABLE: f"the variable {rest}",
        kinds.ENVIRONMENT: "the environment, which is listed or handed to a program,",
        kinds.HUB: " ".join(rest.split(" ")[2:]),
    }.get(kind + colon, rest)
    return f"{subject} {'has no version' if state == NEVER else 'has changed'}"
