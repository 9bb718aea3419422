"""Running one test with its fixtures in the child, and telling how it ended."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Generator
from pathlib import Path

import pytest

from .._core.error_kinds import ErrorKind, causes, classify_error
from .._core.errors import one_line
from .._core.project import is_users_module
from .._frontend.plugin.hooks.failure_cleanup import drop_locals
from .._ml.tracing.guesses import VALUE_ERRORS
from .assertions import HOOKS
from .cards import Cards, ProcessState
from .dry_run import Ending, NeedsNewProcess
from .leftovers import Leftovers

_NOT_A_RESULT = "Skipped: fitcheck: a dry run on a virtual GPU"


class BodyRunner:
    """Runs tests through pytest's own hooks, so that the user's plugins and fixtures take part.

    A fixture of a wider scope serves later tests too, unless it has to do with the cards. Then it
    is torn down after each test, so that each is charged for its own fixtures and for no others.
    It is also torn down after a test that changed its files.
    """

    def __init__(self, session: pytest.Session, cards: Cards, leftovers: Leftovers) -> None:
        self.is_spent = False
        """A test has destroyed files that collection made, so another needs a new process."""
        self._session, self._cards, self._leftovers = session, cards, leftovers
        self._endings: list[tuple[str, Ending]] = []
        self._state = self._first_state = ProcessState()
        self._fixtures_use_cards = False

    def run(self, item: pytest.Item) -> Ending:
        """Run a test once, and leave no fixture of it on the cards."""
        self._tear_down(keeping=item)
        if not self.is_spent and not self._leftovers.drop():
            self.tear_down_all()
            if self.is_spent:  # by the teardown of an earlier test's fixtures
                raise NeedsNewProcess
        self._endings, self._state = [], ProcessState()
        _make_hypothesis_repeatable(item)
        try:
            # With its parent as the next item, pytest keeps the fixtures of wider scopes.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        except (pytest.exit.Exception, KeyboardInterrupt) as error:
            self._endings.append(("call", _ending_of(error, item)))
            self._fixtures_use_cards = True
        self._session.shouldfail = self._session.shouldstop = False
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        _forget_instance(item)
        self._state.restore()
        if self._fixtures_use_cards or self._cards.hold_anything() or not self._leftovers.drop():
            self.tear_down_all()
        return _first_that_counts(self._endings)

    def tear_down_all(self) -> None:
        """Tear down the fixtures of every scope."""
        self._tear_down(keeping=None)
        self._fixtures_use_cards = False
        self._first_state.restore()
        self.is_spent |= not self._leftovers.drop_all()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        try:
            with self._leftovers.keeping_files_of(request):
                return (yield)
        finally:
            self._state = ProcessState()  # what it sets holds for the tests after this one
            self._fixtures_use_cards |= self._cards.were_used()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo:
            self._endings.append((call.when, _ending_of(call.excinfo.value, item)))
            drop_locals(call.excinfo.value)
        else:
            self._endings.append((call.when, Ending()))
        if call.when == "call" or report.failed:  # so that no plugin reports it, or reruns it
            report.outcome, report.longrepr = "skipped", (str(item.path), 1, _NOT_A_RESULT)
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Set no timer, since time on a virtual card is not real. ``fitcheck_timeout`` applies."""
        return True

    def _tear_down(self, keeping: pytest.Item | None) -> None:
        # The error of a wide fixture's teardown belongs to no one test.
        with contextlib.suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
            self._session._setupstate.teardown_exact(keeping)


def _first_that_counts(endings: list[tuple[str, Ending]]) -> Ending:
    """Return how a test ended, given how each of its phases and subtests did."""
    calls = [ending for when, ending in endings if when == "call"]
    # A test's own report follows those of its subtests, whose skips are not the test's.
    own = [*(ending for when, ending in endings if when == "setup"), *calls[-1:]]
    ranked = [ending for _, ending in endings if ending.out_of_memory]
    ranked += [ending for when, ending in endings if ending.error and when != "teardown"]
    ranked += [ending for ending in own if ending.skipped is not None]
    ranked += [ending for _, ending in endings if ending.error]
    return ranked[0] if ranked else Ending()


def _ending_of(error: BaseException, item: pytest.Item) -> Ending:
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        return Ending(skipped=str(error))
    if type(error).__name__ == "SkipTest":
        return Ending(skipped=str(error))
    errors = list(getattr(error, "exceptions", None) or [error])  # it may be a group
    where = _line_of(errors[0], item)
    what = f"raised {one_line(errors[0])}"
    if isinstance(errors[0], AssertionError) and HOOKS in str(errors[0]):
        what = f"failed `{traceback.extract_tb(errors[0].__traceback__)[-1].line}`"
    return Ending(
        error=f"the test {what}" + (f", at {where}" if where else ""),
        out_of_memory=any(classify_error(each) is ErrorKind.OOM for each in errors),
        refuses_values=isinstance(errors[0], VALUE_ERRORS),
    )


def _line_of(error: BaseException, item: pytest.Item) -> str | None:
    """Return the innermost line of the test's file that led to an error, or else of the project."""
    frames = [
        f for link in causes(error) for f in reversed([*traceback.walk_tb(link.__traceback__)])
    ]
    lines = [
        (Path(f.f_code.co_filename), line) for f, line in frames if is_users_module(f.f_globals)
    ]
    own = [place for place in lines if place[0] == item.path]
    return next((f"{path.name}:{line}" for path, line in own or lines), None)


def _forget_instance(item: pytest.Item) -> None:
    """Drop what a test stored on ``self``, so that another pass through it starts afresh."""
    if isinstance(item, pytest.Function) and item.cls and vars(item).get("_instance") is not None:
        del vars(item)["_instance"]
        vars(item)["_obj"] = None


def _make_hypothesis_repeatable(item: pytest.Item) -> None:
    """Give a hypothesis test the same examples each time, with no deadline and no shrinking."""
    function = getattr(item, "function", None)
    if settings := getattr(function, "_hypothesis_internal_use_settings", None):
        hypothesis = sys.modules["hypothesis"]
        vars(function)["_hypothesis_internal_use_settings"] = hypothesis.settings(
            settings,
            deadline=None,
            derandomize=True,
            database=None,
            phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
