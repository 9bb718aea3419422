"""The judge, on recordings that are written by hand. No test here starts a process."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pytest_fitcheck._control.judge.passes import settle
from pytest_fitcheck._core.findings import Findings, Refusal
from pytest_fitcheck._core.hardware.catalogue import catalogue
from pytest_fitcheck._core.protocol import CollectedTest, Pass, Request
from pytest_fitcheck._core.recording import BodyFacts, Ending, Recording, Shortage
from pytest_fitcheck._core.result import Memory
from pytest_fitcheck._core.units import GIB

CAPACITY = 10 * GIB
SUBJECT = CollectedTest(catalogue()["t4"], CAPACITY, "test_it", {})
META, VIRTUAL, DEVICE = (Request(SUBJECT, engine) for engine in ("meta", "virtual", "device"))
BODY = Request(SUBJECT, "virtual", runs_body=True)
FIRST, OTHER_GUESS = Pass(), Pass(generous=False)
WHOLE, FRESH = Pass(lift_limit_after=0), Pass(fresh=True)
LINE = ("/project/tests/test_it.py:7",)
POST = (Refusal("db:80", "an HTTP POST to db:80"),)


def step(gib=None, ending=Ending.COMPLETED, engine="meta", **fields):
    memory = gib and Memory(source="simulated", engine=engine, required_bytes=gib * GIB)
    return Recording(ending=ending, engine=engine, memory=memory, **fields)


def body(gib=1, ending=Ending.COMPLETED, *, logged=None, facts=None, **fields):
    findings, facts = Findings(**logged or {}), BodyFacts(**facts or {})
    return step(gib, ending, "virtual", findings=findings, body=facts, **fields)


def overflow(*, logged=None, **fields):
    return body(
        9, Ending.OUT_OF_MEMORY, logged={"full": (0,), **(logged or {})}, message="full", **fields
    )


def refused(engine="virtual", **state):
    shortage = Shortage(**{"asked": GIB, "limit": CAPACITY, "total": CAPACITY, "free": 0} | state)
    return step(None, Ending.OUT_OF_MEMORY, engine, shortage=shortage)


def judged(asked, recordings):
    """The result, for which the judge has to ask for exactly these passes, in this order."""
    passes = []
    result = settle(asked, lambda request: passes.append(request.how) or recordings[request.how])
    assert passes == list(recordings)
    return result


RAISED = {"ending": Ending.RAISED, "message": "it raised"}
SKIPPED = {"ending": Ending.SKIPPED, "message": "needs Ampere"}
CASES = {
    "a step that fits": (META, {FIRST: step(10)}, "ok", ""),
    "a step over the capacity": (META, {FIRST: step(11)}, "oom", ""),
    "a mistake": (META, {FIRST: step(None, Ending.MISTAKEN, message="typo")}, "invalid", "typo"),
    "a missing feature": (META, {FIRST: step(None, Ending.REJECTED)}, "unsupported", ""),
    "both guesses overflow": (
        META,
        {FIRST: step(12, guessed_at=LINE), OTHER_GUESS: step(11)},
        "oom",
        "",
    ),
    "one guess overflows": (
        META,
        {FIRST: step(2, guessed_at=LINE), OTHER_GUESS: step(11)},
        "unknown",
        "depends on tensor values at tests/test_it.py:7; with some it needs 11.0 GiB",
    ),
    "it overflows before any guess": (
        META,
        {FIRST: step(12, guessed_at=LINE, certain_bytes=11 * GIB), OTHER_GUESS: step(**RAISED)},
        "oom",
        "",
    ),
    "the other guess raises": (
        META,
        {FIRST: step(12, guessed_at=LINE), OTHER_GUESS: step(**RAISED)},
        "unknown",
        "depends on tensor values",
    ),
    "the program rules the other guess out": (
        META,
        {FIRST: step(12, guessed_at=LINE), OTHER_GUESS: step(**RAISED, refuses_values=True)},
        "oom",
        "",
    ),
    "the guesses fail differently": (
        META,
        {FIRST: step(None, Ending.MISTAKEN, guessed_at=LINE), OTHER_GUESS: step(**RAISED)},
        "unknown",
        "",
    ),
    "the other guess is lost": (
        META,
        {FIRST: step(1, guessed_at=LINE), OTHER_GUESS: step(None, Ending.LOST, message="crashed")},
        "unknown",
        "crashed",
    ),
    "meta defers": (META, {FIRST: step(None, Ending.DEFERRED, guessed_at=LINE)}, "unknown", ""),
    "a gap of the virtual GPU": (
        VIRTUAL,
        {FIRST: step(None, Ending.MISTAKEN, "virtual", findings=Findings(lacking=("cudaX",)))},
        "unknown",
        "lacks cudaX",
    ),
    "an empty card would refuse it": (
        DEVICE,
        {FIRST: refused("device", reserved=CAPACITY)},
        "oom",
        "",
    ),
    "others hold the card": (
        DEVICE,
        {FIRST: refused("device", reserved=GIB, foreign=9 * GIB)},
        "unknown",
        "other processes were using",
    ),
    "the card had room for the cap": (
        DEVICE,
        {FIRST: refused("device", limit=2 * GIB, free=5 * GIB, foreign=5 * GIB)},
        "oom",
        "",
    ),
    "the driver is silent": (
        DEVICE,
        {FIRST: refused("device", free=None)},
        "unknown",
        "other proc",
    ),
    "the RAM is short": (
        DEVICE,
        {FIRST: refused("device", on_host=True, free_ram=GIB)},
        "unknown",
        "only 1.0 GiB of RAM is free",
    ),
    "a body that ends": (BODY, {FIRST: body()}, "ok", ""),
    "a body that skips": (BODY, {FIRST: body(**SKIPPED)}, "unsupported", "itself: needs Ampere"),
    "a body that raises": (BODY, {FIRST: body(**RAISED, guessed_at=LINE)}, "unknown", "it raised"),
    "a body that rules a guess out": (
        BODY,
        {FIRST: body(**RAISED, guessed_at=LINE, refuses_values=True), OTHER_GUESS: body()},
        "ok",
        "",
    ),
    "a skip after an uncertain value": (
        BODY,
        {FIRST: body(**SKIPPED, facts={"uncertain": True})},
        "unknown",
        "that is no evidence",
    ),
    "a skip for a gap of the virtual GPU": (
        BODY,
        {FIRST: body(**SKIPPED, logged={"lacking": ("cudaX",)})},
        "unknown",
        "lacks cudaX",
    ),
    "a skip that one guess avoids": (
        BODY,
        {FIRST: body(2, **SKIPPED, guessed_at=LINE), OTHER_GUESS: body()},
        "ok",
        "",
    ),
    "a branch that went only one way": (
        BODY,
        {
            FIRST: body(guessed_at=LINE, logged={"answers": (("t.py:1|0", True),)}),
            OTHER_GUESS: body(logged={"answers": (("t.py:1|0", True),)}),
            Pass(flipped=("t.py:1|0",)): overflow(guessed_at=LINE),
            Pass(flipped=("t.py:1|0",), lift_limit_after=0): body(20),
        },
        "unknown",
        "with some it needs 20.0 GiB (simulated, virtual GPU), and with others 1.0 GiB",
    ),
    "a size that grows with a number": (
        BODY,
        {
            FIRST: body(guessed_at=LINE, logged={"unbounded": LINE}, requested_bytes=4),
            OTHER_GUESS: body(),
            Pass(numbers="stretched"): body(logged={"unbounded": LINE}, requested_bytes=4096),
        },
        "unknown",
        "no bound, read at tests/test_it.py:7",
    ),
    "a thread overflows unnoticed": (
        BODY,
        {FIRST: body(logged={"full": (0,), "overflowed": ("a thread did",)}), WHOLE: body(20)},
        "oom",
        "a thread did",
    ),
    "a body that overflows": (BODY, {FIRST: overflow(), WHOLE: body(20)}, "oom", ""),
    "a body that caught two overflows first": (
        BODY,
        {FIRST: overflow(facts={"allocator_refusals": 3}), Pass(lift_limit_after=2): body(20)},
        "oom",
        "",
    ),
    "a body that catches its overflow": (BODY, {FIRST: body(logged={"full": (0,)})}, "ok", ""),
    "a body that only says it is out of memory": (
        BODY,
        {FIRST: body(1, Ending.OUT_OF_MEMORY, message="it raised")},
        "unknown",
        "it raised",
    ),
    "a rank overflows": (
        BODY,
        {
            FIRST: body(
                **RAISED,
                logged={"full": (1,), "failed": ("rank 1 ran out of memory",)},
                facts={"started_processes": True},
            ),
            WHOLE: body(20),
        },
        "oom",
        "rank 1 ran out of memory",
    ),
    "a process got by, and the body failed otherwise": (
        BODY,
        {
            FIRST: body(**RAISED, logged={"full": (0,)}, facts={"started_processes": True}),
            WHOLE: body(**RAISED),
        },
        "unknown",
        "it raised",
    ),
    "a passed-over assertion hides a failed process": (
        BODY,
        {FIRST: body(facts={"failed_assertions": ("t.py:3",), "failed_process": "it exited"})},
        "unknown",
        "it exited, and t.py:3 asserts otherwise",
    ),
    "an overflow beside what others left": (
        BODY,
        {FIRST: overflow(facts={"follows_others": True, "inherited_bytes": 1}), FRESH: body()},
        "ok",
        "",
    ),
    "an error after missing a dropped file": (
        BODY,
        {
            FIRST: body(**RAISED, facts={"follows_others": True, "missed_leftovers": True}),
            FRESH: body(),
        },
        "ok",
        "",
    ),
    "a skip after another test's refusal": (
        BODY,
        {
            FIRST: body(**SKIPPED, facts={"follows_others": True, "follows_refusal": True}),
            FRESH: body(**SKIPPED, logged={"refused": POST}),
        },
        "unknown",
        "--fitcheck-allow=db:80",
    ),
    "a swallowed refusal": (BODY, {FIRST: body(logged={"refused": POST})}, "unknown", "db:80"),
    "telemetry": (BODY, {FIRST: body(logged={"aside": POST})}, "ok", ""),
    "a skip beside telemetry": (
        BODY,
        {FIRST: body(**SKIPPED, logged={"aside": POST})},
        "unknown",
        "db",
    ),
    "a refusal after the overflow": (
        BODY,
        {FIRST: overflow(), WHOLE: body(20, **RAISED, logged={"refused": POST})},
        "oom",
        "",
    ),
}


@pytest.mark.parametrize(("asked", "recordings", "outcome", "words"), CASES.values(), ids=CASES)
def test_the_passes_and_the_outcome(asked, recordings, outcome, words):
    result = judged(asked, recordings)
    assert result.outcome == outcome
    assert words in result.message


@pytest.mark.parametrize(
    ("whole", "need", "at_least"),
    [
        (body(20), 20 * GIB, False),
        (body(20, **RAISED), 20 * GIB, True),
        (body(9), CAPACITY + 1, False),
        (body(2, **RAISED), CAPACITY + 1, True),
        (step(None, Ending.LOST), CAPACITY + 1, True),
    ],
)
def test_the_need_after_an_overflow(whole, need, at_least):
    memory = judged(BODY, {FIRST: overflow(), WHOLE: whole}).memory
    assert (memory.required_bytes, memory.at_least) == (need, at_least)


def test_a_step_on_a_virtual_card_learns_its_need_unless_that_takes_too_long():
    full, whole = refused(reserved=CAPACITY), step(20, engine="virtual")
    assert judged(VIRTUAL, {FIRST: full, WHOLE: whole}).memory.required_bytes == 20 * GIB
    assert judged(Request(SUBJECT, "virtual", learns_need=False), {FIRST: full}).memory.at_least


def test_each_assumption_and_a_leak_are_noted():
    facts = {"failed_assertions": ("t.py:3",) * 2, "ended_loops": {"t.py:5": 256}}
    first = body(guessed_at=LINE, facts={**facts, "leaked_bytes": GIB, "allocator_refusals": 1})
    result = judged(BODY, {FIRST: first, OTHER_GUESS: body()})
    expected = ["after 256 rounds", "2 failed assertions", "caught that itself", "test_it.py:7"]
    expected += ["CUDA context", "leaves 1.0 GiB"]
    assert all(words in note for words, note in zip(expected, result.notes, strict=True))
    assert result.leaked_bytes == GIB


bodies = st.builds(
    body,
    st.integers(1, 20),
    st.sampled_from([Ending.COMPLETED, Ending.OUT_OF_MEMORY, Ending.RAISED, Ending.SKIPPED]),
    message=st.just("words"),
    guessed_at=st.sampled_from([(), LINE]),
    refuses_values=st.booleans(),
    cached=st.booleans(),
    logged=st.fixed_dictionaries({}, optional={"full": st.just((0,)), "refused": st.just(POST)}),
    facts=st.fixed_dictionaries(
        {"allocator_refusals": st.integers(0, 2), "inherited_bytes": st.integers(0, 1)}
        | dict.fromkeys(["follows_others", "missed_leftovers", "started_processes"], st.booleans())
    ),
)


@given(st.lists(bodies, min_size=8, max_size=8))
def test_whatever_is_recorded_the_judge_ends_and_claims_only_what_it_saw(recordings):
    seen = {}

    def record(request):
        assert request.how not in seen
        seen[request.how] = recordings[len(seen)]
        return seen[request.how]

    result = settle(BODY, record)
    replaced = {replace(how, fresh=False) for how in seen if how.fresh}
    capped = [
        each for how, each in seen.items() if how.lift_limit_after is None and how not in replaced
    ]
    assert result.cached == all(each.cached for each in seen.values())
    if any(each.findings.refused for each in capped):
        assert result.outcome == "unknown"
    if result.outcome == "oom":
        assert result.memory.required_bytes > CAPACITY
        assert all(each.findings.full or each.refuses_values for each in capped)
    if result.outcome == "ok":
        assert result.memory.required_bytes <= CAPACITY
        assert any(each.ending is Ending.COMPLETED for each in capped)


@given(st.integers(1, 20), st.integers(1, 20))
def test_which_guess_is_the_costlier_does_not_matter(one, other):
    def result(first, second):
        found = judged(META, {FIRST: step(first, guessed_at=LINE), OTHER_GUESS: step(second)})
        return dataclasses.asdict(found)

    assert result(one, other) == result(other, one)
    assert result(one, other)["memory"]["required_bytes"] == max(one, other) * GIB
